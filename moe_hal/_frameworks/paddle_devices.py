"""Paddle's places and streams, in 2.6 and 3.x."""

from __future__ import annotations

import functools
from contextlib import nullcontext
from typing import Any

import paddle
from paddle.base import core

from moe_hal._frameworks.base import CPU, Device, Tensor
from moe_hal._frameworks.paddle_translators import is_same_place

# What the composites ask of Paddle. It quietly runs an op on the host if it has no kernel for the device.
_WANTED_KERNELS = {
    "float32": "abs add cast clip concat divide erf exp expand matmul max multiply scale sigmoid softmax sum where",
    "int32": "cumsum floor_divide greater_equal index_select less_than subtract",
}


def device_of(tensor: Tensor) -> Device:
    try:
        place = tensor.place
    except RuntimeError:
        raise ValueError(
            f"a tensor of shape {list(tensor.shape)} holds no data (it is uninitialised or freed); "
            "expected a plain dense tensor"
        ) from None
    if place.is_gpu_place():
        return Device("gpu", place.gpu_device_id())
    if place.is_xpu_place():
        return Device("xpu", place.xpu_device_id())
    if place.is_custom_place():
        return Device(place.custom_device_type(), place.custom_device_id())
    return CPU


def place_of(device: Device) -> Any:
    if device == CPU:
        return paddle.CPUPlace()
    if device.kind == "gpu":
        return paddle.CUDAPlace(device.ordinal)
    if device.kind == "xpu":
        return paddle.XPUPlace(device.ordinal)
    return paddle.CustomPlace(device.kind, device.ordinal)


def _device_named(name: str) -> Device:
    kind, _, ordinal = name.partition(":")
    return Device(kind, int(ordinal or 0))


def accelerators() -> list[Device]:
    """The current device comes first."""
    # A GPU or XPU build also runs where it has no device, and then counts none.
    found = [Device("gpu", ordinal) for ordinal in range(paddle.device.cuda.device_count())]
    if paddle.device.is_compiled_with_xpu():
        found += [Device("xpu", ordinal) for ordinal in range(core.get_xpu_device_count())]
    custom = [_device_named(name) for name in paddle.device.get_available_custom_device() or []]
    current = _device_named(paddle.device.get_device())
    return sorted(dict.fromkeys([*custom, *found]), key=lambda device: device != current)


def hardware(device: Device) -> str:
    if device.kind == "gpu":
        # is_compiled_with_cuda() is True for ROCm builds too.
        return "rocm" if paddle.is_compiled_with_rocm() else "nvidia"
    return {"xpu": "kunlunxin", "intel_hpu": "gaudi"}.get(device.kind, device.kind)


@functools.cache
def _registered_kernels() -> dict[str, list[str]]:
    """Each kernel's keys, such as "(GPU, Undefined(AnyLayout), float32)". ROCm builds say GPU too."""
    return dict(core._get_registered_phi_kernels("function"))


def has_kernel(name: str, device: Device, dtype: str) -> bool:
    """Whether this build holds the kernel. Its Python wrapper exists either way.

    Without the kernel Paddle raises, or on a custom device quietly computes on the CPU.
    """
    keys = (key.strip("()").lower().split(", ") for key in _registered_kernels().get(name, ()))
    return any((key[0], key[-1]) == (device.kind.lower(), dtype) for key in keys)


def missing_kernels(device: Device) -> list[str]:
    wanted = ((name, dtype) for dtype, names in _WANTED_KERNELS.items() for name in names.split())
    return [name for name, dtype in wanted if not has_kernel(name, device, dtype)]


def properties(device: Device) -> Any:
    return paddle.device.cuda.get_device_properties(device.ordinal)


def guard(device: Device) -> Any:
    # The current place is process-wide, so it is left alone unless it has to change.
    if _device_named(paddle.device.get_device()) == device:
        return nullcontext()
    return paddle.base.framework._dygraph_place_guard(place_of(device))


def guard_for(tensor: Tensor) -> Any:
    """`guard` for a tensor's device. Paddle runs an op on the current GPU or XPU, whichever holds its inputs."""
    if is_same_place(paddle.base.framework._current_expected_place_(), tensor.place) or device_of(tensor) == CPU:
        return nullcontext()
    return guard(device_of(tensor))


def stream(device: Device) -> int:
    # paddle.device.current_stream makes this call in 2.6 and 3.x, and builds a place and a Stream around it.
    return int(core._get_current_stream(device.ordinal).cuda_stream)


def is_capturing(device: Device) -> bool:
    return device != CPU and bool(core.is_cuda_graph_capturing())


def synchronize(device: Device) -> None:
    if device != CPU:
        paddle.device.synchronize(place_of(device))
