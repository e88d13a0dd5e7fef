"""A layer from the ops that are its parts. Each function's `run` serves those ops' calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moe_hal._contract import Call, LayerCall, RouteCall, RouterConfig, RouterLogitsCall, Routing, finish_weights
from moe_hal._dispatch.dispatcher import COMPOSITE
from moe_hal._dispatch.tracing import run_or_record
from moe_hal._frameworks import Tensor
from moe_hal._frameworks.quirks import add

Run = Callable[[Call], Any]

# Routing over a single expert gives the sigmoid gate and the shared expert's id in one kernel.
_SHARED_GATE = RouterConfig(1, "sigmoid")


def layer_routing(call: LayerCall, run: Run) -> Routing:
    config, linear = call.config, call.logits_call()
    # A trainer's logits come from the framework's GEMM. Those depend on the batch, so invariance has no use for them.
    logits = run(linear) if config.fused or call.batch_invariant else run_or_record(linear, COMPOSITE)
    routing: Routing = run(call.route_call(logits))
    if config.topk_reduce_func is None:
        return routing
    return Routing(finish_weights(call.fw, routing.weights, config), routing.ids)


def shared_routing(call: LayerCall, run: Run) -> Routing:
    fw, x, invariant = call.fw, call.x, call.batch_invariant
    if call.shared_gate is None:
        return Routing(fw.full((x.shape[0], 1), 1.0, "float32", x), fw.zeros((x.shape[0], 1), "int32", x))
    logits = run(RouterLogitsCall(fw, x, call.shared_gate, None, invariant))
    routing: Routing = run(RouteCall(fw, logits, _SHARED_GATE, batch_invariant=invariant))
    return routing


def shared_output(call: LayerCall, run: Run) -> Tensor:
    return run(call.shared_call(*shared_routing(call, run)))


def layer_from_parts(call: LayerCall, run: Run) -> tuple[Tensor, Tensor | None]:
    """What a `layer` kernel returns, from `router_logits`, `route` and `experts`. A kernel passes `run_primitive`."""
    routing = layer_routing(call, run)
    routed = call.experts_call(*routing)
    if call.shared is None:
        output = run(routed._replace(out=call.out))
    else:
        output = add(call.fw, run(routed), shared_output(call, run))
    return output, routing.ids if call.returns_ids else None
