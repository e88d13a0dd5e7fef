"""What is behind a framework's device, and making it the current one."""

from __future__ import annotations

import functools
import importlib
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import cast

from moe_hal._frameworks import CPU, Device, Framework


@functools.cache
def _devices_module(fw: Framework) -> ModuleType:
    return importlib.import_module(f"moe_hal._frameworks.{fw.name}_devices")


def hardware_of(fw: Framework, device: Device) -> str:
    """What is behind a device, whatever it poses as.

    That is "nvidia", "rocm" (AMD or Hygon), "kunlunxin", "gaudi", "intel_gpu", "metax" or "iluvatar", or else
    the device's own kind, such as "cpu" or "npu".
    """
    return device.kind if fw.name == "numpy" else str(_devices_module(fw).hardware(device))


def made_current(fw: Framework, device: Device) -> AbstractContextManager[object]:
    """A context in which `device` is the framework's current one. Vendors' ops tend to assume that it is."""
    return nullcontext() if device == CPU else cast(AbstractContextManager[object], _devices_module(fw).guard(device))
