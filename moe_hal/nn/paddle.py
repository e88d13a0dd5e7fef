"""`MoELayer` as a `paddle.nn.Layer`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from moe_hal._frameworks import Tensor
from moe_hal._frameworks.paddle_adapter import ADAPTER
from moe_hal._kit.saving import refuse_save_pretrained
from moe_hal._layer import MoELayer
from moe_hal.nn._base import UNSAVABLE, ModuleBase

__all__ = ["MoE"]

_FP8 = "float8_e4m3fn"


class MoE(ModuleBase, paddle.nn.Layer):  # type: ignore[misc]
    """Shares `layer`'s memory, and is called like it. Its parameters are frozen.

    The selection bias, quantised weights and their scales are buffers, which `.to(dtype=...)` and
    `paddle.amp.decorate` leave alone. FP8 buffers hold their bits as int8, because that is how
    `paddle.load` returns them.
    """

    def __init__(self, layer: MoELayer) -> None:
        super().__init__()
        self._fp8_names: set[str] = set()
        self._adopt(layer, "paddle")

    def _tensor(self, name: str) -> Tensor:
        tensor = getattr(self, name)
        return tensor.view(paddle.float8_e4m3fn) if name in self._fp8_names else tensor

    def _attributes(self) -> dict[str, Any]:
        found = super()._attributes()
        for name in self._fp8_names & found.keys():
            found[name] = paddle._C_ops.view_dtype(found[name], paddle.float8_e4m3fn)
        return found

    def _register(self, name: str, tensor: Tensor, keeps_dtype: bool) -> None:
        if ADAPTER.dtype(tensor) == _FP8:
            self._fp8_names.add(name)
            tensor = tensor.view("int8")
        if keeps_dtype:
            self.register_buffer(name, tensor)
            return
        # create_parameter would allocate and fill a second copy.
        parameter = paddle.base.framework.EagerParamBase(tensor.shape, tensor.dtype, trainable=False)
        tensor._share_underline_tensor_to(parameter)
        self.add_parameter(name, parameter)

    def _state_dict_impl(self, *args: Any, **kwargs: Any) -> Any:
        refuse_save_pretrained(UNSAVABLE)
        return super()._state_dict_impl(*args, **kwargs)

    def _apply(self, func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> None:
        buffers = {id(buffer) for buffer in self._buffers.values()}

        def apply(tensor: Tensor, device: Any, dtype: Any, blocking: Any) -> Tensor:
            return func(tensor, device, None if id(tensor) in buffers else dtype, blocking)

        super()._apply(apply, *args, **kwargs)
