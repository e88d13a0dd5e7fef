"""Which vendor's hardware a device is."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from moe_hal._base.errors import describe, warn_once
from moe_hal._dispatch.registry import REGISTRY, backends
from moe_hal._frameworks import CPU, Device, Framework, Tensor, framework_named, framework_of, installed_frameworks
from moe_hal._frameworks.hardware import hardware_of as hardware_of
from moe_hal._frameworks.hardware import made_current as made_current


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


def _detect(fw: Framework, device: Device) -> str:
    for backend in backends().values():
        try:
            if backend.detect is not None and backend.detect(fw, device):
                return backend.name
        except Exception as error:  # one broken backend must not take the others with it
            REGISTRY.record_failure(backend.name, error)
    return hardware_of(fw, device)


def platform_of_device(fw: Framework, device: Device) -> Platform:
    if (fw, device) not in REGISTRY.platforms:
        REGISTRY.platforms[fw, device] = _detect(fw, device)
    return Platform(REGISTRY.platforms[fw, device])


def platform_of(tensor: Tensor) -> Platform:
    """The platform that holds `tensor`."""
    fw = framework_of(tensor)
    return platform_of_device(fw, fw.device(tensor))


framework_errors = REGISTRY.framework_errors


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
