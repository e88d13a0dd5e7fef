"""`router_logits` and `layer`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moe_hal.backends.cpu._arguments import address_of, matmul_address
from moe_hal.backends.cpu._function import Function
from moe_hal.plugin import FORMATS, LayerCall, Linear, RouterLogitsCall, Tensor, scores_and_choice


def _as_row(function: Function, name: str, first: Tensor | None) -> Callable[[Tensor], Any]:
    """Gives api.h's Tensor [1,E] for a bias [E] or [1,E] that is laid out like `first`."""
    if first is None:
        return lambda bias: ()
    fw = function.fw
    form = function.constant(fw.dtype(first)), (1, first.shape[-1]), (0, fw.strides(first)[-1])
    return lambda bias: (address_of(fw, name, bias), *form)


def _linear_layer(function: Function, first: RouterLogitsCall) -> Callable[[Tensor, Tensor | None], Any]:
    """Gives api.h's Linear for a weight and a bias that are laid out like those of `first`."""
    fw, shape, dtype = first.fw, tuple(first.weight.shape), first.fw.dtype(first.weight)
    # Dot products of bf16 pairs would round weights of another dtype.
    rows_dtype = fw.dtype(first.x) if dtype == "bfloat16" else "float32"
    fixed = {"matmul": matmul_address(fw, Linear(FORMATS["dense"], "out_in", first.weight), rows_dtype)}
    fixed["inputs"] = shape[1]
    form = function.constant(dtype), (1, *shape), (0, *fw.strides(first.weight))
    row = _as_row(function, "bias", first.bias)
    return lambda weight, bias: {**fixed, "data": (address_of(fw, "weight", weight), *form), "bias": row(bias)}


def router_logits(first: RouterLogitsCall) -> Callable[[RouterLogitsCall], Tensor]:
    fw, function, outputs = first.fw, Function("router_logits", first.fw), first.weight.shape[0]
    linear = _linear_layer(function, first)

    def run(call: RouterLogitsCall) -> Tensor:
        out = fw.empty((call.x.shape[0], outputs), "float32", call.x)
        function({"x": call.x, "out": out}, linear=linear(call.weight, call.bias))
        return out

    return run


def objection_to_fusing(call: LayerCall) -> str | None:
    if call.config.scoring == "sigmoid" and call.selection_bias is not None:
        return "noaux_tc is fused only on CUDA"
    return None if call.config.fused else "it computes the scores itself, which fused=False rules out"


def objection_to_selecting(call: LayerCall) -> str | None:
    is_trainers = not (call.config.fused or call.batch_invariant)
    return "it computes the logits itself, which fused=False rules out" if is_trainers else None


def layer(first: LayerCall, scores_itself: bool) -> Callable[[LayerCall], tuple[Tensor, Tensor | None]]:
    fw, dtype, function, top_k = first.fw, first.fw.dtype(first.x), Function("layer", first.fw), first.config.top_k
    fixed = {"top_k": top_k, "scoring": function.constant(first.config.scoring)}
    select, bias = function.selection(first.config), _as_row(function, "selection_bias", first.selection_bias)
    router, logits = _linear_layer(function, first.logits_call()), router_logits(first.logits_call())
    routed = function.experts(first.weights, dtype, first.weight_at)
    shared = None if first.shared is None else function.experts(first.shared, dtype, "output")
    gated = first.shared_gate is not None
    gate = _linear_layer(function, RouterLogitsCall(fw, first.x, first.shared_gate)) if gated else None
    allocate = fw.row_allocator(first.x.shape[1], dtype, first.x)

    def run(call: LayerCall) -> tuple[Tensor, Tensor | None]:
        x, scores, choice = call.x, None, None
        if not scores_itself:
            scores, choice = map(fw.contiguous, scores_and_choice(call.route_call(logits(call.logits_call()))))
        out = allocate(x.shape[0], x) if call.out is None else call.out
        ids = fw.empty((x.shape[0], top_k), "int32", x) if call.returns_ids else None
        function(
            {"x": x, "scores": scores, "choice": choice, "replay_ids": call.replay_ids, "ids": ids, "out": out},
            selection_bias=bias(call.selection_bias),
            router=router(call.router_weight, call.logit_bias),
            gate=() if gate is None else gate(call.shared_gate, None),
            select=select,
            routed=routed(call.weights),
            shared=() if shared is None else shared(call.shared),
            **fixed,
        )
        return out, ids

    return run
