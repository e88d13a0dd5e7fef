"""Finds a model's MoE blocks, and replaces the `forward` of each part that moe_hal can compute.

A block's own code still joins its parts, so a new release of transformers may change that code freely.
"""

from __future__ import annotations

import collections
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch

from moe_hal import RouterConfig, UnsupportedError
from moe_hal.integrations.transformers._experts import UNSAVABLE, Experts, experts_for
from moe_hal.integrations.transformers._forwards import Forward, Tiled, by_tiles, check_unpatched, is_patched, uninstall
from moe_hal.integrations.transformers._router import router_for
from moe_hal.integrations.transformers._shared import shared_expert_for
from moe_hal.plugin import Tensor

_LOG = logging.getLogger("moe_hal")
_LLAMA4 = "Llama4TextMoe"
# These follow transformers' experts interface without declaring it, in some releases.
_UNDECLARED = ("Step3p7Experts",)
_GATED = ("Qwen2MoeSparseMoeBlock", "Qwen3NextSparseMoeBlock", "Qwen3_5MoeSparseMoeBlock")


class _Llama4Block(Forward):
    """Its own code runs every expert on every token."""

    def __call__(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        block, rows = self.module, hidden_states.reshape(-1, hidden_states.shape[-1])
        _, logits, weights, ids = block.router(rows)
        return block.shared_expert(rows) + block.experts(rows, ids, weights), logits


class _GatedBlock(Forward):
    """Its own code takes the sigmoid of all tokens' gates at once, which is not batch-invariant."""

    def __call__(self, hidden_states: Tensor) -> Tensor:
        block, rows = self.module, hidden_states.reshape(-1, hidden_states.shape[-1])
        _, weights, ids = block.gate(rows)
        gate = by_tiles(lambda tile: torch.sigmoid(block.shared_expert_gate(tile)), rows)
        return (block.experts(rows, ids, weights) + gate * block.shared_expert(rows)).reshape(hidden_states.shape)


class _Plan(NamedTuple):
    """What will serve a block, and why anything is left to transformers."""

    experts: Experts | None
    others: list[Forward]
    shortfall: str | None = None
    own_shared: str | None = None  # the class of a shared expert that runs its own code


def blocks_of(model: Any) -> list[tuple[str, Any]]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a transformers model")
    blocks = [(name, module) for name, module in model.named_modules() if module._modules.get("experts") is not None]
    if not blocks:
        raise ValueError(f"{type(model).__name__} has no MoE block; expected a module that holds `experts`")
    return blocks


def router_of(block: Any) -> Any:
    return block._modules.get("gate", block._modules.get("router"))


def _router_config(model: Any) -> RouterConfig | str:
    """The family's routing, or why there is none."""
    try:
        return RouterConfig.from_model_config(model.config)
    except ValueError as error:
        return str(error).partition("; expected")[0].partition(", which")[0] + ", whose router moe_hal does not know"


def _other_parts(block: Any, beside: Any, config: RouterConfig | str, batch_invariant: bool) -> _Plan:
    """Everything but the routed experts, or `UnsupportedError`."""
    router, kind = router_of(block), type(block).__name__
    if isinstance(config, str):
        raise UnsupportedError(config)
    if router is None:
        raise UnsupportedError(f"{kind} has no router module")
    if any(tensor.is_meta for tensor in block.parameters()):
        raise UnsupportedError(f"{kind} is offloaded or not loaded")
    check_unpatched(block)
    parts: list[Forward] = [router_for(router, config, batch_invariant)]
    if kind == _LLAMA4:
        parts.append(_Llama4Block(block, batch_invariant))
    elif batch_invariant and hasattr(block, "shared_expert_gate"):
        if kind not in _GATED:
            raise UnsupportedError(f"{kind} gates its shared expert in a way that moe_hal does not know")
        parts.append(_GatedBlock(block, batch_invariant))
    own_shared = None
    for name, module in (*block.named_children(), ("shared_mlp", beside)):
        if name in ("experts", "gate", "router", "shared_expert_gate") or module is None:
            continue
        if batch_invariant:
            check_unpatched(module)
        shared = None if is_patched(module) else shared_expert_for(module, batch_invariant)
        if shared is not None or batch_invariant:
            parts.append(shared or Tiled(module, batch_invariant))
        if shared is None and name.startswith("shared"):
            own_shared = type(module).__name__
    return _Plan(None, parts, own_shared=own_shared)


def _plan(block: Any, beside: Any, config: RouterConfig | str, batch_invariant: bool) -> _Plan:
    module, is_llama4 = block.experts, type(block).__name__ == _LLAMA4
    kind = type(module).__name__
    try:
        if not (hasattr(module, "has_gate") or kind in _UNDECLARED or (is_llama4 and kind == "Llama4TextExperts")):
            raise UnsupportedError(f"{kind} does not follow transformers' experts interface")
        experts = experts_for(module, batch_invariant)
        if not experts.is_fused and (batch_invariant or is_llama4):
            raise UnsupportedError(f"{kind} has an activation that moe_hal does not")
    except UnsupportedError as error:
        return _Plan(None, [], str(error))
    experts.weight_at = "input" if is_llama4 else "output"
    try:
        return _other_parts(block, beside, config, batch_invariant)._replace(experts=experts)
    except UnsupportedError as error:
        return _Plan(None if is_llama4 else experts, [], str(error))


def _refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError(f"save_pretrained would write a model that loads without its experts: {UNSAVABLE}")


def _check_requests(plans: dict[str, _Plan], options: Mapping[str, Any] | None, batch_invariant: bool) -> None:
    """Raise before anything has changed, if a block cannot do what was asked for."""
    for name, (experts, _, shortfall, _) in plans.items():
        if batch_invariant and shortfall:
            raise UnsupportedError(f"{name} cannot be batch-invariant: {shortfall}")
        if options is not None:
            if experts is None:
                raise UnsupportedError(f"{name} cannot be quantised: {shortfall}")
            experts.quantized_copy(options, count=1)


def _log_shortfalls(plans: list[_Plan]) -> None:
    outcomes: collections.Counter[tuple[str, str]] = collections.Counter()
    for experts, _, shortfall, own_shared in plans:
        if shortfall:
            outcomes["leaves to transformers" if experts is None else "runs only the routed experts of", shortfall] += 1
        if own_shared:
            reason = f"{own_shared} is not plain linear layers around an activation that moe_hal has"
            outcomes["leaves to transformers the shared expert of", reason] += 1
    for (what, reason), count in outcomes.items():
        _LOG.warning("moe_hal %s %d of %d MoE blocks: %s", what, count, len(plans), reason)


def accelerate(
    model: Any, *, quantization: str | Mapping[str, Any] | None = None, batch_invariant: bool = False
) -> Any:
    """Run a loaded model's routers, routed experts and shared experts through moe_hal, and return the same model.

    In a block whose router moe_hal does not know, it runs the routed experts alone and logs why.

    Args:
        model: A transformers model. It keeps its modules, its parameters' names and its hooks.
        quantization: A format that replaces the routed experts' weights, a layer at a time: its name, or the
            arguments of `ExpertWeights.quantize` as a dict. `save_pretrained` then raises.
        batch_invariant: Makes a token's bits in the MoE blocks independent of the rest of the batch.
    """
    blocks = blocks_of(model)
    if not hasattr(model, "config"):
        raise TypeError(f"model is a {type(model).__name__} with no config; expected a transformers model")
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"batch_invariant is {batch_invariant!r}; expected True or False")
    if not isinstance(quantization, str | Mapping | None):
        raise TypeError(f"quantization is {quantization!r}; expected a format's name, a dict or None")
    if getattr(model, "_tp_size", None):
        raise UnsupportedError("the model is split across ranks by transformers; moe_hal needs whole blocks")
    options = {"format": quantization} if isinstance(quantization, str) else quantization

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        config, plans, replaced = _router_config(model), {}, []
        for name, block in blocks:
            beside = getattr(model.get_submodule(name.rpartition(".")[0]), "shared_mlp", None)  # Granite's
            plans[name] = _plan(block, beside, config, batch_invariant)
            replaced += [block, *(child for child in block.children() if child is not block.experts), beside]
        _check_requests(plans, options, batch_invariant)
        for module in replaced:
            if module is not None:
                uninstall(module)
        for experts, others, _, _ in plans.values():
            if experts is not None:
                for forward in (experts, *others):
                    forward.install()
                if options is not None:
                    model.save_pretrained = _refuse_saving  # before it writes the config, or takes a given state dict
                    experts.quantize(options)
    _log_shortfalls(list(plans.values()))
    return model
