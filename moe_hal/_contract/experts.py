"""The contract of `experts`."""

from __future__ import annotations

from typing import Any, NamedTuple

from moe_hal._base.limits import MAX_ROWS
from moe_hal._base.validate import check_choice
from moe_hal._contract.base import Op, Result, signature_by
from moe_hal._contract.checks import ANY_FLOAT, check_operand, check_rows, check_slots
from moe_hal._contract.config import WEIGHT_AT, Activation, as_activation
from moe_hal._contract.weights import ExpertWeights, check_weights
from moe_hal._frameworks import FLOATS, Framework, Tensor
from moe_hal._frameworks.checks import check_tensor
from moe_hal._frameworks.storage import distinct_rows


class ExpertsCall(NamedTuple):
    """Returns [T,H] in the dtype of `x`. A kernel may write to `out` and return it; otherwise the op copies."""

    fw: Framework
    x: Tensor
    routing_weights: Tensor
    ids: Tensor
    weights: ExpertWeights
    weight_at: str = "output"
    batch_invariant: bool = False
    out: Tensor | None = None

    @property
    def activation(self) -> Activation:
        return as_activation(self.weights.activation)


def _check(call: ExpertsCall) -> None:
    if not isinstance(call.weights, ExpertWeights):
        raise TypeError(f"weights is a {type(call.weights).__name__}; expected an ExpertWeights")
    check_weights(call.weights)  # again, since `param.data = ...` can change a tensor under its holder
    check_rows("x", call.x, ("T", "H"))
    check_operand("x", call.x, "gate_up", call.weights.linears[0])
    shape = check_tensor("x", call.x, ("T", call.weights.hidden_size), FLOATS, None)
    slots = check_slots("routing ids", call.ids, shape[0], ("x", call.x))
    check_tensor("routing weights", call.routing_weights, slots, ANY_FLOAT, ("x", call.x))
    check_choice("weight_at", call.weight_at, WEIGHT_AT)
    check_choice("batch_invariant", call.batch_invariant, (True, False))
    if call.out is not None:
        check_tensor("out", call.out, shape, (call.fw.dtype(call.x),), ("x", call.x))
        if shape[0] > distinct_rows(call.fw, call.out):
            strides = list(call.fw.strides(call.out))
            raise ValueError(f"out has strides {strides}, so it overlaps itself; expected an address for each element")


def _operands(call: ExpertsCall) -> tuple[object, tuple[Tensor | None, ...]]:
    # The holder's fields, not its identity: layers of one shape share a choice, and the cache keeps no weights alive.
    _, x, routing_weights, ids, w, weight_at, invariant, out = call
    options = (
        type(w),
        w.format,
        w.layout,
        w.interleaved,
        w.activation,
        w.power_of_two_scales,
        weight_at,
        invariant,
        type(invariant),
    )
    # Written out, because a loop over the fields would show in the host time.
    tensors = (
        x,
        routing_weights,
        ids,
        out,
        w.gate_up,
        w.down,
        w.gate_up_bias,
        w.down_bias,
        w.gate_up_scale,
        w.down_scale,
        w.gate_up_zero,
        w.down_zero,
        w.gate_up_global_scale,
        w.down_global_scale,
    )
    return options, tensors


def _most_tokens(call: ExpertsCall) -> int:
    most = MAX_ROWS // int(call.ids.shape[1])
    return most if call.out is None else min(most, distinct_rows(call.fw, call.out))


def _arguments(call: ExpertsCall) -> dict[str, Any]:
    return call._asdict() | (call.weights.tensors() if isinstance(call.weights, ExpertWeights) else {})


OP = Op(
    "experts",
    ExpertsCall,
    _check,
    signature_by(_operands, 4),
    _most_tokens,
    results=lambda call: [Result(tuple(call.x.shape), call.fw.dtype(call.x))],
    needs=lambda call: {"formats": call.weights.linears[0].format.name, "activations": call.activation.kind},
    arguments=_arguments,
    operands=_operands,
)
