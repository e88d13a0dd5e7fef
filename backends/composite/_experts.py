"""`experts` from the four primitives, a bounded run of tokens at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moe_hal.plugin import (
    Call,
    ExpertsCall,
    GroupedGemmCall,
    PermuteCall,
    SwigluCall,
    Tensor,
    UnpermuteCall,
    chunks,
    join_chunks,
    scratch_values,
)

# Every run of tokens reads the weights again, so runs are longer than the primitives' own chunks.
_RUN_FACTOR = 4


def _weight_of_rows(call: ExpertsCall, run: Callable[[Call], Any]) -> Tensor:
    """Each permuted row's routing weight, [R,1]: the slots permuted as if each were a token."""
    weights = call.fw.cast(call.routing_weights, "float32").reshape([-1, 1])
    return run(PermuteCall(call.fw, weights, call.ids.reshape([-1, 1]), call.weights.num_experts, 1)).rows


def _run_tokens(call: ExpertsCall, run: Callable[[Call], Any]) -> Tensor:
    fw, w = call.fw, call.weights

    def project(rows: Tensor, matrices: Tensor, bias: Tensor | None, scale: Tensor | None) -> Tensor:
        return run(GroupedGemmCall(fw, rows, matrices, offsets, w.layout, bias, scale, w.power_of_two_scales))

    # Rounding to half on the way to fp8 would send some values to the wrong fp8 neighbour.
    x = fw.cast(call.x, "float32") if w.quantization == "fp8_block" else call.x
    rows, offsets, row_of = run(PermuteCall(fw, x, call.ids, w.num_experts, 1))
    if call.weight_at == "input":
        rows = fw.cast(fw.cast(rows, "float32") * _weight_of_rows(call, run), fw.dtype(x))
    rows = project(rows, w.gate_up, w.gate_up_bias, w.gate_up_scale)
    row_scale = _weight_of_rows(call, run) if call.weight_at == "activation" else None
    rows = run(SwigluCall(fw, rows, row_scale, call.activation, w.interleaved))
    rows = project(rows, w.down, w.down_bias, w.down_scale)
    result = run(UnpermuteCall(fw, rows, row_of, call.routing_weights if call.weight_at == "output" else None))
    return fw.cast(result, fw.dtype(call.x))


def experts(call: ExpertsCall, run: Callable[[Call], Any]) -> Tensor:
    """`run` serves each primitive's call."""
    fw, w, (tokens, top_k) = call.fw, call.weights, call.ids.shape
    per_token = top_k * max(w.hidden_size, 2 * w.intermediate_size)
    # A framework picks its GEMM kernel by shape, and even rounds a sigmoid by its place in the tensor. So the
    # only way to promise invariance is to make the very same calls for a token, whatever its batch.
    budget = per_token if call.batch_invariant else _RUN_FACTOR * scratch_values(fw, call.x)
    pieces = []
    for part in chunks(tokens, per_token, budget):
        x, weights, ids = call.x[part], call.routing_weights[part], call.ids[part]
        if call.batch_invariant:  # dispatch goes by strides and alignment too
            x, weights, ids = fw.clone(x), fw.clone(weights), fw.clone(ids)
        pieces.append(_run_tokens(call._replace(x=x, routing_weights=weights, ids=ids), run))
    return join_chunks(fw, pieces)
