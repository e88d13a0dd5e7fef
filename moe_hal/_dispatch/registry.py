"""Finds backends: the folders of `moe_hal.backends`, and the entry-point group of the same name."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from moe_hal._base.errors import describe, warn_once
from moe_hal._dispatch.backend import Backend, Kernel
from moe_hal._frameworks import Device, Framework

GROUP = "moe_hal.backends"


def _loaders() -> list[tuple[str, Callable[[], Any]]]:
    found = pkgutil.iter_modules(importlib.import_module(GROUP).__path__)
    # A folder whose name starts with an underscore holds what several backends share.
    folders = [module.name for module in found if module.ispkg and not module.name.startswith("_")]
    inside = [(name, functools.partial(importlib.import_module, f"{GROUP}.{name}")) for name in folders]
    return [*inside, *((point.name, point.load) for point in entry_points(group=GROUP))]


class Registry:
    """What has been found out about this process's backends and devices.

    Attributes:
        load_errors: Why a backend is out of use, by name.
        framework_errors: Why an installed framework cannot be used, by name.
        platforms: The name of each device's platform.
    """

    def __init__(self) -> None:
        self.load_errors: dict[str, str] = {}
        self.framework_errors: dict[str, str] = {}
        self.platforms: dict[tuple[Framework, Device], str] = {}
        self._backends: dict[str, Backend] | None = None
        self._kernels: dict[Backend, tuple[Kernel, ...]] = {}

    def reset(self) -> None:
        self._backends = None
        for record in (self.load_errors, self.framework_errors, self.platforms, self._kernels):
            record.clear()

    def record_failure(self, name: str, error: Exception) -> None:
        reason = self.load_errors[name] = describe(error)
        warn_once(f"load {name}", f"moe_hal backend {name!r} failed to load, so it is out of use: {reason}")

    def backends(self) -> dict[str, Backend]:
        """Every backend that loads, by name, highest priority first."""
        if self._backends is None:
            found = self._load()
            self._backends = self._backends or found  # another thread may have been first
        return self._backends

    def _load(self) -> dict[str, Backend]:
        found: dict[str, Backend] = {}
        for name, load in _loaders():
            try:
                loaded = load()
                backend = loaded if isinstance(loaded, Backend) else loaded.BACKEND
                if not isinstance(backend, Backend):
                    raise TypeError(f"BACKEND is a {type(backend).__name__}; expected a moe_hal.plugin.Backend")
                if backend.name in found:
                    raise ValueError(f"another backend is already called {backend.name!r}")
                found[backend.name] = backend
            except Exception as error:  # one broken backend must not take the others with it
                self.record_failure(f"{name} (entry point)" if name in found else name, error)
        return dict(sorted(found.items(), key=lambda item: -item[1].priority))

    def kernels_of(self, backend: Backend) -> tuple[Kernel, ...]:
        if backend in self._kernels:
            return self._kernels[backend]
        try:
            kernels = tuple(backend.kernels())
            if len({(kernel.op, kernel.name) for kernel in kernels}) < len(kernels):
                raise ValueError("two of its kernels have the same op and name")
        except Exception as error:
            self.record_failure(backend.name, error)
            kernels = ()
        return self._kernels.setdefault(backend, kernels)


REGISTRY = Registry()
backends, kernels_of, load_errors = REGISTRY.backends, REGISTRY.kernels_of, REGISTRY.load_errors
