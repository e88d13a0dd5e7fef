"""Checks on tensor arguments. Every error names the argument, its value and what is expected."""

from __future__ import annotations

from collections.abc import Sequence

from moe_hal._frameworks import Tensor, framework_of
from moe_hal._limits import MAX_EXPERTS, MAX_WIDTH

FP8_BLOCK = 128
QUANTIZATIONS = {"float8_e4m3fn": "fp8_block", "int8": "int8"}
WEIGHT_DTYPES = ("bfloat16", "float16", "float32", *QUANTIZATIONS)


def check_tensor(
    name: str, tensor: Tensor, shape: Sequence[int | str], dtypes: Sequence[str], beside: tuple[str, Tensor] | None
) -> tuple[int, ...]:
    """Check one tensor and return its shape. A letter in `shape` matches any size.

    `beside` is the name and value of the tensor whose framework and device this one must share.
    """
    fw = framework_of(tensor, name)
    if beside is not None:
        other_name, other = beside
        if fw is not framework_of(other):
            raise TypeError(f"{name} is a {fw.name} tensor; expected {framework_of(other).name}, like {other_name}")
        if fw.device(tensor) != fw.device(other):
            raise ValueError(f"{name} is on {fw.device(tensor)}; expected {fw.device(other)}, like {other_name}")
    if fw.dtype(tensor) not in dtypes:
        raise TypeError(f"{name} has dtype {fw.dtype(tensor)}; expected {' or '.join(dtypes)}")
    sizes = tuple(tensor.shape)
    if len(sizes) != len(shape) or any(
        want != size for want, size in zip(shape, sizes, strict=True) if not isinstance(want, str)
    ):
        raise ValueError(f"{name} has shape {list(sizes)}; expected [{', '.join(map(str, shape))}]")
    return sizes


def check_size(name: str, what: str, size: int, least: int, most: int) -> None:
    if not least <= size <= most:
        raise ValueError(f"{name} has {size} {what}; expected {least} to {most}")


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
