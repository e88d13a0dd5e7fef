"""Replacing one module's `forward`. The module keeps its class, its parameters and its hooks."""

from __future__ import annotations

from typing import Any

import torch

from moe_hal import UnsupportedError
from moe_hal.plugin import Tensor


def _slot(module: Any) -> str:
    """A `device_map` wraps `forward`, and calls the original by this other name."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


class Forward:
    """Stands in for `module.forward`. It looks tensors up on each call, because a model may replace them."""

    def __init__(self, module: Any, batch_invariant: bool) -> None:
        self.module, self.batch_invariant = module, batch_invariant
        self.settings = {
            name: value
            for name, value in vars(module).items()
            if isinstance(value, int | float | str) and name != "training" and not name.startswith("_")
        }

    def install(self) -> None:
        setattr(self.module, _slot(self.module), self)

    def own(self, *args: Any, **kwargs: Any) -> Any:
        """The module's own code."""
        return type(self.module).forward(self.module, *args, **kwargs)

    def is_alone(self) -> bool:
        """Whether calling the module runs this and nothing else."""
        return vars(self.module).get("forward") is self and not _has_hooks(self.module)

    def changed_settings(self) -> str | None:
        now = vars(self.module)
        if self.settings.items() <= now.items():
            return None
        names = ", ".join(name for name, value in self.settings.items() if now.get(name) != value)
        return f"{names} of {type(self.module).__name__}"

    def check_settings(self) -> None:
        """Settings such as `top_k` were read once, so a later change would otherwise have no effect."""
        if not torch.compiler.is_compiling() and self.changed_settings():
            raise RuntimeError(f"{self.changed_settings()} has changed; call accelerate(model) again")


def installed(module: Any) -> Forward | None:
    forward = vars(module).get(_slot(module))
    return forward if isinstance(forward, Forward) else None


def is_patched(module: Any) -> bool:
    """Whether someone else has replaced the module's `forward`."""
    forward = vars(module).get(_slot(module))
    return (
        forward is not None and not installed(module) and getattr(forward, "__func__", None) is not type(module).forward
    )


def _has_hooks(module: Any) -> bool:
    everywhere = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
    )


def is_plain(module: Any) -> bool:
    """Whether calling the module runs its class's code and nothing else."""
    return not (_has_hooks(module) or is_patched(module))


def check_unpatched(module: Any) -> None:
    if is_patched(module):
        raise UnsupportedError(f"something else has replaced the forward of {type(module).__name__}")


def uninstall(module: Any) -> None:
    if installed(module) and _slot(module) == "forward":
        del module.forward
    elif installed(module):
        module._old_forward = type(module).forward.__get__(module)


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
