"""Kunlunxin XPU: FastDeploy's ops under Paddle, and kunlun_ops under PyTorch."""

from __future__ import annotations

from moe_hal.plugin import Backend, Evidence, Kernel, hardware_of


def _kernels() -> list[Kernel]:
    from moe_hal.backends.xpu import _fastdeploy, _kunlun_ops, _routers

    return [*_fastdeploy.KERNELS, *_kunlun_ops.KERNELS, *_routers.KERNELS]


BACKEND = Backend(
    "xpu",
    _kernels,
    detect=lambda fw, device: hardware_of(fw, device) == "kunlunxin",
    priority=10,  # under PyTorch it poses as CUDA
    evidence={"paddle": Evidence("stand-in"), "torch": Evidence("stand-in")},
)

__all__ = ["BACKEND"]
