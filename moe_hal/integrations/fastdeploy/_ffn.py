"""The experts' FFN, by whichever path FastDeploy's switches ask for."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Sequence

from moe_hal import ExpertWeights, UnsupportedError, experts, masked_experts
from moe_hal.integrations.fastdeploy._conventions import is_on, untracked
from moe_hal.plugin import (
    FP8_BLOCK,
    INDICES,
    MAX_ROWS,
    ExpertsCall,
    KernelFailedError,
    Tensor,
    check_call,
    check_tensor,
    experts_from_primitives,
    framework_of,
    warn_once,
)

# FastDeploy starts each expert's rows at a multiple of this.
ALIGNMENT = 128


def moe_ffn(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, weights: ExpertWeights) -> Tensor:
    """Each token of `x` [T,H] through its experts, weighted and summed to [T,H]. An id of -1 is skipped.

    FD_USE_PHI_MOE_PERMUTE=1 takes the path permute, batched GEMM, SwiGLU, batched GEMM, unpermute.
    FD_MOE_PROB_IN_ADVANCE=1 applies the routing weight in the SwiGLU. FD_DETERMINISTIC_MODE=1 makes a token's bits
    independent of the batch, and overrides the first switch. Nothing waits for a CUDA device.

    Args:
        weights: FastDeploy's float tensors are "in_out" on CUDA and HPU, and "out_in" on XPU and the CPU. Its wint8
            and wint4 tensors are in none of our formats: quantise the floats with `ExpertWeights.quantize`.
    """
    return _run(_as_call(x, topk_ids, topk_weights, weights), may_wait=False)


def ep_prefill_ffn(
    recv_x: Tensor | tuple[Tensor, Tensor],
    recv_topk_idx: Tensor,
    recv_topk_weights: Tensor,
    recv_num_tokens_per_expert_list: Sequence[int],
    weights: ExpertWeights,
) -> Tensor:
    """`moe_ffn` on what DeepEP's dispatch hands over. The result, [N,H], is what its combine takes.

    Args:
        recv_x: The rows received, [N,H], or FP8 rows with their fp32 scales [N, H / 128], for a bf16 result.
        recv_topk_idx: [N,K] local ids, with -1 for an expert on another rank.
        recv_num_tokens_per_expert_list: Each local expert's rows, rounded up to a multiple of 128 or not. It
            may be empty, as it is when DeepEP does not count. Paddle's own ops wait for the host, so they
            are used only if it shows that DeepEP has waited too.
    """
    x, scales = _fp8_rows(recv_x, recv_topk_idx, weights) if isinstance(recv_x, tuple | list) else (recv_x, None)
    call = _as_call(x, recv_topk_idx, recv_topk_weights, weights)._replace(x_scale=scales)
    counts = recv_num_tokens_per_expert_list
    counts = list(counts.tolist() if hasattr(counts, "tolist") else counts)
    if len(counts) not in (0, weights.num_experts) or not all(
        isinstance(n, numbers.Integral) and n >= 0 for n in counts
    ):
        raise ValueError(
            f"recv_num_tokens_per_expert_list is {counts}; expected a count for each of {weights.num_experts} experts"
        )
    return _run(call, may_wait=any(counts))


def ep_decode_ffn(recv_x: Tensor | tuple[Tensor, Tensor], counts: Tensor, weights: ExpertWeights) -> Tensor:
    """The unweighted experts, on the rows [E,capacity,H] that DeepEP's low-latency dispatch hands over."""
    parts: list[Tensor] = [untracked("recv_x", part) for part in (recv_x if isinstance(recv_x, tuple) else [recv_x])]
    pair, shape, fw = len(parts) == 2, parts[0].shape, framework_of(counts, "counts")
    if not is_on("FD_DETERMINISTIC_MODE"):
        return masked_experts(tuple(parts) if pair else parts[0], counts, weights)
    # Only `experts` promises batch invariance. To it each row is a token with one expert, or none if it is dead.
    with fw.plain_arithmetic(counts):
        live = fw.arange(shape[1], counts).reshape([1, -1]) < fw.cast(counts, "int32").reshape([-1, 1])
        ids = fw.where(live, fw.arange(shape[0], counts).reshape([-1, 1]), -1).reshape([-1, 1])
        routing = fw.cast(live, "float32").reshape([-1, 1]), ids
        parts = [part.reshape([-1, part.shape[2]]) for part in parts]
    return experts(tuple(parts) if pair else parts[0], routing, weights, batch_invariant=True).reshape(shape)


