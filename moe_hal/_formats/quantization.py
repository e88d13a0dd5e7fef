"""The arithmetic of the "fp8_block" and "int8" formats, in fp32 ops that every platform has."""

from __future__ import annotations

from moe_hal._formats.checks import FP8_BLOCK
from moe_hal._frameworks import Framework, Tensor
from moe_hal._frameworks.chunking import chunks, scratch_values

FP8_MAX = 448.0
INT8_MAX = 127.0
# Keeps the scale of an all-zero or nearly dormant block finite and invertible.
LEAST_MAXIMUM = 1e-10


def _next_power_of_two(fw: Framework, values: Tensor) -> Tensor:
    """The least power of two that is not below each positive value. Exact, unlike a logarithm."""
    # Adding v to 2^24 v moves it by one unit in the last place, which is that power. If v is
    # a power of two already, the sum is a tie and does not move.
    small = values * 2.0**-24
    step = ((values + small) - values) * 2.0**24
    return fw.where(step > 0, step, values)


def _round_to_step(values: Tensor, step: Tensor | float) -> Tensor:
    """To the nearest multiple of a power of two, ties to even: a large addend pushes the lower bits out."""
    addend = step * (1.5 * 2**23)
    return (values + addend) - addend


def round_to_e4m3(fw: Framework, values: Tensor) -> Tensor:
    """The nearest e4m3 numbers to values within its range, still in fp32. NaN stays NaN."""
    # Each binade has 8 steps, and the subnormals share those of the lowest.
    return _round_to_step(values, _next_power_of_two(fw, fw.clip(fw.abs(values), 2.0**-5, None)) * 2.0**-4)


def _scale_for(fw: Framework, maximum: Tensor, largest: float, power_of_two: bool) -> Tensor:
    # Frameworks turn division by a Python number into a product with its rounded reciprocal.
    scale = fw.clip(maximum, LEAST_MAXIMUM, None) / fw.full([1], largest, "float32", maximum)
    return _next_power_of_two(fw, scale) if power_of_two else scale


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
    scale = _scale_for(fw, fw.max(fw.abs(groups)), FP8_MAX, power_of_two)
    return (round_to_e4m3(fw, groups / scale) * scale).reshape([count, -1])[:, :width]


def decode(fw: Framework, stored: Tensor, scale: Tensor, layout: str) -> Tensor:
    """Quantised matrices [n,rows,columns] in fp32, all at once."""
    values = fw.cast(stored, "float32")
    if fw.dtype(stored) == "int8":
        return values * scale.reshape([scale.shape[0], -1, 1] if layout == "out_in" else [scale.shape[0], 1, -1])
    return _from_blocks(_as_blocks(fw, values) * scale.reshape([-1, 1, scale.shape[2], 1]), stored)


def _largest_magnitude(fw: Framework, values: Tensor, axis: int) -> Tensor:
    # The sum is NaN if a value is not finite. That must show in the scale, as casts would hide it.
    return fw.max(fw.abs(values), axis) + fw.sum(values * 0.0, axis)


def _encode(fw: Framework, values: Tensor, dtype: str, layout: str, power_of_two: bool) -> tuple[Tensor, Tensor]:
    count = values.shape[0]
    if dtype == "int8":
        scale = _scale_for(fw, _largest_magnitude(fw, values, 2 if layout == "out_in" else 1), INT8_MAX, False)
        return fw.cast(_round_to_step(values / scale, 1.0), dtype), scale.reshape([count, -1])
    blocks = _as_blocks(fw, values)
    scale = _scale_for(fw, _largest_magnitude(fw, _largest_magnitude(fw, blocks, 3), 1), FP8_MAX, power_of_two)
    # Rounded here, so that the result does not depend on how a device's cast rounds.
    stored = fw.cast(_from_blocks(round_to_e4m3(fw, blocks / scale), values), dtype)
    return stored, scale.reshape([count, -1, scale.shape[2]])


def values_per_matrix(matrices: Tensor) -> int:
    """The size of one matrix of the stack, once padded to whole blocks."""
    _, rows, columns = matrices.shape
    return int((rows + -rows % FP8_BLOCK) * (columns + -columns % FP8_BLOCK))


def quantize(fw: Framework, matrices: Tensor, dtype: str, layout: str, power_of_two: bool) -> tuple[Tensor, Tensor]:
    """A stack of float matrices as `dtype` values and their scales, a few experts at a time."""
    matrices = fw.detach(matrices)
    stored, scales = fw.empty(matrices.shape, dtype, matrices), []
    with fw.plain_arithmetic(matrices):
        for part in chunks(matrices.shape[0], values_per_matrix(matrices), scratch_values(fw, matrices)):
            values, scale = _encode(fw, fw.cast(matrices[part], "float32"), dtype, layout, power_of_two)
            fw.set_rows(stored, part.start, values)
            scales.append(scale)
        return stored, fw.contiguous(fw.concat(scales))


def dequantize(fw: Framework, stored: Tensor, scale: Tensor | None, layout: str, dtype: str) -> Tensor:
    """A stack of matrices as `dtype`, a few experts at a time. Without `scale` it only casts."""
    stored = fw.detach(stored)
    result = fw.empty(stored.shape, dtype, stored)
    with fw.plain_arithmetic(stored):
        for part in chunks(stored.shape[0], values_per_matrix(stored), scratch_values(fw, stored)):
            values = fw.get_rows(stored, part)
            if scale is not None:
                values = decode(fw, values, fw.detach(scale)[part], layout)
            fw.set_rows(result, part.start, fw.cast(values, dtype))
    return result
