"""Expert parallelism: each rank holds some of the experts, and tokens travel to them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from moe_hal import _ops
from moe_hal._base.limits import MAX_EXPERTS, MAX_ROWS
from moe_hal._base.validate import check_choice, check_count, check_size
from moe_hal._contract import (
    ANY_FLOAT,
    WEIGHT_AT,
    ExpertsCall,
    ExpertWeights,
    PermuteCall,
    Routing,
    UnpermuteCall,
    check_call,
)
from moe_hal._frameworks import Device, Framework, Tensor, framework_of
from moe_hal._frameworks.checks import check_tensor
from moe_hal._frameworks.storage import check_all_stored
from moe_hal._frameworks.writes import writable
from moe_hal.parallel._agreement import Step, facts_of_experts, facts_of_tokens, poisoned
from moe_hal.parallel._exchange import (
    MAX_TOKENS,
    Dispatched,
    ExactPlan,
    bring_back,
    exchange_exact,
    exchange_fixed,
    plan_exact,
    plan_fixed,
)
from moe_hal.parallel._group import wrap_group
from moe_hal.parallel._header import Facts, Plan, Sends
from moe_hal.parallel._layers import Use, address_of
from moe_hal.parallel._member import Member, uncompiled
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


class ExpertParallel(Member):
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
        device: This rank's accelerator, such as "cuda:1", if it is not the framework's current one.
    """

    _takes_capacity = True

    def __init__(
        self,
        num_experts: int,
        group: Any = None,
        placement: Placement | Sequence[int] | None = None,
        *,
        count_loads: bool = False,
        framework: str | None = None,
        device: Any = None,
    ) -> None:
        super().__init__(wrap_group(group, framework))
        try:
            if device is not None:
                self._group.use_device(device)
            self._num_experts = check_count("num_experts", num_experts, MAX_EXPERTS)
            check_choice("count_loads", count_loads, (True, False))
            self._placement = self._as_placement(range(num_experts) if placement is None else placement)
        except Exception as problem:
            self._step.refuse(problem, None)
        facts = {"the call": "ExpertParallel", "num_experts": num_experts, "count_loads": count_loads}
        self._step.join(Step({**facts, **_facts_of(self._placement)}))
        self._count_loads = count_loads
        self._tables: dict[tuple[Framework, Device], _Tables] = {}
        self._loads: dict[tuple[Framework, Device], Tensor] = {}
        self._capacities: set[str] = set()  # those of the calls that the ranks have agreed on
        self._dispatches = 0
        self._is_half_moved = False

    @property
    def num_experts(self) -> int:
        return self._num_experts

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
        check_all_stored(weights.tensors(), "weights.")
        index = fw.from_numpy(np.array(self.local_experts, np.int32), fw.device(weights.down))
        part = dataclasses.replace(weights, **{k: fw.take(fw.detach(t), index) for k, t in weights.tensors().items()})
        self._step.layers.note_shard(weights.down, part.down, self.local_experts)
        return part

    @uncompiled
    def dispatch(
        self, x: Tensor, routing: Sequence[Tensor], *, capacity: int | None = None, layer: str | int | None = None
    ) -> Dispatched:
        """Send each token of `x` [T,H] once to every rank that holds one of its experts.

        Args:
            routing: (weights, logical ids), each [T,K]. Ids out of range are skipped.
            capacity: None exchanges exactly the rows needed, and waits for the device to count them. A number
                is the most tokens that any rank may pass: every rank then receives `num_ranks * capacity`
                rows, and after the first call nothing waits. More tokens than that are an error.
            layer: A name that the ranks compare, for layers that share this object.
        """
        try:
            step = Step({"the call": "dispatch", **self._check_tokens(x, routing, capacity)}, x)
            step = step._replace(layers=self._uses(None, layer))
        except Exception as problem:
            self._refuse(problem, x, capacity)
        rows, local, handle = self._dispatch(step, routing, Sends.NOTHING)
        self._dispatches += 1
        return Dispatched(poisoned(rows, handle.is_sound), local, handle._replace(maker=self, turn=self._dispatches))

    @uncompiled
    def combine(self, y: Tensor, dispatched: Dispatched) -> Tensor:
        """Sum each token's results, to [T,H]. `y` has a row for each of `dispatched.x`, already weighted."""
        capacity = None
        try:
            if not isinstance(dispatched, Dispatched):
                raise TypeError(f"dispatched is a {type(dispatched).__name__}; expected the result of dispatch")
            like, handle = dispatched.x, dispatched.handle
            fw, capacity = framework_of(like), handle.capacity
            if handle.maker is not self:
                raise ValueError(
                    "dispatched comes from another ExpertParallel; expected a result of this one's dispatch"
                )
            # The ranks have agreed on this shape and dtype, and on no other.
            check_tensor("y", y, (sum(handle.received), like.shape[1]), (fw.dtype(like),), ("x", like))
            check_call(UnpermuteCall(fw, y, handle.row_of, None))
        except Exception as problem:
            self._refuse(problem, y, capacity)
        # An age, since a count would differ between a rank that replays a graph and one that runs the code.
        facts = {"the call": "combine", "the number of dispatches since this one": self._dispatches - handle.turn}
        facts |= {"capacity": capacity, "the hidden size": y.shape[1], "x's dtype": fw.dtype(y)}
        plan = None if capacity is None else Plan(Sends.RETURN, capacity, y.shape[1], fw.dtype(y))
        is_sound = self._step.join(Step(facts, y, plan)).is_sound
        return poisoned(poisoned(bring_back(self._group, y, handle), is_sound), handle.is_sound)

    @uncompiled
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
        layer: str | int | None = None,
    ) -> Tensor:
        """`moe_hal.experts` for this rank's tokens: `dispatch`, the local experts, then `combine`.

        `local_weights` holds `local_experts`, and is None if there are none. The ranks know a layer by those
        tensors, or by the name in `layer`.
        """
        options: dict[str, Any] = {"weight_at": weight_at, "batch_invariant": batch_invariant}
        try:
            step = Step({"the call": "experts", **self._check_tokens(x, routing, capacity), **options}, x)
            step = self._with_weights(step, routing, local_weights, layer)
        except Exception as problem:
            self._refuse(problem, x, capacity)
        received = self._dispatch(step, routing, Sends.RETURN)
        y, failure = received.x, None  # on a rank with no expert, no token is waiting for these rows
        if local_weights is not None:
            step.layers[0].layer.served = True
            try:
                y = _ops.experts(received.x, received.routing, local_weights, backend=backend, **options)
            except Exception as problem:
                y, failure = framework_of(x).full(y.shape, math.nan, framework_of(x).dtype(x), x), problem
        self._step.confirm(failure, x)
        result = bring_back(self._group, y, received.handle)
        if failure is not None:
            raise failure
        return poisoned(result, received.handle.is_sound)

    def loads(self, *, reset: bool = False) -> NDArray[np.int64]:
        """The tokens routed to each logical expert so far, [E], summed over the ranks. Waits for the device."""
        if not self._count_loads:
            raise RuntimeError("loads are not being counted; expected ExpertParallel(..., count_loads=True)")
        self._step.join(Step({"the call": "loads", "reset": bool(reset)}))
        own = np.zeros(self.num_experts, np.int64)
        for (fw, _), counter in self._loads.items():
            own += fw.to_numpy(counter)
            if reset:
                fw.copy_into(counter, fw.zeros(counter.shape, "int64", counter))
        shared = self._group.share(own.tolist(), self._group.device_for(None))
        total: NDArray[np.int64] = np.sum(shared, axis=0, dtype=np.int64)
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
            self._check_whole()
            new = self._as_placement(placement)
            if len(new) != len(self._placement):
                raise ValueError(
                    f"placement has {len(new)} slots; expected {len(self._placement)}, as now, since weights move in "
                    "place. For spare slots, start from placement=rebalance([1] * num_experts, num_slots, num_ranks)"
                )
            uses, tensors = self._layers_to_move(local_weights)
        except Exception as problem:
            self._step.refuse(problem, None)
        shapes = [(framework_of(tensor).dtype(tensor), list(tensor.shape[1:])) for tensor in tensors]
        facts = {"the call": "apply_placement", **_facts_of(new), "the number of layers": len(uses)}
        # Experts move as they are stored, so here the ranks must store them alike.
        forms = [(w.layout, w.interleaved, w.quantization) for w in _as_list(local_weights)]
        facts |= {"the tensors of an expert": str(shapes), "(layout, interleaved, quantization)": str(forms)}
        self._step.join(Step(facts, tensors[0], layers=uses))
        if new == self._placement:
            return

        def go_on(problem: Exception | None) -> None:
            if problem is not None:
                self._step.refuse(problem, tensors[0])
            self._step.join(Step({"the call": "a step of apply_placement"}, tensors[0]))
            self._is_half_moved = True

        move_experts(self._group, self._placement, new, tensors, go_on)
        self._placement = new
        for use in uses:
            use.layer.experts = self.local_experts
        for (fw, device), tables in self._tables.items():
            for table, values in zip(tables, _tables_of(new), strict=True):
                fw.copy_into(table, fw.from_numpy(values, device))
        self._is_half_moved = False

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
        self._check_whole()
        self._group.check_tensor("x", x)
        if not isinstance(routing, tuple | list) or len(routing) != 2:
            raise TypeError(f"routing is a {type(routing).__name__}; expected a (weights, ids) pair")
        fw, (weights, ids) = framework_of(x), routing
        check_call(PermuteCall(fw, x, ids, self.num_experts, 1))
        check_tensor("routing weights", weights, ids.shape, ANY_FLOAT, ("x", x))
        check_call(UnpermuteCall(fw, x, ids, weights))  # for the weights' gradient
        check_size("x", "tokens", x.shape[0], 0, min(MAX_TOKENS, MAX_ROWS // self.num_ranks))
        if capacity is not None:
            most = min(MAX_TOKENS, MAX_ROWS // (self.num_ranks * ids.shape[1]))  # for the rows that a rank receives
            capacity = check_count("capacity", capacity, most)
            if x.shape[0] > capacity:
                raise ValueError(f"x has {x.shape[0]} tokens; expected at most the capacity, {capacity}")
        return {"capacity": capacity, **facts_of_tokens(x, ids)}

    def _check_whole(self) -> None:
        if self._is_half_moved:
            raise RuntimeError(
                "apply_placement failed part of the way, so the weights fit no placement; "
                "make a new ExpertParallel and load them again"
            )

    @uncompiled
    def _refuse(self, problem: Exception, x: Any, capacity: Any) -> NoReturn:
        # Once a capacity is in use the other ranks may not be listening, and this one may try again.
        self._step.refuse(problem, x, alone=str(capacity) in self._capacities)

    def _with_weights(
        self, step: Step, routing: Sequence[Tensor], weights: ExpertWeights | None, name: str | int | None
    ) -> Step:
        x, weight_at, batch_invariant = step.like, step.facts["weight_at"], step.facts["batch_invariant"]
        # Outside a layer, a rank with no expert has nothing to know a new layer by.
        step = step._replace(may_confer=self._router is not None or len(self._placement) >= self.num_ranks)
        if weights is None and not self.local_experts:
            check_choice("weight_at", weight_at, WEIGHT_AT)
            check_choice("batch_invariant", batch_invariant, (True, False))
            return step._replace(layers=self._uses(None, name))
        _check_weights("local_weights", weights, len(self.local_experts), f"those of rank {self.rank}")
        assert weights is not None
        call = ExpertsCall(framework_of(x), x, routing[0], routing[1], weights, weight_at, batch_invariant)
        check_call(call)
        uses = self._uses(weights.down, name)
        self._check_current(uses[0])
        facts = {**facts_of_experts(call), "the intermediate size": weights.intermediate_size}
        return step._replace(weights=facts, layers=uses)

    def _check_current(self, use: Use) -> None:
        """Refuse weights that `shard` made under an earlier placement."""
        fw, experts = framework_of(use.down), self.local_experts
        if use.layer.experts == experts or fw.is_capturing(fw.device(use.down)):
            return
        if (held := self._step.layers.sharded_for_others(use.down, experts)) is not None:
            raise ValueError(
                f"local_weights holds experts {list(held)}, from before apply_placement; expected {list(experts)}, "
                "so shard the weights again, or move them with the other layers"
            )
        use.layer.experts = experts

    def _dispatch(self, step: Step, routing: Sequence[Tensor], sends_later: Sends) -> Dispatched:
        group, x, capacity = self._group, step.like, step.facts["capacity"]
        fw, own_slots = framework_of(x), self._placement.slots_of(self.rank)
        if capacity is not None:
            sends = Sends.GATHER | Sends.GATHER_ROUTING | sends_later
            step = step._replace(plan=Plan(sends, capacity, x.shape[1], fw.dtype(x), step.facts["top_k"]))
        self._step.check_capturable(step)
        try:
            logical = Routing(fw.cast(routing[0], "float32"), routing[1])
            physical, owners, queues = self._place(fw, logical, step.facts.get("batch_invariant", False))
            plan = (
                plan_exact(fw, owners, group.size)
                if capacity is None
                else plan_fixed(x, physical, owners, capacity, group.size)
            )
        except Exception as problem:
            self._refuse(problem, x, capacity)
        if isinstance(plan, ExactPlan):
            counts = self._step.join(step._replace(counts=plan.counts)).counts
            received = exchange_exact(group, x, physical, plan, counts, own_slots)
        else:
            is_sound = self._step.join(step).is_sound
            received = exchange_fixed(group, plan, own_slots)
            received = received._replace(handle=received.handle._replace(is_sound=is_sound))
            self._capacities.add(str(capacity))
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

    def _layers_to_move(self, local_weights: ExpertWeights | Sequence[ExpertWeights]) -> tuple[list[Use], list[Tensor]]:
        if len(self._placement) < self.num_ranks:
            raise ValueError(
                f"there are {len(self._placement)} slots; expected one or more on each rank to move experts"
            )
        uses: list[Use] = []
        tensors: dict[int, Tensor] = {}  # by address, since a bias that two layers share must move only once
        for weights in _as_list(local_weights):
            _check_weights("local_weights", weights, len(self.local_experts), f"those of rank {self.rank}")
            self._group.check_tensor("local_weights", weights.down)
            check_all_stored(weights.tensors(), "local_weights.")
            tensors |= {address_of(tensor): tensor for tensor in weights.tensors().values()}
            uses += self._uses(weights.down, None)
            self._check_current(uses[-1])
        for layer in self._step.layers.alive():
            if layer.served and not any(address_of(down) in tensors for down in layer.tensors.values()):
                raise ValueError(
                    "local_weights lacks a layer that also runs under this placement; "
                    "expected the weights of every layer that uses this ExpertParallel"
                )
        return uses, list(tensors.values())


def _as_list(local_weights: Any) -> Sequence[Any]:
    return local_weights if isinstance(local_weights, list | tuple) and local_weights else [local_weights]


def _facts_of(placement: Placement) -> Facts:
    return {"the number of slots": len(placement)} | {f"slot {slot}": f"expert {e}" for slot, e in enumerate(placement)}


def _check_weights(name: str, weights: Any, count: int, which: str) -> None:
    if not isinstance(weights, ExpertWeights):
        raise TypeError(f"{name} is a {type(weights).__name__}; expected an ExpertWeights")
    if weights.num_experts != count:
        raise ValueError(f"{name} has {weights.num_experts} experts; expected {count}, {which}")
