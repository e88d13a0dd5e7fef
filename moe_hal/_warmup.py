"""Compiles a layer's kernels ahead of serving."""

from __future__ import annotations

from typing import Any

import numpy as np

from moe_hal._base.limits import MAX_ROWS, MAX_TOP_K
from moe_hal._base.validate import check_choice, check_count
from moe_hal._contract import ExpertWeights, RouterConfig
from moe_hal._formats import FP8_BLOCK
from moe_hal._frameworks import FLOATS, INDICES, Tensor, framework_of
from moe_hal._frameworks.checks import check_tensor
from moe_hal._ops import experts, explain, masked_experts, route


def token_counts(max_tokens: int) -> list[int]:
    """A kernel serves a range of batch sizes, and past four tokens no range falls between two powers of two."""
    sizes = [3, *(1 << power for power in range(max_tokens.bit_length() + 1))]
    return sorted({min(size, max_tokens) for size in sizes})


def default_dtype(weights: ExpertWeights) -> str:
    return "bfloat16" if weights.quantization else framework_of(weights.down).dtype(weights.down)


def warmup(
    weights: ExpertWeights,
    router: RouterConfig | int,
    *,
    dtype: str | None = None,
    max_tokens: int = 8192,
    bias: Tensor | None = None,
    logits_dtype: str = "float32",
    weight_at: str = "output",
    batch_invariant: bool = False,
    backend: str | None = None,
    expert_map: Tensor | None = None,
    fp8_x: bool = False,
    capacity: int | None = None,
) -> None:
    """Compile and load every kernel that `route` and `experts` need for 1 to `max_tokens` tokens.

    Args:
        router: The layer's routing, or just its top-k to prepare `experts` alone.
        dtype: The hidden states' dtype. By default the weights', or bfloat16 if they are quantised.
        bias, logits_dtype, weight_at, batch_invariant, backend, expert_map: As the layer will pass them.
        fp8_x: Whether `x` will be FP8 rows and their scales. `dtype` is then the result's.
        capacity: Also prepares `masked_experts`, for this many rows an expert.
    """
    if not isinstance(weights, ExpertWeights):
        raise TypeError(f"weights is a {type(weights).__name__}; expected an ExpertWeights")
    like = weights.down
    fw = framework_of(like)
    dtype = dtype or default_dtype(weights)
    check_choice("dtype", dtype, FLOATS)
    check_choice("logits_dtype", logits_dtype, FLOATS)
    top_k = router.top_k if isinstance(router, RouterConfig) else check_count("router", router, MAX_TOP_K)
    check_count("max_tokens", max_tokens, MAX_ROWS // top_k)
    check_choice("fp8_x", fp8_x, (True, False))
    if capacity is not None:
        check_count("capacity", capacity, MAX_ROWS // weights.num_experts)
    scored = weights.num_experts
    if expert_map is not None:
        (scored,) = check_tensor("expert_map", expert_map, ("global experts",), INDICES, ("down", like))
        expert_map = fw.zeros((scored,), fw.dtype(expert_map), like)  # so that the live slot below stays live

    def states(*rows: int) -> dict[str, Any]:
        shape = (*rows, weights.hidden_size)
        if not fp8_x:
            return {"x": fw.zeros(shape, dtype, like)}
        codes = fw.from_numpy(np.zeros(shape, "float8_e4m3fn"), fw.device(like))
        scales = fw.zeros((*rows, -(-weights.hidden_size // FP8_BLOCK)), "float32", like)
        return {"x": (codes, scales), "out": None if dtype == "bfloat16" else fw.empty(shape, dtype, like)}

    for tokens in token_counts(max_tokens):
        if isinstance(router, RouterConfig):
            logits = fw.zeros((tokens, scored), logits_dtype, like)
            route(logits, router, bias=bias, backend=backend)
            if batch_invariant:  # planned and not run, since a composite would go through every tile
                explain(route, logits, router, bias=bias, batch_invariant=True, backend=backend)
        ids = np.full((tokens, top_k), -1, np.int32)
        ids[0, 0] = 0  # one live slot reaches every stage, and the skipped ones cost nothing
        routing = fw.zeros(ids.shape, "float32", like), fw.from_numpy(ids, fw.device(like))
        options: dict[str, Any] = {"weight_at": weight_at, "batch_invariant": batch_invariant, "expert_map": expert_map}
        experts(routing=routing, weights=weights, backend=backend, **options, **states(tokens))
    if capacity is not None:
        counts = fw.from_numpy(np.eye(1, weights.num_experts, dtype=np.int32)[0], fw.device(like))
        masked_experts(counts=counts, weights=weights, backend=backend, **states(weights.num_experts, capacity))
    fw.synchronize(fw.device(like))
