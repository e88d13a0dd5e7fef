"""How many threads a call gets, and whose they are."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
from pathlib import Path

from moe_hal.plugin import Framework

_MOST_THREADS = 1024
_FORKED_WITHOUT_EXEC = 0x40  # a process flag in /proc/self/stat


def team(fw: Framework) -> tuple[int, int]:
    """The fields of `Team` in api.h. They are read on every call, so that a change takes effect at once."""
    usual = _usual_count(fw)
    chosen = os.environ.get("MOE_HAL_NUM_THREADS")
    if chosen and not (chosen.strip().isdecimal() and 1 <= int(chosen) <= _MOST_THREADS):
        raise ValueError(f"MOE_HAL_NUM_THREADS is {chosen!r}; expected 1 to {_MOST_THREADS}")
    count = int(chosen or usual)
    # OpenMP would start and end threads at every call if our team's size differed from the framework's.
    return count, _gomp_parallel(fw) if count == usual else 0


def _usual_count(fw: Framework) -> int:
    if threads := fw.cpu_threads():
        return threads
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # OpenMP allows a count per level of nesting, and ignores a value that it cannot read.
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, _cpu_quota(), int(asked) if asked.isdecimal() and int(asked) else _MOST_THREADS)


@functools.cache
def _cpu_quota() -> int:
    """The cores' worth of time that a container may use, which its affinity does not show."""
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    return _MOST_THREADS


@functools.cache
def _gomp_parallel(fw: Framework) -> int:
    """The address of the function that runs work on the framework's OpenMP threads, or 0 to use our own."""
    with contextlib.suppress(OSError, AttributeError):
        # OpenMP does not survive a fork. The library sees later forks itself, but not one before it was loaded.
        if (runtime := fw.openmp_runtime()) and not _was_forked():
            return ctypes.cast(runtime.GOMP_parallel, ctypes.c_void_p).value or 0
    return 0


def _was_forked() -> bool:
    """Only Linux itself knows of a fork that came before moe_hal was imported."""
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    return bool(flags & _FORKED_WITHOUT_EXEC)
