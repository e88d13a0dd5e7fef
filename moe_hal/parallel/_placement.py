"""Which rank holds which experts, and how to choose that from measured loads. All of it runs on the host."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_hal._base.limits import MAX_EXPERTS, MAX_TOP_K
from moe_hal._base.validate import check_count
from moe_hal._frameworks import framework_of
from moe_hal._frameworks.storage import check_all_stored

# A token's results from every rank are summed as the slots of one `unpermute`.
MAX_RANKS = MAX_TOP_K


def even_run(total: int, part: int, parts: int) -> range:
    """Part `part` of `range(total)` cut into consecutive runs. The first `total % parts` runs are one longer."""
    size, longer = divmod(total, parts)
    start = part * size + min(part, longer)
    return range(start, start + size + (part < longer))


def _on_host(name: str, values: Any, kinds: str, what: str) -> NDArray[Any]:
    def check_shape(shape: Sequence[int]) -> None:
        if len(shape) != 1 or not 1 <= shape[0] <= MAX_EXPERTS:
            raise ValueError(f"{name} has shape {list(shape)}; expected one axis of 1 to {MAX_EXPERTS} {what}")

    # A range, or a broadcast tensor, can be far larger than its memory.
    if hasattr(values, "shape"):
        check_shape(values.shape)
        check_all_stored({name: values})
        values = framework_of(values, name).to_numpy(values)
    elif isinstance(values, Sized) and len(values) > MAX_EXPERTS:
        check_shape([len(values)])
    array = np.asarray(values)
    check_shape(array.shape)
    if array.dtype.kind not in kinds and not ("f" in kinds and array.dtype.name == "bfloat16"):
        raise TypeError(f"{name} has dtype {array.dtype}; expected {what}")
    return array


def _as_loads(loads: Any) -> NDArray[np.float64]:
    array = _on_host("loads", loads, "iuf", "numbers").astype(np.float64)
    invalid = np.flatnonzero(~np.isfinite(array) | (array < 0))
    if invalid.size:
        raise ValueError(f"loads[{invalid[0]}] is {array[invalid[0]]}; expected a finite number of at least 0")
    return array


@dataclass(frozen=True, init=False)
class Placement:
    """The logical expert in each physical slot. It also reads as that sequence.

    Ranks own equal runs of consecutive slots; where they do not divide, the first ranks own one more.
    An expert in several slots has replicas, which share its tokens.
    """

    slot_to_expert: tuple[int, ...]
    num_ranks: int

    def __init__(self, slot_to_expert: Sequence[int] | NDArray[Any], num_ranks: int) -> None:
        experts = _on_host("slot_to_expert", slot_to_expert, "iu", "integers")
        present = np.unique(experts)
        if present[0] < 0:
            raise ValueError(f"slot_to_expert holds {present[0]}; expected expert ids of at least 0")
        gaps = np.flatnonzero(present != np.arange(present.size))
        if gaps.size:
            raise ValueError(f"slot_to_expert has no slot for expert {gaps[0]}; expected all of 0 to {present[-1]}")
        object.__setattr__(self, "slot_to_expert", tuple(experts.tolist()))
        object.__setattr__(self, "num_ranks", check_count("num_ranks", num_ranks, MAX_RANKS))

    def __len__(self) -> int:
        return len(self.slot_to_expert)

    def __iter__(self) -> Iterator[int]:
        return iter(self.slot_to_expert)

    def __getitem__(self, slots: Any) -> Any:
        return self.slot_to_expert[slots]

    @property
    def num_experts(self) -> int:
        return max(self.slot_to_expert) + 1

    def slots_of(self, rank: int) -> range:
        """The physical slots that `rank` owns."""
        if rank not in range(self.num_ranks):
            raise ValueError(f"rank is {rank!r}; expected 0 to {self.num_ranks - 1}")
        return even_run(len(self), rank, self.num_ranks)

    def experts_of(self, rank: int) -> tuple[int, ...]:
        """The logical experts that `rank` holds, in the order of its weights."""
        slots = self.slots_of(rank)
        return self.slot_to_expert[slots.start : slots.stop]

    def replica_tables(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Each expert's slots, [E, redundant slots + 1] padded with -1, and its number of replicas, [E]."""
        experts = self.num_experts
        slots = np.full((experts, len(self) - experts + 1), -1, np.int32)
        counts = np.zeros(experts, np.int32)
        for slot, expert in enumerate(self):
            slots[expert, counts[expert]] = slot
            counts[expert] += 1
        return slots, counts

    def rank_loads(self, loads: Any) -> NDArray[np.float64]:
        """Each rank's share of the per-expert `loads` [E], with replicas sharing equally."""
        loads = _as_loads(loads)
        if loads.size != self.num_experts:
            raise ValueError(f"loads has {loads.size} entries; expected {self.num_experts}, one per expert")
        share = loads / np.bincount(self.slot_to_expert)
        return np.array([share[list(self.experts_of(rank))].sum() for rank in range(self.num_ranks)])

    def imbalance(self, loads: Any) -> float:
        """The largest rank's load over the mean. 1 is perfect."""
        totals = self.rank_loads(loads)
        return float(totals.max() / totals.mean()) if totals.any() else 1.0


