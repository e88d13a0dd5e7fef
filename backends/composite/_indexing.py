"""Searching and sorting from gathers, comparisons and cumsum, which is all that some devices have."""

from __future__ import annotations

from moe_hal.plugin import Framework, Tensor, scratch_values


def _table_values(fw: Framework, like: Tensor) -> int:
    """The largest table of comparisons that is worth building to save launches."""
    return scratch_values(fw, like) // 16


def _constant(fw: Framework, value: int, like: Tensor) -> Tensor:
    """Paddle 2.6 rounds a Python operand to fp32, which is wrong for an index past 2^24."""
    return fw.full([1], value, "int32", like)


def index_or(fw: Framework, index: Tensor, count: int, otherwise: int) -> tuple[Tensor, Tensor]:
    """`index` as int32 with `otherwise` for whatever is outside [0, count), and the mask of the rest."""
    # Tested before the cast, which would wrap a large int64 into range.
    valid = (index >= 0) & (index < count)
    return fw.cast(fw.where(valid, index, otherwise), "int32"), valid


def at_most(fw: Framework, index: Tensor, most: int) -> Tensor:
    return fw.where(index < most, index, most)


def starts_of(fw: Framework, sizes: Tensor) -> Tensor:
    """Where runs of these sizes start when laid end to end, followed by their total."""
    return fw.concat([fw.zeros([1], "int32", sizes), fw.cumsum(sizes)])


def running_max(fw: Framework, values: Tensor) -> Tensor:
    reach = 1
    while reach < values.shape[0]:
        earlier = fw.concat([values[:reach], values[:-reach]])
        values = fw.where(values > earlier, values, earlier)
        reach *= 2
    return values


def count_up_to(fw: Framework, ascending: Tensor, queries: Tensor) -> Tensor:
    """For each query, how many values of `ascending` do not exceed it."""
    size = ascending.shape[0]
    if size * queries.shape[0] <= _table_values(fw, queries):
        # Few launches. The counts are far below 2^24, so fp32 holds them exactly.
        below = ascending.reshape([1, -1]) <= queries.reshape([-1, 1])
        return fw.cast(fw.sum(fw.cast(below, "float32")), "int32").reshape([-1])
    count = fw.zeros(queries.shape, "int32", queries)
    while size:
        # The answer lies between count and count + size.
        half = (size + 1) // 2
        further = count + _constant(fw, half, count)
        count = fw.where(fw.take(ascending, further - 1) <= queries, further, count)
        size -= half
    return count


def run_of(fw: Framework, starts: Tensor, positions: Tensor) -> Tensor:
    """The run that holds each position, given `starts_of` the runs. Outside them all, the nearest."""
    if starts.shape[0] == 2:
        return fw.zeros(positions.shape, "int32", positions)
    return count_up_to(fw, starts[1:-1], positions)


def radix_order(fw: Framework, keys: Tensor, bound: int) -> tuple[Tensor, Tensor]:
    """The stable order of `keys`, which lie in [0, bound), and its inverse: each key's sorted position."""
    count = keys.shape[0]
    base = max(2, min(bound, _table_values(fw, keys) // count))
    items, width = fw.arange(count, keys), _constant(fw, count, keys)
    order, position, unit = items, items, 1
    while unit < bound:
        shifted = fw.take(keys, order) // unit
        digits = shifted - shifted // base * base
        # Reading the one-hot table digit by digit visits the items in sorted order.
        table = fw.cast(fw.arange(base, keys).reshape([-1, 1]) == digits.reshape([1, -1]), "int32")
        within = fw.cumsum(table)
        before = starts_of(fw, within[:, -1])
        seen = (within + before[:-1].reshape([-1, 1])).reshape([-1])
        cells = count_up_to(fw, seen, items)
        order = fw.take(order, cells - cells // width * width)
        position = fw.take(fw.take(seen, digits * width + items) - 1, position)
        unit *= base
    return order, position
