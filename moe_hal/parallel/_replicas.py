"""From logical expert ids to physical slots, on the device and without waiting for it."""

from __future__ import annotations

from typing import NamedTuple

from moe_hal._contract import Routing
from moe_hal._frameworks import Framework, Tensor
from moe_hal._ops import permute

# Bookkeeping is not one of the caller's ops, so MOE_HAL_BACKEND does not apply to it.
ANY_BACKEND = ""


class Queues(NamedTuple):
    """The slots of a routing lined up by expert: each slot's int32 `turn` [T,K], and the `offsets` [E+1]."""

    turn: Tensor
    offsets: Tensor

    def add_lengths_to(self, fw: Framework, loads: Tensor) -> None:
        fw.copy_into(loads, loads + fw.cast(self.offsets[1:] - self.offsets[:-1], fw.dtype(loads)))


def line_up(routing: Routing, num_experts: int) -> Queues:
    """An expert's slots get consecutive turns, and one that is out of range gets -1."""
    # Only the order matters, so any narrow matrix will do for the rows.
    _, offsets, row_of = permute(routing.weights, routing.ids, num_experts, backend=ANY_BACKEND)
    return Queues(row_of, offsets)


def in_range_or(fw: Framework, ids: Tensor, count: int, otherwise: int) -> Tensor:
    """`ids` as int32, with `otherwise` for those outside [0, count)."""
    return fw.cast(fw.where((ids >= 0) & (ids < count), ids, otherwise), "int32")


def choose_replicas(fw: Framework, ids: Tensor, turn: Tensor, slots: Tensor, counts: Tensor) -> Tensor:
    """`slots[ids, turn % counts[ids]]`, for int32 `ids` in range and `counts` from 1 to the width of `slots`."""
    return fw.take(slots.reshape([-1]), ids * slots.shape[1] + turn % fw.take(counts, ids))
