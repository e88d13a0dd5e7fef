"""A block's shared expert, on `experts`."""

from __future__ import annotations

import functools
from typing import Any

import torch

from moe_hal import Activation, ExpertWeights, UnsupportedError
from moe_hal.integrations.transformers._activation import closest_activation
from moe_hal.integrations.transformers._forwards import Forward, is_plain, twin
from moe_hal.integrations.transformers._hook import run_experts
from moe_hal.plugin import FP8_BLOCK, Tensor, hold_weights

# The names of an MLP's linear layers. The last is the down projection.
_SPELLINGS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("input_linear", "output_linear"),
    ("up_proj", "down_proj"),
)
_WIDTH = 16


def _is_block_fp8(linear: Any) -> bool:
    return bool(
        type(linear).__name__ == "FP8Linear"
        and linear.weight.dtype == torch.float8_e4m3fn
        and tuple(linear.block_size or ()) == (FP8_BLOCK, FP8_BLOCK)
        and linear.activation_scheme == "dynamic"
        and linear.out_features % FP8_BLOCK == 0  # or else the up half's blocks would not follow the gate half's
    )


def is_float_linear(linear: Any) -> bool:
    """Whether its weight and bias tell all that its class does. torchao keeps the class, but not the weight's."""
    return type(linear) is torch.nn.Linear and type(linear.weight) is torch.nn.Parameter


def _are_plain(linears: list[Any]) -> bool:
    """An adapter, a hook or another quantiser would be passed over."""
    return all(map(is_plain, linears)) and (all(map(is_float_linear, linears)) or all(map(_is_block_fp8, linears)))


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


class SharedExpert(Forward):
    def __init__(self, module: Any, batch_invariant: bool, names: tuple[str, ...], activation: Activation) -> None:
        super().__init__(module, batch_invariant)
        self.names, self.activation = names, activation
        self.children = dict(module._modules)

    def is_plain(self) -> bool:
        children = self.module._modules
        is_same = torch.compiler.is_compiling() or children == self.children
        return is_same and _are_plain([children[name] for name in self.names])

    def weights(self) -> ExpertWeights:
        *firsts, down = (self.module._modules[name] for name in self.names)
        fields = {
            "gate_up_bias": None if firsts[0].bias is None else _joined([linear.bias for linear in firsts]),
            "down_bias": None if down.bias is None else down.bias[None],
            "activation": self.activation,
        }
        if type(down) is not torch.nn.Linear:
            fields |= {
                "gate_up_scale": _joined([linear.weight_scale_inv for linear in firsts]).detach().float(),
                "down_scale": down.weight_scale_inv.detach()[None].float(),
                "power_of_two_scales": down.weight_scale_inv.element_size() == 1,
            }
        return hold_weights(_joined([linear.weight for linear in firsts]), down.weight[None], **fields)

    def __call__(self, x: Tensor) -> Tensor:
        # A compiled graph could join the gate and up only by copying them, and does well on a dense MLP by itself.
        if not self.batch_invariant and (torch.compiler.is_compiling() or not self.is_plain()):
            return self.own(x)
        if self.batch_invariant and not self.is_plain():
            raise UnsupportedError(f"{type(self.module).__name__} cannot be batch-invariant with a hook or an adapter")
        self.check_settings()
        rows = x.reshape(-1, x.shape[-1])
        shape = rows.shape[0], 1
        routing = rows.new_ones(shape, dtype=torch.float32), rows.new_zeros(shape, dtype=torch.int32)
        return run_experts(rows, routing, self.weights(), batch_invariant=self.batch_invariant).reshape(x.shape)


def shared_expert_for(module: Any, batch_invariant: bool) -> SharedExpert | None:
    """A replacement for an MLP of plain linear layers around an activation that moe_hal has."""
    owners = {name.rpartition(".")[0] for name in module.state_dict()}
    names = next((names for names in _SPELLINGS if owners == set(names)), None)
    if names is None or not _are_plain([getattr(module, name) for name in names]):
        return None
    *firsts, down = (getattr(module, name) for name in names)
    if down.in_features == 0 or len({linear.bias is None for linear in firsts}) > 1:
        return None
    # With identity matrices, all that is left of the MLP is its activation.
    width = _WIDTH * sum(linear.out_features for linear in firsts) // down.in_features
    matrices = [*torch.eye(width, device="cpu").chunk(len(firsts)), torch.eye(_WIDTH, device="cpu")]
    trial = twin(module, {})
    for name, matrix in zip(names, matrices, strict=True):
        vars(trial)[name] = functools.partial(torch.nn.functional.linear, weight=matrix.float())
    activation = closest_activation(module, trial, width)
    return None if activation is None else SharedExpert(module, batch_invariant, names, activation)
