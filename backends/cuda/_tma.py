"""Tensor maps, through which kernels from sm_90 on copy whole boxes of a tensor."""

from __future__ import annotations

import functools
from typing import NamedTuple

from moe_hal.backends._gpu import params
from moe_hal.backends._gpu.projection import Projection
from moe_hal.backends._gpu.runtime import Gpu
from moe_hal.backends._gpu.weights import Weights
from moe_hal.backends.cuda import _driver
from moe_hal.backends.cuda._driver import ffi

_MAP_BYTES = 128
_DTYPES = {1: 0, 2: 1}  # by item size: a copy needs to know no more
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # by the box's row, in bytes
_L2_PROMOTION_128 = 2  # 256 gains up to 5% for FP8 on an H100, but loses up to 10% on an H200

HEADER = params.Header("cuda/tma_params.h", f"struct TensorMap {{ char opaque[{_MAP_BYTES}]; }};", params.HEADER)


class TensorLayout(NamedTuple):
    """A 3-D tensor as TMA reads it. Axes run from the innermost, and strides, of the outer two, are in bytes."""

    item_size: int
    sizes: tuple[int, int, int]
    strides: tuple[int, int]
    box: tuple[int, int, int]


def _weight_layout(projection: Projection, box_items: int) -> TensorLayout:
    """In boxes of 64 outputs by `box_items` stored items."""
    (experts, outputs, inputs), item = projection.sizes, projection.item_size
    strides = (projection.row_stride * item, projection.strides[0] * item)
    if projection.transposed:
        return TensorLayout(item, (outputs, inputs, experts), strides, (64, box_items, 1))
    return TensorLayout(item, (projection.row_bytes // item, outputs, experts), strides, (box_items, 64, 1))


def encode(gpu: Gpu, layout: TensorLayout, address: int) -> bytes:
    item, sizes, strides, box = layout
    memory = ffi.new("char[256]")
    start = _driver.address_of(memory)
    padding = -start % _MAP_BYTES
    status = _driver.in_context(
        gpu,
        _driver.library().cuTensorMapEncodeTiled,
        *(start + padding, _DTYPES[item], 3, address, sizes, strides, box, (1, 1, 1)),
        *(0, _SWIZZLES[box[0] * item], _L2_PROMOTION_128, 0),
    )
    if status:
        _driver.check(status, f"describing {layout}")
    return ffi.buffer(memory)[padding : padding + _MAP_BYTES]


# A map holds nothing but its arguments, so it stays right for whatever next lives at the address.
_weight_map = functools.lru_cache(maxsize=4096)(encode)


class WeightMaps:
    def __init__(self, gpu: Gpu, projection: Projection, box_items: int) -> None:
        self.gpu, self.routed = gpu, _weight_layout(projection, box_items)
        self.shared = projection.shared and _weight_layout(projection.shared, box_items)

    def at(self, weights: Weights) -> tuple[bytes, bytes]:
        """The routed experts' map, and the shared one's."""
        shared = _weight_map(self.gpu, self.shared, weights.shared_address) if self.shared else b""
        return _weight_map(self.gpu, self.routed, weights.address), shared
