"""`experts` from the four primitives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moe_hal._contract import Call, ExpertsCall, PermuteCall, SwigluCall, UnpermuteCall, gemm_call
from moe_hal._dispatch.tracing import run_call
from moe_hal._frameworks import Tensor


def experts_from_primitives(
    call: ExpertsCall,
    run: Callable[[Call], Any] = run_call,
    *,
    alignment: int = 1,
    activate: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Permute, GEMM, activation, GEMM and unpermute, on all of the call's tokens at once.

    Each step rounds to the dtype of `x`. `call.out` and `call.batch_invariant` are left to the caller.

    Args:
        run: Serves each primitive's call. By default that is as the public ops do, under torch.compile too.
            A kernel passes `run_primitive`.
        alignment: As in `permute`.
        activate: Maps the first GEMM's result to [R,I], in place of the weights' own activation.
    """
    fw, weights, dtype = call.fw, call.weights, call.fw.dtype(call.x)
    (gate_up, down), experts, power_of_two = weights.linears, weights.num_experts, weights.power_of_two_scales
    rows, offsets, row_of = run(PermuteCall(fw, call.x, call.ids, experts, alignment))
    if call.x.shape[0] == 0:
        return fw.zeros(call.x.shape, dtype, call.x)

    factors = None
    if call.weight_at != "output":  # permuting the slots as if each were a token gives every row its weight
        slots = fw.cast(call.routing_weights, "float32").reshape([-1, 1])
        factors = run(PermuteCall(fw, slots, call.ids.reshape([-1, 1]), experts, alignment)).rows
    if call.weight_at == "input":
        rows, factors = fw.cast(fw.cast(rows, "float32") * factors, dtype), None
    rows = run(gemm_call(fw, rows, gate_up, offsets, power_of_two))
    if activate is None:
        rows = run(SwigluCall(fw, rows, factors, call.activation, weights.interleaved))
    else:
        rows = fw.cast(activate(rows) if factors is None else fw.cast(activate(rows), "float32") * factors, dtype)
    rows = run(gemm_call(fw, rows, down, offsets, power_of_two))
    return run(UnpermuteCall(fw, rows, row_of, call.routing_weights if call.weight_at == "output" else None))