def _fp8_rows(pair: Sequence[Tensor], ids: Tensor, weights: ExpertWeights) -> tuple[Tensor, Tensor]:
    values, scales = pair
    # On the path that widens these rows, the op's own checks would come too late.
    rows, hidden = check_tensor(
        "recv_x[0]", values, ("N", getattr(weights, "hidden_size", "H")), ("float8_e4m3fn",), None
    )
    _, top_k = check_tensor("recv_topk_idx", ids, (rows, "K"), INDICES, ("recv_x[0]", values))
    if rows * top_k > MAX_ROWS:
        raise ValueError(f"recv_topk_idx has {rows * top_k} slots; expected 0 to {MAX_ROWS}")
    blocks = -(-hidden // FP8_BLOCK)
    check_tensor("recv_x[1]", scales, (rows, blocks), ("float32",), ("recv_x[0]", values))
    if hidden % FP8_BLOCK:
        raise ValueError(f"recv_x[0] has {hidden} columns; expected a multiple of {FP8_BLOCK}")
    return values, untracked("recv_x[1]", scales)


def _dequantized(values: Tensor, scales: Tensor) -> Tensor:
    fw, (rows, hidden), blocks = framework_of(values), values.shape, scales.shape[1]
    if rows == 0:
        return fw.zeros((0, hidden), "bfloat16", values)
    with fw.plain_arithmetic(values):
        wide = fw.cast(values, "float32").reshape([rows, blocks, FP8_BLOCK])
        return fw.cast(wide * scales.reshape([rows, blocks, 1]), "bfloat16").reshape([rows, hidden])


def _as_call(x: Tensor, ids: Tensor, routing_weights: Tensor, weights: ExpertWeights) -> ExpertsCall:
    if not isinstance(weights, ExpertWeights):
        raise TypeError(f"weights is a {type(weights).__name__}; expected an ExpertWeights")
    fw, tensors = framework_of(weights.down), weights.tensors()
    if any(map(fw.needs_grad, tensors.values())):
        weights = dataclasses.replace(weights, **{name: fw.detach(tensor) for name, tensor in tensors.items()})
    # A bias added after the down projection would miss a weight that was applied before it.
    in_advance = is_on("FD_MOE_PROB_IN_ADVANCE") and weights.down_bias is None
    x, routing_weights = untracked("x", x), untracked("topk_weights", routing_weights)
    at, invariant = "activation" if in_advance else "output", is_on("FD_DETERMINISTIC_MODE")
    return ExpertsCall(framework_of(x, "x"), x, routing_weights, ids, weights, at, invariant)


def _run(call: ExpertsCall, may_wait: bool) -> Tensor:
    def by(backend: str | None) -> Tensor:
        x, routing = call.x if call.x_scale is None else (call.x, call.x_scale), (call.routing_weights, call.ids)
        return experts(
            x, routing, call.weights, weight_at=call.weight_at, batch_invariant=call.batch_invariant, backend=backend
        )

    if call.batch_invariant or not is_on("FD_USE_PHI_MOE_PERMUTE"):
        return by(None)
    if call.x_scale is not None:
        call = call._replace(x=_dequantized(call.x, call.x_scale), x_scale=None)
    if may_wait and call.weights.layout == "in_out":
        try:
            return by("paddle_native")
        except KernelFailedError as error:
            warn_once(__name__, f"FD_USE_PHI_MOE_PERMUTE is using moe_hal's ops in place of Paddle's: {error}")
        except UnsupportedError:
            pass  # the framework lacks the ops, or they do not take such a layer
    check_call(call)
    return experts_from_primitives(call, alignment=ALIGNMENT)
