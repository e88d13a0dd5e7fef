"""Each op's contenders for one model shape, and their times."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import moe_hal as mh
from moe_hal._base.errors import describe
from moe_hal._cli._shapes import Shape
from moe_hal._cli.bench import _inputs, _peers
from moe_hal._cli.bench._inputs import Batch
from moe_hal._cli.bench._machine import free_bytes
from moe_hal._cli.bench._timing import Calls, time_in_turns
from moe_hal._formats import FORMATS
from moe_hal._frameworks import ITEM_SIZE
from moe_hal.plugin import LayerCall, layer_from_parts, run_call
from moe_hal.testing import Target, relative_error, to_numpy

OURS, COMPOSITE = "moe_hal", "composite"
_READS = ("read by sum", "read by matmul")
# By the bits of a weight: well above what quantising loses, and well below the error of a different formula.
_MOST_DISAGREEMENT = {None: 0.15, 8: 0.15, 4: 0.4}
# `masked_experts` is for decode. Its input grows with experts times capacity, which a prefill's batch would not allow.
_MOST_CAPACITY = 256


class Options(NamedTuple):
    tokens: Sequence[int]
    ops: Sequence[str]
    dtype: str
    layout: str
    quantization: str | None
    rounds: int
    group_size: int | str | None = None
    zero_point: bool = False
    fp8_x: bool = False
    expert_map: bool = False

    def quantized(self, weights: mh.ExpertWeights) -> mh.ExpertWeights:
        if self.quantization is None:
            return weights
        groups: dict[str, Any] = {"group_size": None if self.group_size == "channel" else self.group_size}
        return weights.quantize(self.quantization, zero_point=self.zero_point, **(groups if self.group_size else {}))


class Case(NamedTuple):
    """`calls` are partial applications of one op, and each of `rivals` does the same work another way."""

    name: str
    calls: Sequence[partial[Any]]
    rivals: dict[str, Callable[[], Calls]]


class Bench:
    """The weights of one shape, in every form that a contender needs."""

    def __init__(self, target: Target, shape: Shape, options: Options) -> None:
        self.target, self.shape, self.options = target, shape, options
        self.layer_count = _inputs.layer_count(shape, options.dtype)
        wants_experts, is_converted = "experts" in options.ops, options.layout != "out_in" or options.quantization
        count = (
            self.layer_count if wants_experts or {"grouped_gemm", "masked_experts", "layer"} & set(options.ops) else 0
        )
        values, free = count * _inputs.layer_values(shape), free_bytes(target)
        needed = values * ITEM_SIZE[options.dtype] * (3 if is_converted else 2)  # the copies made on the way included
        needed += _inputs.batch_bytes(shape, max(options.tokens), self.layer_count)
        if needed > free:
            raise MemoryError(f"it needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
        self.plain = [_inputs.random_layer(target, shape, options.dtype, seed) for seed in range(count)]
        self.layers = [options.quantized(_inputs.in_layout(target, w, options.layout)) for w in self.plain]
        self.fp32: list[mh.ExpertWeights] = []
        if wants_experts and options.dtype != "float32" and _peers.fp32_peers(target) and needed + 4 * values < free:
            self.fp32 = [mh.ExpertWeights(w.gate_up.float(), w.down.float()) for w in self.plain]
        self.read_bytes = min(_inputs.STACK_BYTES, values * ITEM_SIZE[options.dtype]) if wants_experts else 0

    def route(self, batches: list[Batch]) -> Iterator[Case]:
        experts, top_k, _, _ = self.shape
        logits = _inputs.normal(self.target, (batches[0].x.shape[0], experts), "float32")
        yield Case("route softmax", [partial(mh.route, logits, mh.RouterConfig(top_k, renormalize=True))], {})
        groups, kept = (8, 4) if experts % 8 == 0 and experts >= max(16, 2 * top_k) else (1, 1)
        config = mh.RouterConfig(top_k, "sigmoid", groups, kept, renormalize=True, scale=2.5)
        bias = _inputs.normal(self.target, (experts,), "float32") * 0.1
        vllm: dict[str, Callable[[], Calls]] = {"vllm": lambda: [partial(_peers.vllm_noaux_tc, logits, config, bias)]}
        calls = [partial(mh.route, logits, config, bias=bias)]
        yield Case("route noaux_tc", calls, vllm if _peers.has_vllm(self.target) else {})

    def permute(self, batches: list[Batch]) -> Iterator[Case]:
        yield Case("permute", [partial(mh.permute, b.x, b.ids, self.shape.experts) for b in batches], {})

    def grouped_gemm(self, batches: list[Batch]) -> Iterator[Case]:
        calls = []
        for batch in batches:
            w, (rows, offsets, _) = self.layers[batch.layer], mh.permute(batch.x, batch.ids, self.shape.experts)
            parts = w.linears[0].tensors()
            calls.append(
                partial(mh.grouped_gemm, rows, parts.pop("data"), offsets, layout=w.layout, format=w.format, **parts)
            )
        yield Case("grouped_gemm", calls, {})

    def swiglu(self, batches: list[Batch]) -> Iterator[Case]:
        shape = (batches[0].x.shape[0] * self.shape.top_k, 2 * self.shape.intermediate)
        yield Case("swiglu", [partial(mh.swiglu, _inputs.normal(self.target, shape, self.options.dtype))], {})

    def unpermute(self, batches: list[Batch]) -> Iterator[Case]:
        rows, _, row_of = mh.permute(batches[0].x, batches[0].ids, self.shape.experts)
        yield Case("unpermute", [partial(mh.unpermute, rows, row_of, batches[0].routing_weights)], {})

    def _states(self, x: Any) -> Any:
        return _inputs.as_fp8(self.target, x) if self.options.fp8_x else x

    def experts(self, batches: list[Batch]) -> Iterator[Case]:
        def calls_of(peer: _peers.Peer, layers: list[mh.ExpertWeights], dtype: str) -> Calls:
            runs = [peer(layer) for layer in layers]
            return [partial(runs[b.layer], self.target.fw.cast(b.x, dtype), b.routing_weights, b.ids) for b in batches]

        peers, fp32_peers = _peers.installed_peers(self.target), _peers.fp32_peers(self.target) if self.fp32 else {}
        rivals: dict[str, Callable[[], Calls]] = {
            **{name: partial(calls_of, peer, self.plain, self.options.dtype) for name, peer in peers.items()},
            **{name: partial(calls_of, peer, self.fp32, "float32") for name, peer in fp32_peers.items()},
        }
        expert_map = self.target.tensor(np.arange(self.shape.experts), "int32") if self.options.expert_map else None
        run = partial(mh.experts, expert_map=expert_map)
        calls = [partial(run, self._states(b.x), (b.routing_weights, b.ids), self.layers[b.layer]) for b in batches]
        yield Case("experts", calls, rivals)

    def masked_experts(self, batches: list[Batch]) -> Iterator[Case]:
        """Each expert has room for every token, as in expert-parallel decode."""
        fw, experts, calls = self.target.fw, self.shape.experts, []
        tokens = batches[0].x.shape[0]
        if tokens > _MOST_CAPACITY:
            return
        x = _inputs.normal(self.target, (tokens, self.shape.hidden), self.options.dtype)
        x = self._states(fw.take(x, self.target.tensor(np.tile(np.arange(tokens), (experts, 1)), "int32")))
        for batch in batches:
            counts = self.target.tensor(np.bincount(to_numpy(batch.ids).reshape(-1), minlength=experts), "int32")
            calls.append(partial(mh.masked_experts, x, counts, self.layers[batch.layer]))
        yield Case("masked_experts", calls, {})

    def _router_weight(self, seed: int = 0) -> Any:
        experts, _, hidden, _ = self.shape
        return self.target.tensor(
            np.random.default_rng(seed).normal(0, hidden**-0.5, (experts, hidden)), self.options.dtype
        )

    def router_logits(self, batches: list[Batch]) -> Iterator[Case]:
        weight = self._router_weight()
        yield Case("router_logits", [partial(mh.router_logits, b.x, weight) for b in batches], {})

    def layer(self, batches: list[Batch]) -> Iterator[Case]:
        """With a shared expert of the others' width, beside the same layer from the separate ops."""
        config, weight = mh.RouterConfig(self.shape.top_k, renormalize=True), self._router_weight()
        plain = _inputs.random_layer(self.target, self.shape._replace(experts=1), self.options.dtype, len(self.layers))
        shared = self.options.quantized(_inputs.in_layout(self.target, plain, self.options.layout))
        calls = [partial(mh.layer, b.x, weight, config, self.layers[b.layer], shared=shared) for b in batches]
        fw = self.target.fw
        apart = [
            partial(layer_from_parts, LayerCall(fw, *call.args)._replace(shared=shared), run_call) for call in calls
        ]
        yield Case("layer", calls, {"separate ops": lambda: [partial(_output_of, call) for call in apart]})

    def reads(self) -> tuple[dict[str, Calls], int]:
        """The framework's two quickest ways to read memory, and the bytes that each reads."""
        fw, like = self.target.fw, self.plain[0].down
        matrix = fw.full((max(1, self.read_bytes // 16384), 4096), 1.0, "float32", like)
        vector = fw.full((4096,), 1.0, "float32", like)
        contenders: dict[str, Calls] = {_READS[0]: [matrix.sum], _READS[1]: [lambda: matrix @ vector]}
        for (call,) in contenders.values():
            call()
        return contenders, matrix.shape[0] * 16384


def _output_of(run: Callable[[], Any]) -> Any:
    return run()[0]


def _live(case: Case, result: Any) -> Any:
    """The rows of the first call's result that are specified."""
    first, values = case.calls[0], to_numpy(result)
    if first.func is not mh.masked_experts:
        return values
    return values[np.arange(values.shape[1]) < to_numpy(first.args[1])[:, None]]


def _working_contenders(case: Case, most_disagreement: float) -> tuple[dict[str, Calls], dict[str, str]]:
    """Runs each contender once. A rival that fails, or computes something else, is left out with its reason."""
    composites = [partial(call, backend=COMPOSITE) for call in case.calls]
    rivals: dict[str, Callable[[], Calls]] = {COMPOSITE: lambda: composites, **case.rivals}
    contenders: dict[str, Calls] = {OURS: case.calls}
    ours, left_out = case.calls[0](), {}
    for name, make_calls in rivals.items():
        try:
            calls = make_calls()
            theirs = calls[0]()
        except Exception as error:  # a peer's trouble must not end the run
            left_out[name] = describe(error).partition("\n")[0]
            continue
        gap = 0.0 if isinstance(ours, tuple) else relative_error(_live(case, theirs), _live(case, ours))
        if gap <= most_disagreement:
            contenders[name] = calls
        else:
            left_out[name] = f"its result differs from moe_hal's by {gap:.2g}"
    return contenders, left_out


def _experts_ratios(
    bench: Bench, batches: list[Batch], seconds: dict[str, float], read_rate: float
) -> dict[str, float]:
    """Speeds relative to the best peer, to PyTorch's best in fp32, and to merely reading the experts in use."""
    fw, ratios = bench.target.fw, {}
    for ratio, peers in (("best_peer", _peers.installed_peers), ("torch_fp32", _peers.fp32_peers)):
        if times := [seconds[name] for name in peers(bench.target) if name in seconds]:
            ratios[ratio] = min(times) / seconds[OURS]
    share = statistics.mean(batch.experts_used for batch in batches) / bench.shape.experts
    weight_bytes = share * sum(math.prod(t.shape) * ITEM_SIZE[fw.dtype(t)] for t in bench.layers[0].tensors().values())
    return {**ratios, "read_rate": weight_bytes / seconds[OURS] / read_rate}


def _measure_case(bench: Bench, case: Case, batches: list[Batch]) -> dict[str, Any]:
    first = case.calls[0]
    chosen = mh.explain(first.func, *first.args, **first.keywords)
    bits = FORMATS[bench.options.quantization or "dense"].bits
    contenders, left_out = _working_contenders(case, _MOST_DISAGREEMENT[bits])
    # The read rate takes its turn with the rest, since on a shared machine it changes from minute to minute.
    reads, read_bytes = bench.reads() if case.name == "experts" else ({}, 0)
    timings = time_in_turns(bench.target, {**contenders, **reads}, bench.options.rounds)
    seconds = {name: timings[name].seconds for name in contenders}
    result: dict[str, Any] = {
        "op": case.name,
        "tokens": batches[0].x.shape[0],
        "kernel": f"{chosen.backend}:{chosen.kernel}",
        "seconds": seconds,
        "from_graph": [name for name in contenders if timings[name].graph],
        "left_out": left_out,
        "ratios": {COMPOSITE: seconds[COMPOSITE] / seconds[OURS]} if COMPOSITE in seconds else {},
    }
    if reads:
        result["read_bytes_per_second"] = read_bytes / min(timings[name].seconds for name in reads)
        result["ratios"] |= _experts_ratios(bench, batches, seconds, result["read_bytes_per_second"])
    return result


def measure(target: Target, shape: Shape, options: Options) -> Iterator[dict[str, Any]]:
    """One result per op and token count. Raises MemoryError, before allocating, if the tensors will not fit."""
    bench = Bench(target, shape, options)
    for op in options.ops:
        for tokens in options.tokens:
            batches = _inputs.random_batches(target, shape, options.dtype, tokens, bench.layer_count)
            for case in getattr(bench, op)(batches):
                yield _measure_case(bench, case, batches)
