"""`experts` as a Paddle trainer runs it: `moe_permute`, `batched_gemm`, `swiglu`, `batched_gemm`, `moe_unpermute`.

It reads the routing on the host once, where the four primitives would each wait.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from moe_hal.backends.paddle_native import _ops
from moe_hal.plugin import (
    ExpertsCall,
    SwigluCall,
    Tensor,
    any_count,
    experts_objection,
    in_range,
    run_call,
    vendor_kernel,
)

# A trainer starts each expert's rows at a multiple of this, and the GEMM's bits follow its row count.
_ALIGNMENT = 128


def _objection(call: ExpertsCall) -> str | None:
    experts, top_k = call.weights.num_experts, call.ids.shape[1]
    return (
        _ops.moving_objection(call, "moe_unpermute", experts, top_k)
        or _ops.moving_objection(call, "moe_permute", experts, top_k, _ops.PERMUTE_VECTOR)
        or _ops.missing_kernel(call, "batched_gemm")
        or _ops.missing_kernel(call, "swiglu")
        or experts_objection(call, ["bfloat16"], layouts=["out_in", "in_out"], weight_at=["output", "activation"])
        or (_ops.weighting_objection(call) if call.weight_at == "output" else None)
    )


def _distinct_slots(call: ExpertsCall) -> tuple[Any, Any]:
    """The ids and weights on the host. The first of a token's equal slots takes their summed weight."""
    ids = call.fw.to_numpy(call.ids)
    real = in_range(ids, call.weights.num_experts)
    ids, weights = np.where(real, ids, -1), np.where(real, call.fw.to_numpy(call.routing_weights).astype("float32"), 0)
    if not _ops.has_duplicates(ids):
        return ids, weights
    equal = ids[:, :, None] == ids[:, None, :]
    return np.where(np.tril(equal, -1).any(axis=2), -1, ids), np.where(equal, weights[:, None, :], 0).sum(axis=2)


def _weighted_swiglu(call: ExpertsCall, projected: Tensor, row_weights: Tensor) -> Tensor:
    """With PaddleFleet's fused op if the caller has loaded it, and otherwise with the platform's best kernel."""
    backend = "paddle_native:fused_swiglu_scale" if sys.modules.get("paddlefleet_ops") else ""
    return run_call(SwigluCall(call.fw, projected, row_weights, call.activation, False), backend)


def _experts(paddle: Any, call: ExpertsCall) -> Tensor:
    fw, w, in_advance = call.fw, call.weights, call.weight_at == "activation"
    ids, weights = _distinct_slots(call)
    counts = np.bincount(ids[ids >= 0], minlength=w.num_experts)
    if not counts.any():
        return fw.zeros(call.x.shape, "bfloat16", call.x)
    weights, token_weights = (weights, None) if in_advance else _ops.split_weights(ids >= 0, weights)
    rows = _ops.moe_permute(paddle, fw, call.x, ids, weights, counts, _ALIGNMENT)
    sizes = (-(-counts // _ALIGNMENT) * _ALIGNMENT).tolist()

    def project(values: Tensor, matrices: Tensor) -> Tensor:
        return paddle.incubate.nn.functional.batched_gemm(
            values, fw.detach(matrices), sizes, False, w.layout == "out_in"
        )

    hidden = project(rows.values, w.gate_up)
    hidden = _weighted_swiglu(call, hidden, rows.weights) if in_advance else _ops.swiglu(paddle, hidden)
    return _ops.moe_unpermute(paddle, fw, rows._replace(values=project(hidden, w.down)), token_weights)


KERNELS = [
    vendor_kernel(
        "experts",
        "moe_ops",
        _experts,
        _objection,
        framework="paddle",
        package="paddle",
        formats=("dense",),
        activations=("silu",),
        token_range=any_count,
        waits_for_host=True,
    )
]
