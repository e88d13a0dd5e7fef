"""The CPU: C kernels, built on first use by the system's compiler."""

from __future__ import annotations

from collections.abc import Sequence

from moe_hal.plugin import Backend, Evidence, Kernel


def _list_kernels() -> Sequence[Kernel]:
    from moe_hal.backends.cpu._kernels import KERNELS

    return KERNELS


BACKEND = Backend(
    "cpu",
    _list_kernels,
    detect=lambda fw, device: device.kind == "cpu",
    trusted=True,
    thread_safe=True,
    evidence=dict.fromkeys(("numpy", "paddle", "torch"), Evidence("hardware", "x86-64")),
)
