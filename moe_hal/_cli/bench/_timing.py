"""Times several contenders in turns, so that a change in the machine's speed affects them all alike."""

from __future__ import annotations

import functools
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from moe_hal.testing import Target

# One call for each of several inputs.
Calls = Sequence[Callable[[], Any]]

# Quick calls are repeated until a round lasts this long.
_LEAST_ROUND_SECONDS = 2e-3
_MOST_REPEATS = 64


class Timing(NamedTuple):
    """`seconds` per call. `graph` says that it comes from CUDA graph replays, and so leaves out the host's time."""

    seconds: float
    graph: bool


def _wall_seconds(target: Target, calls: Calls) -> float:
    target.fw.synchronize(target.device)
    start = time.perf_counter()
    for call in calls:
        call()
    target.fw.synchronize(target.device)
    return (time.perf_counter() - start) / len(calls)


def _can_capture(target: Target, call: Callable[[], Any]) -> bool:
    """Whether `call` never waits for the device. A failed capture could spoil the rest of the run."""
    if (target.framework, target.platform) != ("torch", "cuda"):
        return False
    cuda = sys.modules["torch"].cuda
    before = cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the mode is a prototype
        cuda.set_sync_debug_mode("error")
        try:
            call()
        except RuntimeError:
            return False
        finally:
            cuda.set_sync_debug_mode(before)
    return True


def _graph_timer(calls: Calls) -> Callable[[], float]:
    cuda = sys.modules["torch"].cuda
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        for call in calls:
            call()

    def seconds() -> float:
        start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        graph.replay()  # keeps the device busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / len(calls)

    return seconds


def time_in_turns(target: Target, contenders: Mapping[str, Calls], rounds: int) -> dict[str, Timing]:
    """The median of `rounds` for each contender, whose first call must already have run once."""
    timers, graphs = {}, {}
    for name, calls in contenders.items():
        repeats = int(_LEAST_ROUND_SECONDS / (_wall_seconds(target, calls) * len(calls)))
        repeated = list(calls) * max(1, min(repeats, _MOST_REPEATS))
        graphs[name] = _can_capture(target, calls[0])
        timers[name] = _graph_timer(repeated) if graphs[name] else functools.partial(_wall_seconds, target, repeated)
    samples = [[timer() for timer in timers.values()] for _ in range(rounds)]
    return {name: Timing(statistics.median(row[i] for row in samples), graphs[name]) for i, name in enumerate(timers)}
