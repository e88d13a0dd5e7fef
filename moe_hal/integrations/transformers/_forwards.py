"""Replacing one module's `forward`. The module keeps its class, its parameters and its hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from moe_hal import UnsupportedError
from moe_hal.plugin import Tensor, in_equal_tiles


def _slot(module: Any) -> str:
    """A `device_map` wraps `forward`, and calls the original by this other name."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


class Forward:
    """Stands in for `module.forward`. It looks tensors up on each call, because a model may replace them."""

    def __init__(self, module: Any, batch_invariant: bool) -> None:
        self.module, self.batch_invariant = module, batch_invariant

    def install(self) -> None:
        setattr(self.module, _slot(self.module), self)


def installed(module: Any) -> Forward | None:
    forward = vars(module).get(_slot(module))
    return forward if isinstance(forward, Forward) else None


def is_patched(module: Any) -> bool:
    """Whether someone else has replaced the module's `forward`."""
    forward = vars(module).get(_slot(module))
    return (
        forward is not None and not installed(module) and getattr(forward, "__func__", None) is not type(module).forward
    )


def check_unpatched(module: Any) -> None:
    if is_patched(module):
        raise UnsupportedError(f"something else has replaced the forward of {type(module).__name__}")


def uninstall(module: Any) -> None:
    if installed(module) and _slot(module) == "forward":
        del module.forward
    elif installed(module):
        module._old_forward = type(module).forward.__get__(module)


def by_tiles(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A function of each token of `x` [..., H], with bits that do not depend on the other tokens."""
    if x.numel() == 0:
        return function(x)
    (y,) = in_equal_tiles(lambda tile: [function(tile)], x.reshape(-1, x.shape[-1]))
    return y.reshape(*x.shape[:-1], -1)


class Tiled(Forward):
    """The module's own code, made batch-invariant."""

    def own(self, x: Tensor) -> Tensor:
        return type(self.module).forward(self.module, x)

    def __call__(self, x: Tensor) -> Tensor:
        return by_tiles(self.own, x) if self.batch_invariant else self.own(x)


def twin(module: Any, tensors: dict[str, Tensor], prefix: str = "") -> Any:
    """A module with this one's code and settings, but with `tensors` and no hooks, to try the code out on."""
    copy = object.__new__(type(module))
    torch.nn.Module.__init__(copy)
    left_out = {*vars(copy), "forward", "_old_forward", "_hf_hook", "_compiled_call_impl"}
    vars(copy).update({name: value for name, value in vars(module).items() if name not in left_out})
    vars(copy).update({name: tensors.get(prefix + name) for name in (*module._parameters, *module._buffers)})
    for name, child in module.named_children():
        copy.add_module(name, twin(child, tensors, f"{prefix}{name}."))
    return copy.eval()
