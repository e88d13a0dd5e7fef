"""The four primitives from `moe_permute`, `batched_gemm`, `swiglu` and `moe_unpermute`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from moe_hal.plugin import (
    FLOATS,
    Call,
    Framework,
    GroupedGemmCall,
    PermuteCall,
    Permuted,
    SwigluCall,
    Tensor,
    UnpermuteCall,
    aligned,
    dtype_objection,
    gemm_objection,
    host_bounds,
    in_range,
    lead_tensor,
    swiglu_objection,
    vendor_kernel,
)

_MOST_EXPERTS = 384
_MOST_SLOTS = 16
_VECTOR = 8  # bf16 values in a 16-byte load


def _missing_kernel(call: Call, name: str) -> str | None:
    device, dtype = call.fw.device(lead_tensor(call)), call.fw.dtype(lead_tensor(call))
    if call.fw.has_kernel(name, device, dtype):
        return None
    return f"this build of Paddle {call.fw.version} has no {name} kernel for {dtype} on {device.kind}"


def _between_zeros(fw: Framework, rows: Tensor, before: int, after: int) -> Tensor:
    def zeros(count: int) -> list[Tensor]:
        return [fw.zeros([count, rows.shape[1]], fw.dtype(rows), rows)] if count else []

    return fw.concat([*zeros(before), rows, *zeros(after)]) if before or after else rows


def _moving_objection(call: PermuteCall | UnpermuteCall, kernel: str, rows: Tensor, slots: Tensor) -> str | None:
    width, top_k = rows.shape[1], slots.shape[1]
    return (
        _missing_kernel(call, kernel)
        or dtype_objection(call, ["bfloat16"])
        or (f"it takes at most {_MOST_SLOTS} slots per token, not {top_k}" if top_k > _MOST_SLOTS else None)
        or (f"it needs a width that {_VECTOR} divides, not {width}" if width % _VECTOR else None)
    )


def _permute_objection(call: PermuteCall) -> str | None:
    experts, alignment = call.num_experts, call.alignment
    return (
        _moving_objection(call, "moe_permute", call.x, call.ids)
        or (f"it takes at most {_MOST_EXPERTS} experts, not {experts}" if experts > _MOST_EXPERTS else None)
        or (f"it aligns to a power of two, not {alignment}" if alignment & (alignment - 1) else None)
    )


def _permute(paddle: Any, call: PermuteCall) -> Permuted:
    fw, x, experts, alignment = call.fw, aligned(call.fw, call.x), int(call.num_experts), int(call.alignment)

    def on_device(values: Any) -> Tensor:
        return fw.from_numpy(values.astype(np.int32), fw.device(x))

    ids = fw.to_numpy(call.ids)  # the op wants each expert's count on the host
    real = in_range(ids, experts)
    ids, counts = np.where(real, ids, -1), np.bincount(ids[real], minlength=experts)
    offsets = np.cumsum([0, *(-(-counts // alignment) * alignment)])
    if not real.any():
        return Permuted(fw.zeros([call.num_rows, x.shape[1]], "bfloat16", x), on_device(offsets), on_device(ids))
    ordered = np.sort(ids, axis=1)
    if ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any():
        # The op gives a token one row per expert, so with duplicates each slot has to be a token of its own.
        x, ids = fw.take(x, on_device(np.arange(ids.size) // ids.shape[1])), ids.reshape(-1, 1)
    probabilities = fw.zeros(ids.shape, "float32", x)
    rows, row_by_expert, *_ = paddle.nn.functional.moe_permute(
        x, None, on_device(ids), probabilities, experts, counts.tolist(), alignment
    )
    cells = on_device(np.arange(len(ids))[:, None] * experts + np.maximum(ids, 0))
    row_of = fw.take(row_by_expert.reshape([-1]), cells).reshape(list(real.shape))
    row_of = fw.where(in_range(call.ids, experts), row_of, -1)
    return Permuted(_between_zeros(fw, rows, 0, call.num_rows - rows.shape[0]), on_device(offsets), row_of)


def _gemm_objection(call: GroupedGemmCall) -> str | None:
    return _missing_kernel(call, "batched_gemm") or gemm_objection(call, ["bfloat16", "float32"])


def _grouped_gemm(paddle: Any, call: GroupedGemmCall) -> Tensor:
    fw, bounds, transposed = call.fw, host_bounds(call), call.layout == "out_in"
    start, end, count = bounds[0], bounds[-1], call.rows.shape[0]
    if start == end:
        return fw.zeros([count, call.weights.shape[1 if transposed else 2]], fw.dtype(call.rows), call.rows)
    rows, sizes = aligned(fw, call.rows[start:end]), np.diff(bounds).tolist()
    y = paddle.incubate.nn.functional.batched_gemm(rows, fw.detach(call.weights), sizes, False, transposed)
    return _between_zeros(fw, y, start, count - end)


def _swiglu_objection(call: SwigluCall) -> str | None:
    return _missing_kernel(call, "swiglu") or swiglu_objection(call, FLOATS)


def _swiglu(paddle: Any, call: SwigluCall) -> Tensor:
    swiglu = getattr(paddle.nn.functional, "swiglu", None) or paddle.incubate.nn.functional.swiglu  # moved in 3.3
    return swiglu(aligned(call.fw, call.x))


def _unpermute_objection(call: UnpermuteCall) -> str | None:
    return _moving_objection(call, "moe_unpermute", call.rows, call.row_of)


def _unpermute(paddle: Any, call: UnpermuteCall) -> Tensor:
    fw, rows, (tokens, top_k) = call.fw, aligned(call.fw, call.rows), call.row_of.shape

    def on_device(values: Any, dtype: str = "int32") -> Tensor:
        return fw.from_numpy(values.astype(dtype), fw.device(rows))

    row_of = fw.to_numpy(call.row_of)
    real = in_range(row_of, rows.shape[0])
    row_weights = np.ones(rows.shape[0])
    if call.weights is not None:
        if len(np.unique(row_of[real])) < real.sum():
            # The op has one weight per row, so slots that share a row each need a copy of it.
            rows = fw.take(rows, on_device(np.where(real, row_of, 0).reshape(-1)))
            row_of, row_weights = np.arange(row_of.size).reshape(row_of.shape), np.ones(row_of.size)
        row_weights[row_of[real]] = fw.to_numpy(call.weights)[real]
    # The op looks a token's rows up by expert, so slot k poses as expert k. That also fixes the order of the sum.
    row_by_slot, slots = on_device(np.where(real, row_of, -1)), on_device(np.where(real, np.arange(top_k), -1))
    weighted = {} if call.weights is None else {"using_weighted_combine": True}
    y, _ = paddle.nn.functional.moe_unpermute(
        rows, row_by_slot, slots, on_device(row_weights[:, None], "float32"), tokens, top_k, **weighted
    )
    return y


_kernel = functools.partial(vendor_kernel, framework="paddle", package="paddle")

KERNELS = [
    _kernel("permute", "moe_permute", _permute, _permute_objection, waits_for_host=True),
    _kernel("grouped_gemm", "batched_gemm", _grouped_gemm, _gemm_objection, waits_for_host=True),
    _kernel("swiglu", "swiglu", _swiglu, _swiglu_objection),
    _kernel("unpermute", "moe_unpermute", _unpermute, _unpermute_objection, waits_for_host=True),
]
