"""Every weight format, by name."""

from __future__ import annotations

from moe_hal._base.validate import check_choice
from moe_hal._formats import dense, fp8, int8
from moe_hal._formats.base import WeightFormat
from moe_hal._frameworks import FLOATS, Tensor, framework_of

FORMATS: dict[str, WeightFormat] = {format.name: format for family in (dense, fp8, int8) for format in family.FORMATS}
QUANTIZATIONS = tuple(dict.fromkeys(format.quantization for format in FORMATS.values() if format.quantization))

# What a dtype stands for when no format is named. Every other format shares a dtype with one of these or with
# another, so this never grows.
_INFERRED = {**dict.fromkeys(FLOATS, "dense"), "float8_e4m3fn": "fp8_block", "int8": "int8"}
INFERRED_DTYPES = tuple(_INFERRED)


def format_of(name: str | None, data: Tensor, scale: Tensor | None, argument: str = "weights") -> WeightFormat:
    """The format that a caller's `format=` argument means for these tensors. `argument` names `data` in an error."""
    if name is None:
        return FORMATS[_INFERRED.get(framework_of(data, argument).dtype(data), "dense")]
    check_choice("format", name, tuple(FORMATS))
    return FORMATS[name]
