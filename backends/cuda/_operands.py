"""How framework tensors reach a kernel. Each choice is made once per call signature."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moe_hal.backends.cuda import _driver
from moe_hal.backends.cuda._driver import Gpu
from moe_hal.plugin import ITEM_SIZE, Call, Framework, Kernel, KernelUnavailable, Runner, Tensor, lead_tensor

MAX_SPAN_BYTES = 1 << 36  # a gather counts 16-byte vectors in 32 bits
FLOAT_KINDS = {"float32": 0, "bfloat16": 1, "float16": 2, "float64": 3}  # Floats::Kind


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def gpu_of(call: Call) -> Gpu:
    return _driver.gpu_numbered(call.fw.device(lead_tensor(call)).ordinal)


def cuda_kernel(
    op: str,
    name: str,
    prepare: Callable[[Any], Runner],
    objection: Callable[[Any, Gpu], str | None] = lambda call, gpu: None,
) -> Kernel:
    def full_objection(call: Call) -> str | None:
        try:
            gpu = gpu_of(call)
        except KernelUnavailable:
            return None  # `prepare` meets it again, and there it becomes the warning that says what to install
        return f"the GPU is sm_{gpu.capability}, older than sm_80" if gpu.capability < 80 else objection(call, gpu)

    return Kernel(op, name, objection=full_objection, prepare=prepare, frameworks=("paddle", "torch"))


def vector_width(item_size: int, width: int) -> int:
    """The elements that a thread can move at once, in aligned rows of `width`."""
    return 16 // item_size if width * item_size % 16 == 0 else 1


def unchanged(tensor: Tensor) -> Tensor:
    return tensor


class Rows:
    """A 2-D tensor that a kernel reads by rows. `of` gives the tensor itself if it can, and otherwise a copy.

    Keep what `of` returns until the kernel is enqueued: the allocator may hand a freed copy's memory out again.
    """

    def __init__(self, fw: Framework, tensor: Tensor, must_align: bool = False) -> None:
        (count, width), (stride, step) = tensor.shape, fw.strides(tensor)
        self.dtype = fw.dtype(tensor)
        self.item_size = ITEM_SIZE[self.dtype]
        self.width, self.stride = int(width), int(stride if count > 1 else width)
        self.aligned = (fw.pointer(tensor) | self.stride_bytes) % 16 == 0
        self.of: Callable[[Tensor], Tensor] = unchanged
        too_sparse = self.stride > width and (self.stride_bytes >> 32 or count * self.stride_bytes > MAX_SPAN_BYTES)
        if step != 1 or self.stride < width or too_sparse or (must_align and not self.aligned):
            self.of, self.stride = fw.clone, self.width
            self.aligned = self.stride_bytes % 16 == 0

    @property
    def stride_bytes(self) -> int:
        return self.stride * self.item_size

    def vector(self, width: int) -> int:
        return vector_width(self.item_size, width) if self.aligned else 1


class Packed:
    """A small optional tensor that a kernel reads flat: `Indices` or `Floats`, whose second field is `tag`."""

    def __init__(self, fw: Framework, tensor: Tensor | None) -> None:
        dtype = "float32" if tensor is None else fw.dtype(tensor)
        self.item_size = ITEM_SIZE[dtype]
        self.tag = FLOAT_KINDS.get(dtype, self.item_size)
        self.of: Callable[[Tensor], Tensor] = unchanged if tensor is None or fw.is_contiguous(tensor) else fw.clone
        self.pointer: Callable[[Tensor], int] = (lambda _: 0) if tensor is None else fw.pointer


class Scratch:
    """Lays out the regions of one allocation, so that a call asks the framework for memory once."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> int:
        """Returns the region's offset."""
        offset = ceil_div(self.size, 256) * 256
        self.size = offset + size
        return offset
