"""What the formats with a scale per group of inputs share. Their matrices are [E,out,in]."""

from __future__ import annotations

from moe_hal._formats.base import WeightFormat
from moe_hal._frameworks import Framework, Tensor


class GroupedFormat(WeightFormat):
    layouts = ("out_in",)

    def _scale_dtype(self, fw: Framework, source: str) -> str:
        # A kernel that scales the weights in the activations' dtype then has no scale to round.
        return source


def as_groups(values: Tensor, size: int | None) -> Tensor:
    """[n,out,in] as [n,out,groups,size]."""
    count, outputs, inputs = values.shape
    return values.reshape([count, outputs, -1, size or inputs])


def flat(groups: Tensor) -> Tensor:
    """Undoes `as_groups`, and makes scales [n,out,groups,1] the shape that is stored."""
    return groups.reshape([groups.shape[0], groups.shape[1], -1])


def per_group(fw: Framework, part: Tensor) -> Tensor:
    """A stored part [n,out,groups] as fp32, shaped to meet the groups."""
    return as_groups(fw.cast(part, "float32"), 1)


def pack_nibbles(fw: Framework, codes: Tensor) -> Tensor:
    """Numbers from 0 to 15 [n,out,in] as bytes [n,out,in / 2], still in fp32. The even input is the low nibble."""
    pairs = fw.where(codes >= 0, codes, 0.0).reshape([-1, 2])  # NaN shows in the scale
    return (pairs[:, 0] + pairs[:, 1] * 16.0).reshape([codes.shape[0], codes.shape[1], -1])


def unpack_nibbles(fw: Framework, data: Tensor, values: Tensor) -> Tensor:
    """Bytes [n,out,in / 2] as fp32 [n,out,in], where `values` are what the 16 codes stand for."""
    ones = fw.full([16, 16, 1], 1.0, "float32", values)
    pairs = fw.concat([ones * values.reshape([1, 16, 1]), ones * values.reshape([16, 1, 1])], 2).reshape([256, 2])
    return flat(fw.take(pairs, fw.cast(data, "int32")))
