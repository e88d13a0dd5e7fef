"""Unsigned 4-bit weights about a zero point, two to a byte. Activations are left as they are."""

from __future__ import annotations

from moe_hal._formats.base import Linear, Part, Recipe
from moe_hal._formats.groups import GroupedFormat, as_groups, flat, pack_nibbles, per_group, unpack_nibbles
from moe_hal._formats.rounding import largest_magnitude, round_to_step, stored_scale
from moe_hal._frameworks import FLOATS, Framework, Tensor

_MIDDLE, _HIGHEST = 8.0, 15.0


class Int4(GroupedFormat):
    """`(nibble - zero) * scale`. Without zero points, each is 8."""

    name, bits, group_sizes = "int4", 4, (128, 64, 32, None)

    def _parts(self, recipe: Recipe) -> dict[str, Part]:
        return {
            "data": Part(("uint8",), inputs=2),
            "scale": Part(FLOATS, inputs=recipe.group_size),
            "zero": Part(("uint8",), inputs=recipe.group_size, optional=True),
        }

    def _input_step(self, linear: Linear) -> int:
        return 2 if linear.group_size == linear.inputs else super()._input_step(linear)

    def _decode(self, fw: Framework, linear: Linear) -> Tensor:
        nibbles = unpack_nibbles(fw, linear.data, fw.cast(fw.arange(16, linear.data), "float32"))
        zero = _MIDDLE if linear.zero is None else per_group(fw, linear.zero)
        return flat((as_groups(nibbles, linear.group_size) - zero) * per_group(fw, linear.scale))

    def _encode(self, fw: Framework, values: Tensor, layout: str, recipe: Recipe) -> dict[str, tuple[Tensor, str]]:
        groups, parts = as_groups(values, recipe.group_size), {}
        if recipe.zero_point:
            # The range takes in 0, so that the zero point is one of the codes.
            above, below = (largest_magnitude(fw, fw.clip(side, 0.0, None)) for side in (groups, 0.0 - groups))
            scale = stored_scale(fw, above + below, _HIGHEST, recipe)
            zero = fw.clip(round_to_step(below / scale, 1.0), 0.0, _HIGHEST)
            parts["zero"] = flat(fw.where(zero >= 0, zero, 0.0)), "uint8"
        else:
            # The largest value then lies half a step past the last code, so it is no further off than any other.
            scale, zero = stored_scale(fw, largest_magnitude(fw, groups), _HIGHEST / 2, recipe), _MIDDLE
        nibbles = fw.clip(round_to_step(groups / scale, 1.0) + zero, 0.0, _HIGHEST)
        return {"data": (pack_nibbles(fw, flat(nibbles)), "uint8"), "scale": (flat(scale), recipe.scale_dtype), **parts}


FORMATS = (Int4(),)
