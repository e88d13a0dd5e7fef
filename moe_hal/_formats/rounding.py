"""The arithmetic that formats share, in fp32 ops that every platform has.

Values are rounded here and then cast, so that a result does not depend on how a device's cast rounds.
"""

from __future__ import annotations

from moe_hal._formats.base import Recipe
from moe_hal._frameworks import Framework, Tensor

E4M3_MAX = 448.0
# Keeps the scale of an all-zero or nearly dormant block finite and invertible.
LEAST_MAXIMUM = 1e-10
_LEAST_FLOAT16 = 2.0**-24


def next_power_of_two(fw: Framework, values: Tensor) -> Tensor:
    """The least power of two that is not below each positive value. Exact, unlike a logarithm."""
    # Adding v to 2^24 v moves it by one unit in the last place, which is that power. If v is
    # a power of two already, the sum is a tie and does not move.
    small = values * 2.0**-24
    step = ((values + small) - values) * 2.0**24
    return fw.where(step > 0, step, values)


def round_to_step(values: Tensor, step: Tensor | float) -> Tensor:
    """To the nearest multiple of a power of two, ties to even: a large addend pushes the lower bits out."""
    addend = step * (1.5 * 2**23)
    return (values + addend) - addend


def round_to_e4m3(fw: Framework, values: Tensor) -> Tensor:
    """The nearest e4m3 numbers to values within its range, still in fp32. NaN stays NaN."""
    # Each binade has 8 steps, and the subnormals share those of the lowest.
    return round_to_step(values, next_power_of_two(fw, fw.clip(fw.abs(values), 2.0**-5, None)) * 2.0**-4)


def largest_magnitude(fw: Framework, values: Tensor, axis: int = -1) -> Tensor:
    # The sum is NaN if a value is not finite. That must show in the scale, as casts would hide it.
    return fw.max(fw.abs(values), axis) + fw.sum(values * 0.0, axis)


def scale_for(fw: Framework, maximum: Tensor, largest: float, power_of_two: bool = False) -> Tensor:
    """The scale that takes `largest` to `maximum`."""
    # Frameworks turn division by a Python number into a product with its rounded reciprocal.
    scale = fw.clip(maximum, LEAST_MAXIMUM, None) / fw.full([1], largest, "float32", maximum)
    return next_power_of_two(fw, scale) if power_of_two else scale


def stored_scale(fw: Framework, maximum: Tensor, largest: float, recipe: Recipe) -> Tensor:
    """`scale_for`, rounded as it will be stored, so that the values are chosen for the scale that they get."""
    scale = scale_for(fw, maximum, largest, recipe.power_of_two_scales)
    if recipe.scale_dtype == "float16":
        scale = fw.clip(scale, _LEAST_FLOAT16, None)
    return fw.cast(fw.cast(scale, recipe.scale_dtype), "float32")


def channel_scales(fw: Framework, scale: Tensor, layout: str) -> Tensor:
    """Scales [E,out] or [E] as fp32, shaped to multiply the matrices."""
    count = scale.shape[0]
    return fw.cast(scale, "float32").reshape([count, -1, 1] if layout == "out_in" else [count, 1, -1])
