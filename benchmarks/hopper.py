"""Times moe_hal beside vLLM, torch._grouped_mm, FlashInfer, DeepGEMM and Humming in one process on one GPU.

    benchmarks/stage_peers.sh
    benchmarks/stage_flashinfer.sh
    python benchmarks/hopper.py results.json
    python benchmarks/report.py results.json

Sample tokens of every result of moe_hal's are checked against float64 before the timing.
FlashInfer, DeepGEMM and Humming are timed where they can be imported. The staging scripts say how to arrange that.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import json
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import gpu_peers
import torch
import triton
from gpu_timing import ceilings, graph_us, host_seconds, host_us, settle
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gpu_cases import TOKENS, Batch, Row, floor_us, make_batches, make_weights, ours_us
from gpu_formats import activation_rows, format_rows, masked_rows, scoring_rows
from gpu_layers import layer_rows

import moe_hal as mh
from moe_hal._cli._shapes import SHAPES, Shape
from moe_hal._dispatch.dispatcher import DISPATCHER
from moe_hal.backends._gpu import pipeline, program
from moe_hal.testing import assert_routing

MODELS = ("qwen3-30b", "ernie-4.5-21b", "glm-4.5-air", "deepseek-v3-tp8", "mixtral-8x7b")
# Cases that played no part in tuning, as (tokens, skew).
OTHER_CASES = {
    "qwen3-next": [(1, 0), (77, 0), (3001, 0), (8192, 0)],
    "gpt-oss-20b": [(1, 0), (77, 0), (3001, 0), (8192, 0)],
    "qwen3-30b": [(3, 0), (333, 0), (2500, 0), (128, 1), (1024, 1), (8192, 1)],
}
# experts, n_group, topk_group
ROUTERS = {"deepseek-v3": (256, 8, 4), "kimi-k2": (384, 1, 1), "glm-4.5": (160, 1, 1)}


def peak_bytes(call: Callable[[], Tensor]) -> int:
    """Requested beyond the result, whatever block sizes the allocator rounds to."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - result.nbytes


def against_peers(shape: Shape, w: mh.ExpertWeights, batches: list[Batch], limits: tuple[float, float]) -> Row:
    def peer_us(run: Callable[..., Tensor], *more: Any) -> float:
        return graph_us([functools.partial(run, *batch, w.gate_up, w.down, *more) for batch in batches])

    x, p, ids = batches[0]
    tiles = gpu_peers.plausible_tiles(ids.numel() / shape.experts)
    vllm, tile = min((peer_us(gpu_peers.vllm_experts, tile), tile) for tile in tiles)
    return {
        "floor": floor_us(w, batches, limits),
        "vllm": vllm,
        "grouped_mm": peer_us(gpu_peers.grouped_mm_experts),
        "bf16": ours_us(w, batches),
        "scratch": peak_bytes(lambda: mh.experts(x, (p, ids), w)),
        "vllm_scratch": peak_bytes(lambda: gpu_peers.vllm_experts(x, p, ids, w.gate_up, w.down, tile)),
    }


def flashinfer_experts(shape: Shape, w: mh.ExpertWeights) -> Any:
    if not importlib.util.find_spec("flashinfer"):
        return None
    import flashinfer_peer

    return flashinfer_peer.Experts(shape, w)


def model_rows(name: str, limits: tuple[float, float]) -> Iterator[Row]:
    shape = SHAPES[name]
    w = make_weights(shape)
    in_out = mh.ExpertWeights(w.gate_up.mT.contiguous(), w.down.mT.contiguous(), layout="in_out")
    fp16, fp8 = mh.ExpertWeights(w.gate_up.half(), w.down.half()), w.quantize("fp8_block")
    flashinfer = flashinfer_experts(shape, w)
    settle()
    for tokens in TOKENS:
        batches = make_batches(shape, tokens)
        row = {"model": name, "tokens": tokens, **against_peers(shape, w, batches, limits)}
        row["in_out"] = ours_us(in_out, batches)
        row["fp16"] = ours_us(fp16, [(x.half(), p, ids) for x, p, ids in batches])
        row["invariant"] = ours_us(w, batches, batch_invariant=True)
        row["fp8"] = ours_us(fp8, batches)
        if tokens == TOKENS[-1] and importlib.util.find_spec("deep_gemm"):
            projections = [(fp8.gate_up, fp8.gate_up_scale), (fp8.down, fp8.down_scale)]
            row["deepgemm_fp8"] = gpu_peers.deepgemm_fp8_us(batches[0][2], projections)
        if flashinfer:  # last, because its search heats the card
            row["flashinfer"] = flashinfer.best_us(batches)
        yield row


