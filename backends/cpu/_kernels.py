"""The CPU kernels: each allocates its results, and hands C the tensors where they lie."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from moe_hal.backends.cpu import _layer
from moe_hal.backends.cpu._arguments import (
    FORMATS,
    activation_argument,
    experts_arguments,
    linear_argument,
    select_arguments,
)
from moe_hal.backends.cpu._function import Function
from moe_hal.plugin import (
    SCORINGS,
    ExpertsCall,
    GroupedGemmCall,
    Kernel,
    MaskedExpertsCall,
    PermuteCall,
    Permuted,
    RouteCall,
    Routing,
    SwigluCall,
    Tensor,
    UnpermuteCall,
    any_count,
    scores_and_choice,
)

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "clamped_silu", "limited_silu", "capped_silu", "relu2")


def _select(first: RouteCall) -> Callable[[RouteCall], Routing]:
    fw, function = first.fw, Function("select", first.fw, **select_arguments(first.config))

    def run(call: RouteCall) -> Routing:
        scores, choice = map(fw.contiguous, scores_and_choice(call))
        shape = (scores.shape[0], call.config.top_k)
        routing = Routing(fw.empty(shape, "float32", scores), fw.empty(shape, "int32", scores))
        function(call, scores=scores, choice=choice, replay_ids=call.replay_ids, **routing._asdict())
        return routing

    return run


def _permute(first: PermuteCall) -> Callable[[PermuteCall], Permuted]:
    fw, dtype, function = first.fw, first.fw.dtype(first.x), Function("permute", first.fw, alignment=first.alignment)

    def run(call: PermuteCall) -> Permuted:
        x = call.x
        permuted = Permuted(
            fw.empty((call.num_rows, x.shape[1]), dtype, x),
            fw.empty((call.num_experts + 1,), "int32", x),
            fw.empty(call.ids.shape, "int32", x),
        )
        function(call, x=x, ids=call.ids, **permuted._asdict())
        return permuted

    return run


def _grouped_gemm(first: GroupedGemmCall) -> Callable[[GroupedGemmCall], Tensor]:
    fw, dtype, outputs = first.fw, first.fw.dtype(first.rows), first.linear.outputs
    linear = linear_argument(fw, first.linear, ("weights", ""), dtype, first.power_of_two_scales)
    function = Function("grouped_gemm", fw, linear=linear)

    def run(call: GroupedGemmCall) -> Tensor:
        out = fw.empty((call.rows.shape[0], outputs), dtype, call.rows)
        function(call, rows=call.rows, offsets=call.offsets, out=out)
        return out

    return run


def _swiglu(first: SwigluCall) -> Callable[[SwigluCall], Tensor]:
    fw, dtype = first.fw, first.fw.dtype(first.x)
    function = Function("swiglu", fw, activation=activation_argument(first.activation, first.interleaved))
    width = first.x.shape[1] // (2 if first.activation.gated else 1)

    def run(call: SwigluCall) -> Tensor:
        out = fw.empty((call.x.shape[0], width), dtype, call.x)
        function(call, x=call.x, row_scale=call.row_scale, out=out)
        return out

    return run


def _unpermute(first: UnpermuteCall) -> Callable[[UnpermuteCall], Tensor]:
    fw, dtype, function = first.fw, first.fw.dtype(first.rows), Function("unpermute", first.fw)

    def run(call: UnpermuteCall) -> Tensor:
        out = fw.empty((call.row_of.shape[0], call.rows.shape[1]), dtype, call.rows)
        function(call, rows=call.rows, row_of=call.row_of, weights=call.weights, out=out)
        return out

    return run


def _experts(first: ExpertsCall) -> Callable[[ExpertsCall], Tensor]:
    fw, dtype = first.fw, first.dtype
    function = Function("experts", fw, **experts_arguments(fw, first.weights, "weights", dtype, first.weight_at))
    allocate = fw.row_allocator(first.x.shape[1], dtype, first.x)

    def run(call: ExpertsCall) -> Tensor:
        x, factors, ids = call.x, call.routing_weights, call.ids
        out = allocate(x.shape[0], x) if call.out is None else call.out
        function(call, x=x, routing_weights=factors, ids=ids, out=out, x_scale=call.x_scale, expert_map=call.expert_map)
        return out

    return run


def _masked_experts(first: MaskedExpertsCall) -> Callable[[MaskedExpertsCall], Tensor]:
    fw, dtype = first.fw, first.dtype
    function = Function("masked_experts", fw, **experts_arguments(fw, first.weights, "weights", dtype, "output"))

    def run(call: MaskedExpertsCall) -> Tensor:
        out = fw.empty(call.x.shape, dtype, call.x) if call.out is None else call.out
        function(call, x=call.x, x_scale=call.x_scale, counts=call.counts, out=out)
        return out

    return run


_ANY_EXPERTS: dict[str, Any] = {"formats": (*FORMATS,), "activations": _ACTIVATIONS, "token_range": any_count}

KERNELS = (
    Kernel("route", "select", prepare=_select, scorings=SCORINGS, token_range=any_count, extras=("invariant_routing",)),
    Kernel("permute", "native", prepare=_permute, token_range=any_count),
    Kernel("grouped_gemm", "native", prepare=_grouped_gemm, formats=(*FORMATS,), token_range=any_count),
    Kernel("swiglu", "native", prepare=_swiglu, activations=_ACTIVATIONS, token_range=any_count),
    Kernel("unpermute", "native", prepare=_unpermute, token_range=any_count),
    Kernel("experts", "fused", prepare=_experts, extras=("fp8_x", "expert_map"), **_ANY_EXPERTS),
    Kernel("masked_experts", "fused", prepare=_masked_experts, extras=("fp8_x",), **_ANY_EXPERTS),
    Kernel("router_logits", "native", prepare=_layer.router_logits, token_range=any_count),
    *(
        Kernel("layer", name, objection=objection, prepare=prepare, scorings=SCORINGS, **_ANY_EXPERTS)
        for name, objection, prepare in (
            ("fused", _layer.objection_to_fusing, functools.partial(_layer.layer, scores_itself=True)),
            ("select", _layer.objection_to_selecting, functools.partial(_layer.layer, scores_itself=False)),
        )
    ),
)
