"""Sends tokens to the ranks that hold their experts, and brings the results back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from moe_hal._contract import Routing
from moe_hal._frameworks import Framework, Tensor, framework_of
from moe_hal._ops import permute, unpermute
from moe_hal.parallel._group import Group
from moe_hal.parallel._replicas import ANY_BACKEND, in_range_or

# Token numbers and slots travel as fp32, which counts exactly up to here.
MAX_TOKENS = 1 << 24


class Handle(NamedTuple):
    """The way back.

    Attributes:
        sent, received: Rows per rank in each direction, and `longest` the most between any two ranks.
        row_of: [T,ranks], among the rows that were sent.
        is_sound: For `poisoned`, if the ranks' calls were compared on the device.
        maker, turn: The object that dispatched, and how many dispatches it had made by then.
    """

    sent: Sequence[int]
    received: Sequence[int]
    row_of: Tensor
    longest: int
    capacity: int | None = None
    is_sound: Tensor | None = None
    maker: object = None
    turn: int = 0


class Dispatched(NamedTuple):
    """What a rank's experts have to do.

    Attributes:
        x: The rows received, [N,H], ordered by source rank and then by token.
        routing: fp32 weights and int32 ids, [N,K]. An id counts this rank's slots from 0, and is -1 for
            an expert elsewhere and in a padding row.
        handle: For `combine` alone.
    """

    x: Tensor
    routing: Routing
    handle: Handle


class ExactPlan(NamedTuple):
    """The token behind each row to send, then padding; the rows for each rank; and `row_of` [T,ranks]."""

    tokens: Tensor
    counts: Tensor
    row_of: Tensor


class FixedPlan(NamedTuple):
    """This rank's block of rows and of packed routing, and `row_of` [T,ranks]."""

    rows: Tensor
    packed: Tensor
    row_of: Tensor


def _is_wanted(fw: Framework, owners: Tensor, ranks: Tensor) -> Tensor:
    """[T,ranks]: whether a rank is among a token's `owners` [T,K], however many times."""
    tokens, top_k = owners.shape
    matches = owners.reshape([tokens, 1, top_k]) == ranks.reshape([1, -1, 1])
    return fw.max(fw.cast(matches, "float32")).reshape([tokens, -1]) > 0


def _pack(fw: Framework, routing: Routing) -> Tensor:
    """Weights and slots in one matrix, to save a collective. Slots count from 1, so that zeros are padding."""
    return fw.concat([routing.weights, fw.cast(routing.ids + 1, "float32")], 1)


def _unpack(fw: Framework, packed: Tensor, own_slots: range) -> Routing:
    rows, top_k = packed.shape[0], packed.shape[1] // 2
    if rows == 0:
        return Routing(fw.zeros((0, top_k), "float32", packed), fw.zeros((0, top_k), "int32", packed))
    ids = fw.cast(packed[:, top_k:], "int32") - (own_slots.start + 1)
    return Routing(fw.contiguous(packed[:, :top_k]), in_range_or(fw, ids, len(own_slots), -1))


def plan_exact(fw: Framework, owners: Tensor, num_ranks: int) -> ExactPlan:
    tokens = owners.shape[0]
    if tokens == 0:
        return ExactPlan(*(fw.zeros(shape, "int32", owners) for shape in ((0,), (num_ranks,), (0, num_ranks))))
    ranks = fw.arange(num_ranks, owners)
    targets = fw.where(_is_wanted(fw, owners, ranks), ranks.reshape([1, -1]), -1)
    numbers = fw.cast(fw.arange(tokens, owners), "float32").reshape([-1, 1])
    order, offsets, row_of = permute(numbers, targets, num_ranks, backend=ANY_BACKEND)
    return ExactPlan(fw.cast(order, "int32").reshape([-1]), offsets[1:] - offsets[:-1], row_of)


def exchange_exact(
    group: Group, x: Tensor, routing: Routing, plan: ExactPlan, counts: Sequence[Sequence[int]], own_slots: range
) -> Dispatched:
    """`routing` holds physical slots, and `counts[a][b]` rows go from rank a to rank b."""
    fw = framework_of(x)
    sent, received = counts[group.rank], [row[group.rank] for row in counts]
    if sum(sent):
        tokens = plan.tokens[: sum(sent)]
        outgoing = fw.take(x, tokens), fw.take(_pack(fw, routing), tokens)
    else:
        outgoing = fw.empty((0, x.shape[1]), fw.dtype(x), x), fw.empty((0, 2 * routing.ids.shape[1]), "float32", x)
    longest = max(map(max, counts))
    rows, packed = (group.all_to_all(part, sent, received, longest) for part in outgoing)
    return Dispatched(rows, _unpack(fw, packed, own_slots), Handle(sent, received, plan.row_of, longest))


def plan_fixed(x: Tensor, routing: Routing, owners: Tensor, capacity: int, num_ranks: int) -> FixedPlan:
    """Token t keeps row t of a block of `capacity` rows. So every rank gets the same block, and none can overflow."""
    fw = framework_of(x)
    (tokens, hidden), top_k = x.shape, routing.ids.shape[1]
    if tokens == 0:
        blocks = fw.zeros((capacity, hidden), fw.dtype(x), x), fw.zeros((capacity, 2 * top_k), "float32", x)
        return FixedPlan(*blocks, fw.zeros((0, num_ranks), "int32", x))
    ranks = fw.arange(num_ranks, x)
    places = fw.arange(tokens, x).reshape([-1, 1]) + ranks.reshape([1, -1]) * capacity
    row_of = fw.where(_is_wanted(fw, owners, ranks), places, -1)
    return FixedPlan(_pad(fw, x, capacity), _pad(fw, _pack(fw, routing), capacity), row_of)


def exchange_fixed(group: Group, plan: FixedPlan, own_slots: range) -> Dispatched:
    rows, packed = group.all_gather(plan.rows), group.all_gather(plan.packed)
    capacity = plan.rows.shape[0]
    handle = Handle([capacity] * group.size, [capacity] * group.size, plan.row_of, capacity, capacity)
    return Dispatched(rows, _unpack(framework_of(rows), packed, own_slots), handle)


def _pad(fw: Framework, rows: Tensor, count: int) -> Tensor:
    missing = count - rows.shape[0]
    return fw.concat([rows, fw.zeros((missing, rows.shape[1]), fw.dtype(rows), rows)]) if missing else rows


def bring_back(group: Group, y: Tensor, handle: Handle) -> Tensor:
    """Return each row of `y` to its token's rank, and sum a token's rows in fp32, in rank order."""
    returned = group.all_to_all(y, handle.received, handle.sent, handle.longest)
    return unpermute(returned, handle.row_of, backend=ANY_BACKEND)
