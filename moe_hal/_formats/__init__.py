"""How weights are stored, checked, quantised and decoded. Each family of formats has a file, which `table` lists."""

from moe_hal._formats.awq import int4_from_awq
from moe_hal._formats.base import LAYOUTS, PARTS, Linear, Part, Recipe, WeightFormat
from moe_hal._formats.checks import check_linear, check_power_of_two, parts_of, recipe_of
from moe_hal._formats.convert import check_fits, chosen_recipe, dequantize, quantize
from moe_hal._formats.fp8 import FP8_BLOCK, round_rows_to_fp8
from moe_hal._formats.slicing import cutting_steps, silence, take
from moe_hal._formats.table import FORMATS, QUANTIZATIONS, format_named, format_of
from moe_hal._frameworks import FLOATS

WEIGHT_DTYPES = (*FLOATS, "float8_e4m3fn", "int8", "uint8")

__all__ = [
    "FORMATS",
    "FP8_BLOCK",
    "LAYOUTS",
    "PARTS",
    "QUANTIZATIONS",
    "WEIGHT_DTYPES",
    "Linear",
    "Part",
    "Recipe",
    "WeightFormat",
    "check_fits",
    "check_linear",
    "check_power_of_two",
    "chosen_recipe",
    "cutting_steps",
    "dequantize",
    "format_named",
    "format_of",
    "int4_from_awq",
    "parts_of",
    "quantize",
    "recipe_of",
    "round_rows_to_fp8",
    "silence",
    "take",
]
