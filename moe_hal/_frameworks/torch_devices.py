"""PyTorch's devices and streams."""

from __future__ import annotations

import importlib.util
import sys
from contextlib import nullcontext
from typing import Any

import torch

from moe_hal._frameworks.base import CPU, Device, Tensor

# Vendors whose PyTorch builds pose as CUDA, by the tag in the build's version.
_VERSION_TAGS = {"metax": "metax", "corex": "iluvatar"}


def device_of(tensor: Tensor) -> Device:
    return Device(tensor.device.type, tensor.device.index or 0)


def accelerators() -> list[Device]:
    """The current device of each kind comes first."""
    found = []
    # Out-of-tree devices such as "npu" and "mlu" rename PyTorch's spare device type.
    for kind in dict.fromkeys(("hpu", torch._C._get_privateuse1_backend_name(), "cuda", "xpu", "mps")):
        module: Any = getattr(torch, kind, None)
        if hasattr(module, "is_available") and module.is_available():
            # Asking an idle driver for its current device would start it.
            current = module.current_device() if getattr(module, "is_initialized", bool)() else 0
            found += [Device(kind, n) for n in sorted(range(module.device_count()), key=lambda n: n != current)]
    return found


def hardware(device: Device) -> str:
    if device.kind != "cuda":
        return {"xpu": "intel_gpu", "hpu": "gaudi"}.get(device.kind, device.kind)
    if "torch_xmlir" in sys.modules or importlib.util.find_spec("torch_xmlir"):
        return "kunlunxin"
    if torch.version.hip is not None:
        return "rocm"
    return next((vendor for tag, vendor in _VERSION_TAGS.items() if tag in torch.__version__), "nvidia")


def properties(device: Device) -> Any:
    return torch.cuda.get_device_properties(device.ordinal)


def guard(device: Device) -> Any:
    return torch.cuda.device(device.ordinal) if device.kind == "cuda" else nullcontext()


def stream(device: Device) -> int:
    # The public torch.cuda.current_stream builds a Stream object, which costs several microseconds.
    return int(torch._C._cuda_getCurrentRawStream(device.ordinal))


def is_capturing(device: Device) -> bool:
    ask = getattr(getattr(torch, device.kind, None), "is_current_stream_capturing", None)
    if ask is None:
        return False
    if device.kind == "cuda" and device.ordinal != torch.cuda.current_device():
        with guard(device):  # each device has its own current stream
            return bool(ask())
    return bool(ask())


def synchronize(device: Device) -> None:
    if device.kind in ("cuda", "xpu"):
        getattr(torch, device.kind).synchronize(device.ordinal)
    elif device != CPU:  # the others have one device per process, or take no ordinal
        getattr(torch, device.kind).synchronize()
