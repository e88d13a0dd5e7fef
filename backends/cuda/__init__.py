"""NVIDIA GPUs from sm_80 on: our own kernels, compiled by NVRTC and launched through the driver API."""

from __future__ import annotations

from moe_hal.plugin import Backend, Evidence, Kernel, hardware_of


def _kernels() -> list[Kernel]:
    from moe_hal.backends._gpu.kernels import experts_engines, gpu_kernels
    from moe_hal.backends.cuda import _driver, _layer, _router, _sm80, _sm90, _sm90_gemv

    runtime, gemms, column_gemv = _driver.RUNTIME, [_sm90.WGMMA, _sm80.MMA], _sm90_gemv.BY_COLUMNS
    layers = [_layer.kernel(runtime, engine) for engine in experts_engines(gemms, column_gemv)]
    return [*gpu_kernels(runtime, gemms, column_gemv), _router.kernel(runtime), *layers]


BACKEND = Backend(
    name="cuda",
    kernels=_kernels,
    detect=lambda fw, device: hardware_of(fw, device) == "nvidia",
    trusted=True,
    evidence={
        "torch": Evidence("hardware", "H100, H200"),
        "paddle": Evidence("hardware", "H100, Paddle 2.6.2: tests of each op, without FP8 or the conformance suite"),
    },
    thread_safe=True,
)
