"""Which vendor's hardware a device is."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import cast

from moe_hal._base.errors import describe, warn_once
from moe_hal._dispatch.registry import backends, record_failure
from moe_hal._frameworks import CPU, Device, Framework, Tensor, framework_named, framework_of, installed_frameworks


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


@functools.cache
def platform_of_device(fw: Framework, device: Device) -> Platform:
    for backend in backends().values():
        try:
            if backend.detect is not None and backend.detect(fw, device):
                return Platform(backend.name)
        except Exception as error:  # one broken backend must not take the others with it
            record_failure(backend.name, error)
    return Platform(hardware_of(fw, device))


def platform_of(tensor: Tensor) -> Platform:
    """The platform that holds `tensor`."""
    fw = framework_of(tensor)
    return platform_of_device(fw, fw.device(tensor))


# Why an installed framework cannot be used, by name.
framework_errors: dict[str, str] = {}


def _accelerators(names: Iterable[str]) -> Iterable[tuple[Framework, Device]]:
    for name in names:
        try:
            fw = framework_named(name)
            found = fw.accelerators()
        except Exception as error:  # typically a GPU build without its driver libraries
            framework_errors[name] = describe(error)
            warn_once(f"framework {name}", f"moe_hal cannot use the installed {name}: {framework_errors[name]}")
        else:
            yield from ((fw, device) for device in found)


def devices(platform: str | None = None) -> list[tuple[Framework, Device]]:
    """The accelerators and then the CPU of every installed framework, or only those of `platform`."""
    names = installed_frameworks()
    found = [*_accelerators(names), *((framework_named(name), CPU) for name in names if name not in framework_errors)]
    return [pair for pair in found if platform in (None, platform_of_device(*pair).name)]


def best_device() -> tuple[Framework, Device]:
    """The first accelerator of any framework, or else NumPy's CPU."""
    installed = [name for name in installed_frameworks() if name != "numpy"]
    imported = [name for name in installed if name in sys.modules]
    return next(iter(_accelerators(imported or installed)), (framework_named("numpy"), CPU))


def current_platform() -> Platform:
    """The best platform that this process can use.

    It asks the frameworks that are already imported. If none is, it imports those that are installed.
    """
    return platform_of_device(*best_device())
