"""Paddle's places and streams, in 2.6 and 3.x."""

from __future__ import annotations

from typing import Any

import paddle

from moe_hal._frameworks.base import CPU, Device, Tensor


def device_of(tensor: Tensor) -> Device:
    place = tensor.place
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


def accelerators() -> list[Device]:
    names = (name.partition(":") for name in paddle.device.get_available_device() or [])
    return [Device(kind, int(ordinal or 0)) for kind, _, ordinal in names if kind != "cpu"]


def stream(device: Device) -> int:
    return int(paddle.device.current_stream(place_of(device)).stream_base.cuda_stream)


def synchronize(device: Device) -> None:
    if device != CPU:
        paddle.device.synchronize(place_of(device))
