"""Asks Paddle which kernels it holds. Its Python wrappers exist whether or not a kernel does."""

from __future__ import annotations

import functools

from moe_hal._calls import Call, lead_tensor


@functools.cache
def registered_kernels() -> dict[str, list[str]]:
    """Each kernel's keys, such as "(GPU, Undefined(AnyLayout), float32)". ROCm builds say GPU too."""
    from paddle.base import core

    return dict(core._get_registered_phi_kernels("function"))


def missing_kernel(call: Call, name: str) -> str | None:
    """An objection, unless Paddle has the kernel for the call's device and dtype.

    Without one, Paddle would raise, or on a custom device quietly compute on the CPU.
    """
    fw, lead = call.fw, lead_tensor(call)
    kind, dtype = fw.device(lead).kind, fw.dtype(lead)
    for key in registered_kernels().get(name, ()):
        device, *_, registered_dtype = key.strip("()").split(", ")
        if (device.lower(), registered_dtype) == (kind.lower(), dtype):
            return None
    return f"this build of Paddle {fw.version} has no {name} kernel for {dtype} on {kind}"
