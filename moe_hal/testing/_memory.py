"""Hostile memory for kernels: strided views, and buffers that hold NaN wherever nothing should be read."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from moe_hal._frameworks import INDICES, Tensor, framework_of
from moe_hal._reference.accuracy import assert_same_bits, to_numpy
from moe_hal.testing._target import Target

Shape = tuple[int, ...]

_GUARD_ELEMENTS = 512


def poison(shape: Sequence[int], dtype: Any) -> Any:
    """NaN in every float format, and an index far out of range."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 0x7F if array.dtype.name in INDICES else 0xFF
    return array


@dataclass(frozen=True)
class View:
    """A way to lay a tensor out in a larger buffer. `cut` works on NumPy arrays and on tensors alike."""

    name: str
    buffer_shape: Callable[[Shape], Shape]
    cut: Callable[[Tensor, Shape], Tensor]


def _swap_last_axes(buffer: Tensor, shape: Shape) -> Tensor:
    axes = list(range(len(shape)))
    return getattr(buffer, "permute", buffer.transpose)(axes[:-2] + axes[-2:][::-1])


def _padded_shape(shape: Shape) -> Shape:
    return (*(size + 2 for size in shape[:-1]), shape[-1] + 32)


def _cut_padded(buffer: Tensor, shape: Shape) -> Tensor:
    return buffer[(*(slice(1, -1) for _ in shape[:-1]), slice(16, -16))]


def _offset_by(count: int, name: str) -> View:
    return View(name, lambda shape: (math.prod(shape) + 2 * count,), lambda b, shape: b[count:-count].reshape(shape))


PLAIN = View("contiguous", lambda shape: shape, lambda buffer, shape: buffer)
VIEWS = (
    _offset_by(1024, "contiguous between guard bands"),
    _offset_by(1, "misaligned"),
    View("padded rows", _padded_shape, _cut_padded),
    View("odd row stride", lambda shape: (*shape[:-1], shape[-1] + 1), lambda buffer, shape: buffer[..., :-1]),
    View("every other column", lambda shape: (*shape[:-1], 2 * shape[-1]), lambda buffer, shape: buffer[..., ::2]),
    View("transposed", lambda shape: shape[:-2] + shape[-2:][::-1], _swap_last_axes),
)


@dataclass(frozen=True)
class Placed:
    """An array on a target: `tensor` is a view of `buffer`, and `original` is what that buffer was given."""

    tensor: Tensor
    buffer: Tensor
    original: Any
    view: View

    def assert_unchanged(self, name: str) -> None:
        # Paddle downloads the whole buffer behind a view, so a view is packed first.
        assert_same_bits(
            framework_of(self.buffer).contiguous(self.buffer), self.original, f"{name} before and after the call"
        )

    def assert_surroundings_unchanged(self, name: str) -> None:
        now, shape = to_numpy(self.buffer).copy(), tuple(self.tensor.shape)
        self.view.cut(now, shape)[...] = self.view.cut(self.original, shape)
        assert_same_bits(now, self.original, f"the guard bands round {name} before and after the call")


def _upload(target: Target, array: Any) -> Tensor:
    # Cloned, so that the memory is the framework's own, with its alignment.
    return target.fw.clone(target.fw.from_numpy(array, target.device))


@functools.cache
def _has_views(target: Target) -> bool:
    """Whether a slice shares its tensor's memory. Under Paddle, a device without stride kernels copies."""
    buffer = _upload(target, np.zeros(2, np.float32))
    return target.fw.pointer(buffer[:1]) == target.fw.pointer(buffer)


def views_on(target: Target) -> tuple[View, ...]:
    """Where slices are copies, every view is the same plain tensor, and one stands for all."""
    return VIEWS if _has_views(target) else VIEWS[:1]


def place(target: Target, array: Any, view: View = PLAIN) -> Placed:
    view = view if _has_views(target) else PLAIN
    original = poison(view.buffer_shape(array.shape), array.dtype)
    view.cut(original, array.shape)[...] = array
    buffer = _upload(target, original)
    return Placed(view.cut(buffer, array.shape), buffer, original, view)


def place_far_apart(target: Target, array: Any) -> Placed:
    """The last entry of the first axis starts 2^31 elements after the first. The gaps are never touched."""
    size = array[0].size
    stride = math.ceil(2**31 / (len(array) - 1) / 64) * 64
    source = _upload(target, array)
    tensor = target.fw.empty((len(array), stride), array.dtype.name, source)[:, :size].reshape(array.shape)
    if target.fw.strides(tensor)[0] != stride:
        raise NotImplementedError(f"{target} has no strided views")
    target.fw.copy_into(tensor, source)
    return Placed(tensor, tensor, array, PLAIN)


@functools.cache
def _poison_blocks(target: Target) -> list[Tensor]:
    return [_upload(target, np.full(1 << power, -1, np.int32)) for power in range(7, 19, 2)]


def poison_allocator(target: Target) -> None:
    """Free blocks of many sizes that are full of NaN, so that the next allocations reuse them."""
    held = [target.fw.clone(block) for block in _poison_blocks(target) for _ in range(3)]
    held.clear()


@contextlib.contextmanager
def guarded_allocations(target: Target) -> Iterator[None]:
    """Make the adapter's `empty` hand out NaN, with a guard band behind it that must be intact at the end."""
    fw, plain_empty = target.fw, target.fw.empty
    bands: list[tuple[Tensor, Any]] = []
    active, has_views = True, _has_views(target)

    def empty(shape: Sequence[int], dtype: str, like: Tensor) -> Tensor:
        size = math.prod(shape)
        if not active or not size or dtype == "bool" or fw.device(like) != target.device:
            return plain_empty(shape, dtype, like)
        if not has_views:
            return _upload(target, poison(shape, dtype))
        filling = poison((size + _GUARD_ELEMENTS,), dtype)
        buffer = _upload(target, filling)
        bands.append((buffer[size:], filling[size:]))
        return buffer[:size].reshape(tuple(shape))

    vars(fw)["empty"] = empty
    try:
        yield
    finally:
        active = False  # a kernel may have kept the function
        del vars(fw)["empty"]
    for band, filling in bands:
        assert_same_bits(band, filling, "the bytes behind a result or scratch buffer before and after the call")
