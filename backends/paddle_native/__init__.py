"""Paddle's own MoE kernels, on any platform for which the installed build registers them."""

from __future__ import annotations

from moe_hal.plugin import Backend, Evidence, Kernel


def _kernels() -> list[Kernel]:
    from moe_hal.backends.paddle_native import _experts, _primitives

    return [*_primitives.KERNELS, *_experts.KERNELS]


BACKEND = Backend(
    "paddle_native",
    _kernels,
    priority=-10,  # after a platform's own kernels, and before the composites
    evidence={
        "paddle@cpu": Evidence("hardware", "swiglu, the only one that Paddle has for a CPU"),
        **{f"paddle@{platform}": Evidence("stand-in") for platform in ("cuda", "dcu", "xpu")},
    },
)

__all__ = ["BACKEND"]
