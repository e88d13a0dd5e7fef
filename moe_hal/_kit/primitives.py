"""`experts` from the four primitives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moe_hal._contract import (
    Call,
    ExpertsCall,
    GroupedGemmCall,
    PermuteCall,
    Permuted,
    SwigluCall,
    UnpermuteCall,
    gemm_call,
)
from moe_hal._dispatch.tracing import run_call
from moe_hal._formats.rounding import next_power_of_two
from moe_hal._frameworks import Tensor


def _down_within_range(call: ExpertsCall, run: Callable[[Call], Any], activated: Permuted) -> Tensor:
    """The second GEMM and the sum, for fp16, in which an expert's output can overflow though its weighted one fits.

    A large row is divided by a power of two, which is exact, and its routing weight is multiplied by it. The bias
    must not grow with that weight, so it is summed apart.
    """
    fw, (rows, offsets, row_of), down = call.fw, activated, call.weights.linears[1]
    with fw.plain_arithmetic(rows):
        rows, weights = fw.cast(rows, "float32"), fw.cast(call.routing_weights, "float32")
        divisors = next_power_of_two(fw, fw.clip(fw.max(fw.abs(rows)), 1.0, None))
        rows = fw.cast(rows / divisors, "float16")
        rows = run(gemm_call(fw, rows, down._replace(bias=None), offsets, call.weights.power_of_two_scales))
        factors = weights * fw.take(divisors.reshape([-1]), fw.where(row_of >= 0, row_of, 0))
        result = run(UnpermuteCall(fw, rows, row_of, factors))
        if down.bias is None:
            return result
        biases = run(UnpermuteCall(fw, fw.cast(down.bias, "float32"), call.ids, weights))
        return fw.cast(fw.cast(result, "float32") + biases, "float16")


def experts_from_primitives(
    call: ExpertsCall,
    run: Callable[[Call], Any] = run_call,
    *,
    alignment: int = 1,
    activate: Callable[[Tensor], Tensor] | None = None,
    project: Callable[[GroupedGemmCall], Tensor] | None = None,
) -> Tensor:
    """Permute, GEMM, activation, GEMM and unpermute, on all of the call's tokens at once.

    Each step rounds to the dtype of `x`. `call.out` and `call.batch_invariant` are left to the caller, and the
    call must have no `x_scale` or `expert_map`.

    Args:
        run: Serves each primitive's call. By default that is as the public ops do, under torch.compile too.
            A kernel passes `run_primitive`.
        alignment: As in `permute`.
        activate: Maps the first GEMM's result to [R,I], in place of the weights' own activation.
        project: Serves the first GEMM, in place of `run`.
    """
    if call.x_scale is not None or call.expert_map is not None:
        raise ValueError("the call has an x_scale or an expert_map; expected the caller to have resolved them")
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
    rows = (project or run)(gemm_call(fw, rows, gate_up, offsets, power_of_two))
    if activate is None:
        rows = run(SwigluCall(fw, rows, factors, call.activation, weights.interleaved))
    else:
        rows = fw.cast(activate(rows) if factors is None else fw.cast(activate(rows), "float32") * factors, dtype)
    if dtype == "float16" and call.weight_at == "output":
        return _down_within_range(call, run, Permuted(rows, offsets, row_of))
    rows = run(gemm_call(fw, rows, down, offsets, power_of_two))
    return run(UnpermuteCall(fw, rows, row_of, call.routing_weights if call.weight_at == "output" else None))
