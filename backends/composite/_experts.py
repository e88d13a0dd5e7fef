"""`experts` from the four primitives, a bounded run of tokens at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moe_hal.plugin import (
    Call,
    ExpertsCall,
    GroupedGemmCall,
    Tensor,
    chunks,
    experts_from_primitives,
    join_chunks,
    scratch_values,
)

# Every run of tokens reads the weights again, so runs are longer than the primitives' own chunks.
_RUN_FACTOR = 4

Gemm = Callable[[GroupedGemmCall], Tensor]


def _run_tokens(call: ExpertsCall, run: Callable[[Call], Any], project: Gemm | None) -> Tensor:
    fw = call.fw
    # Rounding to half on the way to fp8 would send some values to the wrong fp8 neighbour.
    x = fw.cast(call.x, "float32") if call.weights.linears[0].format.fp8_activations else call.x
    return fw.cast(experts_from_primitives(call._replace(x=x), run, project=project), fw.dtype(call.x))


def experts(call: ExpertsCall, run: Callable[[Call], Any], project: Gemm | None = None) -> Tensor:
    """`run` serves each primitive's call, and `project`, if it is given, the first GEMM."""
    fw, w, (tokens, top_k) = call.fw, call.weights, call.ids.shape
    per_token = top_k * max(linear.outputs for linear in w.linears)
    # A framework picks its GEMM kernel by shape, and even rounds a sigmoid by its place in the tensor. So the
    # only way to promise invariance is to make the very same calls for a token, whatever its batch.
    budget = per_token if call.batch_invariant else _RUN_FACTOR * scratch_values(fw, call.x)
    pieces = []
    for part in chunks(tokens, per_token, budget):
        x, weights, ids = call.x[part], call.routing_weights[part], call.ids[part]
        if call.batch_invariant:  # dispatch goes by strides and alignment too
            x, weights, ids = fw.clone(x), fw.clone(weights), fw.clone(ids)
        pieces.append(_run_tokens(call._replace(x=x, routing_weights=weights, ids=ids), run, project))
    return join_chunks(fw, pieces)
