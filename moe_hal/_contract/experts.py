"""The contract of `experts`."""

from __future__ import annotations

from typing import NamedTuple

from moe_hal._base.limits import MAX_EXPERTS, MAX_ROWS
from moe_hal._base.validate import check_choice, check_size
from moe_hal._contract.base import Op, Result, signature_by
from moe_hal._contract.checks import ANY_FLOAT, check_distinct_rows, check_slots
from moe_hal._contract.config import WEIGHT_AT, Activation, as_activation
from moe_hal._contract.hidden_states import arguments_of, check_hidden_states, needs_of, result_dtype
from moe_hal._contract.weights import ExpertWeights
from moe_hal._frameworks import INDICES, Framework, Tensor
from moe_hal._frameworks.checks import check_tensor
from moe_hal._frameworks.storage import distinct_rows


class ExpertsCall(NamedTuple):
    """Returns [T,H] in `dtype`. A kernel may write to `out` and return it; otherwise the op copies.

    With `x_scale`, `x` holds FP8 rows. Only a kernel that lists it in its `extras` gets that, or an `expert_map`.
    """

    fw: Framework
    x: Tensor
    routing_weights: Tensor
    ids: Tensor
    weights: ExpertWeights
    weight_at: str = "output"
    batch_invariant: bool = False
    out: Tensor | None = None
    x_scale: Tensor | None = None
    expert_map: Tensor | None = None

    @property
    def activation(self) -> Activation:
        return as_activation(self.weights.activation)

    @property
    def dtype(self) -> str:
        """The result's, and that of dense weights."""
        return result_dtype(self)


def _check(call: ExpertsCall) -> None:
    shape = check_hidden_states(call, ("T",))
    slots = check_slots("routing ids", call.ids, shape[0], ("x", call.x))
    check_tensor("routing weights", call.routing_weights, slots, ANY_FLOAT, ("x", call.x))
    check_choice("weight_at", call.weight_at, WEIGHT_AT)
    check_choice("batch_invariant", call.batch_invariant, (True, False))
    if call.out is not None:
        check_distinct_rows(call.fw, call.out)
    if call.expert_map is not None:
        (entries,) = check_tensor("expert_map", call.expert_map, ("global experts",), INDICES, ("x", call.x))
        check_size("expert_map", "entries", entries, 1, MAX_EXPERTS)


_COUNTED = 5


def _operands(call: ExpertsCall) -> tuple[object, tuple[Tensor | None, ...]]:
    _, x, routing_weights, ids, w, weight_at, invariant, out, x_scale, expert_map = call
    options, tensors = w._operands
    return (options, weight_at, invariant, type(invariant)), (
        x,
        routing_weights,
        ids,
        out,
        x_scale,
        expert_map,
        *tensors,
    )


def _most_tokens(call: ExpertsCall) -> int:
    most = MAX_ROWS // int(call.ids.shape[1])
    return most if call.out is None else min(most, distinct_rows(call.fw, call.out))


OP = Op(
    "experts",
    ExpertsCall,
    _check,
    signature_by(_operands, _COUNTED),
    _most_tokens,
    results=lambda call: [Result(tuple(call.x.shape), call.dtype)],
    needs=needs_of,
    arguments=arguments_of,
    operands=_operands,
    counted=_COUNTED,
)
