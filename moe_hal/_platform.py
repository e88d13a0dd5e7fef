"""Which vendor's hardware a device is."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass

from moe_hal._frameworks import CPU, Device, Framework, Tensor, framework_named, framework_of, installed_frameworks
from moe_hal._registry import backends


@dataclass(frozen=True)
class Platform:
    """A kind of hardware. One that no backend claims goes by its own name and runs composites."""

    name: str

    def is_cuda(self) -> bool:
        """An NVIDIA GPU, and nothing that merely poses as one."""
        return self.name == "cuda"

    def is_xpu(self) -> bool:
        """A Kunlunxin XPU."""
        return self.name == "xpu"

    def is_hpu(self) -> bool:
        """An Intel Gaudi."""
        return self.name == "hpu"

    def is_dcu(self) -> bool:
        """A Hygon DCU."""
        return self.name == "dcu"

    def is_cpu(self) -> bool:
        return self.name == "cpu"


@functools.cache
def platform_of_device(fw: Framework, device: Device) -> Platform:
    for backend in backends().values():
        if backend.detect is not None and backend.detect(fw, device):
            return Platform(backend.name)
    return Platform(device.kind)


def platform_of(tensor: Tensor) -> Platform:
    """The platform that holds `tensor`."""
    fw = framework_of(tensor)
    return platform_of_device(fw, fw.device(tensor))


def best_device() -> tuple[Framework, Device]:
    """The first accelerator of any framework, or else NumPy's CPU."""
    installed = [name for name in installed_frameworks() if name != "numpy"]
    for name in [name for name in installed if name in sys.modules] or installed:
        fw = framework_named(name)
        for device in fw.accelerators():
            return fw, device
    return framework_named("numpy"), CPU


def current_platform() -> Platform:
    """The best platform that this process can use.

    It asks the frameworks that are already imported. If none is, it imports those that are installed.
    """
    return platform_of_device(*best_device())
