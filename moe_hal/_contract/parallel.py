"""What a layer needs from its `parallel`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, runtime_checkable

from moe_hal._frameworks import Tensor


@runtime_checkable
class Parallel(Protocol):
    """Spreads a layer's routed experts over several ranks."""

    @property
    def shard(self) -> Callable[..., Any]:
        """From all the weights to this rank's part."""

    @property
    def experts(self) -> Callable[..., Tensor]:
        """`moe_hal.experts` on that part."""


@runtime_checkable
class SplitByExpert(Parallel, Protocol):
    """Each rank holds whole experts, so a loader need read no others."""

    @property
    def num_experts(self) -> int: ...

    @property
    def local_experts(self) -> Sequence[int]: ...


class InStep(ABC):
    """A `Parallel` whose ranks check that they make the same call, and so need to hear from the layer itself."""

    _takes_capacity = False

    @abstractmethod
    def _serve(self, router: Tensor, x: Tensor, routing: Sequence[Tensor], weights: Any, **options: Any) -> Tensor:
        """`experts`, for the layer that has this `router`."""

    @abstractmethod
    def _refuse(self, problem: Exception, x: Any, capacity: Any) -> NoReturn:
        """Raise the `problem` that kept a layer from calling `experts`, and see that the other ranks learn of it."""


def check_parallel(parallel: object) -> None:
    if parallel is not None and not isinstance(parallel, Parallel):
        raise TypeError(f"parallel is a {type(parallel).__name__}; expected an ExpertParallel or a TensorParallel")


def takes_capacity(parallel: Parallel | None) -> bool:
    # It is asked on every call, and testing for a protocol takes tens of microseconds.
    return parallel._takes_capacity if isinstance(parallel, InStep) else isinstance(parallel, SplitByExpert)


def held_experts(parallel: Parallel | None, total: int, whose: str) -> Sequence[int]:
    """Which of a layer's `total` experts this rank holds, whole or in part. `whose` names the source of `total`."""
    if not isinstance(parallel, SplitByExpert):
        return range(total)
    if parallel.num_experts != total:
        raise ValueError(f"parallel has {parallel.num_experts} experts; expected {whose} {total}")
    return parallel.local_experts
