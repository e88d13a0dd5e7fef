"""vLLM's activations, in moe_hal's terms."""

from __future__ import annotations

from typing import Any

import moe_hal as mh
from moe_hal.integrations.vllm._log import LeftToVllm

_PLAIN = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "relu2_no_mul": "relu2"}


def activation_of(moe: Any) -> tuple[mh.Activation, bool]:
    """The activation of a `FusedMoEConfig`, and whether its gate and up alternate."""
    name, limit, alpha, beta = moe.activation.value, moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    neutral = alpha in (None, 1) and beta in (None, 0)
    if name in _PLAIN and neutral and limit is None:
        return mh.Activation(_PLAIN[name]), False
    if name in ("silu", "swigluoai_uninterleave") and neutral and limit:
        return mh.Activation("limited_silu", limit=limit), False
    if name == "swiglustep" and neutral and limit != 0:
        return mh.Activation("capped_silu", limit=limit or 7.0), False
    if name == "swigluoai_uninterleave" and beta == 1 and limit:
        return mh.Activation("clamped_silu", alpha=1.0 if alpha is None else alpha, limit=limit), False
    # Some of vLLM's kernels fix gpt-oss's constants and others read them, so other values have no one meaning.
    if name == "swigluoai" and alpha in (None, 1.702) and beta in (None, 1) and limit in (None, 7):
        return mh.Activation("clamped_silu"), True
    raise LeftToVllm(f"moe_hal has no activation {name} with limit {limit}, alpha {alpha} and beta {beta}")
