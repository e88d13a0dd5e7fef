"""Checks a stack of matrices against its format's parts."""

from __future__ import annotations

from collections.abc import Mapping

from moe_hal._base.limits import MAX_EXPERTS, MAX_WIDTH
from moe_hal._base.validate import check_choice, check_size
from moe_hal._formats.base import PARTS, Linear, Part, Recipe, WeightFormat
from moe_hal._formats.table import INFERRED_DTYPES
from moe_hal._frameworks import FLOATS, framework_of
from moe_hal._frameworks.checks import check_tensor

_BIAS = Part(FLOATS, inputs=None, optional=True)


def _recipe_by_shapes(linear: Linear) -> Recipe:
    per_output = len(getattr(linear.global_scale, "shape", ())) == 2
    return Recipe(linear.group_size, linear.zero is not None, global_per_output=per_output)


def recipe_of(linear: Linear) -> Recipe:
    """The choices that made `linear`, as far as its tensors show them."""
    recipe, scale = _recipe_by_shapes(linear), linear.scale
    return recipe if scale is None else recipe._replace(scale_dtype=framework_of(scale).dtype(scale))


def parts_of(linear: Linear) -> dict[str, Part]:
    """Every part that `linear` may have."""
    return {**linear.format._parts(_recipe_by_shapes(linear)), "bias": _BIAS}


def check_power_of_two(value: bool, format: WeightFormat) -> None:
    check_choice("power_of_two_scales", value, (True, False))
    if value and not format.fp8_activations:
        raise ValueError("power_of_two_scales is True, but the weights are not FP8; expected False")


def _check_groups(linear: Linear, name: str, scale_name: str) -> None:
    _, _, groups = check_tensor(
        scale_name, linear.scale, ("E", "out", "groups"), linear.format._parts(Recipe())["scale"].dtypes, None
    )
    sizes = [size or linear.inputs for size in linear.format.group_sizes]
    if not any(groups * size == linear.inputs for size in sizes):
        raise ValueError(
            f"{scale_name} has {groups} scales for {name}'s {linear.inputs} inputs; "
            f"expected {linear.format.quantization} in whole groups of {' or '.join(map(str, sizes))}"
        )


def check_linear(linear: Linear, names: Mapping[str, str], stated: bool) -> None:
    """`names` are the caller's for each part, and `stated` is whether the caller named the format."""
    format, layout, name = linear.format, linear.layout, names["data"]
    if layout not in format.layouts:
        raise ValueError(f"layout is {layout!r}, which {format.quantization} lacks; expected {format.layouts[0]!r}")
    letters = ("E", "out", "in") if layout == "out_in" else ("E", "in", "out")
    if not stated and framework_of(linear.data, name).dtype(linear.data) == "uint8":
        raise TypeError(f"{name} has dtype uint8, which several formats share; expected format= to name one")
    dtypes = format._parts(Recipe())["data"].dtypes if stated else INFERRED_DTYPES
    experts, rows, columns = check_tensor(name, linear.data, letters, dtypes, None)
    check_size(name, "experts", experts, 1, MAX_EXPERTS)
    check_size(name, "rows", rows, 1, MAX_WIDTH)
    check_size(name, "columns", columns, 1, MAX_WIDTH)
    check_size(name, "inputs", linear.inputs, 1, MAX_WIDTH)
    if format.group_sizes and linear.scale is not None:
        _check_groups(linear, name, names["scale"])

    parts = parts_of(linear)
    kind = format.quantization if stated and format.bits else framework_of(linear.data).dtype(linear.data)
    for field in PARTS[1:]:
        tensor, part = getattr(linear, field), parts.get(field)
        if part is None:
            if tensor is not None:
                raise ValueError(f"{names[field]} is given, but {name} is {kind}; expected None, or another format")
        elif tensor is None:
            if not part.optional:
                raise ValueError(f"{names[field]} is None; expected the scales of {name}, which is {kind}")
        else:
            shape = part.shape(experts, linear.outputs, linear.inputs, layout)
            check_tensor(names[field], tensor, shape, part.dtypes, (name, linear.data))
