"""Times GPU work by CUDA graph replay, and measures the card's two ceilings."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

_side_stream = functools.cache(torch.cuda.Stream)
# A card lowers its clock by up to a seventh after 20 to 90 ms of full load. That would slow whichever contender's
# replays happen to last longest, so none runs for much longer than this without a rest.
_BURST_US, _REST_PER_BUSY_SECOND = 5_000, 2


def graph_us(calls: Sequence[Callable[[], object]], replays: int = 9) -> float:
    """Median microseconds per call when `calls` replay as one graph."""
    for call in calls:
        call()
    torch.cuda.synchronize()
    graph, times, busy_us = torch.cuda.CUDAGraph(), [], 0.0
    with torch.cuda.stream(_side_stream()):
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    for _ in range(replays + 1):
        start, end = torch.cuda.Event(True), torch.cuda.Event(True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
        busy_us += times[-1]
        if busy_us > _BURST_US:
            time.sleep(_REST_PER_BUSY_SECOND * busy_us * 1e-6)
            busy_us = 0.0
    del graph
    torch.cuda.empty_cache()
    time.sleep(_REST_PER_BUSY_SECOND * busy_us * 1e-6)
    return statistics.median(times[1:]) / len(calls)


def host_seconds(call: Callable[[], object], repeats: int = 1) -> float:
    """For each call, with no wait for the GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def in_turns(measure: Callable[[Any], float], contenders: Mapping[str, Any], rounds: int) -> dict[str, float]:
    """Each contender's median. They take turns, since the speed of a card or a host drifts."""
    taken = [{name: measure(contender) for name, contender in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(one[name] for one in taken) for name in contenders}


def host_us(**calls: Callable[[], object]) -> dict[str, float]:
    return in_turns(lambda call: host_seconds(call, 40) * 1e6, calls, 9)


def settle() -> None:
    """After a change of model. The first timings after gigabytes are freed can otherwise be a fifth too long."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    time.sleep(1)


@triton.jit
def _read(source, sums, BLOCK: tl.constexpr):
    block = tl.program_id(0).to(tl.int64)
    tl.store(sums + block, tl.sum(tl.load(source + block * BLOCK + tl.arange(0, BLOCK))))


def ceilings() -> tuple[float, float]:
    """Dense bf16 FLOP/s, and bytes read per second."""
    a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    source, sums = torch.randn(1 << 30, device="cuda"), torch.empty(1 << 17, device="cuda")
    product_us = graph_us([lambda: a @ a.T] * 4)
    read_us = graph_us([lambda: _read[(len(sums),)](source, sums, 1 << 13, num_warps=8)] * 4)
    return 2 * 8192**3 / product_us * 1e6, source.nbytes / read_us * 1e6
