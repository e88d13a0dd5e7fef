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

GROUP = "moe_hal.backends"

# Why a backend is out of use, by name.
load_errors: dict[str, str] = {}


def record_failure(name: str, error: Exception) -> None:
    load_errors[name] = describe(error)
    warn_once(f"load {name}", f"moe_hal backend {name!r} failed to load, so it is out of use: {load_errors[name]}")


def _loaders() -> list[tuple[str, Callable[[], Any]]]:
    found = pkgutil.iter_modules(importlib.import_module(GROUP).__path__)
    # A folder whose name starts with an underscore holds what several backends share.
    folders = [module.name for module in found if module.ispkg and not module.name.startswith("_")]
    inside = [(name, functools.partial(importlib.import_module, f"{GROUP}.{name}")) for name in folders]
    return [*inside, *((point.name, point.load) for point in entry_points(group=GROUP))]


@functools.cache
def backends() -> dict[str, Backend]:
    """Every backend that loads, by name, highest priority first."""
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
            record_failure(f"{name} (entry point)" if name in found else name, error)
    return dict(sorted(found.items(), key=lambda item: -item[1].priority))


@functools.cache
def kernels_of(backend: Backend) -> tuple[Kernel, ...]:
    try:
        kernels = tuple(backend.kernels())
        if len({(kernel.op, kernel.name) for kernel in kernels}) < len(kernels):
            raise ValueError("two of its kernels have the same op and name")
    except Exception as error:
        record_failure(backend.name, error)
        return ()
    return kernels
