"""Times `MoELayer` beside the block that a serving engine runs: router, routed experts and shared expert."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import gpu_peers
import torch
from gpu_cases import Row, exact_token, make_batches, make_weights
from gpu_timing import graph_us, host_us, settle
from torch import Tensor

import moe_hal as mh
from moe_hal._cli._shapes import SHAPES
from moe_hal.testing import assert_close, assert_routing, tolerance

# n_group, topk_group and the shared expert's width
LAYERS = {"deepseek-v3-tp8": (8, 4, 256), "glm-4.5-air": (1, 1, 1408), "ernie-4.5-21b": (1, 1, 3072)}
TOKENS = (1, 4, 16, 128, 1024, 8192)


def make_layer(name: str) -> mh.MoELayer:
    shape, (groups, kept, width) = SHAPES[name], LAYERS[name]
    return mh.MoELayer(
        torch.randn(shape.experts, shape.hidden, device="cuda", dtype=torch.bfloat16) * shape.hidden**-0.5,
        mh.RouterConfig(shape.top_k, "sigmoid", groups, kept, renormalize=True, scale=2.5),
        make_weights(shape),
        selection_bias=torch.randn(shape.experts, device="cuda") * 0.01,
        shared=make_weights(shape._replace(experts=1, intermediate=width)),
    )


def engine_block(layer: mh.MoELayer, experts: Callable[..., Tensor], side: torch.cuda.Stream, x: Tensor) -> Tensor:
    """cuBLAS has the router and, on a second stream, the shared expert. vLLM's fused kernel routes."""
    config, main = layer.config, torch.cuda.current_stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        shared = gpu_peers.swiglu(x @ layer.shared.gate_up[0].T) @ layer.shared.down[0].T
    logits = torch.mm(x, layer.router_weight.T, out_dtype=torch.float32)
    choice = config.n_group, config.topk_group, config.top_k, config.renormalize, config.scale, layer.selection_bias
    weights, ids = gpu_peers.vllm_ops().grouped_topk(logits, *choice, 1)
    routed = experts(x, weights, ids, layer.weights.gate_up, layer.weights.down)
    main.wait_stream(side)
    return routed.add_(shared)


def check(layer: mh.MoELayer, x: Tensor) -> None:
    """The last token, against float64."""
    routing = mh.Routing(*(part[-1:] for part in layer.route(x)))
    logits = (x[-1:].double() @ layer.router_weight.double().T).float()
    assert_routing(routing, logits, layer.config, bias=layer.selection_bias)
    exact = exact_token((x[-1:], *routing), 0, layer.weights)
    exact += exact_token((x[-1:], torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.int32)), 0, layer.shared)
    assert_close(layer(x)[-1], exact.cpu().numpy(), tolerance("bfloat16"))


def each_us(run: Callable[[Tensor], Any], inputs: list[Tensor]) -> float:
    return graph_us([functools.partial(run, x) for x in inputs])


def layer_rows() -> Iterator[Row]:
    side, small = torch.cuda.Stream(), torch.zeros(8, device="cuda")
    for name in LAYERS:
        shape, layer = SHAPES[name], make_layer(name)
        invariant, fp32_router = dataclasses.replace(layer, batch_invariant=True), layer.router_weight.float()
        settle()
        for tokens in TOKENS:
            inputs = [x for x, _, _ in make_batches(shape, tokens)]
            tiles = gpu_peers.plausible_tiles(tokens * shape.top_k / shape.experts)
            peers = [gpu_peers.grouped_mm_experts, *(functools.partial(gpu_peers.vllm_experts, tile=t) for t in tiles)]
            check(layer, inputs[0])
            check(invariant, inputs[0])
            yield {
                "model": name,
                "tokens": tokens,
                "engine": min(each_us(functools.partial(engine_block, layer, peer, side), inputs) for peer in peers),
                "ours": each_us(layer, inputs),
                "invariant": each_us(invariant, inputs),
                "router": each_us(functools.partial(mh.router_logits, weight=layer.router_weight), inputs * 4),
                "fp32_router": each_us(functools.partial(mh.router_logits, weight=fp32_router), inputs * 4),
                **host_us(host_us=functools.partial(layer, inputs[0]), add_us=functools.partial(small.add_, 1)),
            }
