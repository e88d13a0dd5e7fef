"""e4m3 weights. A GEMM on them rounds its input to e4m3 too."""

from __future__ import annotations

from moe_hal._formats.base import Linear, Part, Recipe, WeightFormat
from moe_hal._formats.rounding import (
    E4M3_MAX,
    channel_scales,
    largest_magnitude,
    round_to_e4m3,
    scale_for,
    stored_scale,
)
from moe_hal._frameworks import FLOATS, Framework, Tensor

FP8_BLOCK = 128
_E4M3 = "float8_e4m3fn"


def _pad_to_blocks(fw: Framework, values: Tensor, axis: int) -> Tensor:
    shape = list(values.shape)
    shape[axis] = -shape[axis] % FP8_BLOCK
    return fw.concat([values, fw.zeros(shape, "float32", values)], axis) if shape[axis] else values


def _as_blocks(fw: Framework, matrices: Tensor) -> Tensor:
    """fp32 [n,rows,columns] as [n * row blocks, 128, column blocks, 128], padded with zeros."""
    padded = _pad_to_blocks(fw, _pad_to_blocks(fw, matrices, 1), 2)
    return padded.reshape([-1, FP8_BLOCK, padded.shape[2] // FP8_BLOCK, FP8_BLOCK])


def _from_blocks(blocks: Tensor, like: Tensor) -> Tensor:
    count, rows, columns = like.shape
    return blocks.reshape([count, -1, blocks.shape[2] * FP8_BLOCK])[:, :rows, :columns]


def round_rows_to_fp8(fw: Framework, rows: Tensor, power_of_two: bool) -> Tensor:
    """The fp32 values that `rows` [R,in] stand for once quantised per row and per 128 values."""
    count, width = rows.shape
    groups = _pad_to_blocks(fw, fw.cast(rows, "float32"), 1).reshape([count, -1, FP8_BLOCK])
    scale = scale_for(fw, fw.max(fw.abs(groups)), E4M3_MAX, power_of_two)
    return (round_to_e4m3(fw, groups / scale) * scale).reshape([count, -1])[:, :width]


class Fp8Block(WeightFormat):
    """A scale for each 128x128 block."""

    name, bits, fp8_activations = "fp8_block", 8, True

    def _parts(self, recipe: Recipe) -> dict[str, Part]:
        return {"data": Part((_E4M3,)), "scale": Part(("float32",), FP8_BLOCK, FP8_BLOCK)}

    def _decode(self, fw: Framework, linear: Linear) -> Tensor:
        scale: Tensor = linear.scale
        blocks = _as_blocks(fw, fw.cast(linear.data, "float32"))
        return _from_blocks(blocks * scale.reshape([-1, 1, scale.shape[2], 1]), linear.data)

    def _encode(self, fw: Framework, values: Tensor, layout: str, recipe: Recipe) -> dict[str, tuple[Tensor, str]]:
        blocks = _as_blocks(fw, values)
        maximum = largest_magnitude(fw, largest_magnitude(fw, blocks, 3), 1)
        scale = scale_for(fw, maximum, E4M3_MAX, recipe.power_of_two_scales)
        return {
            "data": (_from_blocks(round_to_e4m3(fw, blocks / scale), values), _E4M3),
            "scale": (scale.reshape([values.shape[0], -1, scale.shape[2]]), "float32"),
        }


class Fp8Channel(WeightFormat):
    """A scale for each output channel."""

    name, bits, fp8_activations = "fp8_channel", 8, True

    def _parts(self, recipe: Recipe) -> dict[str, Part]:
        return {"data": Part((_E4M3,)), "scale": Part(FLOATS, inputs=None)}

    def _decode(self, fw: Framework, linear: Linear) -> Tensor:
        return fw.cast(linear.data, "float32") * channel_scales(fw, linear.scale, linear.layout)

    def _maxima(self, fw: Framework, values: Tensor, layout: str) -> Tensor:
        """The largest magnitude under each scale, in the scales' shape."""
        return largest_magnitude(fw, values, 2 if layout == "out_in" else 1).reshape([values.shape[0], -1])

    def _encode(self, fw: Framework, values: Tensor, layout: str, recipe: Recipe) -> dict[str, tuple[Tensor, str]]:
        scale = stored_scale(fw, self._maxima(fw, values, layout), E4M3_MAX, recipe)
        scaled = fw.clip(values / channel_scales(fw, scale, layout), -E4M3_MAX, E4M3_MAX)
        return {"data": (round_to_e4m3(fw, scaled), _E4M3), "scale": (scale, recipe.scale_dtype)}


class Fp8Tensor(Fp8Channel):
    """A scale for each matrix."""

    name = "fp8_tensor"

    def _parts(self, recipe: Recipe) -> dict[str, Part]:
        return {"data": Part((_E4M3,)), "scale": Part(FLOATS, None, None)}

    def _maxima(self, fw: Framework, values: Tensor, layout: str) -> Tensor:
        return largest_magnitude(fw, super()._maxima(fw, values, layout)).reshape([-1])


FORMATS = (Fp8Block(), Fp8Channel(), Fp8Tensor())
