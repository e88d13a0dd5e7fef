"""The collectives that parallel experts need, behind one set of names for every framework."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import Any

from moe_hal._base.validate import check_choice
from moe_hal._frameworks import Tensor, framework_of

_DISTRIBUTED = ("paddle", "torch")

# What the checks on arguments raise. RuntimeError is for a tensor that needs a gradient.
INVALID_INPUT = (TypeError, ValueError, RuntimeError)


class Group:
    """A group of one process, in any framework. Subclasses wrap a framework's process group."""

    framework: str | None = None
    rank = 0
    size = 1

    def all_gather_object(self, value: Any) -> list[Any]:
        return [value]

    def all_gather(self, rows: Tensor) -> Tensor:
        """Every rank's `rows`, joined along the first axis. They have one shape, which is not empty."""
        return rows

    def all_to_all(self, rows: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        """Send the next `send[r]` rows to each rank r, and join the `receive[r]` rows that come from each."""
        return rows

    def all_reduce(self, values: Tensor) -> Tensor:
        """The sum of every rank's fp32 `values`, which are not empty and may be overwritten."""
        return values

    def check_framework(self, name: str, tensor: Tensor) -> None:
        found = framework_of(tensor, name).name
        if self.framework not in (None, found):
            raise TypeError(f"{name} is a {found} tensor; expected {self.framework}, like the process group")


def wrap_group(group: Any, framework: str | None) -> Group:
    """The wrapper for `group`, where None is the default group of the framework that has one."""
    if framework is not None:
        check_choice("framework", framework, _DISTRIBUTED)
    names = [name for name in _DISTRIBUTED if framework in (None, name) and name in sys.modules]
    modules = [importlib.import_module(f"{__package__}._{name}_group") for name in names]
    found: list[Group] = [wrapped for module in modules if (wrapped := module.wrap(group)) is not None]
    if len(found) > 1:
        raise ValueError("group is None, but Paddle and PyTorch both have a default group; pass group or framework")
    if not found and group is not None:
        raise TypeError(f"group is {group!r}; expected a Paddle or PyTorch process group that includes this process")
    if not found and framework is not None:
        raise ValueError(f"framework is {framework!r}, which has no default group; expected one to be initialised")
    return found[0] if found and found[0].size > 1 else Group()
