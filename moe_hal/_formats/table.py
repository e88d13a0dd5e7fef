"""Every weight format, by name."""

from __future__ import annotations

from moe_hal._base.validate import check_choice
from moe_hal._formats import dense, fp4, fp8, int4, int8
from moe_hal._formats.base import WeightFormat
from moe_hal._frameworks import FLOATS, Tensor, framework_of

FORMATS: dict[str, WeightFormat] = {
    format.name: format for family in (dense, fp8, int8, int4, fp4) for format in family.FORMATS
}
QUANTIZATIONS = tuple(name for name, format in FORMATS.items() if format.bits)
# A public name may cover two formats, of which one has groups.
_WITH_GROUPS = {format.quantization: format for format in FORMATS.values() if format.group_sizes}

# What a dtype stands for when no format is named. Every other format shares a dtype with one of these or with
# another, so this never grows.
_INFERRED = {**dict.fromkeys(FLOATS, "dense"), "float8_e4m3fn": "fp8_block", "int8": "int8"}
INFERRED_DTYPES = tuple(_INFERRED)


def format_named(name: str, has_groups: bool) -> WeightFormat:
    return _WITH_GROUPS.get(name, FORMATS[name]) if has_groups else FORMATS[name]


def format_of(name: str | None, data: Tensor, scale: Tensor | None, argument: str = "weights") -> WeightFormat:
    """The format that a caller's `format=` argument means for these tensors. `argument` names `data` in an error."""
    if name is None:
        return FORMATS[_INFERRED.get(framework_of(data, argument).dtype(data), "dense")]
    check_choice("format", name, tuple(FORMATS))
    return format_named(name, len(getattr(scale, "shape", ())) == 3)
