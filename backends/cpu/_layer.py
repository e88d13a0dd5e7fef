"""`router_logits` and `layer`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moe_hal.backends.cpu._arguments import constant, experts_arguments, matmul_address, select_arguments, stored
from moe_hal.backends.cpu._function import Function
from moe_hal.plugin import FORMATS, Framework, LayerCall, Linear, RouterLogitsCall, Tensor, scores_and_choice


def _as_row(fw: Framework, attribute: str, first: Tensor | None) -> Any:
    """api.h's Tensor [1,E], for a bias [E] or [1,E] that is laid out like `first`."""
    return () if first is None else stored(attribute, fw.dtype(first), (1, first.shape[-1]), (0, fw.strides(first)[-1]))


def _linear_layer(first: RouterLogitsCall, weight: str, bias: str = "") -> dict[str, Any]:
    """api.h's Linear, for the call's attributes `weight` and `bias`, which are laid out like those of `first`."""
    fw, shape, dtype = first.fw, tuple(first.weight.shape), first.fw.dtype(first.weight)
    # Dot products of bf16 pairs would round weights of another dtype.
    rows_dtype = fw.dtype(first.x) if dtype == "bfloat16" else "float32"
    return {
        "matmul": matmul_address(fw, Linear(FORMATS["dense"], "out_in", first.weight), rows_dtype),
        "inputs": shape[1],
        "data": stored(weight, dtype, (1, *shape), (0, *fw.strides(first.weight))),
        "bias": _as_row(fw, bias, first.bias),
    }


def router_logits(first: RouterLogitsCall) -> Callable[[RouterLogitsCall], Tensor]:
    fw, outputs = first.fw, first.weight.shape[0]
    function = Function("router_logits", fw, linear=_linear_layer(first, "weight", "bias"))

    def run(call: RouterLogitsCall) -> Tensor:
        out = fw.empty((call.x.shape[0], outputs), "float32", call.x)
        function(call, x=call.x, out=out)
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
    fw, dtype, top_k, gate = first.fw, first.fw.dtype(first.x), first.config.top_k, first.shared_gate
    function = Function(
        "layer",
        fw,
        top_k=top_k,
        scoring=constant(first.config.scoring),
        selection_bias=_as_row(fw, "selection_bias", first.selection_bias),
        router=_linear_layer(first.logits_call(), "router_weight", "logit_bias"),
        gate=() if gate is None else _linear_layer(RouterLogitsCall(fw, first.x, gate), "shared_gate"),
        select=select_arguments(first.config),
        routed=experts_arguments(fw, first.weights, "weights", dtype, first.weight_at),
        shared=() if first.shared is None else experts_arguments(fw, first.shared, "shared", dtype, "output"),
    )
    logits, allocate = router_logits(first.logits_call()), fw.row_allocator(first.x.shape[1], dtype, first.x)

    def run(call: LayerCall) -> tuple[Tensor, Tensor | None]:
        x, scores, choice = call.x, None, None
        if not scores_itself:
            scores, choice = map(fw.contiguous, scores_and_choice(call.route_call(logits(call.logits_call()))))
        out = allocate(x.shape[0], x) if call.out is None else call.out
        ids = fw.empty((x.shape[0], top_k), "int32", x) if call.returns_ids else None
        function(call, x=x, scores=scores, choice=choice, replay_ids=call.replay_ids, ids=ids, out=out)
        return out, ids

    return run
