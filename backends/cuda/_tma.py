"""Tensor maps, through which kernels from sm_90 on copy whole boxes of a tensor."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable

from moe_hal.backends._gpu import params
from moe_hal.backends._gpu.projection import Projection
from moe_hal.backends._gpu.runtime import Gpu
from moe_hal.backends._gpu.weights import Weights
from moe_hal.backends.cuda import _driver
from moe_hal.backends.cuda._driver import ffi

Sizes = tuple[int, int, int]

_MAP_BYTES = 128
_DTYPES = {1: 0, 2: 1}  # by item size: a copy needs to know no more
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # by the box's row, in bytes
_L2_PROMOTION_128 = 2  # 256 gains up to 5% for FP8 on an H100, but loses up to 10% on an H200

HEADER = params.Header("cuda/tma_params.h", f"struct TensorMap {{ char opaque[{_MAP_BYTES}]; }};", params.HEADER)


class _Workspace(threading.local):
    """Aligned memory for a map, per thread because cffi releases the GIL while the driver writes it."""

    def __init__(self) -> None:
        self.memory = ffi.new("char[]", 2 * _MAP_BYTES)
        padding = -_driver.address_of(self.memory) % _MAP_BYTES
        self.map = _driver.address_of(self.memory) + padding, ffi.buffer(self.memory + padding, _MAP_BYTES)


_workspace, _STEPS = _Workspace(), ffi.new("uint32_t[]", (1, 1, 1))
# A map holds nothing but its arguments, so it stays right for whatever next lives at the address.
_remember = functools.lru_cache(maxsize=256)


def _encode(gpu: Gpu, item: int, sizes: Sizes, strides: tuple[int, int], box: Sizes, address: int) -> bytes:
    """For a 3-D tensor. Axes run from the innermost, and the strides, of the outer two, are in bytes."""
    (target, written), encode = _workspace.map, _driver.library().cuTensorMapEncodeTiled
    dtype, swizzle = _DTYPES[item], _SWIZZLES[box[0] * item]
    status = _driver.in_context(
        gpu, encode, target, dtype, 3, address, sizes, strides, box, _STEPS, 0, swizzle, _L2_PROMOTION_128, 0
    )
    if status:
        _driver.check(status, f"describing a tensor of sizes {sizes} and strides {strides} in boxes of {box}")
    return written[:]


def rows_maps(gpu: Gpu, item: int, width: int) -> Callable[[int, int, int], bytes]:
    """Gives the map of some rows, in boxes of 16 of them by 128 bytes."""
    replace_address = _driver.library().cuTensorMapReplaceAddress

    @_remember
    def unplaced(count: int, row_bytes: int) -> bytes:
        return _encode(gpu, item, (width, count, 1), (row_bytes, row_bytes * count), (128 // item, 16, 1), 0)

    def at(address: int, count: int, row_bytes: int) -> bytes:
        """Scratch moves with each new token count, so a map is made once and then given each address."""
        target, written = _workspace.map
        written[:] = unplaced(count, row_bytes)
        if replace_address(target, address):  # it may fail in a thread that has no context yet
            _driver.check(_driver.in_context(gpu, replace_address, target, address), "moving a tensor map")
        return written[:]

    return at


def _weight_map(gpu: Gpu, projection: Projection, box_items: int, address: int) -> bytes:
    (experts, outputs, inputs), item = projection.sizes, projection.item_size
    strides = (projection.row_stride * item, projection.strides[0] * item)
    if projection.transposed:
        return _encode(gpu, item, (outputs, inputs, experts), strides, (64, box_items, 1), address)
    return _encode(gpu, item, (projection.row_bytes // item, outputs, experts), strides, (box_items, 64, 1), address)


def weight_maps(gpu: Gpu, projection: Projection, box_items: int) -> Callable[[Weights], tuple[bytes, bytes]]:
    """Gives the routed experts' map and the shared one's, in boxes of 64 outputs by `box_items` stored items."""

    @_remember
    def at(weights: Weights) -> tuple[bytes, bytes]:
        shared = _weight_map(gpu, projection.shared, box_items, weights.shared_address) if projection.shared else b""
        return _weight_map(gpu, projection, box_items, weights.address), shared

    return at
