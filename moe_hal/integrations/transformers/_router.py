"""A block's router, on `route`."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import torch

from moe_hal import RouterConfig, UnsupportedError, route, router_logits
from moe_hal.integrations.transformers._forwards import Forward, check_unpatched, twin
from moe_hal.plugin import Tensor

_SELECTION_BIASES = ("e_score_correction_bias", "moe_statics.e_score_correction_bias")
_TENSORS = {"weight", "bias", "tid2eid", *_SELECTION_BIASES}
# What a router's forward returns. Llama-4's block is replaced too, and takes the last two for itself.
_ORDERS = (("logits", "weights", "ids"), ("ids", "weights", "logits"), ("dense", "logits", "weights", "ids"))


class Router(Forward):
    """Returns what the model's router does, but with fp32 logits and weights and int32 ids."""

    def __init__(
        self,
        module: Any,
        batch_invariant: bool,
        config: RouterConfig,
        order: tuple[str, ...],
        backend: str | None = None,
    ) -> None:
        super().__init__(module, batch_invariant)
        self.config, self.order, self.backend = config, order, backend
        self.is_hashed, self.has_logit_bias = hasattr(module, "tid2eid"), hasattr(module, "bias")
        self.recording: Any = None
        self.replaying: Any = None

    def logit_bias(self) -> Tensor | None:
        return self.module.bias if self.has_logit_bias else None

    def choice(self, rows: Tensor, second: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """The selection bias, and the ids if they are given. A router's `second` argument is the bias or tokens."""
        module, bias = self.module, None if self.is_hashed else second
        if bias is None:
            bias = getattr(module._modules.get("moe_statics", module), "e_score_correction_bias", None)
        given = None if self.replaying is None else self.replaying.take(rows.device)
        if given is None and self.is_hashed:
            if second is None:
                raise ValueError("input_ids is None; expected the tokens, from which this layer chooses its experts")
            given = module.tid2eid[second.reshape(-1)]
        return None if bias is None else bias.float(), given

    def __call__(self, hidden_states: Tensor, *args: Tensor | None, **kwargs: Tensor | None) -> tuple[Tensor, ...]:
        self.check_settings()
        rows = hidden_states.reshape(-1, hidden_states.shape[-1])
        bias, given = self.choice(rows, next(iter([*args, *kwargs.values()]), None))
        options: dict[str, Any] = {"batch_invariant": self.batch_invariant, "backend": self.backend}
        logits = router_logits(rows, self.module.weight, bias=self.logit_bias(), **options)
        weights, ids = route(logits, self.config, bias=bias, replay_ids=given, **options)
        if self.recording is not None:
            self.recording.add(ids)
        results = {"logits": logits, "weights": weights, "ids": ids}
        if "dense" in self.order:
            results["dense"] = _dense(results).to(rows.dtype)
        return tuple(results[name] for name in self.order)


def _dense(results: dict[str, Tensor]) -> Tensor:
    """The weights as [T,E]. A slot that a replay skips has weight 0, and adds nothing."""
    logits = results["logits"]
    return torch.zeros_like(logits).scatter_add(
        1, results["ids"].long().clamp(0, logits.shape[1] - 1), results["weights"]
    )


def trial_of(module: Any) -> tuple[Any, list[Tensor]]:
    """The router in fp32 on the host, and arguments for it. Every tensor is random, so that none can go unnoticed."""
    shapes = {name: tensor.shape for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    if "weight" not in shapes or shapes.keys() - _TENSORS or not module.weight.is_floating_point():
        raise UnsupportedError(f"{type(module).__name__} holds {', '.join(shapes)}, unlike its family's router")
    generator, (count, hidden) = torch.Generator().manual_seed(0), shapes["weight"]

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    tensors = {name: random(*shape) * 0.05 for name, shape in shapes.items()}
    tensors["weight"] *= 30 * hidden**-0.5
    arguments = [random(32, hidden)]
    if "tid2eid" in shapes:
        tensors["tid2eid"] = random(32, count).argsort()[:, : shapes["tid2eid"][1]]
        arguments.append(random(32).argsort())
    elif len(inspect.signature(type(module).forward).parameters) > 2:  # the block holds the selection bias
        arguments.append(random(count) * 0.05 if getattr(module, "use_expert_bias", True) else None)
    return twin(module, tensors), arguments


def _agree(order: tuple[str, ...], ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...]) -> bool:
    if len(theirs) != (2 if "dense" in order else 3):
        return False
    results = [dict(zip(order, values, strict=False)) for values in (ours, theirs)]
    if any(
        (a.shape, a.is_floating_point()) != (b.shape, b.is_floating_point()) for a, b in zip(ours, theirs, strict=False)
    ):
        return False
    a, b = (torch.cat([named["logits"], named["dense"] if "dense" in named else _dense(named)]) for named in results)
    return bool(torch.allclose(a, b, rtol=1e-4, atol=2e-5))


def router_for(module: Any, config: RouterConfig, batch_invariant: bool) -> Router:
    """A replacement that has given the router's own results, or else `UnsupportedError`."""
    check_unpatched(module)
    trial, arguments = trial_of(module)
    theirs = trial(*arguments)
    for scaled in (config, dataclasses.replace(config, scale=1.0)):  # some blocks apply the scale themselves
        for order in _ORDERS:
            candidate = Router(trial, False, scaled, order, "composite")  # which compiles nothing
            if _agree(order, candidate(*arguments), theirs):
                return Router(module, batch_invariant, scaled, order)
    raise UnsupportedError(f"{type(module).__name__} does not compute what its family's config describes")
