"""Signed 8-bit weights. Activations are left as they are."""

from __future__ import annotations

from moe_hal._formats.base import Linear, Part, Recipe, WeightFormat
from moe_hal._formats.groups import GroupedFormat, as_groups, flat, per_group
from moe_hal._formats.rounding import channel_scales, largest_magnitude, round_to_step, scale_for, stored_scale
from moe_hal._frameworks import FLOATS, Framework, Tensor

_INT8_MAX = 127.0


class Int8(WeightFormat):
    """A scale for each output channel."""

    name, bits = "int8", 8

    def _parts(self, recipe: Recipe) -> dict[str, Part]:
        return {"data": Part(("int8",)), "scale": Part(("float32",), inputs=None)}

    def _decode(self, fw: Framework, linear: Linear) -> Tensor:
        return fw.cast(linear.data, "float32") * channel_scales(fw, linear.scale, linear.layout)

    def _encode(self, fw: Framework, values: Tensor, layout: str, recipe: Recipe) -> dict[str, tuple[Tensor, str]]:
        scale = scale_for(fw, largest_magnitude(fw, values, 2 if layout == "out_in" else 1), _INT8_MAX)
        return {
            "data": (round_to_step(values / scale, 1.0), "int8"),
            "scale": (scale.reshape([values.shape[0], -1]), "float32"),
        }


class Int8Grouped(GroupedFormat):
    """A scale for each group of inputs."""

    name, bits, group_sizes = "int8_grouped", 8, (128, 64, 32)

    @property
    def quantization(self) -> str:
        return "int8"

    def _parts(self, recipe: Recipe) -> dict[str, Part]:
        return {"data": Part(("int8",)), "scale": Part(FLOATS, inputs=recipe.group_size)}

    def _decode(self, fw: Framework, linear: Linear) -> Tensor:
        return flat(as_groups(fw.cast(linear.data, "float32"), linear.group_size) * per_group(fw, linear.scale))

    def _encode(self, fw: Framework, values: Tensor, layout: str, recipe: Recipe) -> dict[str, tuple[Tensor, str]]:
        groups = as_groups(values, recipe.group_size)
        scale = stored_scale(fw, largest_magnitude(fw, groups), _INT8_MAX, recipe)
        data = fw.clip(round_to_step(groups / scale, 1.0), -_INT8_MAX, _INT8_MAX)
        return {"data": (flat(data), "int8"), "scale": (flat(scale), recipe.scale_dtype)}


FORMATS = (Int8(), Int8Grouped())
