"""`quant_method: "fp8"`: DeepSeek's blocks, DeepSeek-V4's FP4 experts beside them, or one scale for a matrix."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from moe_hal._formats import FP8_BLOCK
from moe_hal._models.config import ModelConfig
from moe_hal._models.spellings._floats import block_scales, fp8_matrix, mxfp4_matrix
from moe_hal._models.spellings._settings import check_keys, one_of
from moe_hal._models.stored import FP8, Matrix, Reader, Stored

_DEFAULTS = {
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "scale_fmt": "float",
    "expert_dtype": "fp8",
    "weight_block_size": (),
}


def check_block_size(section: ModelConfig) -> None:
    if section.counts("weight_block_size") != [FP8_BLOCK, FP8_BLOCK]:
        raise ValueError(
            f"weight_block_size in {section.origin} is {section.values.get('weight_block_size')}, an fp8 format that "
            f"moe_hal does not support; expected [{FP8_BLOCK}, {FP8_BLOCK}]"
        )


def rounds_scales(section: ModelConfig) -> bool:
    """Whether activation scales are powers of two."""
    return one_of(replace(section, defaults=_DEFAULTS), "scale_fmt", "float", "ue8m0") == "ue8m0"


def reader(section: ModelConfig) -> Reader:
    section = replace(section, defaults=_DEFAULTS)
    check_keys(section, _DEFAULTS)
    one_of(section, "fmt", "e4m3", FP8)
    if not section.has("weight_block_size"):
        one_of(section, "activation_scheme", "dynamic", "static")
        return _read_per_tensor
    one_of(section, "activation_scheme", "dynamic")
    check_block_size(section)
    return partial(read_blocks, fp4_experts=one_of(section, "expert_dtype", "fp8", "fp4") == "fp4")


def read_blocks(stored: Stored, fp4_experts: bool = False) -> Matrix | None:
    scale = stored.first("weight_scale_inv", "scale_inv", "scale")
    if fp4_experts and stored.dtype("weight") in ("int8", "uint8"):
        return mxfp4_matrix(stored, "weight", scale)
    if stored.dtype("weight") != FP8:
        return None
    if scale not in stored:
        raise stored.error("weight", f"has dtype {FP8}, but {stored.path('weight')}_scale_inv is missing")
    return fp8_matrix(stored, "fp8_block", block_scales(stored, scale))


def _read_per_tensor(stored: Stored) -> Matrix | None:
    if stored.dtype("weight") != FP8:
        return None
    stored.dismiss("input_scale", "activation_scale")
    # Whatever its name says, the scale multiplies.
    return fp8_matrix(
        stored, "fp8_tensor", stored.number(stored.first("weight_scale", "weight_scale_inv", "scale_inv"))
    )
