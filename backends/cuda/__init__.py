"""NVIDIA GPUs from sm_80 on: our own kernels, compiled by NVRTC and launched through the driver API."""

from __future__ import annotations

from moe_hal.plugin import Backend, Evidence, Kernel, hardware_of


def _kernels() -> list[Kernel]:
    from moe_hal.backends.cuda import _experts, _grouped_gemm, _primitives, _route

    return [*_route.KERNELS, *_primitives.KERNELS, *_grouped_gemm.KERNELS, *_experts.KERNELS]


BACKEND = Backend(
    name="cuda",
    kernels=_kernels,
    detect=lambda fw, device: hardware_of(fw, device) == "nvidia",
    trusted=True,
    evidence={"torch": Evidence("hardware", "H100"), "paddle": Evidence("not run")},
)
