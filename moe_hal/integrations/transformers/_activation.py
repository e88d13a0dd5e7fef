"""Finds which of moe_hal's activations a transformers module computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from moe_hal import Activation, swiglu
from moe_hal.plugin import Tensor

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


def plain_activation(module: Any) -> Activation | None:
    act_fn = getattr(module, "act_fn", None) or getattr(module, "activation", None)
    return _SILU if act_fn is torch.nn.functional.silu else _ACTIVATION_OF_ACT_FN.get(type(act_fn).__name__)


def _number(module: Any, *names: str) -> float | None:
    values = (getattr(module, name, None) for name in names)
    return next((value for value in values if isinstance(value, int | float) and 0 <= value < 1e30), None)


def _clamp_of(module: Any) -> tuple[float | None, float | None]:
    return _number(module, "swiglu_alpha", "alpha"), _number(module, "swiglu_limit", "limit")


def closest_activation(
    module: Any, gate: Callable[[Tensor], Tensor], width: int, interleaved: bool = False
) -> Activation | None:
    """Of the guesses that the module's attributes suggest, the one that `gate` computes on `width` values.

    The values reach past any clamp or soft cap.
    """
    (alpha, limit), guesses = _clamp_of(module), [plain_activation(module) or _SILU]
    if limit is not None:
        guesses += [Activation(kind, limit=limit) for kind in ("limited_silu", "capped_silu")]
        guesses += [] if alpha is None else [Activation("clamped_silu", alpha, limit)]
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-1, 3, 32, dtype=torch.float32, device="cpu")[:, None]
    values = torch.randn(32, width, generator=generator, dtype=torch.float32, device="cpu") * sizes
    try:
        theirs = gate(values.clone())  # a gate may work in place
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


def fused_activation(module: Any) -> Activation | None:
    """The activation that equals an experts module's gate, or None if it must run the gate itself."""
    plain, has_gate = plain_activation(module), getattr(module, "has_gate", True)
    if plain is not None and plain.gated != has_gate:
        plain = None
    if not has_gate:
        return plain
    is_concatenated, gate = getattr(module, "is_concatenated", True), getattr(type(module), "_apply_gate", None)
    if (gate is None or gate.__name__ == "_default_apply_gate") and "_apply_gate" not in module.__dict__:
        return plain if is_concatenated else None

    # Models override the gate freely, so guesses from its attributes are tried out, once.
    facts = *_clamp_of(module), plain and plain.kind
    verdict = getattr(module, _VERDICT, None)
    if verdict is None or verdict[0] != facts:
        if torch.compiler.is_compiling():
            return None
        width = module.gate_up_proj.shape[2 if getattr(module, "is_transposed", False) else 1]
        verdict = facts, closest_activation(module, module._apply_gate, width, not is_concatenated)
        setattr(module, _VERDICT, verdict)
    found: Activation | None = verdict[1]
    return found
