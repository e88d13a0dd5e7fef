"""`experts` and `swiglu` from kunlun_ops, whose callers allocate every output."""

from __future__ import annotations

import functools
from typing import Any

from moe_hal.backends.xpu._slots import fill_skipped_slots
from moe_hal.plugin import (
    ExpertsCall,
    SwigluCall,
    Tensor,
    aligned,
    any_count,
    experts_objection,
    swiglu_objection,
    vendor_kernel,
)

_DTYPES = ("bfloat16", "float16")
_MOST_EXPERTS = 512  # no limit is published, and an op that overran its tables could end the process
CLUSTERS = 12  # the sort counts tokens per cluster of the chip


def too_many_experts(experts: int) -> str | None:
    return f"it is given at most {_MOST_EXPERTS} experts, not {experts}" if experts > _MOST_EXPERTS else None


def _objection(call: ExpertsCall) -> str | None:
    return too_many_experts(call.weights.num_experts) or experts_objection(call, _DTYPES)


def _experts(ops: Any, call: ExpertsCall) -> Tensor:
    fw, w, x = call.fw, call.weights, aligned(call.fw, call.x)
    weights, ids, served = fill_skipped_slots(call)
    tokens, top_k = ids.shape

    def activations(*shape: int) -> Tensor:
        return fw.empty(shape, fw.dtype(x), x)

    def indices(*shape: int) -> Tensor:
        return fw.zeros(shape, "int32", x)

    def project(rows: Tensor, matrices: Tensor) -> Tensor:
        y = activations(tokens, top_k, matrices.shape[1])
        # The op's fused activation has been reported wrong from 1,024 tokens on, so it stays off.
        ops.moe_fc(
            x=rows,
            weight=matrices,
            sorted_tokens_num_lod=offsets,
            sorted_tokens_idx=row_of,
            moe_topk=top_k,
            y=y,
            topk_ids=ids,
            act=None,
        )
        return y

    statistic, offsets, row_of = indices(CLUSTERS, w.num_experts), indices(w.num_experts + 1), indices(tokens * top_k)
    rows = activations(tokens * top_k, w.hidden_size)
    ops.gen_block_statistic(ids, statistic)
    ops.moe_pre_sorted(x, ids, statistic, rows, row_of, indices(w.num_experts), offsets)
    hidden = activations(tokens, top_k, w.intermediate_size)
    ops.swiglu(project(rows, w.gate_up), hidden)
    outputs = project(hidden.reshape([tokens * top_k, -1]), w.down)
    y = activations(tokens, w.hidden_size)
    ops.moe_post(outputs, row_of.reshape([tokens, top_k]), weights, fw.full([tokens, top_k], 1, "float32", x), y)
    return fw.where(served, y, 0)


def _swiglu(ops: Any, call: SwigluCall) -> Tensor:
    y = call.fw.empty([call.x.shape[0], call.x.shape[1] // 2], call.fw.dtype(call.x), call.x)
    ops.swiglu(aligned(call.fw, call.x), y)
    return y


_kernel = functools.partial(
    vendor_kernel, framework="torch", package="kunlun_ops", activations=("silu",), token_range=any_count
)

KERNELS = [
    _kernel(
        "experts",
        "kunlun_ops",
        _experts,
        _objection,
        needs=["gen_block_statistic", "moe_pre_sorted", "moe_fc", "swiglu", "moe_post"],
        formats=("dense",),
    ),
    _kernel("swiglu", "kunlun_ops", _swiglu, functools.partial(swiglu_objection, dtypes=_DTYPES), needs=["swiglu"]),
]
