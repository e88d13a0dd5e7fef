"""Finds a model's MoE blocks, and replaces the `forward` of each block and part that moe_hal can compute."""

from __future__ import annotations

import collections
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch

from moe_hal import RouterConfig, UnsupportedError
from moe_hal.integrations.transformers._blocks import (
    GatedBlock,
    InvariantLinear,
    Llama4Block,
    WholeBlock,
    joins_like_layer,
)
from moe_hal.integrations.transformers._experts import UNSAVABLE, Experts, experts_for
from moe_hal.integrations.transformers._forwards import Forward, check_unpatched, is_patched, uninstall
from moe_hal.integrations.transformers._router import Router, router_for
from moe_hal.integrations.transformers._shared import SharedExpert, is_float_linear, shared_expert_for

_LOG = logging.getLogger("moe_hal")
_LLAMA4 = "Llama4TextMoe"
# These follow transformers' experts interface without declaring it, in some releases.
_UNDECLARED = ("Step3p7Experts",)
_SHARED = ("shared_experts", "shared_expert", "shared_mlp")
_NOT_PLAIN = "{} is not plain linear layers around an activation that moe_hal has"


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


def _dense_part(name: str, module: Any, batch_invariant: bool) -> Forward | None:
    """For a shared expert, its gate or a latent projection. None leaves the module to its own code."""
    if name in _SHARED and not is_patched(module) and (shared := shared_expert_for(module, batch_invariant)):
        return shared
    if not batch_invariant or type(module) is torch.nn.Identity:
        return None
    check_unpatched(module)
    if not is_float_linear(module):
        raise UnsupportedError(_NOT_PLAIN.format(type(module).__name__))
    return InvariantLinear(module, True)


def _block_part(
    block: Any, config: RouterConfig, router: Router, experts: Experts, dense: dict[str, Forward | None]
) -> Forward | None:
    """For the block itself. None leaves its own code to join its parts."""
    if type(block).__name__ == _LLAMA4:
        return Llama4Block(block, router.batch_invariant)
    shared = next((part for part in dense.values() if isinstance(part, SharedExpert)), None)
    if not router.batch_invariant:
        is_whole = experts.is_fused and joins_like_layer(block, config, router.module, shared and shared.module)
        return WholeBlock(block, config, router, experts, shared) if is_whole else None
    # `layer` rounds a shared expert's sum differently, so with it a hook on a part would change a token's bits.
    if "shared_expert_gate" not in dense:
        return None
    has_its_names = {"gate", "shared_expert"} <= block._modules.keys()
    if not (has_its_names and joins_like_layer(block, config, block.gate, block.shared_expert)):
        raise UnsupportedError(f"{type(block).__name__} gates its shared expert in a way that moe_hal does not know")
    return GatedBlock(block, True)


def _full_plan(block: Any, beside: Any, config: RouterConfig | str, experts: Experts) -> _Plan:
    """With the router too, or else `UnsupportedError`."""
    module, kind, batch_invariant = router_of(block), type(block).__name__, experts.batch_invariant
    if isinstance(config, str):
        raise UnsupportedError(config)
    if module is None:
        raise UnsupportedError(f"{kind} has no router module")
    if any(tensor.is_meta for tensor in block.parameters()):
        raise UnsupportedError(f"{kind} is offloaded or not loaded")
    check_unpatched(block)
    router = router_for(module, config, batch_invariant)
    children = {name: child for name, child in block.named_children() if child not in (module, block.experts)}
    dense = {name: _dense_part(name, child, batch_invariant) for name, child in children.items()}
    whole = _block_part(block, config, router, experts, dense)
    if beside is not None:
        children["shared_mlp"], dense["shared_mlp"] = beside, _dense_part("shared_mlp", beside, batch_invariant)
    left = (type(child).__name__ for name, child in children.items() if name in _SHARED and dense[name] is None)
    return _Plan(experts, list(filter(None, (router, *dense.values(), whole))), own_shared=next(left, None))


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
        return _full_plan(block, beside, config, experts)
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
            outcomes["leaves to transformers the shared expert of", _NOT_PLAIN.format(own_shared)] += 1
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
