"""Replacements for a whole block's `forward`."""

from __future__ import annotations

from typing import Any

import torch

from moe_hal import RouterConfig, layer, route, router_logits
from moe_hal.integrations.transformers._experts import Experts
from moe_hal.integrations.transformers._forwards import Forward, is_plain, twin
from moe_hal.integrations.transformers._router import Router, trial_of
from moe_hal.integrations.transformers._shared import SharedExpert
from moe_hal.plugin import Tensor

_SIGMOID = RouterConfig(1, "sigmoid")
_SELECTION_BIASES = ("e_score_correction_bias", "expert_bias")
_GATE = "shared_expert_gate"


class Llama4Block(Forward):
    """Its own code runs every expert on every token."""

    def __call__(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        block, rows = self.module, hidden_states.reshape(-1, hidden_states.shape[-1])
        _, logits, weights, ids = block.router(rows)
        return block.shared_expert(rows) + block.experts(rows, ids, weights), logits


class GatedBlock(Forward):
    """Its own code takes the sigmoid of all tokens' gates at once, which is not batch-invariant."""

    def __call__(self, hidden_states: Tensor) -> Tensor:
        block, rows = self.module, hidden_states.reshape(-1, hidden_states.shape[-1])
        _, weights, ids = block.gate(rows)
        gate = route(block.shared_expert_gate(rows), _SIGMOID, batch_invariant=True).weights.to(rows.dtype)
        return (block.experts(rows, ids, weights) + gate * block.shared_expert(rows)).reshape(hidden_states.shape)


class InvariantLinear(Forward):
    """PyTorch picks a GEMM kernel by shape, so its own would give a token other bits in another batch."""

    def __call__(self, x: Tensor) -> Tensor:
        rows, linear = x.reshape(-1, x.shape[-1]), self.module
        y = router_logits(rows, linear.weight, bias=linear.bias, batch_invariant=True)
        return y.to(x.dtype).reshape(*x.shape[:-1], y.shape[1])


class WholeBlock(Forward):
    """One call of `layer`. That passes over the block's modules, so if one has a hook the block's own code runs."""

    def __init__(
        self, module: Any, config: RouterConfig, router: Router, experts: Experts, shared: SharedExpert | None
    ) -> None:
        super().__init__(module, False)
        self.config, self.router, self.experts, self.shared = config, router, experts, shared
        self.parts = [part for part in (router, experts, shared) if part is not None]
        self.children = dict(module._modules)
        served = [part.module for part in self.parts]
        self.others = [child for child in module.children() if child not in served]
        self.bias_name = next((name for name in _SELECTION_BIASES if hasattr(module, name)), None)

    def _may_pass_over_parts(self) -> bool:
        block = self.module
        return (
            not block.training  # in which some blocks add noise
            and block._modules == self.children
            and all(part.is_alone() for part in self.parts)
            and all(map(is_plain, self.others))
            and (self.shared is None or self.shared.is_plain())
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block, router = self.module, self.router
        # A compiled graph has no host time to save, and could join a shared expert's gate and up only by a copy.
        if not args or torch.compiler.is_compiling() or not self._may_pass_over_parts():
            return self.own(*args, **kwargs)
        for forward in (self, *self.parts):
            forward.check_settings()
        x, *rest = *args, *kwargs.values()
        weights, shared = self.experts.weights(), None if self.shared is None else self.shared.weights()
        if any(w is not None and w.down_scale is None and w.down.dtype != x.dtype for w in (weights, shared)):
            return self.own(*args, **kwargs)  # under autocast, the parts cast for themselves
        rows, gate = x.reshape(-1, x.shape[-1]), self.children.get(_GATE)
        held_bias = None if self.bias_name is None else getattr(block, self.bias_name)
        bias, given = router.choice(rows, next(iter(rest), None) if router.is_hashed else held_bias)
        return layer(
            rows,
            router.module.weight,
            self.config,
            weights,
            selection_bias=bias,
            logit_bias=router.logit_bias(),
            shared=shared,
            shared_gate=None if gate is None else gate.weight,
            replay_ids=given,
            record=None if router.recording is None else router.recording.add,
        ).reshape(x.shape)


def joins_like_layer(block: Any, config: RouterConfig, router: Any, shared: Any) -> bool:
    """Whether the block's code combines its parts as `layer` does. It runs with cheap functions for the experts."""

    def routed(rows: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return rows * (weights * torch.cos(ids)).sum(-1, keepdim=True)

    trial_router, (x, *second) = trial_of(router)
    stand_ins = {block.experts: routed, router: trial_router, shared: torch.tanh}
    gate = block._modules.get(_GATE)
    if type(gate) is torch.nn.Linear and gate.bias is None and gate.out_features == 1:
        stand_ins[gate] = lambda rows: rows[..., :1]
    trial = twin(block, dict.fromkeys(_SELECTION_BIASES, next(iter(second), None)))
    for name, child in block.named_children():
        if child in stand_ins:
            vars(trial)[name] = stand_ins[child]
        elif type(child) is not torch.nn.Identity:
            return False
    try:
        theirs = trial(x[None].clone(), *(second if hasattr(router, "tid2eid") else ()))
    except Exception:  # the code wants something that a block of this form does not have
        return False
    weights, ids = Router(trial_router, False, config, ("weights", "ids"), "composite")(x, *second)
    ours = routed(x, ids, weights)
    if shared is not None:
        ours += torch.tanh(x) * (1 if gate is None else torch.sigmoid(x[:, :1]))
    return getattr(theirs, "shape", None) == (1, *x.shape) and bool(torch.allclose(theirs, ours, rtol=1e-4, atol=1e-4))
