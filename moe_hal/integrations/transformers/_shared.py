"""A block's shared expert, on `experts`."""

from __future__ import annotations

from typing import Any

import torch

from moe_hal import Activation
from moe_hal.integrations.transformers._activation import closest_activation
from moe_hal.integrations.transformers._forwards import Tiled, is_patched, twin
from moe_hal.integrations.transformers._hook import run_experts
from moe_hal.plugin import Tensor, hold_weights

# The names of an MLP's linear layers. The last is the down projection.
_SPELLINGS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("input_linear", "output_linear"),
    ("up_proj", "down_proj"),
)
_WIDTH = 16


def _is_plain(linear: Any) -> bool:
    """Whether its weight and bias tell all that it does. An adapter, a hook or a quantiser would be passed over."""
    return type(linear) is torch.nn.Linear and not (
        linear._forward_hooks or linear._forward_pre_hooks or is_patched(linear)
    )


def _are_adjacent(gate: Tensor, up: Tensor) -> bool:
    return bool(
        gate.data_ptr() + gate.nbytes == up.data_ptr()
        and gate.untyped_storage().data_ptr() == up.untyped_storage().data_ptr()
        and gate.is_contiguous()
        and up.is_contiguous()
    )


def _joined(parts: list[Tensor]) -> Tensor:
    """The gate and up parameters as one stack. They become its halves, so that it is no copy and cannot go stale."""
    if len(parts) == 1:
        return parts[0][None]
    gate, up = parts
    if torch.compiler.is_compiling():
        return torch.cat(parts)[None]
    if not _are_adjacent(gate, up):  # at first, and after `.to()`
        with torch.inference_mode(gate.is_inference()):
            gate.data, up.data = torch.cat([gate.data, up.data]).chunk(2)
    return gate.as_strided((1, 2 * gate.shape[0], *gate.shape[1:]), (2 * gate.numel(), *gate.stride()))


class SharedExpert(Tiled):
    def __init__(self, module: Any, batch_invariant: bool, names: tuple[str, ...], activation: Activation) -> None:
        super().__init__(module, batch_invariant)
        self.names, self.activation = names, activation

    def __call__(self, x: Tensor) -> Tensor:
        *firsts, down = linears = [getattr(self.module, name) for name in self.names]
        # A compiled graph could join the gate and up only by copying them, and does well on a dense MLP by itself.
        if not all(map(_is_plain, linears)) or (torch.compiler.is_compiling() and not self.batch_invariant):
            return super().__call__(x)
        weights = hold_weights(
            _joined([linear.weight for linear in firsts]),
            down.weight[None],
            gate_up_bias=None if firsts[0].bias is None else _joined([linear.bias for linear in firsts]),
            down_bias=None if down.bias is None else down.bias[None],
            activation=self.activation,
        )
        rows = x.reshape(-1, x.shape[-1])
        shape = rows.shape[0], 1
        routing = rows.new_ones(shape, dtype=torch.float32), rows.new_zeros(shape, dtype=torch.int32)
        return run_experts(rows, routing, weights, batch_invariant=self.batch_invariant).reshape(x.shape)


def shared_expert_for(module: Any, batch_invariant: bool) -> SharedExpert | None:
    """A replacement for an MLP of plain linear layers around an activation that moe_hal has."""
    owners = {name.rpartition(".")[0] for name in module.state_dict()}
    names = next((names for names in _SPELLINGS if owners == set(names)), None)
    if names is None or not all(_is_plain(getattr(module, name)) for name in names):
        return None
    *firsts, down = (getattr(module, name) for name in names)
    if down.in_features == 0 or len({linear.bias is None for linear in firsts}) > 1:
        return None
    # With identity matrices, all that is left of the MLP is its activation.
    width = _WIDTH * sum(linear.out_features for linear in firsts) // down.in_features
    matrices = [*torch.eye(width, device="cpu").chunk(len(firsts)), torch.eye(_WIDTH, device="cpu")]
    trial = twin(module, {f"{name}.weight": matrix.float() for name, matrix in zip(names, matrices, strict=True)})
    activation = closest_activation(module, trial, width)
    return None if activation is None else SharedExpert(module, batch_invariant, names, activation)
