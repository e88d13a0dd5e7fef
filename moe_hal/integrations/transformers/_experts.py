"""A block's routed experts, on their own weights or on quantised ones that replace them."""

from __future__ import annotations

import copy
import ctypes
import dataclasses
import mmap
import sys
from collections.abc import Mapping
from typing import Any

import torch

from moe_hal import ExpertWeights, UnsupportedError
from moe_hal.integrations.transformers import _hook
from moe_hal.integrations.transformers._activation import fused_activation
from moe_hal.integrations.transformers._forwards import Forward, check_unpatched, installed
from moe_hal.plugin import Tensor, hold_weights, refuse_save_pretrained
from moe_hal.rl import update_weights

UNSAVABLE = "transformers cannot load the experts that moe_hal has quantised; save the model before quantising it"
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_MADV_PAGEOUT = 21  # Linux's
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Experts(Forward):
    """Takes the arguments of transformers' experts interface."""

    def __init__(self, module: Any, batch_invariant: bool) -> None:
        super().__init__(module, batch_invariant)
        check_unpatched(module)
        self.scales_of = _hook.fp8_scales if hasattr(module, "down_proj_scale_inv") else _hook.no_scales
        activation = fused_activation(module)
        self.is_fused = activation is not None
        # With an activation of the model's own, this one only says whether there is a gate.
        self.activation = activation or ("silu" if getattr(module, "has_gate", True) else "relu2")
        self.weight_at = "output"
        self.quantized: _Quantized | None = None
        if self.weights().down_scale is None and module.down_proj.dtype not in _FLOATS:
            raise UnsupportedError(f"{type(module).__name__} holds {module.down_proj.dtype}, which moe_hal cannot read")

    def weights(self) -> ExpertWeights:
        if self.quantized is not None:
            return self.quantized.weights(self.module)
        # Llama-4's module does not say that it is transposed.
        layout = {"layout": "in_out"} if self.weight_at == "input" else {}
        return _hook.weights_of(self.module, self.scales_of, activation=self.activation, **layout)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self.check_settings()
        activate = None if self.is_fused else _hook.own_activation(self.module)
        options = {"weight_at": self.weight_at, "batch_invariant": self.batch_invariant}
        return _hook.run_experts(hidden_states, (top_k_weights, top_k_index), self.weights(), activate, **options)

    def quantized_copy(self, options: Mapping[str, Any], count: int | None = None) -> ExpertWeights:
        """Of the first `count` experts."""
        weights = self.weights()
        if weights.down.is_meta:
            raise UnsupportedError(f"{type(self.module).__name__} is offloaded or not loaded, so cannot be quantised")
        tensors = {name: tensor.detach()[:count] for name, tensor in weights.tensors().items()}
        return dataclasses.replace(weights, **tensors).quantize(**options)

    def quantize(self, options: Mapping[str, Any]) -> None:
        floats = self.weights()
        self.quantized = _Quantized(self.module, floats.layout, self.quantized_copy(options))
        for stack in (floats.gate_up, floats.down):
            _page_out(stack)


def _page_out(tensor: Tensor) -> None:
    """Give back the memory of a tensor that maps a checkpoint's file. Its values stay, for anyone who still holds it.

    Freeing the tensor would not do, because the model's other tensors keep the whole mapping alive.
    """
    if sys.platform == "linux" and tensor.is_cpu and not tensor.untyped_storage().resizable():
        before = tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() - before), ctypes.c_size_t(before + tensor.nbytes)
        ctypes.CDLL(None).madvise(start, length, _MADV_PAGEOUT)


def experts_for(module: Any, batch_invariant: bool) -> Experts:
    """Experts that an earlier call quantised have no other weights, so they keep what it left."""
    earlier = installed(module)
    if not isinstance(earlier, Experts) or earlier.quantized is None:
        return Experts(module, batch_invariant)
    if earlier.changed_settings():
        raise ValueError(f"{earlier.changed_settings()} has changed since it was quantised; expected the former value")
    experts = copy.copy(earlier)
    experts.batch_invariant = batch_invariant
    return experts


class _Quantized:
    """Puts buffers in place of a module's two stacks of floats.

    Floats among them are held as their bits, so that casting the model cannot round them. A key names the format and
    the dtype, so that no state dict loads into another.
    """

    def __init__(self, module: Any, float_layout: str, weights: ExpertWeights) -> None:
        self.float_names, self.float_layout = (_hook.first_projection(module), "down_proj"), float_layout
        names = ("layout", "interleaved", "activation", "power_of_two_scales", "format")
        self.options = {name: getattr(weights, name) for name in names}
        self.buffers: dict[str, tuple[str, Any]] = {}
        format = f"{weights.quantization}{'' if weights.down_zero is None else '_asym'}"
        for field, tensor in weights.tensors().items():
            if not field.endswith("bias"):
                name = f"{field}_{format}_{str(tensor.dtype).removeprefix('torch.')}"
                bits = tensor.view(_INTEGER_OF_SIZE[tensor.element_size()]) if tensor.is_floating_point() else tensor
                module.register_buffer(name, bits)
                self.buffers[field] = name, tensor.dtype
        for name in self.float_names:
            delattr(module, name)
        module.register_state_dict_pre_hook(self._before_saving)
        module._register_load_state_dict_pre_hook(self._before_loading, with_module=True)

    def weights(self, module: Any) -> ExpertWeights:
        tensors = {field: getattr(module, name).view(dtype) for field, (name, dtype) in self.buffers.items()}
        return hold_weights(**tensors, **_hook.biases_of(module), **self.options)

    def _before_saving(self, *_: Any) -> None:
        refuse_save_pretrained(UNSAVABLE)

    def _before_loading(self, module: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """Quantise the floats of an ordinary state dict into the buffers."""
        keys = [prefix + name for name in self.float_names]
        if not any(key in state for key in keys):
            return
        if not all(key in state for key in keys):
            raise ValueError(f"the state dict has only one of {' and '.join(keys)}; quantised experts need both")
        own = dataclasses.replace(self.weights(module), gate_up_bias=None, down_bias=None)
        floats = (state.pop(key).detach().to(own.down.device) for key in keys)
        options = {"layout": self.float_layout, "interleaved": own.interleaved, "activation": own.activation}
        update_weights(own, ExpertWeights(*floats, **options))  # type: ignore[arg-type]
        state.update({prefix + name: getattr(module, name) for name, _ in self.buffers.values()})
