"""The FFN on Paddle's own MoE ops, which are the ones that a Paddle trainer runs."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Hashable

import numpy as np
import paddle

from moe_hal._base.errors import warn_once
from moe_hal._contract import SILU, ExpertsCall
from moe_hal._frameworks import Device, Tensor
from moe_hal._frameworks.paddle_devices import has_kernel
from moe_hal._ops import swiglu
from moe_hal.testing import relative_error, tolerance

_OPS = ("moe_permute", "batched_gemm", "swiglu", "moe_unpermute")
# What Paddle's GPU kernel is built for.
_MAX_EXPERTS = 384
_MAX_TOP_K = 16

_is_right: dict[Hashable, bool] = {}


@functools.cache
def _has_ops(device: Device) -> bool:
    if not all(has_kernel(op, device, "bfloat16") for op in _OPS):
        return False
    return "using_weighted_combine" in inspect.signature(paddle.nn.functional.moe_unpermute).parameters


def can_serve(call: ExpertsCall) -> bool:
    fw, w = call.fw, call.weights
    is_plain = w.tensors().keys() == {"gate_up", "down"} and not w.interleaved and w.activation == SILU
    fits = w.num_experts <= _MAX_EXPERTS and call.ids.shape[1] <= _MAX_TOP_K
    return is_plain and fits and w.layout == "in_out" and fw.dtype(call.x) == "bfloat16" and _has_ops(fw.device(call.x))


def run(call: ExpertsCall, counts: list[int], alignment: int, fallback: Callable[[ExpertsCall], Tensor]) -> Tensor:
    """The first call of each kind is compared with `fallback`, which serves that kind if Paddle's ops fail."""
    fw = call.fw
    kind = fw.device(call.x), call.weight_at, call.ids.shape[1], *call.weights.down.shape
    if kind in _is_right:
        return _run(call, counts, alignment) if _is_right[kind] else fallback(call)
    expected = fallback(call)
    values = fw.to_numpy(expected).astype(np.float32)
    if not values.any() or not np.isfinite(values).all():
        return expected  # nothing to judge by
    try:
        result = _run(call, counts, alignment)
        error = relative_error(result, values)
        failure = None if error <= 2 * tolerance("bfloat16") else f"their result is off by {error:.2g}"
    except (OSError, RuntimeError, TypeError, ValueError) as raised:
        failure = str(raised)
    _is_right[kind] = failure is None
    if failure is None:
        return result
    warn_once(__name__, f"FD_USE_PHI_MOE_PERMUTE is using moe_hal's ops in place of Paddle's: {failure}")
    return expected


def _run(call: ExpertsCall, counts: list[int], alignment: int) -> Tensor:
    fw, w, in_advance = call.fw, call.weights, call.weight_at == "activation"
    functional, batched_gemm = paddle.nn.functional, paddle.incubate.nn.functional.batched_gemm
    ids = fw.cast(fw.where((call.ids >= 0) & (call.ids < w.num_experts), call.ids, -1), "int32")
    sizes = [-(-count // alignment) * alignment for count in counts]
    x, routing_weights = fw.contiguous(call.x), fw.contiguous(fw.cast(call.routing_weights, "float32"))
    rows, row_map, row_weights, _ = functional.moe_permute(
        x, None, ids, routing_weights, w.num_experts, counts, alignment
    )
    rows = batched_gemm(rows, w.gate_up, sizes)
    rows = _weighted_swiglu(rows, row_weights) if in_advance else functional.swiglu(rows)
    rows = batched_gemm(rows, w.down, sizes)
    return functional.moe_unpermute(
        rows, row_map, ids, row_weights, x.shape[0], w.num_experts, using_weighted_combine=not in_advance
    )[0]


def _weighted_swiglu(rows: Tensor, row_weights: Tensor) -> Tensor:
    """With PaddleFleet's fused op if the caller has loaded it, and otherwise with ours."""
    fused = getattr(sys.modules.get("paddlefleet_ops"), "fused_swiglu_scale", None)
    return swiglu(rows, row_weights) if fused is None else fused(rows, row_weights)
