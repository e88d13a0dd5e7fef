"""e2m1 weights, two to a byte, with 8-bit scales. Activations are left as they are.

Few devices have these dtypes, so codes are looked up in tables. The tables are computed on the device, because a
copy from the host would wait for it.
"""

from __future__ import annotations

import math

from moe_hal._formats.base import Linear, Part, Recipe
from moe_hal._formats.groups import GroupedFormat, as_groups, flat, pack_nibbles, per_group, unpack_nibbles
from moe_hal._formats.rounding import E4M3_MAX, largest_magnitude, round_to_e4m3, round_to_step, scale_for
from moe_hal._frameworks import Framework, Tensor

_E4M3 = "float8_e4m3fn"
_E2M1_MAX = 6.0
_NAN_CODE = 255


def _powers_of_two(fw: Framework, count: int, like: Tensor) -> Tensor:
    """2^0 to 2^(count - 1), exactly."""
    powers = fw.full([1], 1.0, "float32", like)
    while powers.shape[0] < count:
        powers = fw.concat([powers, powers * 2.0 ** powers.shape[0]])
    return powers[:count]


def _magnitudes(fw: Framework, exponent_bits: int, mantissa_bits: int, like: Tensor) -> Tensor:
    """What the codes of a small float stand for while their sign bit is clear."""
    steps, least = 1 << mantissa_bits, 2.0 ** (2 - (1 << exponent_bits - 1) - mantissa_bits)
    subnormal = fw.cast(fw.arange(steps, like), "float32")
    normal = _powers_of_two(fw, (1 << exponent_bits) - 1, like).reshape([-1, 1]) * (subnormal + steps).reshape([1, -1])
    return fw.concat([subnormal, normal.reshape([-1])]) * least


def _e4m3_values(fw: Framework, like: Tensor) -> Tensor:
    positive = fw.concat([_magnitudes(fw, 4, 3, like)[:-1], fw.full([1], math.nan, "float32", like)])
    return fw.concat([positive, positive * -1.0])


def _e8m0_values(fw: Framework, like: Tensor) -> Tensor:
    powers = _powers_of_two(fw, 128, like)
    return fw.concat([powers * 2.0**-64 * 2.0**-63, powers[1:], fw.full([1], math.nan, "float32", like)])


def _codes_of(fw: Framework, scales: Tensor, ascending: Tensor) -> Tensor:
    """The place of each positive scale among 2^n `ascending` values, as fp32, by bisection."""
    codes, step = fw.zeros(scales.shape, "int32", scales), ascending.shape[0] // 2
    while step:
        codes = fw.where(fw.take(ascending, codes + step) <= scales, codes + step, codes)
        step //= 2
    return fw.where(scales > 0, fw.cast(codes, "float32"), float(_NAN_CODE))


def _to_e2m1(fw: Framework, groups: Tensor) -> Tensor:
    """The packed codes of the nearest e2m1 numbers: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, then their negatives."""
    size = fw.clip(fw.abs(groups), None, _E2M1_MAX)
    larger = fw.where(size < 4, round_to_step(size, 1.0) + 2.0, round_to_step(size, 2.0) * 0.5 + 4.0)
    codes = fw.where(size < 2, round_to_step(size, 0.5) * 2.0, larger)
    return pack_nibbles(fw, flat(fw.where(groups < 0, codes + 8.0, codes)))


def _from_e2m1(fw: Framework, linear: Linear) -> Tensor:
    positive = _magnitudes(fw, 2, 1, linear.data)
    return as_groups(unpack_nibbles(fw, linear.data, fw.concat([positive, positive * -1.0])), linear.group_size)


class Mxfp4(GroupedFormat):
    """`e2m1 * 2^(byte - 127)`, with a byte for each 32 inputs."""

    name, bits, group_sizes = "mxfp4", 4, (32,)

    def _parts(self, recipe: Recipe) -> dict[str, Part]:
        return {"data": Part(("uint8",), inputs=2), "scale": Part(("uint8",), inputs=32)}

    def _scale_dtype(self, fw: Framework, source: str) -> str:
        return "uint8"

    def _decode(self, fw: Framework, linear: Linear) -> Tensor:
        scale = fw.take(_e8m0_values(fw, linear.data), fw.cast(linear.scale, "int32"))
        return flat(_from_e2m1(fw, linear) * per_group(fw, scale))

    def _encode(self, fw: Framework, values: Tensor, layout: str, recipe: Recipe) -> dict[str, tuple[Tensor, str]]:
        groups = as_groups(values, 32)
        # Up to 7, a value is nearer to 6 than to the 8 that the next scale would offer.
        scale = scale_for(fw, largest_magnitude(fw, groups), _E2M1_MAX + 1, power_of_two=True)
        codes = _codes_of(fw, flat(scale), _e8m0_values(fw, values))
        return {"data": (_to_e2m1(fw, groups / scale), "uint8"), "scale": (codes, "uint8")}


class Nvfp4(GroupedFormat):
    """`e2m1 * scale * global_scale`, with an e4m3 scale for each 16 inputs."""

    name, bits, group_sizes = "nvfp4", 4, (16,)

    def _parts(self, recipe: Recipe) -> dict[str, Part]:
        return {
            "data": Part(("uint8",), inputs=2),
            "scale": Part((_E4M3, "uint8"), inputs=16),
            "global_scale": Part(("float32",), 1 if recipe.global_per_output else None, None),
        }

    def _scale_dtype(self, fw: Framework, source: str) -> str:
        return _E4M3 if fw.has_dtype(_E4M3) else "uint8"

    def _decode(self, fw: Framework, linear: Linear) -> Tensor:
        scale: Tensor = linear.scale
        if fw.dtype(scale) == "uint8":
            scale = fw.take(_e4m3_values(fw, scale), fw.cast(scale, "int32"))
        overall: Tensor = linear.global_scale
        return flat(_from_e2m1(fw, linear) * per_group(fw, scale)) * overall.reshape([linear.experts, -1, 1])

    def _encode(self, fw: Framework, values: Tensor, layout: str, recipe: Recipe) -> dict[str, tuple[Tensor, str]]:
        groups, count = as_groups(values, 16), values.shape[0]
        maxima = flat(largest_magnitude(fw, groups))
        overall = largest_magnitude(fw, maxima)
        overall = scale_for(
            fw, overall if recipe.global_per_output else largest_magnitude(fw, overall, 1), E4M3_MAX * _E2M1_MAX
        )
        # No scale is 0, which would divide. 2^-9 is the least e4m3 number above it.
        scale = round_to_e4m3(fw, fw.clip(maxima / (overall * _E2M1_MAX), 2.0**-9, E4M3_MAX))
        is_bits = recipe.scale_dtype == "uint8"
        return {
            "data": (_to_e2m1(fw, groups / as_groups(scale * overall, 1)), "uint8"),
            "scale": (_codes_of(fw, scale, _e4m3_values(fw, values)[:128]), "uint8") if is_bits else (scale, _E4M3),
            "global_scale": (overall.reshape([count, -1] if recipe.global_per_output else [count]), "float32"),
        }


FORMATS = (Mxfp4(), Nvfp4())
