"""Tensors and stacks of matrices as the structs of api.h."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from moe_hal.backends.cpu._library import library
from moe_hal.plugin import Framework, Linear, Tensor

# For each format, the macro that makes matmul.c decode it and the field of api.h's Linear that takes its scale.
FORMATS = {
    "dense": ("DENSE={dtype}", None),
    "int8": ("DENSE=INT8", "output_scale"),
    "fp8_block": ("FP8", "group_scale"),
    "fp8_channel": ("FP8", "output_scale"),
    "fp8_tensor": ("FP8", "output_scale"),
    "int8_grouped": ("INT8_GROUPED", "group_scale"),
    "int4": ("INT4", "group_scale"),
    "mxfp4": ("FP4", "group_scale"),
    "nvfp4": ("FP4", "group_scale"),
}
# Scales that may be stored as plain bytes.
_SCALE_DTYPES = {"mxfp4": "e8m0", "nvfp4": "float8_e4m3fn"}


def constant(functions: Any, name: str) -> int:
    """A member of one of api.h's enums."""
    return int(getattr(functions, name.upper()))


def address_of(fw: Framework, name: str, tensor: Tensor) -> int:
    address = fw.pointer(tensor)
    if not address:
        raise ValueError(f"{name} has a shape but no memory; expected a tensor that holds values")
    return address


def matmul_address(fw: Framework, linear: Linear, rows_dtype: str) -> int:
    """Builds the format's kernels if need be, and returns their address."""
    macros = [FORMATS[linear.format.name][0].format(dtype=fw.dtype(linear.data).upper())]
    if linear.zero is not None:
        macros.append("ZERO_POINTS")
    functions = library().functions
    if rows_dtype == "bfloat16" and macros[0] in ("INT4", "FP4") and functions.moe_multiplies_bytes():
        macros.append("FIXED_POINT")
    # bf16 holds every e4m3 number, so FP8 can use its dot products whatever the rows' dtype.
    elif (rows_dtype == "bfloat16" or linear.format.fp8_activations) and functions.moe_multiplies_pairs():
        macros.append("PAIRS")
        if macros[0].startswith(("DENSE", "FP8")) and functions.moe_multiplies_tiles():
            macros.append("AMX")
    return int(library("matmul.c", *macros).functions.moe_matmul())


def linear_argument(
    fw: Framework, first: Linear, attributes: tuple[str, str], rows_dtype: str, power_of_two_scales: bool
) -> Callable[[Any], Any]:
    """A function that gives api.h's Linear for a stack that differs from `first` only in its addresses.

    It takes the object that holds the stack. `attributes` are that object's name for the data, and its prefix
    for the other parts.
    """
    ffi, functions = library()
    fixed = {
        "matmul": matmul_address(fw, first, rows_dtype),
        "inputs": first.inputs,
        "power_of_two_scales": power_of_two_scales,
    }
    fields = {"scale": FORMATS[first.format.name][1], "global_scale": "output_scale"}
    parts = {}
    for part, tensor in first.tensors().items():
        dtype, shape, strides = fw.dtype(tensor), list(tensor.shape), list(fw.strides(tensor))
        if part == "scale":
            dtype = _SCALE_DTYPES.get(first.format.name, dtype)
        if first.layout == "in_out":
            shape[1:], strides[1:] = shape[:0:-1], strides[:0:-1]
        attribute = attributes[0] if part == "data" else attributes[1] + part
        parts[attribute] = fields.get(part) or part, constant(functions, dtype), shape, strides

    # Filling a struct takes several times as long as copying one, and a model's layers come round again.
    @functools.lru_cache(maxsize=256)
    def struct(*addresses: int) -> Any:
        tensors = {field: (address, *rest) for address, (field, *rest) in zip(addresses, parts.values(), strict=True)}
        return ffi.new("Linear *", fixed | tensors)[0]

    return lambda holder: struct(*[address_of(fw, attribute, getattr(holder, attribute)) for attribute in parts])
