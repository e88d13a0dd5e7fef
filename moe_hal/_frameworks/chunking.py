"""Bounds the temporaries of code that is written in framework ops."""

from __future__ import annotations

from moe_hal._frameworks import CPU, Framework, Tensor

# Values in one temporary. A CPU gains from staying near its cache, and an accelerator from few launches.
CPU_VALUES = 1 << 22
ACCELERATOR_VALUES = 1 << 26


def scratch_values(fw: Framework, like: Tensor) -> int:
    return CPU_VALUES if fw.device(like) == CPU else ACCELERATOR_VALUES


def chunks(count: int, values_each: int, budget: int) -> list[slice]:
    """Split `count` items evenly into runs of at most `budget` values, or else of one item."""
    runs = -(-count // max(1, budget // values_each))
    step = -(-count // runs)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def join_chunks(fw: Framework, pieces: list[Tensor]) -> Tensor:
    """The pieces as one contiguous tensor."""
    return fw.contiguous(pieces[0] if len(pieces) == 1 else fw.concat(pieces))
