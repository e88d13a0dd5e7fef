"""FlashInfer's SM90 CuTe-DSL MoE as vLLM calls it, at its fastest tactic. `stage_flashinfer.sh` fetches it.

As a script, this only compiles what hopper.py will need, and runs none of it. All that is compiled stays under
$FLASHINFER_WORKSPACE_BASE (the home folder by default), which can be copied to another host of the same kind.
"""

from __future__ import annotations

import argparse
import functools
import hashlib
import inspect
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import cutlass
import torch
from cutlass import cute
from flashinfer.cute_dsl.utils import get_max_active_clusters
from flashinfer.fused_moe.cute_dsl import moe_utils, sm90_fused_moe, sm90_tuner
from flashinfer.fused_moe.cute_dsl import sm90_contiguous_gather_grouped_gemm_act_fusion as up_gemm
from flashinfer.fused_moe.cute_dsl import sm90_contiguous_grouped_gemm_finalize_fusion as down_gemm
from flashinfer.jit import env as folders
from gpu_timing import graph_us
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gpu_cases import TOKENS, Batch, exact_token

import moe_hal as mh
from moe_hal._cli._shapes import SHAPES, Shape
from moe_hal.testing import assert_close, tolerance

OBJECTS = folders.FLASHINFER_WORKSPACE_DIR / f"cute-{cutlass.__version__}"
FINALISTS = 4
HEAD_START = 1_000_000  # GPU cycles, about 0.5 ms, which is more than the host needs to launch one call

Pair = tuple[int, int]


class Tactic(NamedTuple):
    rows: int  # of a tile, in the sort and in both GEMMs
    up: tuple[Pair, int]  # the tile, and the swizzle
    down: tuple[Pair, Pair, bool]  # the tile, the cluster, and whether the tiles are walked along M


def _compile_once(entry: Any, *examples: Any, **options: Any) -> Callable[..., None]:
    """`cute.compile` with a cache of object files. FlashInfer keeps these kernels only as long as the process."""
    kernel = entry.__self__
    settings = sorted(item for item in vars(kernel).items() if isinstance(item[1], int | float | tuple))
    identity = repr((type(kernel).__name__, settings, options["max_active_clusters"]))
    symbol = f"gemm_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    path = OBJECTS / f"{symbol}.o"
    if not path.exists():
        OBJECTS.mkdir(exist_ok=True)
        unfinished = OBJECTS / f"{symbol}.{os.getpid()}.o"
        cute.compile(entry, *examples, **options).export_to_c(str(unfinished), symbol)
        unfinished.replace(path)
    return cute.runtime.load_module(str(path), enable_tvm_ffi=True)[symbol]


up_gemm.cute = down_gemm.cute = SimpleNamespace(compile=_compile_once, AddressSpace=cute.AddressSpace)
# A built sort then counts as prebuilt. Otherwise ninja would build it again whenever its sources were unpacked anew.
folders.FLASHINFER_AOT_DIR = folders.FLASHINFER_JIT_DIR


def _load_sort() -> None:
    """Its build includes cuBLAS and cuRAND headers, which a host may have only in PyTorch's CUDA wheels."""
    wheels = filter(os.path.isdir, (os.path.join(entry, "nvidia/cu13/include") for entry in sys.path))
    headers = os.pathsep.join(filter(None, (*wheels, os.environ.get("CPLUS_INCLUDE_PATH"))))
    with mock.patch.dict(os.environ, CPLUS_INCLUDE_PATH=headers):
        moe_utils._get_moe_utils_module()


def tactics(shape: Shape, tokens: int) -> list[Tactic]:
    """Those that FlashInfer's autotuner would try."""
    experts, top_k, hidden, inter = shape
    sizes = (tokens, hidden), (experts, 2 * inter, hidden), (experts, hidden, inter)
    x, gate_up, down = (torch.empty(size, dtype=torch.bfloat16, device="meta") for size in sizes)
    runner = sm90_tuner.CuteDslFusedMoESm90Runner(None, experts, top_k, experts)
    listed = runner.get_valid_tactics([x, None, None, gate_up, down], None)
    return [Tactic(*(sm90_tuner.DEFAULT_SM90_MOE_TACTIC if tactic == -1 else tactic)) for tactic in listed]


def _rough_us(calls: Sequence[Callable[[], object]]) -> float:
    """Cheaper than a graph, and good enough to rank by. The GPU spins while the host queues the calls."""
    calls[-1]()  # loads the kernels, and leaves the buffers in the allocator's cache
    times = []
    for _ in range(2):
        start, end = torch.cuda.Event(True), torch.cuda.Event(True)
        torch.cuda._sleep(HEAD_START * len(calls))
        start.record()
        for call in calls:
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return min(times) / len(calls)


