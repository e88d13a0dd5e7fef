"""The public ops. Each packs its arguments into a call and hands that to dispatch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from moe_hal._base.limits import MAX_ALIGNMENT, MAX_EXPERTS
from moe_hal._base.validate import check_count
from moe_hal._contract import (
    SILU,
    Activation,
    Call,
    ExpertsCall,
    ExpertWeights,
    GroupedGemmCall,
    LayerCall,
    MaskedExpertsCall,
    PermuteCall,
    Permuted,
    RouteCall,
    RouterConfig,
    RouterLogitsCall,
    Routing,
    SwigluCall,
    UnpermuteCall,
    as_activation,
    finish_weights,
    for_kernels,
    rows_and_scales,
)
from moe_hal._dispatch.dispatcher import Explanation, choose, forced_backend, runner_for
from moe_hal._dispatch.record import record_ids
from moe_hal._dispatch.tracing import Tracer, adapter_for
from moe_hal._frameworks import Tensor
from moe_hal._frameworks.paddle_translators import described_by, keep_source
from moe_hal._frameworks.tracing import outside_paddle_graph


def _run(call: Call, backend: str | None) -> Any:
    if isinstance(call.fw, Tracer):
        return call.fw.run(call, backend)
    return runner_for(call, forced_backend(backend))(call)


def _make_and_run(lead: Tensor, backend: str | None, make_call: Callable[..., Call], *rest: Any) -> Any:
    return _run(make_call(lead, *rest), backend)


def _router_logits_call(x: Tensor, weight: Tensor, bias: Tensor | None, batch_invariant: bool) -> RouterLogitsCall:
    return RouterLogitsCall(adapter_for(x, "x"), x, weight, bias, batch_invariant)


def router_logits(
    x: Tensor, weight: Tensor, *, bias: Tensor | None = None, batch_invariant: bool = False, backend: str | None = None
) -> Tensor:
    """`x @ weight.T + bias` as fp32 [T,E], from `x` [T,H], `weight` [E,H] and `bias` [E], each of any float dtype.

    Sums are in fp32 or better, whatever the framework's autocast and TF32 settings.

    Args:
        batch_invariant: Makes a token's bits independent of the rest of the batch.
    """
    return outside_paddle_graph(_make_and_run, x, backend, _router_logits_call, weight, bias, batch_invariant)


def _check_config(config: RouterConfig) -> None:
    if not isinstance(config, RouterConfig):
        raise TypeError(f"config is a {type(config).__name__}; expected a RouterConfig")


def _route_call(
    logits: Tensor,
    config: RouterConfig,
    bias: Tensor | None,
    replay_ids: Tensor | None,
    batch_invariant: bool,
    choice: Tensor | None = None,
) -> RouteCall:
    _check_config(config)
    fw = adapter_for(logits, "logits")
    return RouteCall(fw, logits, for_kernels(config), bias, replay_ids, choice, batch_invariant)


@described_by(lambda logits, backend, *rest: _run(_route_call(logits, *rest), backend))
def _run_route(logits: Tensor, backend: str | None, config: RouterConfig, *rest: Any) -> Routing:
    call = _route_call(logits, config, *rest)
    routing: Routing = _run(call, backend)
    if config.topk_reduce_func is None:
        return routing
    return Routing(finish_weights(call.fw, routing.weights, config), routing.ids)


def route(
    logits: Tensor,
    config: RouterConfig,
    *,
    bias: Tensor | None = None,
    replay_ids: Tensor | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Routing:
    """Choose `config.top_k` experts for each row of `logits` [T,E]. All arithmetic is fp32.

    `scores` is `config.scoring` of the logits, with NaN as the lowest logit. The ids are the best K
    by `scores + bias` within the best groups, best first, and ties go to the lower index. The weights are
    their unbiased scores, renormalised if asked and then multiplied by `config.scale`.

    Args:
        bias: [E] or [1,E]. It affects the choice alone.
        replay_ids: [T,K] ids to use instead of choosing. One that is out of range is kept, with weight 0.
        batch_invariant: Makes a token's bits independent of the rest of the batch.
    """
    return outside_paddle_graph(_run_route, logits, backend, config, bias, replay_ids, batch_invariant)


def select(scores: Tensor, choice: Tensor, config: RouterConfig, *, backend: str | None = None) -> Routing:
    """`route` for a caller that has already computed `scores` and `choice = scores + bias`."""
    return outside_paddle_graph(_run_route, scores, backend, config, None, None, False, choice)


def _permute_call(x: Tensor, ids: Tensor, num_experts: int, alignment: int) -> PermuteCall:
    # Plain integers, because Paddle cannot size a tensor with a NumPy one.
    counts = check_count("num_experts", num_experts, MAX_EXPERTS), check_count("alignment", alignment, MAX_ALIGNMENT)
    return PermuteCall(adapter_for(x, "x"), x, ids, *counts)


def permute(x: Tensor, ids: Tensor, num_experts: int, alignment: int = 1, *, backend: str | None = None) -> Permuted:
    """Copy each row of `x` [T,H] once per slot of `ids` [T,K], ordered by expert, then token, then slot.

    Each expert's rows start at a multiple of `alignment`, and padding rows are zero. A slot whose id is out
    of range is skipped, and its `row_of` is -1. The number of rows depends on shapes alone.
    """
    permuted: Permuted = outside_paddle_graph(_make_and_run, x, backend, _permute_call, ids, num_experts, alignment)
    return permuted


def _grouped_gemm_call(rows: Tensor, *args: Any, **options: Any) -> GroupedGemmCall:
    return GroupedGemmCall(adapter_for(rows, "rows"), rows, *args, **options)


def grouped_gemm(
    rows: Tensor,
    weights: Tensor,
    offsets: Tensor,
    *,
    layout: str = "out_in",
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    power_of_two_scales: bool = False,
    format: str | None = None,
    zero: Tensor | None = None,
    global_scale: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Multiply `rows[offsets[e]:offsets[e + 1]]` by expert e's matrix, accumulating in fp32.

    Rows that belong to no expert give zeros. Offsets are clamped to [0, R], and one below its
    predecessor is raised to it.

    Args:
        weights: [E,out,in] for layout "out_in", [E,in,out] for "in_out".
        bias: [E,out].
        scale, power_of_two_scales, format, zero, global_scale: For quantised weights, as in `ExpertWeights`.
    """
    parts = bias, scale, power_of_two_scales, format, zero, global_scale
    return outside_paddle_graph(_make_and_run, rows, backend, _grouped_gemm_call, weights, offsets, layout, *parts)


