"""The collectives that parallel experts need, behind one set of names for every framework."""

from __future__ import annotations

import importlib
import json
import sys
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from moe_hal._base.validate import check_choice
from moe_hal._frameworks import CPU, Device, Framework, Tensor, framework_named, framework_of
from moe_hal._frameworks.naming import device_named

_DISTRIBUTED = ("paddle", "torch")


class Mirror:
    """The host's view of a device's tensor of zeros, which can show that it has changed without a wait.

    This one never does, for a framework or device with no such copy.
    """

    def refresh(self) -> None:
        """Queue a copy from the device."""

    def is_raised(self) -> bool:
        """Whether a copy that has arrived holds anything but zeros."""
        return False

    def lower(self) -> None:
        """Back to zeros, once no copy is under way."""


def framework_or_none(value: Any) -> Framework | None:
    try:
        return framework_of(value)
    except TypeError:
        return None


class Group:
    """A group of one process, in any framework. Subclasses wrap a framework's process group."""

    framework: str | None = None
    rank = 0
    size = 1
    key = 0  # equal for wrappers of one process group
    # Set by subclasses: whether every tensor is staged through the host, and else the kinds of device served.
    _host_only = True
    _kinds: Collection[str] = ()
    _home: Device | None = None

    @property
    def fw(self) -> Framework:
        return framework_named(self.framework or "numpy")

    def use_device(self, device: Any) -> None:
        """Have messages travel on `device` until a call brings a tensor."""
        if not self._host_only:
            named = device_named(self.fw, device)
            self._home = named if named.kind in self._kinds else self._home

    def device_for(self, like: Any) -> Device:
        """Where the messages of a call travel: beside its tensor, or where those of the last call did."""
        if self._host_only:
            return CPU
        fw = self.fw
        if framework_or_none(like) is fw and (device := fw.device(like)).kind in self._kinds:
            self._home = device
        elif self._home is None:
            self._home = CPU if "cpu" in self._kinds else next(d for d in fw.accelerators() if d.kind in self._kinds)
        return self._home

    def check_tensor(self, name: str, tensor: Tensor) -> None:
        fw = framework_of(tensor, name)
        if self.framework not in (None, fw.name):
            raise TypeError(f"{name} is a {fw.name} tensor; expected {self.framework}, like the process group")
        if not self._host_only and fw.device(tensor).kind not in self._kinds:
            served = " or ".join(self._kinds)
            raise ValueError(f"{name} is on {fw.device(tensor)}; expected {served}, which the process group serves")

    def share(self, value: Any, device: Device) -> list[Any]:
        """Every rank's `value`, as JSON carries it.

        The frameworks' own `all_gather_object` would use the current device, which need not be this rank's.
        """
        fw, text = self.fw, json.dumps(value).encode()
        lengths = fw.to_numpy(self.all_gather(fw.from_numpy(np.array([len(text)], np.int32), device)))
        words = np.frombuffer(text.ljust(-(-int(lengths.max()) // 4) * 4), np.int32).reshape(1, -1)
        return [json.loads(row.tobytes()) for row in fw.to_numpy(self.all_gather(fw.from_numpy(words.copy(), device)))]

    def all_gather(self, rows: Tensor) -> Tensor:
        """Every rank's `rows`, joined along the first axis. They have one shape, which is not empty."""
        return rows

    def all_to_all(self, rows: Tensor, send: Sequence[int], receive: Sequence[int], longest: int) -> Tensor:
        """Send the next `send[r]` rows to each rank r, and join the `receive[r]` rows that come from each.

        `longest` is the most rows that any rank sends to any one.
        """
        return rows

    def all_reduce(self, values: Tensor) -> Tensor:
        """The sum of every rank's fp32 `values`, which are not empty and may be overwritten."""
        return values

    def bits(self, matrix: Tensor) -> Tensor:
        """A float matrix [T,N] as int32 [T,M], which differs wherever its bits do."""
        raise NotImplementedError

    def wrapping_sum(self, matrix: Tensor) -> Tensor:
        """The int32 sums [T,1] of an int32 matrix, which unlike those of floats do not depend on the order."""
        raise NotImplementedError

    def mirror(self, tensor: Tensor) -> Mirror:
        return Mirror()


def wrap_group(group: Any, framework: str | None) -> Group:
    """The wrapper for `group`, where None is the default group of the framework that has one."""
    if framework is not None:
        check_choice("framework", framework, _DISTRIBUTED)
    names = [name for name in _DISTRIBUTED if framework in (None, name) and sys.modules.get(name)]
    modules = [importlib.import_module(f"{__package__}._{name}_group") for name in names]
    found: list[Group] = [wrapped for module in modules if (wrapped := module.wrap(group)) is not None]
    if len(found) > 1:
        raise ValueError("group is None, but Paddle and PyTorch both have a default group; pass group or framework")
    if not found and group is not None:
        raise TypeError(f"group is {group!r}; expected a Paddle or PyTorch process group that includes this process")
    if not found and framework is not None:
        raise ValueError(f"framework is {framework!r}, which has no default group; expected one to be initialised")
    return found[0] if found and found[0].size > 1 else Group()