def shortlist(candidates: Sequence[Tactic], us: Callable[[Tactic], float]) -> list[Tactic]:
    """The two GEMMs' times add up, so for each tile height they are searched one after the other."""
    times: dict[Tactic, float] = {}

    def fastest(some: Iterable[Tactic]) -> Tactic:
        found = {tactic: times.get(tactic) or us(tactic) for tactic in some}
        times.update(found)
        return min(found, key=found.__getitem__)

    for rows in sorted({tactic.rows for tactic in candidates}):
        family = [tactic for tactic in candidates if tactic.rows == rows]
        widest = max(family, key=lambda tactic: tactic.down[0]).down
        up = fastest(tactic for tactic in family if tactic.down == widest).up
        fastest(tactic for tactic in family if tactic.up == up)
    return sorted(times, key=times.__getitem__)[:FINALISTS]


class Experts:
    """Holds a second copy of `gate_up`, in the order that FlashInfer's first GEMM reads."""

    def __init__(self, shape: Shape, weights: mh.ExpertWeights) -> None:
        _load_sort()
        self.shape, self.weights, self.interleaved = shape, weights, up_gemm.interleave_up_gate_sm90(weights.gate_up)

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, tactic: Tactic) -> Tensor:
        problem = x, ids, weights, self.interleaved, self.weights.down, self.shape.experts, self.shape.top_k
        return sm90_fused_moe.cute_dsl_fused_moe_bf16(*problem, use_fused_finalize=False, tactic=tuple(tactic))

    def best_us(self, batches: list[Batch]) -> float:
        def calls(tactic: Tactic) -> list[Callable[[], Tensor]]:
            return [functools.partial(self, *batch, tactic) for batch in batches]

        (x, weights, ids), began = batches[0], time.perf_counter()
        finalists = shortlist(tactics(self.shape, len(x)), lambda tactic: _rough_us(calls(tactic)))
        torch.cuda.empty_cache()
        time.sleep(min(time.perf_counter() - began, 1))  # the search does not rest the card
        us, best = min((graph_us(calls(tactic)), tactic) for tactic in finalists)
        unseen = -x, weights, ids  # so that what an earlier call left in memory cannot pass
        exact = exact_token(unseen, -1, self.weights)
        assert_close(self(*unseen, best)[-1], exact.cpu().numpy(), tolerance("bfloat16"))
        return us


class Kernel(NamedTuple):
    """What one compiled GEMM depends on. The sizes are arguments of its launch."""

    top_k: int
    tile: Pair
    cluster: Pair = (1, 1)
    along_m: bool = False
    swizzle: int | None = None  # only the first GEMM has one


def _kernels(shapes: Iterable[Shape]) -> Iterator[Kernel]:
    for shape in shapes:
        for tokens in TOKENS:
            for _, (tile, swizzle), down in tactics(shape, tokens):
                yield from (Kernel(shape.top_k, tile, swizzle=swizzle), Kernel(shape.top_k, *down))


def _compile(kernel: Kernel, resident: Sequence[int]) -> None:
    """Through FlashInfer's own builders, with made-up addresses and sizes, so that no worker needs the GPU."""
    build = up_gemm._get_compiled_gather_kernel if kernel.swizzle else down_gemm._get_compiled_finalize_kernel
    options = inspect.signature(sm90_fused_moe.cute_dsl_fused_moe_bf16).parameters.values()
    settings = {option.name: option.default for option in options if option.default is not option.empty} | {
        "ab_dtype": cutlass.BFloat16,
        "c_dtype": cutlass.BFloat16,
        "topk": kernel.top_k,
        "tile_shape_mn": kernel.tile,
        "cluster_shape_mn": kernel.cluster,
        "raster_along_m": kernel.along_m,
        "swizzle_size": kernel.swizzle,
        "max_active_clusters": resident[kernel.cluster[1] - 1],
        "use_fused_finalize": False,
        "stream": 0,
    }
    build(**{name: settings.get(name, 1024) for name in inspect.signature(build).parameters})


def _resident_clusters() -> list[int]:
    torch.zeros(1, device="cuda")  # the query needs a context, and without one FlashInfer only guesses
    return [get_max_active_clusters(blocks) for blocks in (1, 2)]


def main() -> None:
    from hopper import MODELS

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="processes for the GEMMs; one per core")
    parser.add_argument(
        "--resident",
        type=int,
        nargs=2,
        metavar=("BLOCKS", "PAIRS"),
        help="how many blocks, and how many clusters of two, the card runs at once; the card is asked by default",
    )
    arguments = parser.parse_args()
    resident = arguments.resident or _resident_clusters()
    kernels = dict.fromkeys(_kernels(SHAPES[name] for name in MODELS))
    print(f"Compiling {len(kernels)} GEMMs for {resident[0]} blocks or {resident[1]} pairs, and the sort", flush=True)
    os.environ["CUTE_DSL_ARCH"] = "sm_90a"
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(_compile, kernel, resident) for kernel in kernels]
        _load_sort()
        for job in jobs:
            job.result()
    print(f"Done: {folders.FLASHINFER_WORKSPACE_DIR}")


if __name__ == "__main__":
    main()
