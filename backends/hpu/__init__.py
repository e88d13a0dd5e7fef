"""Intel Gaudi: its `mixture_of_experts` op, under Paddle and PyTorch."""

from __future__ import annotations

from moe_hal.plugin import Backend, Evidence, Kernel, hardware_of


def _kernels() -> list[Kernel]:
    from moe_hal.backends.hpu import _experts, _mxfp4

    return [*_experts.KERNELS, *_mxfp4.KERNELS]


BACKEND = Backend(
    "hpu",
    _kernels,
    detect=lambda fw, device: hardware_of(fw, device) == "gaudi",
    priority=10,
    evidence={"paddle": Evidence("stand-in"), "torch": Evidence("stand-in")},
)

__all__ = ["BACKEND"]
