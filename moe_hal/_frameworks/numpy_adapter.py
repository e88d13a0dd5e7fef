"""NumPy arrays, with ml_dtypes for bf16 and fp8."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (registers "bfloat16" and "float8_e4m3fn" with NumPy)
import numpy as np

from moe_hal._frameworks.base import CPU, Device, Framework, Tensor


class NumpyFramework(Framework):
    name = "numpy"
    version = np.__version__
    tensor_type = np.ndarray

    def signature(self, tensor: Tensor) -> Hashable:
        return tensor.shape, tensor.strides, tensor.dtype, self.pointer(tensor) & 15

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


ADAPTER = NumpyFramework()
