"""Hygon DCU: lightop's ops under PyTorch. They go ahead of our own kernels, which are in backends/hip."""

from __future__ import annotations

from moe_hal.backends.dcu._detect import is_hygon
from moe_hal.plugin import Backend, Evidence, Kernel


def _kernels() -> list[Kernel]:
    from moe_hal.backends.dcu._lightop import KERNELS

    return KERNELS


BACKEND = Backend(
    "dcu",
    _kernels,
    detect=is_hygon,
    priority=10,  # it poses as CUDA
    evidence={"paddle": Evidence("not run"), "torch": Evidence("stand-in")},
)

__all__ = ["BACKEND"]
