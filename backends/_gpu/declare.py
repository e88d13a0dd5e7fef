"""Declares a kernel whose functions take the call's device along with the call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moe_hal.backends._gpu.operands import ANY_COUNT
from moe_hal.backends._gpu.runtime import Gpu, Runtime
from moe_hal.plugin import Call, Kernel, KernelUnavailable, Runner, lead_tensor

# What activation.cuh and route.cu implement.
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "clamped_silu", "limited_silu", "capped_silu", "relu2")
SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")


def gpu_kernel(
    runtime: Runtime,
    op: str,
    name: str,
    prepare: Callable[[Gpu, Any], Runner],
    objection: Callable[[Gpu, Any], str | None] = lambda gpu, call: None,
    token_range: Callable[[Any], range] | None = lambda call: ANY_COUNT,
    formats: tuple[str, ...] = Kernel.formats,
    extras: tuple[str, ...] = (),
) -> Kernel:
    def gpu_of(call: Call) -> Gpu:
        return runtime.gpu(call.fw, call.fw.device(lead_tensor(call)))

    def full_objection(call: Call) -> str | None:
        try:
            gpu = gpu_of(call)
        except KernelUnavailable:
            return None  # `prepare` meets it again, and there it becomes the warning that says what to install
        return runtime.objection(gpu) or objection(gpu, call)

    return Kernel(
        op,
        name,
        objection=full_objection,
        prepare=lambda call: prepare(gpu_of(call), call),
        frameworks=("paddle", "torch"),
        formats=formats,
        activations=ACTIVATIONS,
        scorings=SCORINGS,
        token_range=token_range,
        extras=extras,
    )
