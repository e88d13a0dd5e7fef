"""Finds the adapter for a tensor's framework, importing no framework that the caller has not."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys

from moe_hal._frameworks.base import CPU, FLOATS, INDICES, ITEM_SIZE, Device, Framework, Tensor

__all__ = [
    "CPU",
    "FLOATS",
    "FRAMEWORKS",
    "INDICES",
    "ITEM_SIZE",
    "Device",
    "Framework",
    "Tensor",
    "adopt",
    "framework_named",
    "framework_of",
    "installed_frameworks",
]

FRAMEWORKS = ("paddle", "torch", "numpy")

_by_type: dict[type, Framework] = {}


@functools.cache
def framework_named(name: str) -> Framework:
    """The adapter called `name`. Imports that framework."""
    if name not in FRAMEWORKS:
        raise ValueError(f"framework is {name!r}; expected one of {', '.join(map(repr, FRAMEWORKS))}")
    adapter: Framework = importlib.import_module(f"{__name__}.{name}_adapter").ADAPTER
    return adapter


def adopt(adapter: Framework) -> None:
    """Make `adapter` the answer of `framework_of` for its `tensor_type`."""
    _by_type[adapter.tensor_type] = adapter


def _is_imported(name: str) -> bool:
    # A program hides a package by setting its entry to None, as Paddle's libraries do with PyTorch. And after
    # paddle.enable_compat(), "torch" is a proxy for Paddle.
    module = sys.modules.get(name)
    return module is not None and not type(module).__module__.startswith("paddle")


def _is_installed(name: str) -> bool:
    if name in sys.modules:
        return _is_imported(name)
    spec = importlib.util.find_spec(name)
    return spec is not None and not type(spec.loader).__module__.startswith("paddle")


def installed_frameworks() -> list[str]:
    return list(filter(_is_installed, FRAMEWORKS))


def framework_of(tensor: Tensor, argument: str = "tensor") -> Framework:
    """The adapter for `tensor`. `argument` names it in the error."""
    known = _by_type.get(type(tensor))
    if known is not None:
        return known
    for name in FRAMEWORKS:
        if (name == "numpy" or _is_imported(name)) and isinstance(tensor, framework_named(name).tensor_type):
            return _by_type.setdefault(type(tensor), framework_named(name))
    raise TypeError(f"{argument} is a {type(tensor).__name__}; expected a NumPy, Paddle or PyTorch tensor")
