"""The contract of `router_logits`."""

from __future__ import annotations

from typing import NamedTuple

from moe_hal._base.limits import MAX_ROWS, MAX_WIDTH
from moe_hal._base.validate import check_choice, check_size
from moe_hal._contract.base import Op, Result, signature_by
from moe_hal._frameworks import FLOATS, Framework, Tensor
from moe_hal._frameworks.checks import check_tensor


class RouterLogitsCall(NamedTuple):
    """Returns `x @ weight.T + bias` as fp32 [T,E]. Each of the three has a float dtype of its own.

    In half precision, logits tie often enough to change the experts chosen, so nothing is rounded on the way.
    """

    fw: Framework
    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    batch_invariant: bool = False


def check_linear_layer(call: RouterLogitsCall, weight_name: str = "weight", bias_name: str = "bias") -> None:
    outputs, width = check_tensor(weight_name, call.weight, ("E", "H"), FLOATS, None)
    check_size(weight_name, "rows", outputs, 1, MAX_WIDTH)
    check_size(weight_name, "columns", width, 1, MAX_WIDTH)
    tokens, _ = check_tensor("x", call.x, ("T", width), FLOATS, ("the layer", call.weight))
    check_size("x", "rows", tokens, 0, MAX_ROWS)
    if call.bias is not None:
        check_tensor(bias_name, call.bias, (outputs,), FLOATS, (weight_name, call.weight))
    check_choice("batch_invariant", call.batch_invariant, (True, False))


_COUNTED = 1


def _operands(call: RouterLogitsCall) -> tuple[object, tuple[Tensor | None, ...]]:
    _, x, weight, bias, invariant = call
    return ("router_logits", invariant, type(invariant)), (x, weight, bias)


OP = Op(
    "router_logits",
    RouterLogitsCall,
    check_linear_layer,
    signature_by(_operands, _COUNTED),
    most_tokens=lambda call: MAX_ROWS,
    results=lambda call: [Result((call.x.shape[0], call.weight.shape[0]), "float32")],
    operands=_operands,
    counted=_COUNTED,
    is_optional=lambda call: True,
)
