"""Paddle tensors, in 2.6 and 3.x."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (registers "bfloat16" and "float8_e4m3fn" with NumPy)
import numpy as np
import paddle

from moe_hal._frameworks import paddle_devices
from moe_hal._frameworks.base import CPU, ITEM_SIZE, Device, Framework, Tensor

_DTYPES = {name: getattr(paddle, name) for name in ITEM_SIZE if hasattr(paddle, name)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class PaddleFramework(Framework):
    name = "paddle"
    version = str(paddle.__version__)
    tensor_type = paddle.Tensor

    device = staticmethod(paddle_devices.device_of)
    accelerators = staticmethod(paddle_devices.accelerators)
    stream = staticmethod(paddle_devices.stream)
    synchronize = staticmethod(paddle_devices.synchronize)

    def signature(self, tensor: Tensor) -> Hashable:
        layout = tuple(tensor.shape), self.strides(tensor), self.pointer(tensor) & 15
        return layout, tensor.dtype, self.device(tensor), self.needs_grad(tensor)

    def dtype(self, tensor: Tensor) -> str:
        return _NAMES.get(tensor.dtype) or str(tensor.dtype).removeprefix("paddle.")

    def strides(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(tensor.get_strides())

    def pointer(self, tensor: Tensor) -> int:
        return int(tensor.data_ptr() or 0)

    def is_contiguous(self, tensor: Tensor) -> bool:
        return bool(tensor.is_contiguous())

    def needs_grad(self, tensor: Tensor) -> bool:
        return bool(not tensor.stop_gradient and paddle.is_grad_enabled())

    def empty(self, shape: Sequence[int], dtype: str, like: Tensor) -> Tensor:
        # paddle.empty can only allocate on the default device in 2.6.
        return paddle._C_ops.empty(list(shape), _DTYPES[dtype], like.place)

    def zeros(self, shape: Sequence[int], dtype: str, like: Tensor) -> Tensor:
        return paddle._C_ops.full(list(shape), 0.0, _DTYPES[dtype], like.place)

    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_contiguous() else self.clone(tensor)

    def clone(self, tensor: Tensor) -> Tensor:
        return paddle.assign(tensor.detach())

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor if tensor.dtype == _DTYPES[dtype] else tensor.astype(_DTYPES[dtype])

    def copy_into(self, target: Tensor, source: Tensor) -> None:
        target.detach()[...] = source

    def detach(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def from_numpy(self, array: Any, device: Device = CPU) -> Tensor:
        name, place = array.dtype.name, paddle_devices.place_of(device)
        array = np.require(array, requirements=["C"])
        if name == "float8_e4m3fn":
            return paddle.to_tensor(array.view("uint8"), place=place).view(_DTYPES[name])
        return paddle.to_tensor(array.view("uint16") if name == "bfloat16" else array, place=place)

    def to_numpy(self, tensor: Tensor) -> Any:
        return tensor.numpy().view(self.dtype(tensor))


ADAPTER = PaddleFramework()
