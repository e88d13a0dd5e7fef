"""How framework tensors reach a kernel. Each choice is made once for a range of token counts."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence

from moe_hal.backends._gpu import params
from moe_hal.plugin import ITEM_SIZE, Framework, Tensor

MAX_SPAN_BYTES = 1 << 36  # a gather counts 16-byte vectors in 32 bits
ANY_COUNT = range(1, 1 << 62)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def overlap(*ranges: range) -> range:
    return range(max(one.start for one in ranges), min(one.stop for one in ranges))


def tier_among(limits: Sequence[int], count: int) -> tuple[int, range]:
    """How many of the rising `limits` lie below `count`, and all the counts with as many."""
    tier, ends = bisect.bisect_left(limits, count), [0, *limits, ANY_COUNT.stop - 1]
    return tier, range(ends[tier] + 1, ends[tier + 1] + 1)


def side_of(limit: int, count: int) -> range:
    """The counts that are on the same side of `limit` as `count`. The limit itself is on the lower one."""
    return tier_among([limit], count)[1]


def vector_width(item_size: int, width: int) -> int:
    """The elements that a thread can move at once, in aligned rows of `width`."""
    return 16 // item_size if width * item_size % 16 == 0 else 1


def unchanged(tensor: Tensor) -> Tensor:
    return tensor


def most_gathered_rows(fw: Framework, tensor: Tensor) -> int:
    """How many of a matrix's rows a GEMM can reach where they lie."""
    stride_bytes = max(fw.strides(tensor)[0], tensor.shape[1]) * ITEM_SIZE[fw.dtype(tensor)]
    return 1 if stride_bytes >> 32 else MAX_SPAN_BYTES // stride_bytes


class Rows:
    """A 2-D tensor that a kernel reads by rows. `of` gives the tensor itself if it can, and otherwise a copy.

    Keep what `of` returns until the kernel is enqueued: the allocator may hand a freed copy's memory out again.
    """

    def __init__(self, fw: Framework, tensor: Tensor, must_align: bool = False, gathered: bool = False) -> None:
        (count, width), (stride, step) = tensor.shape, fw.strides(tensor)
        self.dtype = fw.dtype(tensor)
        self.item_size = ITEM_SIZE[self.dtype]
        self.width, self.stride = int(width), int(stride if count > 1 else width)
        self.aligned = (fw.pointer(tensor) | self.stride_bytes) % 16 == 0
        self.of: Callable[[Tensor], Tensor] = unchanged
        too_sparse = gathered and self.stride > width and count > most_gathered_rows(fw, tensor)
        if step != 1 or self.stride < width or too_sparse or (must_align and not self.aligned):
            self.of, self.stride = fw.clone, self.width
            self.aligned = self.stride_bytes % 16 == 0

    @property
    def stride_bytes(self) -> int:
        return self.stride * self.item_size

    def vector(self, width: int) -> int:
        return vector_width(self.item_size, width) if self.aligned else 1


class Flat:
    """A small optional tensor that a kernel reads as one contiguous run. `of` is as for `Rows`."""

    def __init__(self, fw: Framework, tensor: Tensor | None, must_align: bool = False) -> None:
        dtype = "float32" if tensor is None else fw.dtype(tensor)
        self.item_size, self._float_dtype = ITEM_SIZE[dtype], params.FLOAT_DTYPES.get(dtype)
        fits = tensor is None or (fw.is_contiguous(tensor) and not (must_align and fw.pointer(tensor) % 16))
        self.of: Callable[[Tensor], Tensor] = unchanged if fits else fw.clone
        self.pointer: Callable[[Tensor], int] = (lambda _: 0) if tensor is None else fw.pointer

    def indices(self, address: int) -> bytes:
        return params.INDICES.pack(data=address, item_size=self.item_size)

    def floats(self, address: int) -> bytes:
        return params.FLOATS.pack(data=address, dtype=self._float_dtype)


def can_write(fw: Framework, out: Tensor | None) -> bool:
    """Whether a kernel can leave its result in `out`. Otherwise dispatch copies it there."""
    return out is not None and fw.is_contiguous(out) and fw.pointer(out) % 16 == 0


def lay_out(*sizes: int) -> list[int]:
    """The offsets of regions of these sizes in one allocation, and then its size."""
    offsets, end = [], 0
    for size in sizes:
        start = end + 255 & -256 if size else end
        offsets.append(start)
        end = start + size
    return [*offsets, end]
