"""Expert parallelism: each rank holds some of the experts, and tokens travel to them."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moe_hal import _ops
from moe_hal._base.limits import MAX_EXPERTS
from moe_hal._base.validate import check_choice, check_count, check_size
from moe_hal._contract import ANY_FLOAT, ExpertsCall, ExpertWeights, PermuteCall, Routing, UnpermuteCall, check_call
from moe_hal._frameworks import Device, Framework, Tensor, framework_of
from moe_hal._frameworks.checks import check_tensor
from moe_hal._frameworks.writes import writable
from moe_hal.parallel._agreement import Facts, FirstCalls, agree, agree_and_share, facts_of_experts, facts_of_tokens
from moe_hal.parallel._exchange import MAX_TOKENS, Dispatched, bring_back, exchange_exact, exchange_fixed, plan_exact
from moe_hal.parallel._group import INVALID_INPUT, wrap_group
from moe_hal.parallel._moving import move_experts
from moe_hal.parallel._placement import Placement
from moe_hal.parallel._replicas import Queues, choose_replicas, in_range_or, line_up


class _Tables(NamedTuple):
    """A placement as tensors. Expert E stands for a skipped id: its slot is -1, and that slot's owner is -1."""

    slots: Tensor
    counts: Tensor
    owner_of_previous_slot: Tensor


def _tables_of(placement: Placement) -> _Tables:
    slots, counts = placement.replica_tables()
    owners = [rank for rank in range(placement.num_ranks) for _ in placement.slots_of(rank)]
    return _Tables(
        np.pad(slots, ((0, 1), (0, 0)), constant_values=-1),
        np.pad(counts, (0, 1), constant_values=1),
        np.array([-1, *owners], np.int32),
    )


