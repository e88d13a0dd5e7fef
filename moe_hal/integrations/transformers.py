"""Runs a transformers model's routed experts through moe_hal, on the model's own weights.

from moe_hal.integrations.transformers import register

register()
model = AutoModelForCausalLM.from_pretrained(name, experts_implementation="moe_hal")
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from moe_hal import Activation, UnsupportedError, experts, swiglu
from moe_hal.plugin import FP8_BLOCK, ExpertsCall, Tensor, experts_from_primitives, framework_of, hold_weights

__all__ = ["register"]

_KIND_OF_ACT_FN = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLUSquaredActivation": "relu2",
}
_ACTIVATION_OF_ACT_FN = {name: Activation(kind) for name, kind in _KIND_OF_ACT_FN.items()}
_SILU = Activation("silu")
_VERDICT = "_moe_hal_gate"


def register() -> None:
    """Make `experts_implementation="moe_hal"` available. Calling it again does no harm."""
    try:
        moe = importlib.import_module("transformers.integrations.moe")
        fp8 = importlib.import_module("transformers.integrations.finegrained_fp8")
        plain_registry, fp8_registry = moe.ALL_EXPERTS_FUNCTIONS, fp8.ALL_FP8_EXPERTS_FUNCTIONS
    except (ImportError, AttributeError) as error:
        raise ImportError(f"moe_hal's integration needs transformers 5.17 or later: {error}") from error
    plain_registry.register("moe_hal", functools.partial(_forward, moe._default_apply_gate, _no_scales))
    fp8_registry.register("moe_hal", functools.partial(_forward, moe._default_apply_gate, _fp8_scales))


def _no_scales(module: Any, first: str) -> tuple[Tensor, Tensor, bool]:
    return None, None, False


def _fp8_scales(module: Any, first: str) -> tuple[Tensor, Tensor, bool]:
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


def _plain_activation(module: Any) -> Activation | None:
    act_fn = getattr(module, "act_fn", None)
    return _SILU if act_fn is torch.nn.functional.silu else _ACTIVATION_OF_ACT_FN.get(type(act_fn).__name__)


def _number(module: Any, *names: str) -> float | None:
    values = (getattr(module, name, None) for name in names)
    return next((value for value in values if isinstance(value, int | float) and 0 <= value < 1e30), None)


def _closest(module: Any, guesses: list[Activation]) -> Activation | None:
    """The guess that the module's own gate computes, on values that reach past any clamp or soft cap."""
    generator = torch.Generator().manual_seed(0)
    width = module.gate_up_proj.shape[2 if getattr(module, "is_transposed", False) else 1]
    sizes = torch.logspace(-1, 3, 32, dtype=torch.float32, device="cpu")[:, None]
    values = torch.randn(32, width, generator=generator, dtype=torch.float32, device="cpu") * sizes
    interleaved = not getattr(module, "is_concatenated", True)
    try:
        theirs = module._apply_gate(values.clone())  # a gate may work in place
    except RuntimeError:  # it has parameters of its own, on another device
        return None
    # A clamp at 10 before SiLU and one after it both pass the tolerance, so the closer one is taken.
    results = {
        guess: swiglu(values, activation=guess, interleaved=interleaved, backend="composite") for guess in guesses
    }
    errors = {
        guess: float((theirs - ours).abs().sum())
        for guess, ours in results.items()
        if theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=1e-4, atol=1e-3)
    }
    return min(errors, key=errors.__getitem__, default=None)


def _fused_activation(module: Any, default_gate: Any) -> Activation | None:
    """The activation that equals the module's gate, or None if it must run the gate itself."""
    plain = _plain_activation(module)
    if plain is not None and plain.gated != module.has_gate:
        plain = None
    if not module.has_gate:
        return plain
    if type(module)._apply_gate is default_gate and "_apply_gate" not in module.__dict__:
        return plain if getattr(module, "is_concatenated", True) else None

    # Models override the gate freely, so guesses from its attributes are tried out, once.
    alpha, limit = _number(module, "swiglu_alpha", "alpha"), _number(module, "swiglu_limit", "limit")
    facts = alpha, limit, plain and plain.kind
    verdict = getattr(module, _VERDICT, None)
    if verdict is None or verdict[0] != facts:
        if torch.compiler.is_compiling():
            return None
        guesses = [plain or _SILU]
        if limit is not None:
            guesses += [Activation(kind, limit=limit) for kind in ("limited_silu", "capped_silu")]
            guesses += [] if alpha is None else [Activation("clamped_silu", alpha, limit)]
        verdict = facts, _closest(module, guesses)
        setattr(module, _VERDICT, verdict)
    found: Activation | None = verdict[1]
    return found


def _forward(
    default_gate: Any, scales_of: Any, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if getattr(module, "has_post_expert_norm", False):
        raise UnsupportedError(f"{type(module).__name__} normalises each expert's output, which moe_hal cannot do")
    first = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, first), module.down_proj
    if hasattr(down, "to_local"):
        raise UnsupportedError(f"{type(module).__name__} holds DTensors; moe_hal needs each rank's plain tensors")
    up_bias, down_bias = (getattr(module, f"{first}_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    up_scale, down_scale, power_of_two = scales_of(module, first)
    layout = "in_out" if getattr(module, "is_transposed", False) else "out_in"
    # Under autocast the hidden states can arrive in another dtype than the weights.
    x = hidden_states if up_scale is not None or hidden_states.dtype == down.dtype else hidden_states.to(down.dtype)

    activation = _fused_activation(module, default_gate)
    weights = hold_weights(
        up,
        down,
        gate_up_bias=up_bias,
        down_bias=down_bias,
        gate_up_scale=up_scale,
        down_scale=down_scale,
        layout=layout,
        interleaved=module.has_gate and not getattr(module, "is_concatenated", True),
        power_of_two_scales=power_of_two,
        activation=activation or "silu",
    )
    if activation is not None:
        y = experts(x, (top_k_weights, top_k_index), weights)
    else:
        call = ExpertsCall(framework_of(x), x, top_k_weights, top_k_index, weights)
        y = experts_from_primitives(call, activate=module._apply_gate if module.has_gate else module.act_fn)
    return y if x is hidden_states else y.to(hidden_states.dtype)
