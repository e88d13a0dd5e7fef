"""From floats to a format and back, a few experts at a time."""

from __future__ import annotations

from collections.abc import Iterator

from moe_hal._base.limits import MAX_WIDTH
from moe_hal._base.validate import check_choice, check_count
from moe_hal._formats.base import Linear, Recipe, WeightFormat
from moe_hal._formats.fp8 import FP8_BLOCK
from moe_hal._formats.table import FORMATS, QUANTIZATIONS, format_named
from moe_hal._frameworks import Framework, Tensor, framework_of
from moe_hal._frameworks.chunking import chunks, scratch_values
from moe_hal._frameworks.storage import check_all_stored


def _runs(fw: Framework, linear: Linear) -> Iterator[tuple[int, Tensor]]:
    """The first expert of each run, and the run's matrices in fp32."""
    check_all_stored(linear.tensors(), "the weights' ")
    padded = (linear.outputs + -linear.outputs % FP8_BLOCK) * (linear.inputs + -linear.inputs % FP8_BLOCK)
    plain = linear._replace(bias=None).map(fw.detach)
    for part in chunks(linear.experts, padded, scratch_values(fw, linear.data)):
        yield part.start, plain.map(lambda tensor, part=part: fw.get_rows(tensor, part)).decode()  # type: ignore[misc]


def chosen_recipe(
    name: str, source: Linear, group_size: object, zero_point: bool, power_of_two: bool
) -> tuple[WeightFormat, Recipe]:
    """What the arguments of `ExpertWeights.quantize` mean for `source`. A `group_size` of ... is the usual one."""
    check_choice("format", name, QUANTIZATIONS)
    check_choice("zero_point", zero_point, (True, False))
    check_choice("power_of_two_scales", power_of_two, (True, False))
    size = None if group_size in (None, ...) else check_count("group_size", group_size, MAX_WIDTH)
    format, fw = format_named(name, size is not None), framework_of(source.data)
    sizes = format.group_sizes or (None,)
    size = sizes[0] if group_size is ... else size
    if size not in sizes:
        raise ValueError(f"group_size is {size}, but format is {name!r}; expected {' or '.join(map(str, sizes))}")
    if zero_point and "zero" not in format._parts(Recipe()):
        raise ValueError(f"zero_point is True, but format is {name!r}; expected False")
    if power_of_two and not format.fp8_activations:
        raise ValueError(f"power_of_two_scales is True, but format is {name!r}; expected False")
    return format, Recipe(size, zero_point, power_of_two, format._scale_dtype(fw, fw.dtype(source.data)))


def check_fits(name: str, linear: Linear, format: WeightFormat, recipe: Recipe) -> None:
    """Check that the stack called `name` can be quantised so."""
    step = recipe.group_size or format._parts(recipe)["data"].inputs or 1
    if linear.inputs % step:
        raise ValueError(f"{name} has {linear.inputs} inputs; expected a multiple of {step} for {format.quantization}")


def quantize(linear: Linear, format: WeightFormat, recipe: Recipe) -> Linear:
    """A copy in `format`, transposed if that lacks the layout. It shares the bias."""
    fw, layout = framework_of(linear.data), linear.layout if linear.layout in format.layouts else format.layouts[0]
    stored: dict[str, Tensor] = {}
    with fw.plain_arithmetic(linear.data):
        for first, values in _runs(fw, linear):
            values = values if layout == linear.layout else fw.contiguous(fw.transpose(values))
            for name, (numbers, dtype) in format._encode(fw, values, layout, recipe).items():
                if not fw.has_dtype(dtype):
                    raise ValueError(
                        f"format is {format.quantization!r}, but {fw.name} {fw.version} has no {dtype}; "
                        "upgrade it or use 'int8'"
                    )
                if name not in stored:
                    stored[name] = fw.empty((linear.experts, *numbers.shape[1:]), dtype, numbers)
                fw.set_rows(stored[name], first, fw.cast(numbers, dtype))
    return Linear(format, layout, **stored, bias=linear.bias)


def dequantize(linear: Linear, dtype: str) -> Linear:
    """A copy in floats of `dtype`. It shares the bias."""
    fw, sizes = framework_of(linear.data), (linear.outputs, linear.inputs)
    result = fw.empty((linear.experts, *(sizes if linear.layout == "out_in" else sizes[::-1])), dtype, linear.data)
    with fw.plain_arithmetic(linear.data):
        for first, values in _runs(fw, linear):
            fw.set_rows(result, first, fw.cast(values, dtype))
    return Linear(FORMATS["dense"], linear.layout, result, bias=linear.bias)