def rebalance(loads: Any, num_slots: int, num_ranks: int) -> Placement:
    """Place the experts in `num_slots` slots so that the ranks' loads come out even.

    Spare slots hold replicas of the busiest experts, and no rank holds an expert twice. The same arguments
    always give the same placement, so every rank can compute it for itself.

    Args:
        loads: Tokens per logical expert, [E]: a sequence or a tensor.
        num_slots: Slots on all ranks together, from E to E * num_ranks.
    """
    loads = _as_loads(loads)
    num_ranks = check_count("num_ranks", num_ranks, MAX_RANKS)
    num_slots = check_count("num_slots", num_slots, MAX_EXPERTS)
    if not loads.size <= num_slots <= loads.size * num_ranks:
        raise ValueError(
            f"num_slots is {num_slots}; expected {loads.size} to {loads.size * num_ranks}, so that each of the "
            f"{loads.size} experts has a slot and none is twice on one of the {num_ranks} rank(s)"
        )
    loads = loads / loads.max() if loads.any() else np.ones_like(loads)
    counts = _count_replicas(loads, num_slots, num_ranks)
    share = loads / counts
    # Dealt in turn, an expert's replicas land on different ranks, and the ranks fill up as `even_run` says.
    by_share = np.argsort(-share, kind="stable")
    experts = np.repeat(by_share, counts[by_share])
    ranks = np.arange(num_slots) % num_ranks
    while _relieve_busiest_rank(experts, ranks, share[experts]):
        pass
    return Placement(experts[np.lexsort((experts, ranks))], num_ranks)


def _count_replicas(loads: NDArray[np.float64], num_slots: int, most: int) -> NDArray[np.int64]:
    """Give each spare slot to the expert whose replicas are then the busiest."""
    counts = np.ones(loads.size, np.int64)
    busiest = [(-load, expert) for expert, load in enumerate(loads.tolist())]
    heapq.heapify(busiest)
    for _ in range(num_slots - loads.size):
        expert = heapq.heappop(busiest)[1]
        counts[expert] += 1
        if counts[expert] < most:
            heapq.heappush(busiest, (-loads[expert] / counts[expert], expert))
    return counts


def _relieve_busiest_rank(experts: NDArray[Any], ranks: NDArray[Any], shares: NDArray[Any]) -> bool:
    """Make the swap of two replicas, in `ranks`, that helps the busiest rank most. False if none helps."""
    totals = np.bincount(ranks, shares)
    busiest = totals.argmax()
    own = np.flatnonzero(ranks == busiest)
    room = totals[busiest] - totals[ranks]
    may_come = ~np.isin(experts, experts[own])
    # The threshold stands well above rounding, so the swaps end.
    best_gain, best_swap = 1e-6 * totals[busiest], None
    for replica in own:
        moved = shares[replica] - shares
        allowed = may_come & ~np.isin(ranks, ranks[experts == experts[replica]])
        gain = np.where(allowed, np.minimum(moved, room - moved), 0.0)
        if gain.max() > best_gain:
            best_gain, best_swap = gain.max(), [replica, gain.argmax()]
    if best_swap is not None:
        ranks[best_swap] = ranks[best_swap[::-1]]
    return best_swap is not None
