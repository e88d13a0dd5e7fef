"""FastDeploy's block FP8, in checkpoints that Paddle wrote."""

from __future__ import annotations

from dataclasses import replace

from moe_hal._formats import FP8_BLOCK
from moe_hal._models.config import ModelConfig
from moe_hal._models.spellings._floats import blocks_in
from moe_hal._models.spellings._settings import check_keys
from moe_hal._models.spellings.fp8 import check_block_size, read_blocks
from moe_hal._models.stored import FP8, Matrix, Reader, Stored

_DEFAULTS = {"weight_block_size": (FP8_BLOCK, FP8_BLOCK), "is_moe_quantized": False}
_METHODS = ("moe_quant_type", "dense_quant_type")


def reader(section: ModelConfig) -> Reader:
    """The config names one method, or one for the experts and one for the dense layers."""
    section = replace(section, defaults=_DEFAULTS)
    if "is_quantized" in section.values and not (section.flag("is_quantized") or section.flag("is_moe_quantized")):
        return read_blocks  # the engine is to quantise as it loads
    if not section.choice("quantization", {"mix_quant": False, "block_wise_fp8": True}):
        for key in filter(section.has, _METHODS):
            section.choice(key, {"block_wise_fp8": None})
    check_block_size(section)
    check_keys(section, (*_DEFAULTS, *_METHODS, "quantization", "is_quantized", "kv_cache_quant_type"))
    return _read


def _read(stored: Stored) -> Matrix | None:
    if "quant_weight" not in stored:
        return read_blocks(stored)
    stored = replace(stored, layout="in_out")
    # Paddle has no FP8 in its files, so the bits are saved as int8.
    data = stored.grid("quant_weight", stored.outputs, stored.inputs, ("int8", FP8)).view(FP8)
    parts = {"data": data, "scale": stored.grid("weight_scale", *blocks_in(stored))}
    return Matrix(stored.path("quant_weight"), "fp8_block", "in_out", parts)
