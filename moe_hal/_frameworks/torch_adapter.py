"""PyTorch tensors."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (registers "bfloat16" and "float8_e4m3fn" with NumPy)
import numpy as np
import torch

from moe_hal._frameworks import torch_devices
from moe_hal._frameworks.base import CPU, ITEM_SIZE, Device, Framework, Tensor

_DTYPES = {name: getattr(torch, name) for name in ITEM_SIZE}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# NumPy and PyTorch exchange these as integers of the same width.
_CARRIERS = {"bfloat16": "int16", "float8_e4m3fn": "uint8"}


class TorchFramework(Framework):
    name = "torch"
    version = str(torch.__version__)
    tensor_type = torch.Tensor

    device = staticmethod(torch_devices.device_of)
    accelerators = staticmethod(torch_devices.accelerators)
    stream = staticmethod(torch_devices.stream)
    synchronize = staticmethod(torch_devices.synchronize)

    def signature(self, tensor: Tensor) -> Hashable:
        grad = tensor.requires_grad and torch.is_grad_enabled()
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15, grad

    def dtype(self, tensor: Tensor) -> str:
        return _NAMES.get(tensor.dtype) or str(tensor.dtype).removeprefix("torch.")

    def strides(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(tensor.stride())

    def pointer(self, tensor: Tensor) -> int:
        return int(tensor.data_ptr())

    def is_contiguous(self, tensor: Tensor) -> bool:
        return bool(tensor.is_contiguous())

    def needs_grad(self, tensor: Tensor) -> bool:
        return bool(tensor.requires_grad and torch.is_grad_enabled())

    def empty(self, shape: Sequence[int], dtype: str, like: Tensor) -> Tensor:
        return like.new_empty(shape, dtype=_DTYPES[dtype])

    def zeros(self, shape: Sequence[int], dtype: str, like: Tensor) -> Tensor:
        return like.new_zeros(shape, dtype=_DTYPES[dtype])

    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous()

    def clone(self, tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(_DTYPES[dtype])

    def copy_into(self, target: Tensor, source: Tensor) -> None:
        target.detach().copy_(source)

    def detach(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def from_numpy(self, array: Any, device: Device = CPU) -> Tensor:
        name = array.dtype.name
        array = np.require(array, requirements=["C", "W"])
        return torch.from_numpy(array.view(_CARRIERS.get(name, name))).view(_DTYPES[name]).to(str(device))

    def to_numpy(self, tensor: Tensor) -> Any:
        name = self.dtype(tensor)
        return tensor.detach().cpu().view(_DTYPES[_CARRIERS.get(name, name)]).numpy().view(name)


ADAPTER = TorchFramework()
