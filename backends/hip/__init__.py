"""Hygon's DCUs and AMD's Instinct cards: our own kernels, compiled by hiprtc and launched through the HIP runtime.

They have never run on a card, so the backend is not trusted, and each kernel gets the first-use check.
"""

from __future__ import annotations

from moe_hal.plugin import Backend, Evidence, Kernel

_PLATFORMS = ("dcu", "rocm")


def _kernels() -> list[Kernel]:
    from moe_hal.backends.hip._kernels import KERNELS

    return KERNELS


BACKEND = Backend(
    "hip",
    _kernels,
    priority=-5,  # after a vendor's tuned ops, and before Paddle's own, most of which wait for the host
    evidence={
        f"{framework}@{platform}": Evidence("emulated") for framework in ("paddle", "torch") for platform in _PLATFORMS
    },
    thread_safe=True,
    platforms=_PLATFORMS,
)

__all__ = ["BACKEND"]