class ExpertParallel:
    """Spreads `num_experts` experts over the ranks of a process group.

    Making one is a collective, and so is every method but `shard`: all ranks call them in the same order,
    those with no tokens too.

    Args:
        group: A paddle.distributed or torch.distributed group. None is the default group, or this process
            alone if there is none.
        placement: A `Placement`, or the logical expert of each slot. By default ranks own equal runs of
            consecutive experts.
        count_loads: Whether to count each expert's tokens, on the device, for `loads`.
        framework: "paddle" or "torch", for when both have a default group.
    """

    def __init__(
        self,
        num_experts: int,
        group: Any = None,
        placement: Placement | Sequence[int] | None = None,
        *,
        count_loads: bool = False,
        framework: str | None = None,
    ) -> None:
        self._group = wrap_group(group, framework)
        try:
            self._num_experts = check_count("num_experts", num_experts, MAX_EXPERTS)
            check_choice("count_loads", count_loads, (True, False))
            self._placement = self._as_placement(range(num_experts) if placement is None else placement)
        except INVALID_INPUT as problem:
            agree(self._group, {}, problem)
        agree(self._group, {"num_experts": num_experts, "count_loads": count_loads, **_facts_of(self._placement)})
        self._count_loads = count_loads
        self._first_calls: dict[str, FirstCalls] = {}
        self._tables: dict[tuple[Framework, Device], _Tables] = {}
        self._loads: dict[tuple[Framework, Device], Tensor] = {}
        # The `down` of each layer that has run, so that a rebalance cannot leave one of them behind.
        self._served: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    @property
    def num_experts(self) -> int:
        return self._num_experts

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def num_ranks(self) -> int:
        return self._group.size

    @property
    def placement(self) -> Placement:
        return self._placement

    @property
    def local_experts(self) -> tuple[int, ...]:
        """The logical expert in each of this rank's slots, which is the order of its weights."""
        return self._placement.experts_of(self.rank)

    def shard(self, weights: ExpertWeights) -> ExpertWeights | None:
        """A copy of this rank's experts out of all of them, or None if it holds none."""
        _check_weights("weights", weights, self.num_experts, "all of them")
        if not self.local_experts:
            return None
        fw = framework_of(weights.down)
        index = fw.from_numpy(np.array(self.local_experts, np.int32), fw.device(weights.down))
        return dataclasses.replace(weights, **{k: fw.take(fw.detach(t), index) for k, t in weights.tensors().items()})

    def dispatch(self, x: Tensor, routing: Sequence[Tensor], *, capacity: int | None = None) -> Dispatched:
        """Send each token of `x` [T,H] once to every rank that holds one of its experts.

        Args:
            routing: (weights, logical ids), each [T,K]. Ids out of range are skipped.
            capacity: None exchanges exactly the rows needed, and waits for the device to count them. A number
                is the most tokens that any rank may pass: every rank then receives `num_ranks * capacity`
                rows, and after the first call nothing waits. More tokens than that are an error.
        """
        try:
            facts, problem = self._check_tokens(x, routing, capacity), None
        except INVALID_INPUT as error:
            facts, problem = {}, error
        return self._dispatch(x, routing, capacity, facts, problem, batch_invariant=False)

    def combine(self, y: Tensor, dispatched: Dispatched) -> Tensor:
        """Sum each token's results, to [T,H]. `y` has a row for each of `dispatched.x`, already weighted."""
        if not isinstance(dispatched, Dispatched):
            raise TypeError(f"dispatched is a {type(dispatched).__name__}; expected the result of dispatch")
        # The ranks have agreed on this shape and dtype, and on no other.
        check_tensor("y", y, dispatched.x.shape, (framework_of(dispatched.x).dtype(dispatched.x),), ("x", dispatched.x))
        return bring_back(self._group, y, dispatched.handle)

    def experts(
        self,
        x: Tensor,
        routing: Sequence[Tensor],
        local_weights: ExpertWeights | None,
        *,
        capacity: int | None = None,
        weight_at: str = "output",
        batch_invariant: bool = False,
        backend: str | None = None,
    ) -> Tensor:
        """`moe_hal.experts` for this rank's tokens: `dispatch`, the local experts, then `combine`.

        `local_weights` holds `local_experts`, and is None if there are none.
        """
        try:
            facts, problem = self._check_tokens(x, routing, capacity), None
            if self.local_experts or local_weights is not None:
                _check_weights("local_weights", local_weights, len(self.local_experts), f"those of rank {self.rank}")
                assert local_weights is not None
                call = ExpertsCall(
                    framework_of(x), x, routing[0], routing[1], local_weights, weight_at, batch_invariant
                )
                check_call(call)
                if len(self._placement) >= self.num_ranks:  # else some rank has no weights to describe
                    facts = {
                        **facts,
                        **facts_of_experts(call),
                        "the intermediate size": local_weights.intermediate_size,
                    }
        except INVALID_INPUT as error:
            facts, problem = {}, error
        received = self._dispatch(x, routing, capacity, facts, problem, batch_invariant)
        if local_weights is None:
            y = received.x  # no token is waiting for these rows
        else:
            self._served[id(local_weights.down)] = local_weights.down
            options: dict[str, Any] = {"weight_at": weight_at, "batch_invariant": batch_invariant, "backend": backend}
            y = _ops.experts(received.x, received.routing, local_weights, **options)
        return bring_back(self._group, y, received.handle)

    def loads(self, *, reset: bool = False) -> NDArray[np.int64]:
        """The tokens routed to each logical expert so far, [E], summed over the ranks. Waits for the device."""
        if not self._count_loads:
            raise RuntimeError("loads are not being counted; expected ExpertParallel(..., count_loads=True)")
        own = np.zeros(self.num_experts, np.int64)
        for (fw, _), counter in self._loads.items():
            own += fw.to_numpy(counter)
            if reset:
                fw.copy_into(counter, fw.zeros(counter.shape, "int64", counter))
        total: NDArray[np.int64] = np.sum(self._group.all_gather_object(own.tolist()), axis=0, dtype=np.int64)
        return total

    def apply_placement(
        self, placement: Placement | Sequence[int], local_weights: ExpertWeights | Sequence[ExpertWeights]
    ) -> None:
        """Move experts, with their scales and biases, to their slots in `placement`.

        No tensor changes its address, so a captured graph follows the move. The number of slots cannot change.

        Args:
            local_weights: This rank's weights, of every layer that uses this object.
        """
        try:
            new = self._as_placement(placement)
            if len(new) != len(self._placement):
                raise ValueError(
                    f"placement has {len(new)} slots; expected {len(self._placement)}, as now, since weights move in "
                    "place. For spare slots, start from placement=rebalance([1] * num_experts, num_slots, num_ranks)"
                )
            tensors = self._tensors_to_move(local_weights)
        except INVALID_INPUT as problem:
            agree(self._group, {}, problem)
        shapes = [(framework_of(tensor).dtype(tensor), list(tensor.shape[1:])) for tensor in tensors]
        agree(self._group, {**_facts_of(new), "the tensors of an expert": shapes})
        if new == self._placement:
            return
        move_experts(self._group, self._placement, new, tensors)
        self._placement = new
        for (fw, device), tables in self._tables.items():
            for table, values in zip(tables, _tables_of(new), strict=True):
                fw.copy_into(table, fw.from_numpy(values, device))

    def __repr__(self) -> str:
        return (
            f"ExpertParallel(E={self.num_experts}, slots={len(self._placement)}, rank {self.rank} of {self.num_ranks})"
        )

    def _as_placement(self, placement: Placement | Sequence[int]) -> Placement:
        if not isinstance(placement, Placement):
            placement = Placement(placement, self.num_ranks)
        if (placement.num_experts, placement.num_ranks) != (self.num_experts, self.num_ranks):
            raise ValueError(
                f"placement is for {placement.num_experts} experts on {placement.num_ranks} rank(s); "
                f"expected {self.num_experts} on {self.num_ranks}"
            )
        return placement

    def _check_tokens(self, x: Tensor, routing: Sequence[Tensor], capacity: int | None) -> Facts:
        self._group.check_framework("x", x)
        if not isinstance(routing, tuple | list) or len(routing) != 2:
            raise TypeError(f"routing is a {type(routing).__name__}; expected a (weights, ids) pair")
        fw, (weights, ids) = framework_of(x), routing
        check_call(PermuteCall(fw, x, ids, self.num_experts, 1))
        check_tensor("routing weights", weights, ids.shape, ANY_FLOAT, ("x", x))
        check_call(UnpermuteCall(fw, x, ids, weights))  # for the weights' gradient
        check_size("x", "tokens", x.shape[0], 0, MAX_TOKENS)
        if capacity is not None:
            capacity = check_count("capacity", capacity, MAX_TOKENS)
            if x.shape[0] > capacity:
                raise ValueError(f"x has {x.shape[0]} tokens; expected at most the capacity, {capacity}")
        return {"capacity": capacity, **facts_of_tokens(x, ids)}

    def _dispatch(
        self,
        x: Tensor,
        routing: Sequence[Tensor],
        capacity: int | None,
        facts: Facts,
        problem: Exception | None,
        batch_invariant: bool,
    ) -> Dispatched:
        """A `problem` is raised here, once the other ranks have been told of it where that is possible."""
        group, own_slots = self._group, self._placement.slots_of(self.rank)
        group.check_framework("x", x)  # without such a tensor there is no way to tell them
        fw = framework_of(x)
        if capacity is not None:
            self._first_calls.setdefault(str(capacity), FirstCalls(group)).check(facts, problem, x)
        elif problem is not None or fw.is_capturing(fw.device(x)):
            agree_and_share(group, facts, problem, fw.zeros((group.size,), "int32", x))

        logical = Routing(fw.cast(routing[0], "float32"), routing[1])
        physical, owners, queues = self._place(fw, logical, batch_invariant)
        if capacity is None:
            plan = plan_exact(fw, owners, group.size)
            received = exchange_exact(
                group, x, physical, plan, agree_and_share(group, facts, None, plan.counts), own_slots
            )
        else:
            received = exchange_fixed(group, x, physical, owners, int(capacity), own_slots)
        if self._count_loads and queues is not None:
            queues.add_lengths_to(fw, self._loads[fw, fw.device(x)])
        return received

    def _place(self, fw: Framework, routing: Routing, batch_invariant: bool) -> tuple[Routing, Tensor, Queues | None]:
        """The routing with physical slots for ids, each slot's rank, and the queues if they were needed."""
        device = fw.device(routing.ids)
        if (fw, device) not in self._tables:
            self._tables[fw, device] = _Tables(*(writable(fw, table, device) for table in _tables_of(self._placement)))
            self._loads[fw, device] = writable(fw, np.zeros(self.num_experts, np.int64), device)
        if routing.ids.shape[0] == 0:
            return routing, routing.ids, None
        tables = self._tables[fw, device]
        has_replicas = len(self._placement) > self.num_experts
        takes_turns = has_replicas and not batch_invariant
        queues = line_up(routing, self.num_experts) if takes_turns or self._count_loads else None
        ids = in_range_or(fw, routing.ids, self.num_experts, self.num_experts)
        if not has_replicas:
            slots = fw.take(tables.slots.reshape([-1]), ids)
        elif queues is not None and takes_turns:
            # Adding the rank spreads even batches of one token. Adding 1 keeps a skipped slot's turn from -1.
            slots = choose_replicas(fw, ids, queues.turn + (self.rank + 1), tables.slots, tables.counts)
        else:
            # Which experts share a rank decides how the sum is rounded, so it may depend on this token alone.
            slots = choose_replicas(fw, ids, fw.cumsum(ids)[:, -1:], tables.slots, tables.counts)
        return Routing(routing.weights, slots), fw.take(tables.owner_of_previous_slot, slots + 1), queues

    def _tensors_to_move(self, local_weights: ExpertWeights | Sequence[ExpertWeights]) -> list[Tensor]:
        if len(self._placement) < self.num_ranks:
            raise ValueError(
                f"there are {len(self._placement)} slots; expected one or more on each rank to move experts"
            )
        layers: Any = local_weights if isinstance(local_weights, list | tuple) and local_weights else [local_weights]
        tensors: dict[int, Tensor] = {}  # by address, since a bias that two layers share must move only once
        for weights in layers:
            _check_weights("local_weights", weights, len(self.local_experts), f"those of rank {self.rank}")
            self._group.check_framework("local_weights", weights.down)
            tensors |= {framework_of(tensor).pointer(tensor): tensor for tensor in weights.tensors().values()}
        for down in self._served.values():
            if framework_of(down).pointer(down) not in tensors:
                raise ValueError(
                    "local_weights lacks a layer that also runs under this placement; "
                    "expected the weights of every layer that uses this ExpertParallel"
                )
        return list(tensors.values())


def _facts_of(placement: Placement) -> Facts:
    return {"the number of slots": len(placement)} | {f"slot {slot}": f"expert {e}" for slot, e in enumerate(placement)}


def _check_weights(name: str, weights: Any, count: int, which: str) -> None:
    if not isinstance(weights, ExpertWeights):
        raise TypeError(f"{name} is a {type(weights).__name__}; expected an ExpertWeights")
    if weights.num_experts != count:
        raise ValueError(f"{name} has {weights.num_experts} experts; expected {count}, {which}")
