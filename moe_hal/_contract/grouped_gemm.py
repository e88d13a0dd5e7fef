"""The contract of `grouped_gemm`."""

from __future__ import annotations

from typing import NamedTuple

from moe_hal._base.limits import MAX_ROWS
from moe_hal._base.validate import check_choice
from moe_hal._contract.base import Op, Result
from moe_hal._contract.checks import check_operand, check_rows
from moe_hal._contract.weights import stated_format
from moe_hal._formats import LAYOUTS, PARTS, Linear, check_linear, check_power_of_two, format_of
from moe_hal._frameworks import FLOATS, INDICES, Framework, Tensor
from moe_hal._frameworks.checks import check_tensor

_FIELD_OF_PART = {part: "weights" if part == "data" else part for part in PARTS}


class GroupedGemmCall(NamedTuple):
    """Returns [R,out] in the dtype of `rows`."""

    fw: Framework
    rows: Tensor
    weights: Tensor
    offsets: Tensor
    layout: str
    bias: Tensor | None = None
    scale: Tensor | None = None
    power_of_two_scales: bool = False
    format: str | None = None
    zero: Tensor | None = None
    global_scale: Tensor | None = None

    @property
    def linear(self) -> Linear:
        """The weights with their format and their other parts."""
        format = format_of(self.format, self.weights, self.scale)
        return Linear(format, self.layout, self.weights, self.scale, self.zero, self.global_scale, self.bias)


def gemm_call(fw: Framework, rows: Tensor, linear: Linear, offsets: Tensor, power_of_two: bool) -> GroupedGemmCall:
    _, layout, data, scale, zero, global_scale, bias = linear
    format = stated_format(linear)
    return GroupedGemmCall(fw, rows, data, offsets, layout, bias, scale, power_of_two, format, zero, global_scale)


def _check(call: GroupedGemmCall) -> None:
    check_rows("rows", call.rows, ("R", "in"))
    check_choice("layout", call.layout, LAYOUTS)
    linear = call.linear
    check_linear(linear, _FIELD_OF_PART, call.format is not None)
    check_power_of_two(call.power_of_two_scales, linear.format)
    check_operand("rows", call.rows, "weights", linear)
    check_tensor("rows", call.rows, ("R", linear.inputs), FLOATS, None)
    check_tensor("offsets", call.offsets, (linear.experts + 1,), INDICES, ("rows", call.rows))


def _signature(call: GroupedGemmCall) -> tuple[object, int]:
    fw, rows, weights, offsets, layout, bias, scale, power_of_two, format, zero, global_scale = call
    of, (count, of_rows) = fw.signature, fw.split_signature(rows)
    parts = [part is None or of(part) for part in (weights, offsets, bias, scale, zero, global_scale)]
    return ("grouped_gemm", of_rows, *parts, layout, format, power_of_two, type(power_of_two)), count


def _results(call: GroupedGemmCall) -> list[Result]:
    outputs = call.weights.shape[-2 if call.layout == "out_in" else -1]
    return [Result((call.rows.shape[0], outputs), call.fw.dtype(call.rows))]


OP = Op(
    "grouped_gemm",
    GroupedGemmCall,
    _check,
    _signature,
    most_tokens=lambda call: MAX_ROWS,
    results=_results,
    needs=lambda call: [("formats", call.linear.format.name)],
)
