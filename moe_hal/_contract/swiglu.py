"""The contract of `swiglu`."""

from __future__ import annotations

from typing import NamedTuple

from moe_hal._base.limits import MAX_ROWS
from moe_hal._contract.base import Op, Result
from moe_hal._contract.checks import ANY_FLOAT, check_rows
from moe_hal._contract.config import Activation, check_halves
from moe_hal._frameworks import Framework, Tensor
from moe_hal._frameworks.checks import check_tensor


class SwigluCall(NamedTuple):
    """Returns [R,I] in the dtype of `x`."""

    fw: Framework
    x: Tensor
    row_scale: Tensor | None
    activation: Activation
    interleaved: bool


def _check(call: SwigluCall) -> None:
    rows, width = check_rows("x", call.x, ("R", "2I"))
    check_halves(call.activation, call.interleaved, width, f"x has {width} columns")
    if call.row_scale is not None:
        shape = (rows, 1) if len(getattr(call.row_scale, "shape", ())) == 2 else (rows,)
        check_tensor("row_scale", call.row_scale, shape, ANY_FLOAT, ("x", call.x))


def _signature(call: SwigluCall) -> tuple[object, int]:
    fw, x, scale, activation, interleaved = call
    count, of_x = fw.split_signature(x)
    of_scale = scale is None or (fw.split_signature(scale)[1], scale.shape[0] == count)
    return ("swiglu", of_x, of_scale, activation, interleaved, type(interleaved)), count


def _results(call: SwigluCall) -> list[Result]:
    return [Result((call.x.shape[0], call.x.shape[-1] // (2 if call.activation.gated else 1)), call.fw.dtype(call.x))]


OP = Op(
    "swiglu",
    SwigluCall,
    _check,
    _signature,
    most_tokens=lambda call: MAX_ROWS,
    results=_results,
    needs=lambda call: [("activations", call.activation.kind)],
)
