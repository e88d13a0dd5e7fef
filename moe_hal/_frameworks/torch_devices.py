"""PyTorch's devices and streams."""

from __future__ import annotations

import torch

from moe_hal._frameworks.base import CPU, Device, Tensor


def device_of(tensor: Tensor) -> Device:
    return Device(tensor.device.type, tensor.device.index or 0)


def accelerators() -> list[Device]:
    kinds = [kind for kind in ("cuda", "hpu", "xpu") if hasattr(torch, kind) and getattr(torch, kind).is_available()]
    return [Device(kind, ordinal) for kind in kinds for ordinal in range(getattr(torch, kind).device_count())]


def stream(device: Device) -> int:
    # The public torch.cuda.current_stream builds a Stream object, which costs several microseconds.
    return int(torch._C._cuda_getCurrentRawStream(device.ordinal))


def synchronize(device: Device) -> None:
    if device != CPU:
        getattr(torch, device.kind).synchronize(device.ordinal)