def _swiglu_call(x: Tensor, row_scale: Tensor | None, activation: Activation | str, interleaved: bool) -> SwigluCall:
    return SwigluCall(adapter_for(x, "x"), x, row_scale, as_activation(activation), interleaved)


def swiglu(
    x: Tensor,
    row_scale: Tensor | None = None,
    *,
    activation: Activation | str = SILU,
    interleaved: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`silu(gate) * up * row_scale` in fp32, from `x` [R,2I] to [R,I].

    The gate is the first half of `x`, or every other column if `interleaved`. `row_scale` is [R] or [R,1].
    An activation with no gate maps [R,I] to [R,I].
    """
    return outside_paddle_graph(_make_and_run, x, backend, _swiglu_call, row_scale, activation, interleaved)


def _unpermute_call(rows: Tensor, row_of: Tensor, weights: Tensor | None) -> UnpermuteCall:
    return UnpermuteCall(adapter_for(rows, "rows"), rows, row_of, weights)


def unpermute(rows: Tensor, row_of: Tensor, weights: Tensor | None = None, *, backend: str | None = None) -> Tensor:
    """`y[t] = sum over k of weights[t,k] * rows[row_of[t,k]]`, in fp32 and in a fixed order.

    Without weights it is a plain sum. A slot whose row is out of range is skipped, whatever its weight.
    """
    return outside_paddle_graph(_make_and_run, rows, backend, _unpermute_call, row_of, weights)


def _experts_call(
    x: Tensor,
    routing: Sequence[Tensor],
    weights: ExpertWeights,
    weight_at: str,
    batch_invariant: bool,
    out: Tensor | None,
    x_scale: Tensor | None,
    expert_map: Tensor | None,
) -> ExpertsCall:
    if not isinstance(routing, (tuple, list)) or len(routing) != 2:
        raise TypeError(f"routing is a {type(routing).__name__}; expected a (weights, ids) pair")
    fw = adapter_for(x, "x")
    return ExpertsCall(fw, x, routing[0], routing[1], weights, weight_at, batch_invariant, out, x_scale, expert_map)


def _run_experts(
    x: Tensor,
    backend: str | None,
    routing: Sequence[Tensor],
    weights: ExpertWeights,
    at: str,
    invariant: bool,
    out: Tensor,
    x_scale: Tensor,
    expert_map: Tensor,
) -> Tensor:
    """`_make_and_run` without the packing of its arguments, which shows in a layer's host time."""
    return _run(_experts_call(x, routing, weights, at, invariant, out, x_scale, expert_map), backend)


def experts(
    x: Tensor | tuple[Tensor, Tensor],
    routing: Sequence[Tensor],
    weights: ExpertWeights,
    *,
    weight_at: str = "output",
    batch_invariant: bool = False,
    out: Tensor | None = None,
    expert_map: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Run each token of `x` [T,H] through its experts, and sum the weighted results to [T,H].

    A slot whose id is negative or at least E is skipped, whatever its weight. Duplicate ids count twice.
    Sums are in fp32 and in a fixed order, so the same call always gives the same bits.

    Args:
        x: Floats, or a pair of e4m3 rows and their fp32 scales [T,ceil(H/128)]. FP8 weights take such rows as they
            are, and other weights get their values. The result then has the dtype of `out`, or else bfloat16.
        routing: Any (weights, ids) pair, each [T,K].
        weight_at: Where the routing weight multiplies: the expert's "output", its "activation" before the
            down projection, or its "input".
        batch_invariant: Makes a token's bits independent of the rest of the batch.
        out: Receives the result. It must not overlap an input.
        expert_map: For each global id, the index of that expert in `weights`, or anything out of range if it is
            elsewhere. A slot whose id lies outside the map is skipped too.
    """
    scales = None
    if isinstance(x, (tuple, list)):
        x, scales = rows_and_scales(x)
    return outside_paddle_graph(
        _run_experts, x, backend, routing, weights, weight_at, batch_invariant, out, scales, expert_map
    )


def _masked_experts_call(
    x: Tensor, counts: Tensor, weights: ExpertWeights, x_scale: Tensor | None, out: Tensor | None
) -> MaskedExpertsCall:
    return MaskedExpertsCall(adapter_for(x, "x"), x, counts, weights, x_scale, out)


def masked_experts(
    x: Tensor | tuple[Tensor, Tensor],
    counts: Tensor,
    weights: ExpertWeights,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Run the first `counts[e]` rows of `x[e]` through expert e, for `x` [E,capacity,H] and `counts` [E].

    The result has the shape of `x`, and no routing weight is applied. Counts are clamped to [0, capacity]. The rows
    beyond them are dead: they may hold anything in `x`, never reach a live row, and are unspecified in the result.

    Args:
        x: Floats, or a pair of e4m3 rows and their fp32 scales [E,capacity,ceil(H/128)], as in `experts`.
        out: Receives the result. It must not overlap an input.
    """
    rows, scales = rows_and_scales(x)
    return outside_paddle_graph(_make_and_run, rows, backend, _masked_experts_call, counts, weights, scales, out)


def _layer_call(
    x: Tensor,
    record: Any,
    router_weight: Tensor,
    config: RouterConfig,
    weights: ExpertWeights,
    selection_bias: Tensor | None,
    logit_bias: Tensor | None,
    shared: ExpertWeights | None,
    shared_gate: Tensor | None,
    replay_ids: Tensor | None,
    weight_at: str,
    batch_invariant: bool,
    out: Tensor | None,
) -> LayerCall:
    _check_config(config)
    parts = x, router_weight, config, weights, selection_bias, logit_bias, shared, shared_gate, replay_ids
    return LayerCall(adapter_for(x, "x"), *parts, weight_at, batch_invariant, record is not None, out)


def run_layer(call: LayerCall, record: Any, backend: str | None) -> Tensor:
    output, ids = _run(call, backend)
    if record is not None:
        record_ids(call.fw, record, ids, call.router_weight.shape[0], may_skip=call.replay_ids is not None)
    return output


def _make_and_run_layer(x: Tensor, backend: str | None, record: Any, *rest: Any) -> Tensor:
    return run_layer(_layer_call(x, record, *rest), record, backend)


def layer(
    x: Tensor,
    router_weight: Tensor,
    config: RouterConfig,
    weights: ExpertWeights,
    *,
    selection_bias: Tensor | None = None,
    logit_bias: Tensor | None = None,
    shared: ExpertWeights | None = None,
    shared_gate: Tensor | None = None,
    replay_ids: Tensor | None = None,
    record: Any = None,
    weight_at: str = "output",
    batch_invariant: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`router_logits`, `route`, `experts` and a shared expert as one op, from `x` [T,H] to the same shape and dtype.

    Args:
        router_weight, logit_bias: [E,H] and [E], the router's linear layer.
        selection_bias, replay_ids: `route`'s `bias` and `replay_ids`.
        shared: One more expert, of any width and format, that every token goes through unscaled.
        shared_gate: [1,H]. The shared expert's output is multiplied by `sigmoid(x @ shared_gate.T)`.
        record: Receives the ids: an integer tensor [T,K], or a function of them.
        weight_at, batch_invariant, out: As in `experts`. Invariance covers the router too.
    """
    parts = router_weight, config, weights, selection_bias, logit_bias, shared, shared_gate, replay_ids
    return outside_paddle_graph(_make_and_run_layer, x, backend, record, *parts, weight_at, batch_invariant, out)


_CALL_OF_OP: dict[Callable[..., Any], Callable[..., Call]] = {
    route: _route_call,
    permute: _permute_call,
    grouped_gemm: _grouped_gemm_call,
    swiglu: _swiglu_call,
    unpermute: _unpermute_call,
    experts: _experts_call,
    masked_experts: _masked_experts_call,
    router_logits: _router_logits_call,
    layer: _layer_call,
}
keep_source(*_CALL_OF_OP)


def explain(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Say which kernel would serve `op(*args, **kwargs)`, and why no better one does.

    It compiles that kernel if need be, but does not run the call.
    """
    if op not in _CALL_OF_OP:
        raise ValueError(f"op is {op!r}; expected one of moe_hal's {', '.join(f.__name__ for f in _CALL_OF_OP)}")
    bound = inspect.signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    forced = forced_backend(bound.arguments.pop("backend"))
    if op in (experts, masked_experts):
        bound.arguments["x"], bound.arguments["x_scale"] = rows_and_scales(bound.arguments["x"])
    return choose(_CALL_OF_OP[op](**bound.arguments), forced).explanation