def other_rows(limits: tuple[float, float]) -> Iterator[Row]:
    for name, cases in OTHER_CASES.items():
        w = make_weights(SHAPES[name])
        settle()
        for tokens, skew in cases:
            batches = make_batches(SHAPES[name], tokens, skew)
            yield {"model": name, "tokens": tokens, "skew": skew, **against_peers(SHAPES[name], w, batches, limits)}


def router_rows() -> Iterator[Row]:
    for name, (experts, groups, kept) in ROUTERS.items():
        config = mh.RouterConfig(8, "sigmoid", groups, kept, renormalize=True, scale=2.5)
        for tokens in (1, 128, 1024, 8192, 32768):
            logits, bias = torch.randn(tokens, experts, device="cuda"), torch.randn(experts, device="cuda") * 0.1
            ours = functools.partial(mh.route, logits, config, bias=bias, backend="cuda:fused_noaux_tc")
            vllm = functools.partial(gpu_peers.vllm_ops().grouped_topk, logits, groups, kept, 8, True, 2.5, bias, 1)
            assert_routing(mh.Routing(*(t[-64:] for t in ours())), logits[-64:], config, bias=bias)
            yield {"model": name, "tokens": tokens, "vllm": graph_us([vllm] * 20), "ours": graph_us([ours] * 20)}


def host_rows() -> Iterator[Row]:
    """Seconds for a shape's first call, and microseconds of host time for each later one."""
    shape, config = SHAPES["qwen3-30b"], mh.RouterConfig(8, "sigmoid", 8, 4, renormalize=True)
    w, bias, small = make_weights(shape), torch.randn(shape.experts, device="cuda"), torch.zeros(8, device="cuda")
    for tokens in (1, 16, 1024, 8192):
        x, logits = make_batches(shape, tokens)[0][0], torch.randn(tokens, shape.experts, device="cuda")

        def layer(x: Tensor = x, logits: Tensor = logits) -> None:
            mh.experts(x, mh.route(logits, config, bias=bias), w)

        row: Row = {"tokens": tokens}
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, MOE_HAL_CACHE_DIR=cache):
            for state in ("empty_cache_s", "full_cache_s"):
                program.modules.clear()
                DISPATCHER.reset()
                row[state] = host_seconds(layer)
        row |= host_us(host_us=layer, add_us=lambda: small.add_(1))
        yield row | host_us(repacking_us=lambda layer=layer: (pipeline.remembered.cache_clear(), layer()))


def new_counts() -> Row:
    """Host time of one `route` plus `experts` after `warmup`, for a token count not seen before and for a repeat."""
    shape, config, most = SHAPES["qwen3-30b"], mh.RouterConfig(8, "sigmoid", 8, 4, renormalize=True), 4096
    w, bias = make_weights(shape), torch.randn(shape.experts, device="cuda")
    x, logits = make_batches(shape, most)[0][0], torch.randn(most, shape.experts, device="cuda")
    DISPATCHER.reset()
    mh.warmup(w, config, max_tokens=most, bias=bias)
    unseen, repeat = [], []
    for tokens in random.Random(0).sample(range(1, most + 1), 300):

        def layer(x: Tensor = x[:tokens], logits: Tensor = logits[:tokens]) -> None:
            mh.experts(x, mh.route(logits, config, bias=bias), w)

        unseen.append(host_seconds(layer))
        repeat.append([host_seconds(layer) for _ in range(4)][-1])  # by when it has settled
    return {"repeat_us": round(statistics.mean(repeat) * 1e6, 1), "unseen_us": round(statistics.mean(unseen) * 1e6, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("sections", nargs="*", help="the sections to run; all of them by default")
    arguments = parser.parse_args()
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own, which would flatter a first call
    torch.manual_seed(0)
    limits = ceilings()
    versions = {"torch": torch.__version__, "triton": triton.__version__, "moe_hal": mh.__version__}
    results = {"card": torch.cuda.get_device_name(), **versions, "flops": limits[0], "bandwidth": limits[1]}
    sections = {
        "router": router_rows(),
        "experts": (row for name in MODELS for row in model_rows(name, limits)),
        "other": other_rows(limits),
        "layers": layer_rows(),
        "formats": format_rows(limits),
        "activations": activation_rows(),
        "masked": masked_rows(),
        "scorings": scoring_rows(),
        "host": host_rows(),
    }
    for section in arguments.sections or sections:
        for row in sections[section]:
            rounded = {key: round(value, 3) if isinstance(value, float) else value for key, value in row.items()}
            print(section, *rounded.values(), flush=True)
            results.setdefault(section, []).append(rounded)
            arguments.output.write_text(json.dumps(results, indent=1) + "\n")
        if section == "host":
            results["new_counts"] = new_counts()
            print("new_counts", results["new_counts"], flush=True)
            arguments.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
