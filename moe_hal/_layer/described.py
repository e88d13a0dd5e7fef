"""The shapes of a layer's results. In a Paddle program a whole layer is one op, which reads its weights as it runs."""

from __future__ import annotations

import math
from typing import Any

from moe_hal._contract import Routing
from moe_hal._dispatch.tracing import refuse_in_paddle_program
from moe_hal._frameworks import FLOATS, Tensor
from moe_hal._frameworks.checks import check_tensor
from moe_hal._frameworks.stand_in import StandIn


def _check_states(layer: Any, x: Tensor) -> None:
    hidden = layer.router_weight.shape[1]
    if x.is_exact and x.shape[-1:] != (hidden,):
        raise ValueError(f"x has shape {list(x.shape)}; expected [..., {hidden}]")
    check_tensor("x", x, x.shape, FLOATS, None)


def describe_route(layer: Any, x: Tensor, *_: Any) -> Routing:
    _check_states(layer, x)
    shape = math.prod(x.shape[:-1]), layer.config.top_k
    return Routing(StandIn(shape, "float32"), StandIn(shape, "int32"))


def describe_forward(layer: Any, x: Tensor, replay_ids: Tensor, record: Any, capacity: Any, *_: Any) -> Tensor:
    refuse_in_paddle_program(record=record, parallel=layer.parallel, capacity=capacity)
    _check_states(layer, x)
    return x
