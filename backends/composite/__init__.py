"""Every op in framework primitives, written once. It serves whatever no native kernel does."""

from __future__ import annotations

from moe_hal.plugin import Backend, Evidence, Kernel


def _kernels() -> list[Kernel]:
    from moe_hal.backends.composite._kernels import KERNELS

    return KERNELS


_EVIDENCE = {
    **{f"{framework}@cpu": Evidence("hardware", "x86-64") for framework in ("numpy", "paddle", "torch")},
    "torch@cuda": Evidence("hardware", "H100, H200"),
    "paddle@hpu": Evidence("stand-in"),
}

BACKEND = Backend("composite", _kernels, priority=-1000, trusted=True, evidence=_EVIDENCE, thread_safe=True)

__all__ = ["BACKEND"]
