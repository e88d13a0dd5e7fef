"""The four primitives from `moe_permute`, `batched_gemm`, `swiglu` and `moe_unpermute`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from moe_hal.backends.paddle_native import _ops
from moe_hal.plugin import (
    FLOATS,
    Framework,
    GroupedGemmCall,
    PermuteCall,
    Permuted,
    SwigluCall,
    Tensor,
    UnpermuteCall,
    aligned,
    any_count,
    gemm_objection,
    host_bounds,
    in_range,
    swiglu_objection,
    vendor_kernel,
)


def _between_zeros(fw: Framework, rows: Tensor, before: int, after: int) -> Tensor:
    def zeros(count: int) -> list[Tensor]:
        return [fw.zeros([count, rows.shape[1]], fw.dtype(rows), rows)] if count else []

    return fw.concat([*zeros(before), rows, *zeros(after)]) if before or after else rows


def _permute_objection(call: PermuteCall) -> str | None:
    alignment = call.alignment
    return _ops.moving_objection(call, "moe_permute", call.num_experts, call.ids.shape[1]) or (
        f"it aligns to a power of two, not {alignment}" if alignment & (alignment - 1) else None
    )


def _permute(paddle: Any, call: PermuteCall) -> Permuted:
    fw, x, experts, alignment = call.fw, call.x, int(call.num_experts), int(call.alignment)
    ids, width = fw.to_numpy(call.ids), x.shape[1]  # the op wants each expert's count on the host
    real = in_range(ids, experts)
    ids, counts = np.where(real, ids, -1), np.bincount(ids[real], minlength=experts)
    offsets = _ops.upload(fw, np.cumsum([0, *(-(-counts // alignment) * alignment)]), x)
    if not real.any():
        return Permuted(fw.zeros([call.num_rows, width], "bfloat16", x), offsets, _ops.upload(fw, ids, x))
    if _ops.has_duplicates(ids):  # so each slot has to be a token of its own
        x, ids = fw.take(x, _ops.upload(fw, np.arange(ids.size) // ids.shape[1], x)), ids.reshape(-1, 1)
    if spare := -width % _ops.PERMUTE_VECTOR:
        x = fw.concat([x, fw.zeros([len(ids), spare], "bfloat16", x)], 1)
    rows = _ops.moe_permute(paddle, fw, x, ids, np.zeros(ids.shape), counts, alignment)
    values = fw.contiguous(rows.values[:, :width]) if spare else rows.values
    cells = _ops.upload(fw, np.arange(len(ids))[:, None] * experts + np.maximum(ids, 0), x)
    row_of = fw.take(rows.by_expert.reshape([-1]), cells).reshape(list(real.shape))
    row_of = fw.where(in_range(call.ids, experts), row_of, -1)
    return Permuted(_between_zeros(fw, values, 0, call.num_rows - values.shape[0]), offsets, row_of)


def _gemm_objection(call: GroupedGemmCall) -> str | None:
    return _ops.missing_kernel(call, "batched_gemm") or gemm_objection(call, ["bfloat16", "float32"])


def _grouped_gemm(paddle: Any, call: GroupedGemmCall) -> Tensor:
    fw, bounds, transposed = call.fw, host_bounds(call), call.layout == "out_in"
    start, end, count = bounds[0], bounds[-1], call.rows.shape[0]
    if start == end:
        return fw.zeros([count, call.weights.shape[1 if transposed else 2]], fw.dtype(call.rows), call.rows)
    rows, sizes = aligned(fw, call.rows[start:end]), np.diff(bounds).tolist()
    y = paddle.incubate.nn.functional.batched_gemm(rows, fw.detach(call.weights), sizes, False, transposed)
    return _between_zeros(fw, y, start, count - end)


def _swiglu_objection(call: SwigluCall) -> str | None:
    return _ops.missing_kernel(call, "swiglu") or swiglu_objection(call, FLOATS)


def _swiglu(paddle: Any, call: SwigluCall) -> Tensor:
    return _ops.swiglu(paddle, aligned(call.fw, call.x))


def _scaled_swiglu_objection(call: SwigluCall) -> str | None:
    if call.row_scale is None:
        return "it needs a row_scale"
    return _ops.missing_kernel(call, "moe_permute") or swiglu_objection(call._replace(row_scale=None), ["bfloat16"])


def _scaled_swiglu(fleet: Any, call: SwigluCall) -> Tensor:
    return fleet.fused_swiglu_scale(aligned(call.fw, call.x), aligned(call.fw, call.row_scale, "float32"))


def _unpermute_objection(call: UnpermuteCall) -> str | None:
    top_k = call.row_of.shape[1]
    return _ops.moving_objection(call, "moe_unpermute", top_k, top_k) or (
        None if call.weights is None else _ops.weighting_objection(call)
    )


def _unpermute(paddle: Any, call: UnpermuteCall) -> Tensor:
    fw, values, row_of = call.fw, aligned(call.fw, call.rows), call.fw.to_numpy(call.row_of)
    real = in_range(row_of, values.shape[0])
    row_weights, token_weights = np.ones(values.shape[0]), None
    if call.weights is not None:
        if len(np.unique(row_of[real])) < real.sum():
            # The op has one weight per row, so slots that share a row each need a copy of it.
            values = fw.take(values, _ops.upload(fw, np.where(real, row_of, 0).reshape(-1), values))
            row_of, row_weights = np.arange(row_of.size).reshape(row_of.shape), np.ones(row_of.size)
        weights, token_weights = _ops.split_weights(real, fw.to_numpy(call.weights).astype("float32"))
        row_weights[row_of[real]] = weights[real]
    # The op looks a token's rows up by expert, so slot k poses as expert k. That also fixes the order of the sum.
    by_slot, slots = (
        _ops.upload(fw, np.where(real, index, -1), values) for index in (row_of, np.arange(real.shape[1]))
    )
    rows = _ops.Rows(values, by_slot, slots, _ops.upload(fw, row_weights, values, "float32"))
    return _ops.moe_unpermute(paddle, fw, rows, token_weights)


_kernel = functools.partial(vendor_kernel, framework="paddle", package="paddle", token_range=any_count)

KERNELS = [
    _kernel("permute", "moe_permute", _permute, _permute_objection, waits_for_host=True),
    _kernel("grouped_gemm", "batched_gemm", _grouped_gemm, _gemm_objection, formats=("dense",), waits_for_host=True),
    _kernel("swiglu", "swiglu", _swiglu, _swiglu_objection, activations=("silu",)),
    _kernel(
        "swiglu",
        "fused_swiglu_scale",
        _scaled_swiglu,
        _scaled_swiglu_objection,
        package="paddlefleet_ops",
        needs=["fused_swiglu_scale"],
        activations=("silu",),
        only_if_forced="it belongs to PaddleFleet, which few programs have",
    ),
    _kernel("unpermute", "moe_unpermute", _unpermute, _unpermute_objection, waits_for_host=True),
]
