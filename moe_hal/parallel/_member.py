"""What expert and tensor parallelism have in common."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from moe_hal._contract.parallel import InStep
from moe_hal._frameworks import Tensor
from moe_hal.parallel._agreement import Lockstep, Step
from moe_hal.parallel._group import Group
from moe_hal.parallel._layers import Layer, Use, number_of_name

Method = TypeVar("Method", bound=Callable[..., Any])


def uncompiled(method: Method) -> Method:
    """Has torch.compile run `method` between its graphs, since each call reads and changes the ranks' standing."""

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_compiling():
            return torch.compiler.disable(method)(*args, **kwargs)
        return method(*args, **kwargs)

    return cast(Method, run)


class Member(InStep):
    """One rank's end of a way to spread experts over a process group."""

    experts: Callable[..., Tensor]

    def __init__(self, group: Group) -> None:
        self._group, self._step = group, Lockstep(group)
        self._router: Tensor | None = None  # of the layer whose call is under way

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def num_ranks(self) -> int:
        return self._group.size

    def check(self) -> None:
        """Wait for the device, and raise on every rank if the ranks fell out of step in a call that did not wait.

        It is a collective. Call it now and then between replays of a graph, which cannot raise.
        """
        self._step.join(Step({"the call": "check"}))

    @uncompiled
    def _serve(self, router: Tensor, x: Tensor, routing: Sequence[Tensor], weights: Any, **options: Any) -> Tensor:
        self._router = router  # not an argument, which a subclass's `experts` would not take
        try:
            return self.experts(x, routing, weights, **options)
        finally:
            self._router = None

    def _uses(self, down: Tensor | None, name: str | int | None) -> list[Use]:
        """The call's layer, or nothing if this rank cannot know it."""
        known_by = self._router if down is None else down
        if known_by is None and name is None:
            return []
        layer = Layer() if known_by is None else self._step.layers.find(known_by)
        if name is not None:
            layer.number, layer.guessed = number_of_name(name), False
        return [Use(layer, down, self._router)]
