"""Makes an `ExpertWeights` for a single call."""

from __future__ import annotations

from moe_hal._config import Activation
from moe_hal._frameworks import Tensor
from moe_hal._weights import ExpertWeights


def hold_weights(
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_scale: Tensor | None,
    down_scale: Tensor | None,
    layout: str,
    interleaved: bool,
    power_of_two_scales: bool,
    activation: Activation,
) -> ExpertWeights:
    """Skips the constructor's checks, which cost as much as a kernel launch. Dispatch repeats them per signature.

    Modules use this on each call rather than keep a holder, which would go stale when a parameter is replaced.
    """
    weights = object.__new__(ExpertWeights)
    fill = object.__setattr__  # in the constructor's order, which a call's signature depends on
    fill(weights, "gate_up", gate_up)
    fill(weights, "down", down)
    fill(weights, "layout", layout)
    fill(weights, "interleaved", interleaved)
    fill(weights, "gate_up_bias", gate_up_bias)
    fill(weights, "down_bias", down_bias)
    fill(weights, "activation", activation)
    fill(weights, "gate_up_scale", gate_up_scale)
    fill(weights, "down_scale", down_scale)
    fill(weights, "power_of_two_scales", power_of_two_scales)
    return weights
