"""`MoELayer` as a `paddle.nn.Layer`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from moe_hal._frameworks import Tensor
from moe_hal._layer import MoELayer
from moe_hal.nn._base import ModuleBase

__all__ = ["MoE"]


class MoE(ModuleBase, paddle.nn.Layer):  # type: ignore[misc]
    """Shares `layer`'s memory, and is called like it. Its parameters are frozen.

    The selection bias, quantised weights and their scales are buffers, which `.to(dtype=...)` and
    `paddle.amp.decorate` leave alone.
    """

    def __init__(self, layer: MoELayer) -> None:
        super().__init__()
        self._adopt(layer, "paddle")

    def _register(self, name: str, tensor: Tensor, keeps_dtype: bool) -> None:
        if keeps_dtype:
            self.register_buffer(name, tensor)
            return
        # create_parameter would allocate and fill a second copy.
        parameter = paddle.base.framework.EagerParamBase(tensor.shape, tensor.dtype, trainable=False)
        tensor._share_underline_tensor_to(parameter)
        self.add_parameter(name, parameter)

    def _apply(self, func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> None:
        buffers = {id(buffer) for buffer in self._buffers.values()}

        def apply(tensor: Tensor, device: Any, dtype: Any, blocking: Any) -> Tensor:
            return func(tensor, device, None if id(tensor) in buffers else dtype, blocking)

        super()._apply(apply, *args, **kwargs)
