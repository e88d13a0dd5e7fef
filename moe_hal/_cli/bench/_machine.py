"""The machine that a benchmark runs on."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
import re
import sys
from pathlib import Path
from typing import Any

import moe_hal
from moe_hal.testing import Target


def _proc_field(file: str, name: str) -> str | None:
    with contextlib.suppress(OSError):
        if found := re.search(rf"^{name}\s*:\s*(.+)$", Path("/proc", file).read_text(), re.MULTILINE):
            return found[1]
    return None


def _hardware(target: Target) -> str:
    if target.device.kind == "cpu":
        return _proc_field("cpuinfo", "model name") or platform.machine()
    if target.device.kind in ("cuda", "gpu"):
        return str(target.fw.gpu_properties(target.device).name)
    if (target.framework, target.device.kind) == ("torch", "hpu"):
        return str(sys.modules["torch"].hpu.get_device_name())
    return str(target.device)


def free_bytes(target: Target) -> float:
    """The memory that new tensors can have. Infinite if that is unknown."""
    if (target.framework, target.device.kind) == ("torch", "cuda"):
        cuda = sys.modules["torch"].cuda
        cuda.empty_cache()
        return float(cuda.mem_get_info(target.device.ordinal)[0])
    available = _proc_field("meminfo", "MemAvailable") if target.device.kind == "cpu" else None
    free = int(available.split()[0]) * 1024.0 if available else float("inf")
    if available:
        with contextlib.suppress(OSError, ValueError):  # a container's limit, if it has one
            free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def describe(target: Target) -> dict[str, Any]:
    versions = {"moe_hal": moe_hal.__version__, target.framework: target.fw.version}
    for peer in ("transformers", "vllm") if target.framework == "torch" else ():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[peer] = importlib.metadata.version(peer)
    on_torch_cpu = (target.framework, target.device.kind) == ("torch", "cpu")
    return {
        "platform": target.platform,
        "hardware": _hardware(target),
        "framework": target.framework,
        "torch_threads": sys.modules["torch"].get_num_threads() if on_torch_cpu else None,
        "versions": versions,
    }
