"""Times the quantised formats beside Humming, and each activation, scoring and op beside the plainest."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import itertools
from collections.abc import Iterator

import humming_peer
import torch
from gpu_cases import TOKENS, Row, floor_us, make_batches, make_weights, ours_us
from gpu_timing import graph_us, in_turns, settle

import moe_hal as mh
from moe_hal._cli._shapes import SHAPES, Shape
from moe_hal.testing import assert_routing

FORMAT_SHAPES = {**SHAPES, "kimi-k2-tp8": Shape(384, 8, 7168, 256)}
# Each shape's formats, as (name, group size). Those that Humming does not run here follow the one that they resemble.
CASES = {
    "gpt-oss-20b": [("mxfp4", None), ("nvfp4", None)],
    "deepseek-v3-tp8": [("mxfp4", None), ("nvfp4", None), ("fp8_block", None), ("fp8_channel", None)],
    "kimi-k2-tp8": [("int4", 32)],
    "qwen3-30b": [("int4", 128), ("int8", None), ("fp8_block", None), ("fp8_channel", None)],
    "ernie-4.5-21b": [("int4", 128), ("int8", None)],
    "glm-4.5-air": [("fp8_block", None), ("fp8_channel", None)],
}
_ROUNDS = 5  # a difference of a few percent needs the contenders to take turns


def format_rows(limits: tuple[float, float]) -> Iterator[Row]:
    for model, formats in CASES.items():
        floats = make_weights(FORMAT_SHAPES[model])
        batches = {tokens: make_batches(FORMAT_SHAPES[model], tokens) for tokens in TOKENS}
        for name, group_size in formats:
            weights = floats.quantize(name, **{"group_size": group_size} if group_size else {})
            compared = name in humming_peer.FORMATS and importlib.util.find_spec("humming")
            peer = humming_peer.Experts(floats.gate_up, floats.down, name, group_size) if compared else None
            settle()
            for tokens in TOKENS:
                yield {
                    "format": name,
                    "shape": model,
                    "tokens": tokens,
                    "floor_us": floor_us(weights, batches[tokens], limits),
                    "humming_us": peer and graph_us([functools.partial(peer, *batch) for batch in batches[tokens]]),
                    "ours_us": ours_us(weights, batches[tokens]),
                }


def activation_rows() -> Iterator[Row]:
    """For the same work: experts with no gate are half as wide again, so they have as many weights."""
    for model in ("qwen3-30b", "ernie-4.5-21b"):
        shape = SHAPES[model]
        gated, wider = make_weights(shape), make_weights(shape._replace(intermediate=shape.intermediate * 3 // 2))
        up_alone = wider.gate_up[:, : wider.intermediate_size].clone()
        contenders = {
            "silu": gated,
            "limited_silu": dataclasses.replace(gated, activation=mh.Activation("limited_silu", limit=10.0)),
            "capped_silu": dataclasses.replace(gated, activation=mh.Activation("capped_silu", limit=7.0)),
            "relu2": mh.ExpertWeights(up_alone, wider.down, activation="relu2"),
        }
        settle()
        for tokens in TOKENS:
            batches = make_batches(shape, tokens)
            times = in_turns(functools.partial(ours_us, batches=batches), contenders, _ROUNDS)
            yield {"model": model, "tokens": tokens, **times}


def masked_rows() -> Iterator[Row]:
    """`masked_experts` beside `experts` on the same live rows, for a rank with 32 of DeepSeek-V3's experts."""
    floats = make_weights(Shape(32, 1, 7168, 2048))
    for name in ("bf16", "fp8_block", "mxfp4"):
        weights = floats if name == "bf16" else floats.quantize(name)
        settle()
        for capacity, share in itertools.product((32, 128, 512), (0.1, 1.0)):
            counts = (torch.rand(32, capacity, device="cuda") < share).sum(1).int()
            x = torch.randn(32, capacity, 7168, device="cuda", dtype=torch.bfloat16)
            live = torch.arange(capacity, device="cuda") < counts[:, None]
            rows, ids = x[live], live.nonzero()[:, :1].int().contiguous()
            masked = functools.partial(mh.masked_experts, x, counts, weights, backend="cuda")
            plain = functools.partial(mh.experts, rows, (torch.ones_like(ids).float(), ids), weights, backend="cuda")
            assert torch.equal(masked()[live], plain())
            times = {"masked_us": graph_us([masked] * 2), "experts_us": graph_us([plain] * 2)}
            yield {"weights": name, "capacity": capacity, "tokens": len(rows), **times}


def scoring_rows() -> Iterator[Row]:
    """DeepSeek-V4's router: 6 of 256 experts, with a bias."""
    for tokens in (1, 128, 1024, 8192, 32768):
        logits, bias, calls = torch.randn(tokens, 256, device="cuda"), torch.randn(256, device="cuda") * 0.1, {}
        for scoring in ("sigmoid", "sqrtsoftplus"):
            config = mh.RouterConfig(6, scoring, renormalize=True, scale=1.5)
            calls[scoring] = functools.partial(mh.route, logits, config, bias=bias, backend="cuda")
            assert_routing(mh.Routing(*(t[-64:] for t in calls[scoring]())), logits[-64:], config, bias=bias)
        yield {"tokens": tokens, **in_turns(lambda call: graph_us([call] * 20), calls, _ROUNDS)}
