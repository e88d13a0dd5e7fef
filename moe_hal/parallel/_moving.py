"""Moves experts between ranks, from one placement to another."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from moe_hal._frameworks import Tensor, framework_of
from moe_hal.parallel._group import Group
from moe_hal.parallel._placement import Placement


def _sources(old: Placement, new: Placement) -> list[list[int]]:
    """For each rank's new slots, the rank to copy from: itself if it can, else the holder that has sent least."""
    holders: dict[int, list[int]] = {}
    for rank in range(old.num_ranks):
        for expert in old.experts_of(rank):
            holders.setdefault(expert, []).append(rank)
    sent: Counter[int] = Counter()

    def source(rank: int, expert: int) -> int:
        if rank in holders[expert]:
            return rank
        holder = min(holders[expert], key=sent.__getitem__)
        sent[holder] += 1
        return holder

    return [[source(rank, expert) for expert in new.experts_of(rank)] for rank in range(new.num_ranks)]


def move_experts(
    group: Group, old: Placement, new: Placement, tensors: Sequence[Tensor], go_on: Callable[[Exception | None], None]
) -> None:
    """Rewrite `tensors`, which have this rank's slots on their first axis, in place.

    `go_on` is called after each step with this rank's error, and raises if any rank had one.
    """
    sources, held = _sources(old, new), old.experts_of(group.rank)
    outgoing = [
        [held.index(expert) for expert, source in zip(new.experts_of(rank), row, strict=True) if source == group.rank]
        for rank, row in enumerate(sources)
    ]
    send_order = np.array([slot for slots in outgoing for slot in slots], np.int32)
    send = [len(slots) for slots in outgoing]
    receive = [sources[group.rank].count(rank) for rank in range(group.size)]
    # Experts arrive ordered by source, and then by slot.
    arrival_of_slot = np.argsort(np.argsort(sources[group.rank], kind="stable")).astype(np.int32)
    longest = max(max(Counter(row).values()) for row in sources)
    for tensor in tensors:
        fw = framework_of(tensor)
        device = fw.device(tensor)
        with _reported(go_on):
            moving = fw.take(fw.detach(tensor), fw.from_numpy(send_order, device))
        moving = group.all_to_all(moving, send, receive, longest)
        with _reported(go_on):
            fw.copy_into(tensor, fw.take(moving, fw.from_numpy(arrival_of_slot, device)))


@contextlib.contextmanager
def _reported(go_on: Callable[[Exception | None], None]) -> Iterator[None]:
    try:
        yield
    except Exception as problem:
        go_on(problem)
    else:
        go_on(None)
