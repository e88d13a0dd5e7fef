"""Reads FP8 and FP4 weights. Spellings differ in what they call these tensors, and hardly in what they hold."""

from __future__ import annotations

import numpy as np

from moe_hal._formats import FP8_BLOCK
from moe_hal._frameworks import FLOATS, Tensor
from moe_hal._models.stored import FP8, Matrix, Stored

_E8M0 = "float8_e8m0fnu"
EXPONENTS = ("uint8", _E8M0)


def blocks_in(stored: Stored) -> tuple[int, int]:
    return -(-stored.outputs // FP8_BLOCK), -(-stored.inputs // FP8_BLOCK)


def block_scales(stored: Stored, part: str) -> Tensor:
    scale = stored.grid(part, *blocks_in(stored), (*FLOATS, *EXPONENTS))
    return scale.view(_E8M0) if scale.dtype == np.uint8 else scale  # a byte b stands for 2^(b - 127)


def channel_scales(stored: Stored, part: str) -> Tensor:
    column = (stored.outputs, 1) if stored.layout == "out_in" else (1, stored.outputs)
    return stored.view(part, column, (stored.outputs,)).reshape(-1)


def fp8_matrix(stored: Stored, format: str, scale: Tensor, weight_only: bool = False) -> Matrix:
    parts = {"data": stored.grid("weight", stored.outputs, stored.inputs, (FP8,)), "scale": scale}
    return Matrix(stored.path("weight"), format, stored.layout, parts, weight_only=weight_only)


def fp4_groups(stored: Stored, part: str, group: int) -> int:
    if stored.inputs % group:
        raise stored.error(part, f"has {stored.inputs} inputs; expected a multiple of {group}")
    return stored.inputs // group


def _fp4_parts(stored: Stored, data: str, scale: str, group: int, dtypes: tuple[str, ...]) -> dict[str, Tensor]:
    groups = fp4_groups(stored, data, group)
    return {
        "data": stored.grid(data, stored.outputs, stored.inputs // 2, ("uint8", "int8")).view(np.uint8),
        "scale": stored.grid(scale, stored.outputs, groups, dtypes),
    }


def mxfp4_matrix(stored: Stored, data: str, scale: str) -> Matrix:
    parts = _fp4_parts(stored, data, scale, 32, EXPONENTS)
    return Matrix(stored.path(data), "mxfp4", "out_in", {**parts, "scale": parts["scale"].view(np.uint8)})


def nvfp4_matrix(stored: Stored, data: str, scale: str, global_scale: Tensor) -> Matrix:
    parts = _fp4_parts(stored, data, scale, 16, (FP8,))
    return Matrix(stored.path(data), "nvfp4", "out_in", {**parts, "global_scale": global_scale})
