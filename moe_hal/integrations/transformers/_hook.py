"""transformers' experts interface, on the model's own weights."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from moe_hal import ExpertWeights, UnsupportedError, experts
from moe_hal.integrations.transformers._activation import fused_activation
from moe_hal.plugin import FP8_BLOCK, ExpertsCall, Tensor, experts_from_primitives, framework_of, hold_weights


def register() -> None:
    """Make `experts_implementation="moe_hal"` available. Calling it again does no harm."""
    try:
        moe = importlib.import_module("transformers.integrations.moe")
        fp8 = importlib.import_module("transformers.integrations.finegrained_fp8")
        plain_registry, fp8_registry = moe.ALL_EXPERTS_FUNCTIONS, fp8.ALL_FP8_EXPERTS_FUNCTIONS
    except (ImportError, AttributeError) as error:
        raise ImportError(f"moe_hal's integration needs transformers 5.17 or later: {error}") from error
    plain_registry.register("moe_hal", functools.partial(_forward, no_scales))
    fp8_registry.register("moe_hal", functools.partial(_forward, fp8_scales))


def no_scales(module: Any, first: str) -> tuple[Tensor, Tensor, bool]:
    return None, None, False


def fp8_scales(module: Any, first: str) -> tuple[Tensor, Tensor, bool]:
    """Both projections' scales, and whether activation scales are powers of two."""
    down = module.down_proj
    if (
        down.dtype != torch.float8_e4m3fn
        or tuple(module.block_size or ()) != (FP8_BLOCK, FP8_BLOCK)
        or module.activation_scheme != "dynamic"
        or down.shape[2] % FP8_BLOCK  # gate and up are blocked separately, and padding them would be a copy
    ):
        raise UnsupportedError(
            f"{type(module).__name__} holds {down.dtype} in blocks of {module.block_size}, with "
            f"{module.activation_scheme} activation scales and I = {down.shape[2]}; moe_hal needs float8_e4m3fn in "
            f"blocks of {FP8_BLOCK}x{FP8_BLOCK}, dynamic scales, and a multiple of {FP8_BLOCK} for I"
        )
    scales = getattr(module, f"{first}_scale_inv"), module.down_proj_scale_inv
    return scales[0].detach().float(), scales[1].detach().float(), scales[1].element_size() == 1


def first_projection(module: Any) -> str:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"


def weights_of(module: Any, scales_of: Any, **options: Any) -> ExpertWeights:
    """An experts module's tensors as they are now. `options` are further fields, or replace the module's."""
    if getattr(module, "has_post_expert_norm", False):
        raise UnsupportedError(f"{type(module).__name__} normalises each expert's output, which moe_hal cannot do")
    first = first_projection(module)
    up, down = getattr(module, first), module.down_proj
    if hasattr(down, "to_local"):
        raise UnsupportedError(f"{type(module).__name__} holds DTensors; moe_hal needs each rank's plain tensors")
    up_scale, down_scale, power_of_two = scales_of(module, first)
    fields = {
        "gate_up_scale": up_scale,
        "down_scale": down_scale,
        "layout": "in_out" if getattr(module, "is_transposed", False) else "out_in",
        "interleaved": first == "gate_up_proj" and not getattr(module, "is_concatenated", True),
        "power_of_two_scales": power_of_two,
    }
    return hold_weights(up, down, **{**fields, **biases_of(module), **options})


def biases_of(module: Any) -> dict[str, Tensor]:
    if not getattr(module, "has_bias", False):
        return {}
    return {"gate_up_bias": getattr(module, f"{first_projection(module)}_bias"), "down_bias": module.down_proj_bias}


def run_experts(
    hidden_states: Tensor, routing: tuple[Tensor, Tensor], weights: ExpertWeights, activate: Any = None, **options: Any
) -> Tensor:
    """`experts`, or its steps around the model's own `activate`."""
    # Under autocast the hidden states can arrive in another dtype than the weights.
    dtype = weights.down.dtype if weights.down_scale is None else hidden_states.dtype
    x = hidden_states if hidden_states.dtype == dtype else hidden_states.to(dtype)
    if activate is None:
        y = experts(x, routing, weights, **options)
    else:
        y = experts_from_primitives(ExpertsCall(framework_of(x), x, *routing, weights), activate=activate)
    return y if x is hidden_states else y.to(hidden_states.dtype)


def own_activation(module: Any) -> Any:
    return module._apply_gate if getattr(module, "has_gate", True) else module.act_fn


def _forward(scales_of: Any, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    activation = fused_activation(module)
    weights = weights_of(module, scales_of, activation=activation or "silu")
    activate = own_activation(module) if activation is None else None
    return run_experts(hidden_states, (top_k_weights, top_k_index), weights, activate)
