"""NumPy arrays, with ml_dtypes for bf16 and fp8."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import ml_dtypes  # noqa: F401  (registers "bfloat16" and "float8_e4m3fn" with NumPy)
import numpy as np

from moe_hal._frameworks.base import CPU, Device, Framework, Tensor


class NumpyFramework(Framework):
    name = "numpy"
    version = np.__version__
    tensor_type = np.ndarray
    _rounds_by_position = False

    def signature(self, tensor: Tensor) -> tuple[object, ...]:
        return type(tensor), tensor.shape, tensor.strides, tensor.dtype, self.pointer(tensor) & 15

    def split_signature(self, tensor: Tensor) -> tuple[int, tuple[object, ...]]:
        shape = tensor.shape
        return shape[0], (type(tensor), shape[1:], tensor.strides, tensor.dtype, self.pointer(tensor) & 15)

    def dtype(self, tensor: Tensor) -> str:
        # A byte-swapped array has the name of the native dtype, which would hide it from the checks.
        return str(tensor.dtype.name if tensor.dtype.isnative else tensor.dtype.str)

    def device(self, tensor: Tensor) -> Device:
        return CPU

    def strides(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(stride // tensor.itemsize for stride in tensor.strides)

    def pointer(self, tensor: Tensor) -> int:
        return int(tensor.ctypes.data)

    def is_contiguous(self, tensor: Tensor) -> bool:
        return bool(tensor.flags.c_contiguous)

    def needs_grad(self, tensor: Tensor) -> bool:
        return False

    def accelerators(self) -> list[Device]:
        return []

    def stream(self, device: Device) -> int:
        return 0

    def synchronize(self, device: Device) -> None:
        pass

    def empty(self, shape: Sequence[int], dtype: str, like: Tensor) -> Tensor:
        return np.empty(shape, dtype)

    def zeros(self, shape: Sequence[int], dtype: str, like: Tensor) -> Tensor:
        return np.zeros(shape, dtype)

    def contiguous(self, tensor: Tensor) -> Tensor:
        return np.ascontiguousarray(tensor)

    def clone(self, tensor: Tensor) -> Tensor:
        return np.array(tensor, order="C")

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.astype(dtype, copy=False)

    def copy_into(self, target: Tensor, source: Tensor) -> None:
        target[...] = source

    def detach(self, tensor: Tensor) -> Tensor:
        return tensor

    def from_numpy(self, array: Any, device: Device = CPU) -> Tensor:
        if device != CPU:
            raise ValueError(f"device is {device}; NumPy has only the CPU")
        return array

    def to_numpy(self, tensor: Tensor) -> Any:
        return tensor

    def plain_arithmetic(self, like: Tensor) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")

    def arange(self, count: int, like: Tensor) -> Tensor:
        return np.arange(count, dtype=np.int32)

    def full(self, shape: Sequence[int], value: float, dtype: str, like: Tensor) -> Tensor:
        return np.full(shape, value, dtype)

    def concat(self, tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
        return np.concatenate(tensors, axis)

    def transpose(self, tensor: Tensor) -> Tensor:
        return tensor.swapaxes(-1, -2)

    def take(self, tensor: Tensor, index: Tensor) -> Tensor:
        return tensor[index]

    def where(self, mask: Tensor, chosen: Tensor, otherwise: Tensor | float) -> Tensor:
        return np.where(mask, chosen, np.asarray(otherwise, chosen.dtype))

    def clip(self, tensor: Tensor, low: float | None, high: float | None) -> Tensor:
        return np.clip(
            tensor, np.float32(-np.inf if low is None else low), np.float32(np.inf if high is None else high)
        )

    def sum(self, tensor: Tensor, axis: int = -1) -> Tensor:
        return tensor.sum(axis, keepdims=True)

    def max(self, tensor: Tensor, axis: int = -1) -> Tensor:
        return tensor.max(axis, keepdims=True)

    def sigmoid(self, tensor: Tensor) -> Tensor:
        return 1 / (1 + np.exp(-tensor))

    def softmax(self, tensor: Tensor) -> Tensor:
        # NumPy sums pairwise, and so accurately, only along a contiguous axis.
        powers = np.exp(tensor - self.max(tensor), order="C")
        return powers / self.sum(powers)

    def softplus(self, tensor: Tensor) -> Tensor:
        return np.logaddexp(np.float32(0), tensor)

    def sqrt(self, tensor: Tensor) -> Tensor:
        return np.sqrt(tensor)

    def erf(self, tensor: Tensor) -> Tensor:
        # NumPy has none. This is formula 7.1.26 of Abramowitz and Stegun, within 1.5e-7.
        x = np.abs(tensor, dtype=np.float64)
        series = np.polyval(
            (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0), 1 / (1 + 0.3275911 * x)
        )
        return np.copysign(1 - series * np.exp(-x * x), tensor).astype(np.float32)

    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
        a, b = self.cast(a, "float32"), self.cast(b, "float32")
        return a @ (self.transpose(b) if transpose_b else b)

    def cumsum(self, tensor: Tensor) -> Tensor:
        return tensor.cumsum(-1, dtype=np.int32)

    def can_sort(self, like: Tensor) -> bool:
        return True

    def argsort(self, tensor: Tensor) -> Tensor:
        return tensor.argsort(-1, kind="stable").astype(np.int32)


ADAPTER = NumpyFramework()
