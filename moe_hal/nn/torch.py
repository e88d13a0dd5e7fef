"""`MoELayer` as a `torch.nn.Module`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import moe_hal._dispatch.torch_ops  # noqa: F401  (a saved graph can be loaded only once its ops are registered)
from moe_hal._frameworks import Tensor
from moe_hal._kit.saving import refuse_save_pretrained
from moe_hal._layer import MoELayer
from moe_hal.nn._base import UNSAVABLE, ModuleBase

__all__ = ["MoE"]


class MoE(ModuleBase, torch.nn.Module):  # type: ignore[misc]
    """Shares `layer`'s memory, and is called like it. Its parameters are frozen.

    The selection bias, quantised weights and their scales are buffers, which `.to(dtype)` leaves alone.
    """

    def __init__(self, layer: MoELayer) -> None:
        super().__init__()
        self._adopt(layer, "torch")

    def _register(self, name: str, tensor: Tensor, keeps_dtype: bool) -> None:
        if keeps_dtype:
            self.register_buffer(name, tensor)
        else:
            self.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        refuse_save_pretrained(UNSAVABLE)
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._check_state(state_dict, prefix)  # Paddle refuses another dtype by itself, but PyTorch casts
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        buffers = {id(buffer) for buffer in self._buffers.values()}

        def apply(tensor: Tensor) -> Tensor:
            if id(tensor) in buffers and (trial := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(trial.device)
            return fn(tensor)

        return super()._apply(apply, *args, **kwargs)
