"""How weights are stored, checked, quantised and decoded."""

from moe_hal._formats.checks import FP8_BLOCK, QUANTIZATIONS, WEIGHT_DTYPES, check_projection
from moe_hal._formats.quantization import decode, round_rows_to_fp8, values_per_matrix

__all__ = [
    "FP8_BLOCK",
    "QUANTIZATIONS",
    "WEIGHT_DTYPES",
    "check_projection",
    "decode",
    "round_rows_to_fp8",
    "values_per_matrix",
]
