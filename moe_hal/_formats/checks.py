"""Checks on a stack of matrices."""

from __future__ import annotations

from moe_hal._base.limits import MAX_EXPERTS, MAX_WIDTH
from moe_hal._base.validate import check_size
from moe_hal._frameworks import Tensor, framework_of
from moe_hal._frameworks.checks import check_tensor

FP8_BLOCK = 128


QUANTIZATIONS = {"float8_e4m3fn": "fp8_block", "int8": "int8"}


WEIGHT_DTYPES = ("bfloat16", "float16", "float32", *QUANTIZATIONS)


def check_projection(
    names: tuple[str, str, str], weight: Tensor, bias: Tensor | None, scale: Tensor | None, layout: str
) -> tuple[int, int, int]:
    """Check one stack of expert matrices with its bias and scale, called `names`. Returns (E, out, in)."""
    name, bias_name, scale_name = names
    letters = ("E", "out", "in") if layout == "out_in" else ("E", "in", "out")
    experts, rows, columns = check_tensor(name, weight, letters, WEIGHT_DTYPES, None)
    check_size(name, "experts", experts, 1, MAX_EXPERTS)
    check_size(name, "rows", rows, 1, MAX_WIDTH)
    check_size(name, "columns", columns, 1, MAX_WIDTH)
    outputs, inputs = (rows, columns) if layout == "out_in" else (columns, rows)
    if bias is not None:
        check_tensor(bias_name, bias, (experts, outputs), WEIGHT_DTYPES[:3], (name, weight))

    dtype = framework_of(weight).dtype(weight)
    if dtype not in QUANTIZATIONS:
        if scale is not None:
            raise ValueError(f"{scale_name} is given, but {name} is {dtype}; expected float8_e4m3fn or int8 weights")
    elif scale is None:
        raise ValueError(f"{scale_name} is None; expected the scales of {name}, which is {dtype}")
    else:
        blocks = (-(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK))
        per_expert = (outputs,) if dtype == "int8" else blocks
        check_tensor(scale_name, scale, (experts, *per_expert), ("float32",), (name, weight))
    return experts, outputs, inputs
