"""Three primitives from Hygon's lightop. The composite `experts` strings them together."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from moe_hal.plugin import (
    GroupedGemmCall,
    SwigluCall,
    Tensor,
    UnpermuteCall,
    aligned,
    dtype_objection,
    gemm_objection,
    host_bounds,
    in_range,
    swiglu_objection,
    vendor_kernel,
)

_HALVES = ("bfloat16", "float16")
_VECTOR = 8  # halves in a 16-byte load


def _ragged(*widths: int) -> str | None:
    odd = [width for width in widths if width % _VECTOR]
    return f"it needs widths that {_VECTOR} divides, not {odd[0]}" if odd else None


def _gemm_objection(call: GroupedGemmCall) -> str | None:
    return gemm_objection(call, _HALVES) or _ragged(*call.weights.shape[1:])


def _grouped_gemm(gemm_ops: Any, call: GroupedGemmCall) -> Tensor:
    fw, rows, transposed = call.fw, aligned(call.fw, call.rows), call.layout == "out_in"
    y = fw.zeros([rows.shape[0], call.weights.shape[1 if transposed else 2]], fw.dtype(rows), rows)
    weights, spans = fw.detach(call.weights), itertools.pairwise(host_bounds(call))
    # Each expert's product is a batch of one.
    problems = [(rows[None, a:b], weights[None, expert], y[None, a:b]) for expert, (a, b) in enumerate(spans) if a < b]
    if problems:
        lefts, rights, results = map(list, zip(*problems, strict=True))
        alphas, betas = [1.0] * len(problems), [0.0] * len(problems)
        gemm_ops.grougemm_bf16_fp16(lefts, rights, results, alphas, None, betas, rows.dtype, False, transposed)
    return y


def _swiglu_objection(call: SwigluCall) -> str | None:
    return swiglu_objection(call, (*_HALVES, "float32")) or _ragged(call.x.shape[1] // 2)


def _swiglu(lightop: Any, call: SwigluCall) -> Tensor:
    y = call.fw.empty([call.x.shape[0], call.x.shape[1] // 2], call.fw.dtype(call.x), call.x)
    lightop.fuse_silu_and_mul(aligned(call.fw, call.x), y)
    return y


def _unpermute_objection(call: UnpermuteCall) -> str | None:
    return dtype_objection(call, _HALVES) or _ragged(call.rows.shape[1])


def _unpermute(moe: Any, call: UnpermuteCall) -> Tensor:
    fw, rows = call.fw, aligned(call.fw, call.rows)
    real = in_range(call.row_of, rows.shape[0])
    weights = fw.cast(real, "float32") if call.weights is None else fw.where(real, call.weights, 0)
    # Of an expert id the op asks only whether it is negative, which skips the slot.
    ids, row_of = fw.cast(real, "int64") - 1, fw.where(real, call.row_of, 0)
    y = fw.empty([call.row_of.shape[0], rows.shape[1]], fw.dtype(rows), rows)
    moe.ep_gather(rows, aligned(fw, ids), aligned(fw, weights, "float32"), aligned(fw, row_of, "int32"), None, y)
    return y


_kernel = functools.partial(vendor_kernel, framework="torch")

KERNELS = [
    _kernel("grouped_gemm", "lightop", _grouped_gemm, _gemm_objection, package="lightop.gemm_ops", waits_for_host=True),
    _kernel("swiglu", "lightop", _swiglu, _swiglu_objection, package="lightop"),
    _kernel("unpermute", "lightop", _unpermute, _unpermute_objection, package="lightop.moe"),
]
