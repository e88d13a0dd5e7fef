"""Turns `masked_experts`, an expert map and FP8 rows into plain `experts`, which a platform's own kernel can serve."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moe_hal.backends.composite import _experts
from moe_hal.backends.composite._indexing import index_or
from moe_hal.plugin import (
    FP8_BLOCK,
    Call,
    ExpertsCall,
    Framework,
    GroupedGemmCall,
    MaskedExpertsCall,
    Tensor,
    chunks,
    join_chunks,
    scratch_values,
)


def _local_ids(fw: Framework, ids: Tensor, expert_map: Tensor) -> Tensor:
    index, is_mapped = index_or(fw, ids, expert_map.shape[0], 0)
    return fw.contiguous(fw.where(is_mapped, fw.take(expert_map, index), -1))


def _values(fw: Framework, rows: Tensor, scales: Tensor, dtype: str) -> Tensor:
    """What FP8 rows stand for."""
    (count, width), groups, pieces = rows.shape, scales.shape[1], []
    for part in chunks(count, width, scratch_values(fw, rows)):
        codes = fw.cast(fw.get_rows(rows, part), "float32")
        if padding := -width % FP8_BLOCK:
            codes = fw.concat([codes, fw.zeros([codes.shape[0], padding], "float32", codes)], 1)
        values = codes.reshape([-1, groups, FP8_BLOCK]) * scales[part].reshape([-1, groups, 1])
        pieces.append(fw.cast(values.reshape([-1, groups * FP8_BLOCK])[:, :width], dtype))
    return join_chunks(fw, pieces)


def experts(call: ExpertsCall, run: Callable[[Call], Any], unrounded: Callable[[GroupedGemmCall], Tensor]) -> Tensor:
    """`run` serves each simpler call. `unrounded` is a GEMM on FP8 weights that takes its rows as they are."""
    fw = call.fw
    if call.expert_map is not None:
        return run(call._replace(ids=_local_ids(fw, call.ids, call.expert_map), expert_map=None))
    if call.x_scale is None:
        return _experts.experts(call, run)
    if not call.weights.linears[0].format.fp8_activations:
        return run(call._replace(x=_values(fw, call.x, call.x_scale, call.dtype), x_scale=None))
    # `run` would quantise the values again, and its scales need not be the caller's.
    exact = call._replace(x=_values(fw, call.x, call.x_scale, "float32"), x_scale=None, out=None)
    return fw.cast(_experts.experts(exact, run, unrounded), call.dtype)


def masked_experts(call: MaskedExpertsCall, run: Callable[[Call], Any]) -> Tensor:
    """Every row is a token with one slot, which a dead row skips."""
    fw, x, (experts, capacity, width) = call.fw, call.x, call.x.shape
    tokens, places = experts * capacity, fw.cast(fw.arange(capacity, x), fw.dtype(call.counts))
    is_live = places.reshape([1, -1]) < call.counts.reshape([-1, 1])
    ids = fw.where(is_live, fw.arange(experts, x).reshape([-1, 1]), -1).reshape([tokens, 1])
    flat = ExpertsCall(fw, x.reshape([tokens, width]), fw.full([tokens, 1], 1.0, "float32", x), ids, call.weights)
    if call.x_scale is not None:  # `out` carries the result's dtype
        flat = flat._replace(x_scale=call.x_scale.reshape([tokens, -1]), out=fw.empty([tokens, width], call.dtype, x))
    return run(flat).reshape([experts, capacity, width])
