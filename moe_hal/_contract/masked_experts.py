"""The contract of `masked_experts`."""

from __future__ import annotations

from typing import NamedTuple

from moe_hal._base.limits import MAX_ROWS
from moe_hal._base.validate import check_size
from moe_hal._contract.base import Op, Result
from moe_hal._contract.config import Activation, as_activation
from moe_hal._contract.hidden_states import arguments_of, check_hidden_states, needs_of, result_dtype
from moe_hal._contract.weights import ExpertWeights
from moe_hal._frameworks import INDICES, Framework, Tensor
from moe_hal._frameworks.checks import check_tensor
from moe_hal._frameworks.storage import axes_nest


class MaskedExpertsCall(NamedTuple):
    """Returns [E,capacity,H] in `dtype`. A kernel may write to `out` and return it; otherwise the op copies.

    Expert e's first `counts[e]` rows are live, and a kernel clamps that count to [0, capacity]. The other rows of `x`
    and `x_scale` may hold anything, and those of the result need not be written.
    """

    fw: Framework
    x: Tensor
    counts: Tensor
    weights: ExpertWeights
    x_scale: Tensor | None = None
    out: Tensor | None = None

    @property
    def activation(self) -> Activation:
        return as_activation(self.weights.activation)

    @property
    def dtype(self) -> str:
        """The result's, and that of dense weights."""
        return result_dtype(self)


def _check(call: MaskedExpertsCall) -> None:
    experts, capacity, _ = check_hidden_states(call, ("E", "capacity"))
    check_tensor("x", call.x, (call.weights.num_experts, capacity, "H"), (call.fw.dtype(call.x),), None)
    check_size("x", "rows", experts * capacity, 0, MAX_ROWS)
    check_tensor("counts", call.counts, (experts,), INDICES, ("x", call.x))
    if call.out is not None and not axes_nest(call.fw, call.out):
        strides = list(call.fw.strides(call.out))
        raise ValueError(f"out has strides {strides}, so its axes overlap; expected an address for each element")


def _operands(call: MaskedExpertsCall) -> tuple[object, tuple[Tensor | None, ...]]:
    _, x, counts, w, x_scale, out = call
    options, tensors = w._operands
    return ("masked_experts", options), (x, counts, x_scale, out, *tensors)


def _signature(call: MaskedExpertsCall) -> tuple[object, int]:
    (options, tensors), of = _operands(call), call.fw.signature
    return (options, *[tensor is None or of(tensor) for tensor in tensors]), call.x.shape[1]


OP = Op(
    "masked_experts",
    MaskedExpertsCall,
    _check,
    _signature,
    most_tokens=lambda call: call.x.shape[1],  # the key holds the capacity, so no other count shares it
    results=lambda call: [Result(tuple(call.x.shape), call.dtype)],
    needs=needs_of,
    arguments=arguments_of,
    operands=_operands,
)
