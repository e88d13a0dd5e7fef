"""The array primitives that code written once for every framework may use."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

Tensor: TypeAlias = Any


class ArrayOps(ABC):
    """What frameworks spell differently. None of it waits for the device or modifies an input.

    They agree on the rest: `shape`, `reshape([...])`, slices with positive steps, arithmetic,
    comparisons, and `& | ~` on masks. Paddle sets four rules. Compute in fp32, since its CPU has almost no
    half arithmetic. Give both operands one dtype. Use `//` only on values that are not negative. Compare
    floats by order, since its `==` and `!=` take any two within 1e-8 as equal.
    """

    @abstractmethod
    def plain_arithmetic(self, like: Tensor) -> AbstractContextManager[object]:
        """A context in which ops run on `like`'s device, with no autocast and no warnings about NaN or overflow."""

    # Making and moving values, of any dtype

    @abstractmethod
    def arange(self, count: int, like: Tensor) -> Tensor:
        """int32, on `like`'s device."""

    @abstractmethod
    def full(self, shape: Sequence[int], value: float, dtype: str, like: Tensor) -> Tensor: ...

    @abstractmethod
    def concat(self, tensors: Sequence[Tensor], axis: int = 0) -> Tensor: ...

    @abstractmethod
    def transpose(self, tensor: Tensor) -> Tensor:
        """With the last two axes swapped."""

    @abstractmethod
    def take(self, tensor: Tensor, index: Tensor) -> Tensor:
        """`tensor[index]` along the first axis. `index` has any shape, and must be in range."""

    @abstractmethod
    def where(self, mask: Tensor, chosen: Tensor, otherwise: Tensor | float) -> Tensor:
        """Broadcasts, and has the dtype of `chosen`, which is not a quantised one."""

    # Arithmetic on fp32

    def abs(self, tensor: Tensor) -> Tensor:
        return abs(tensor)

    @abstractmethod
    def clip(self, tensor: Tensor, low: float | None, high: float | None) -> Tensor:
        """NaN stays NaN."""

    @abstractmethod
    def sum(self, tensor: Tensor, axis: int = -1) -> Tensor:
        """Keeps `axis`, with size 1."""

    @abstractmethod
    def max(self, tensor: Tensor, axis: int = -1) -> Tensor:
        """Keeps `axis`, with size 1. Whether NaN wins is up to the framework."""

    @abstractmethod
    def sigmoid(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def softmax(self, tensor: Tensor) -> Tensor:
        """Over the last axis."""

    @abstractmethod
    def softplus(self, tensor: Tensor) -> Tensor:
        """`log(1 + exp(tensor))`, accurate at both ends."""

    @abstractmethod
    def sqrt(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def erf(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
        """`a @ b` as fp32, for two matrices or two equally long stacks of them, of one float dtype.

        It accumulates in at least fp32, whatever the framework's TF32 setting. Call it under
        `plain_arithmetic`. On a CPU it upcasts half operands whole.
        """

    def matmul_keeps_float32(self, a: Tensor) -> bool:
        """Whether `matmul` returns its sums without rounding them to `a`'s dtype on the way."""
        return True

    # Ordering

    # Whether `argsort` on a GPU can make the host wait for it.
    argsort_may_wait = False

    @abstractmethod
    def cumsum(self, tensor: Tensor) -> Tensor:
        """Of int32, as int32, along the last axis."""

    @abstractmethod
    def can_sort(self, like: Tensor) -> bool:
        """Whether `argsort` works on `like`'s device."""

    @abstractmethod
    def argsort(self, tensor: Tensor) -> Tensor:
        """The stable, ascending int32 order of the last axis."""

    # What only some frameworks have

    def can_grouped_matmul(self, weights: Tensor) -> bool:
        """Whether `grouped_matmul` takes these weights."""
        return False

    def grouped_matmul(self, rows: Tensor, weights: Tensor, ends: Tensor, transpose_b: bool) -> Tensor:
        """Rows `ends[e - 1]:ends[e]` times `weights[e]`, in their dtype. Later rows are left unwritten."""
        raise NotImplementedError
