"""Times the CPU's `experts` in each weight format, beside ggml and SGLang if they are staged.

    benchmarks/stage_cpu_peers.sh /tmp/cpu-peers --sglang
    python benchmarks/cpu.py --peers /tmp/cpu-peers --json cpu.json
    python benchmarks/report.py cpu.json

A printed ratio is the peer's time over moe_hal's. Run it on an idle machine.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
import json
import os
import random
import re
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cpu_peers import Batch, Call, Ggml, Layer, sglang

import moe_hal as mh
from moe_hal._cli.bench._peers import Peer, installed_peers
from moe_hal.backends.cpu._library import library
from moe_hal.testing import Target, assert_close

EXPERTS, TOP_K = 32, 8
DISTINCT = 4  # experts are copies of this many, since quantising them all would take longer than timing them
SHAPES = {"granite": (1024, 512), "qwen3-30b": (2048, 768)}  # H and I
POOL_BYTES = 256 << 20  # each contender's layers hold at least this, so that weights come from memory
TURN_SECONDS = 0.03


class Format(NamedTuple):
    options: dict[str, Any]  # for `quantize`
    error: float  # the most that any contender's result may differ from that of the bf16 weights
    ggml: str | None = None
    sglang: bool = False


FORMATS = {
    "bf16": Format({}, 0.01, "bf16", sglang=True),
    "fp8_block": Format({}, 0.1, sglang=True),
    "int8": Format({}, 0.03, "q8_0"),
    "int4": Format({"group_size": 32}, 0.25, "q4_0"),
    "mxfp4": Format({}, 0.3, "mxfp4"),
    "nvfp4": Format({}, 0.25),
}


def repeated(weights: mh.ExpertWeights) -> mh.ExpertWeights:
    """All the experts, in new memory."""
    tensors = {name: torch.cat([tensor] * (EXPERTS // DISTINCT)) for name, tensor in weights.tensors().items()}
    return dataclasses.replace(weights, **tensors)


def ours(weights: mh.ExpertWeights) -> Layer:
    own = repeated(weights)
    return lambda batches: [functools.partial(mh.experts, *batch, own, backend="cpu") for batch in batches]


def of_transformers(peer: Peer, weights: mh.ExpertWeights) -> Layer:
    experts = peer(repeated(weights))
    return lambda batches: [
        functools.partial(experts, x, routing.weights.bfloat16(), routing.ids) for x, routing in batches
    ]


def make_batches(tokens: int, hidden: int) -> list[Batch]:
    """Uniform routings. Single tokens go through all the experts before they meet one again."""
    count = EXPERTS // TOP_K
    ids = torch.randperm(EXPERTS).view(count, 1, TOP_K) if tokens == 1 else torch.rand(count, tokens, EXPERTS).argsort()
    routings = [mh.Routing(torch.rand(tokens, TOP_K), some[:, :TOP_K].int().contiguous()) for some in ids]
    return [Batch(torch.randn(tokens, hidden).bfloat16(), routing) for routing in routings]


def race(contenders: dict[str, list[Call]], rounds: int) -> dict[str, float]:
    """Median seconds for a call. The contenders take turns, and each goes round its calls."""
    cycles = {name: itertools.cycle(calls) for name, calls in contenders.items()}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    # Whoever comes before leaves the caches in its own state, so the order changes with each round.
    for name in (name for turn in range(rounds) for name in random.Random(turn).sample([*contenders], len(contenders))):
        count, start = 0, time.perf_counter()
        while (spent := time.perf_counter() - start) < TURN_SECONDS:
            next(cycles[name])()
            count += 1
        seconds[name].append(spent / count)
    return {name: statistics.median(times) for name, times in seconds.items()}


def layer_makers(
    floats: mh.ExpertWeights, weights: mh.ExpertWeights, form: Format, options: argparse.Namespace
) -> dict[str, Callable[[], Layer]]:
    folder, makers = options.peers, {"moe_hal": functools.partial(ours, weights)}
    if folder and form.ggml:
        makers["ggml"] = Ggml(folder, form.ggml, floats, EXPERTS // DISTINCT)
    if folder and form.sglang and (folder / "_C.abi3.so").exists():
        makers["sglang"] = lambda: sglang(folder, repeated(weights))
    if options.transformers and weights is floats:
        for name, peer in installed_peers(Target("torch")).items():
            makers[name] = functools.partial(of_transformers, peer, floats)
    return makers


def measure(floats: mh.ExpertWeights, name: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """A row for each count of tokens and of threads."""
    form = FORMATS[name]
    weights = floats if name == "bf16" else floats.quantize(name, **form.options)
    size = sum(tensor.nbytes for tensor in weights.tensors().values()) * EXPERTS // DISTINCT
    makers = layer_makers(floats, weights, form, options)
    layers = {who: [make() for _ in range(-(-POOL_BYTES // size))] for who, make in makers.items()}

    for tokens in options.tokens:
        batches = make_batches(tokens, floats.hidden_size)
        x, routing = batches[0]
        expected = mh.experts(x, (routing.weights, routing.ids % DISTINCT), floats)
        used = statistics.mean(len(batch.routing.ids.unique()) for batch in batches) / EXPERTS
        contenders = {}
        for who, own in layers.items():
            by_batch = zip(*(layer(batches) for layer in own), strict=True)
            contenders[who] = list(itertools.chain.from_iterable(by_batch))
            assert_close(contenders[who][0](), expected, form.error)
        time.sleep(0.3)  # the checks wake NumPy's BLAS threads, which then spin on the same cores for a while
        for threads in sorted({*options.threads, *(options.scaling if tokens == 1 else ())}):
            torch.set_num_threads(threads)
            seconds = race(contenders, options.rounds)
            times = {who: round(1e3 * spent, 4) for who, spent in seconds.items()}
            yield {"tokens": tokens, "threads": threads, "megabytes": round(size * used / 1e6, 2), "ms": times}


def describe_machine() -> dict[str, Any]:
    info = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    ffi, functions = library()
    return {
        "processor": f"{info.get('model name')} (family {info.get('cpu family')}, model {info.get('model')})",
        "build": ffi.string(functions.moe_instruction_set()).decode(),
        "moe_hal": mh.__version__,
        "torch": torch.__version__,
        "load": round(os.getloadavg()[0], 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", type=Path, help="the folder that stage_cpu_peers.sh filled")
    parser.add_argument("--transformers", action="store_true", help="also time its eager and grouped_mm experts")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256])
    parser.add_argument("--threads", nargs="+", type=int, default=[torch.get_num_threads()])
    parser.add_argument("--scaling", nargs="+", type=int, default=[], help="more thread counts, for one token")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", type=Path, help="where to write the results, for report.py")
    options = parser.parse_args()

    torch.manual_seed(0)
    run = describe_machine() | {"experts": []}
    print(f"{run['processor']}, {run['build']}, load average {run['load']}")
    for shape in options.shapes:
        hidden, intermediate = SHAPES[shape]
        sizes = (2 * intermediate, hidden), (hidden, intermediate)
        floats = mh.ExpertWeights(*(torch.randn(DISTINCT, n, k).div_(k**0.5).bfloat16() for n, k in sizes))
        for name in options.formats:
            for row in measure(floats, name, options):
                run["experts"].append({"shape": shape, "format": name, **row})
                mine = row["ms"]["moe_hal"]
                ratios = "".join(f"  {who} {ms / mine:.2f}x" for who, ms in row["ms"].items() if who != "moe_hal")
                case = f"{shape:9} {name:9} {row['tokens']:3} tokens {row['threads']:2} threads"
                print(f"{case} {mine:7.2f} ms {row['megabytes'] / mine:4.0f} GB/s{ratios}", flush=True)
            if options.json:
                options.json.write_text(json.dumps(run))


if __name__ == "__main__":
    main()
