"""Reads a dtype or a device however the caller's framework spells it."""

from __future__ import annotations

import re
import sys
from typing import Any

from moe_hal._frameworks import CPU, FLOATS, Device, Framework

_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}
_DEVICE = re.compile(r"(?:Place\()?([a-z_]+)(?::(\d+))?\)?")


def float_dtype_named(dtype: Any) -> str:
    """From a name, or a NumPy, Paddle or PyTorch dtype."""
    name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2].lower()
    name = _DTYPE_ALIASES.get(name, name)
    if name not in FLOATS:
        raise ValueError(f"dtype is {dtype!r}; expected {', '.join(FLOATS)} or None")
    return name


def _default_device(fw: Framework) -> Any:
    if fw.name == "numpy":
        return "cpu"
    module = sys.modules[fw.name]
    return module.get_device() if fw.name == "paddle" else module.get_default_device()


def device_named(fw: Framework, device: Any) -> Device:
    """From a name such as "cuda:1" or "gpu", or a framework's device. None is the framework's default."""
    parsed = _DEVICE.fullmatch(str(_default_device(fw) if device is None else device))
    if parsed and parsed[1] == "cpu":
        return CPU
    present = fw.accelerators()  # the current one is first
    if parsed:
        kinds = ("cuda", "gpu") if parsed[1] in ("cuda", "gpu") else (parsed[1],)
        for found in present:
            if found.kind in kinds and parsed[2] in (None, str(found.ordinal)):
                return found
    raise ValueError(f"device is {device!r}; expected one that {fw.name} has: {', '.join(map(str, [CPU, *present]))}")
