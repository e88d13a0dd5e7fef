"""Run a DeepSeek-style layer on the best platform present, and check it against the reference."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import moe_hal as mh
from moe_hal._base.validate import check_count
from moe_hal._dispatch.platform import best_device
from moe_hal._frameworks import CPU, FLOATS, FRAMEWORKS, framework_named, framework_of
from moe_hal._frameworks.naming import device_named
from moe_hal._layer import moved_to
from moe_hal.testing import assert_routing, random_weights, reference, relative_error, tolerance

_EXPERTS, _HIDDEN, _INTERMEDIATE = 64, 512, 256
_ROUTER = mh.RouterConfig(top_k=8, scoring="sigmoid", n_group=8, topk_group=4, renormalize=True, scale=2.5)
_MAX_TOKENS = 8192
_TIMED_CALLS = 9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, default=128, help="default: 128")
    parser.add_argument("--dtype", choices=FLOATS, default="bfloat16", help="default: bfloat16")
    parser.add_argument("--framework", choices=FRAMEWORKS, help="default: one that has an accelerator, or numpy")
    parser.add_argument("--device", help="such as cpu or cuda:1; default: the first accelerator, or the CPU")


def _build(args: argparse.Namespace) -> tuple[mh.MoELayer, Any]:
    fw = framework_named(args.framework) if args.framework else best_device()[0]
    device = device_named(fw, args.device) if args.device else next(iter(fw.accelerators()), CPU)
    rng = np.random.default_rng(0)
    parts = {
        "router_weight": (rng.standard_normal((_EXPERTS, _HIDDEN)) / _HIDDEN**0.5).astype(args.dtype),
        "selection_bias": rng.uniform(-0.1, 0.1, _EXPERTS).astype("float32"),
        "weights": random_weights(_EXPERTS, _HIDDEN, _INTERMEDIATE, args.dtype, seed=1),
        "shared": random_weights(1, _HIDDEN, _INTERMEDIATE, args.dtype, seed=2),
    }
    x = rng.standard_normal((check_count("--tokens", args.tokens, _MAX_TOKENS), _HIDDEN)).astype(args.dtype)
    layer = mh.MoELayer(config=_ROUTER, **{name: moved_to(fw, device, part) for name, part in parts.items()})
    return layer, fw.from_numpy(x, device)


def _explanations(layer: mh.MoELayer, x: Any, logits: Any) -> list[mh.Explanation]:
    routing, weights = layer.route(x), layer.weights
    assert weights is not None
    permuted = mh.permute(x, routing.ids, _EXPERTS)
    return [
        mh.explain(
            mh.layer, x, layer.router_weight, _ROUTER, weights, selection_bias=layer.selection_bias, shared=layer.shared
        ),
        mh.explain(mh.router_logits, x, layer.router_weight),
        mh.explain(mh.route, logits, _ROUTER, bias=layer.selection_bias),
        mh.explain(mh.experts, x, routing, weights),
        mh.explain(mh.permute, x, routing.ids, _EXPERTS),
        mh.explain(mh.grouped_gemm, permuted.rows, weights.gate_up, permuted.offsets),
        mh.explain(mh.swiglu, mh.grouped_gemm(permuted.rows, weights.gate_up, permuted.offsets)),
        mh.explain(mh.unpermute, permuted.rows, permuted.row_of, routing.weights),
    ]


def _expected(layer: mh.MoELayer, x: Any) -> Any:
    """The layer in float64, on its own choice of experts: that choice is checked apart, since near-ties may differ."""
    assert layer.weights is not None
    ids = layer.route(x).ids
    return reference.layer(x, layer.router_weight, _ROUTER, layer.weights, shared=layer.shared, replay_ids=ids)


def _median_seconds(call: Callable[[], Any]) -> float:
    seconds = []
    for _ in range(_TIMED_CALLS):
        start = time.perf_counter()
        result = call()
        fw = framework_of(result)
        fw.synchronize(fw.device(result))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def run(args: argparse.Namespace) -> int:
    layer, x = _build(args)
    fw = framework_of(x)
    print(
        f"Layer:    top {_ROUTER.top_k} of {_EXPERTS} experts by noaux_tc, plus a shared expert; "
        f"H={_HIDDEN}, I={_INTERMEDIATE}, {args.tokens} tokens, {args.dtype}\n"
        f"Platform: {mh.platform_of(x).name} ({fw.name} {fw.version} on {fw.device(x)})\n"
        "Kernels:",
        flush=True,  # a first run compiles here
    )
    logits = mh.router_logits(x, layer.router_weight)
    for explanation in _explanations(layer, x, logits):
        print(f"  {explanation.op:<15}{explanation.backend}:{explanation.kernel}")

    assert_routing(layer.route(x), logits, _ROUTER, bias=layer.selection_bias)
    error, limit = relative_error(layer(x), _expected(layer, x)), tolerance(args.dtype)
    print(f"Error:    {error:.2e} against the float64 reference ({'within' if error <= limit else 'OVER'} {limit:.1e})")
    print(f"Time:     {_median_seconds(lambda: layer(x)) * 1e3:.3f} ms per call, the median of {_TIMED_CALLS}")
    return 0 if error <= limit else 1
