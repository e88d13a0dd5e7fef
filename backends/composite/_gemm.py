"""`grouped_gemm` in three forms: slices planned on the host, static tiles, and the framework's own op."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

from moe_hal.backends.composite._indexing import at_most, run_of, running_max, starts_of
from moe_hal.plugin import (
    CPU,
    FP8_BLOCK,
    GroupedGemmCall,
    Tensor,
    chunks,
    join_chunks,
    round_rows_to_fp8,
    scratch_values,
)

# Fetching an expert's matrix takes roughly as long as multiplying it by this many rows.
_ROWS_PER_FETCH = 128


class Unrounded(GroupedGemmCall):
    """A call whose rows already hold the values of FP8 numbers and their scales."""


def _operand(call: GroupedGemmCall) -> Tensor:
    """The rows as the GEMM sees them."""
    fw, rows = call.fw, call.rows
    if isinstance(call, Unrounded) or not call.linear.format.fp8_activations:
        return fw.contiguous(rows)
    parts = chunks(rows.shape[0], rows.shape[1], scratch_values(fw, rows))
    return join_chunks(fw, [round_rows_to_fp8(fw, rows[part], call.power_of_two_scales) for part in parts])


def _multiply(call: GroupedGemmCall, tiles: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
    """`tiles` [n,rows,in] through the n experts that `pick` takes from a per-expert tensor, as [n * rows,out]."""
    fw, linear, count = call.fw, call.linear.map(pick), tiles.shape[0]
    transposed = call.layout == "out_in"
    if linear.scale is None:
        result = fw.matmul(tiles, linear.data, transposed)
    elif linear.format.name == "int8" and fw.dtype(tiles) == "bfloat16" and fw.device(tiles) != CPU:
        # bf16 holds int8 exactly and has the range for unscaled sums, so the quick matmul loses nothing.
        result = fw.matmul(tiles, fw.cast(linear.data, "bfloat16"), transposed) * linear.scale.reshape([count, 1, -1])
    else:
        result = fw.matmul(fw.cast(tiles, "float32"), linear.decode(), transposed)
    if linear.bias is not None:
        result = result + fw.cast(linear.bias, "float32").reshape([count, 1, -1])
    return fw.cast(result, fw.dtype(call.rows)).reshape([-1, linear.outputs])


def _tile_parts(call: GroupedGemmCall, tiles: int, height: int) -> list[slice]:
    sides = call.linear.outputs, call.linear.inputs
    values = max(math.prod(side + -side % FP8_BLOCK for side in sides), height * max(sides))
    return chunks(tiles, values, scratch_values(call.fw, call.rows))


def _row_numbers(call: GroupedGemmCall, firsts: Tensor, height: int) -> Tensor:
    """The rows of tiles that start at `firsts`. A tile's spare rows hold others', whose results go unread."""
    numbers = firsts.reshape([-1, 1]) + call.fw.arange(height, firsts).reshape([1, -1])
    return at_most(call.fw, numbers, call.rows.shape[0] - 1)


def _device_offsets(call: GroupedGemmCall) -> Tensor:
    fw = call.fw
    inside = at_most(fw, fw.where(call.offsets > 0, call.offsets, 0), call.rows.shape[0])
    return running_max(fw, fw.cast(inside, "int32"))


def _is_owned(rows: Tensor, offsets: Tensor) -> Tensor:
    return (rows >= offsets[:1]) & (rows < offsets[-1:])


def _untile(call: GroupedGemmCall, pieces: list[Tensor], offsets: Tensor, firsts: Tensor) -> Tensor:
    """Back to row order, from tiled results in which expert e's start at `firsts[e]`."""
    fw = call.fw
    rows = fw.arange(call.rows.shape[0], offsets)
    places = rows + fw.take(firsts - offsets[:-1], run_of(fw, offsets, rows))
    results = fw.concat([*pieces, fw.zeros([1, call.linear.outputs], fw.dtype(call.rows), rows)])
    return fw.take(results, fw.where(_is_owned(rows, offsets), places, results.shape[0] - 1))


def by_tiles(call: GroupedGemmCall) -> Tensor:
    """Cuts each expert's rows into tiles of one height, and gathers a matrix for each tile.

    The number of tiles is the most that any offsets can need, so no shape depends on them.
    """
    fw, count = call.fw, call.rows.shape[0]
    busy = min(call.weights.shape[0], count)
    # About count / height + busy tiles, each costing a fetch and `height` rows: this height costs least.
    height = 1 if busy == count else min(count, 2 ** round(math.log2(count * _ROWS_PER_FETCH / busy) / 2))
    tiles = (count + busy * (height - 1)) // height

    offsets, rows = _device_offsets(call), _operand(call)
    first_tiles = starts_of(fw, (offsets[1:] - offsets[:-1] + (height - 1)) // height)
    firsts, numbers = first_tiles[:-1] * height, fw.arange(tiles, rows)
    owners = run_of(fw, first_tiles, numbers)
    row_numbers = _row_numbers(call, numbers * height + fw.take(offsets[:-1] - firsts, owners), height)
    pieces = [
        _multiply(call, fw.take(rows, row_numbers[part]), functools.partial(fw.take, index=owners[part]))
        for part in _tile_parts(call, tiles, height)
    ]
    return _untile(call, pieces, offsets, firsts)


def by_padding(call: GroupedGemmCall, height: int) -> Tensor:
    """One tile per expert, as high as the busiest, so that batched matmuls read the weights in place."""
    fw, experts = call.fw, call.weights.shape[0]
    offsets, rows = _device_offsets(call), _operand(call)
    row_numbers = _row_numbers(call, offsets[:-1], height)
    pieces = [
        _multiply(call, fw.take(rows, row_numbers[part]), functools.partial(fw.get_rows, part=part))
        for part in _tile_parts(call, experts, height)
    ]
    return _untile(call, pieces, offsets, fw.arange(experts, rows) * height)


def _padding_pays(call: GroupedGemmCall, sizes: list[int]) -> bool:
    """Whether to trade wasted rows for fewer launches. Idle experts are never dequantised for it."""
    busy = sum(size > 0 for size in sizes)
    if call.fw.device(call.rows) == CPU or (call.scale is not None and busy < len(sizes)):
        return False
    return len(sizes) * (_ROWS_PER_FETCH + max(sizes)) <= 4 * (busy * _ROWS_PER_FETCH + sum(sizes))


def by_slices(call: GroupedGemmCall) -> Tensor:
    """Reads the offsets on the host, and multiplies each expert's slice of rows by its matrix."""
    fw, count = call.fw, call.rows.shape[0]
    clamped = (min(max(offset, 0), count) for offset in fw.to_numpy(call.offsets).tolist())
    offsets = list(itertools.accumulate(clamped, max))
    sizes = [stop - start for start, stop in itertools.pairwise(offsets)]
    if _padding_pays(call, sizes):
        return by_padding(call, max(sizes))

    def zeros(height: int) -> list[Tensor]:
        return [fw.zeros([height, call.linear.outputs], fw.dtype(call.rows), call.rows)] if height else []

    rows, pieces = _operand(call), zeros(offsets[0])
    for expert, (start, stop) in enumerate(itertools.pairwise(offsets)):
        if start < stop:
            tile = rows[start:stop].reshape([1, stop - start, -1])
            pieces.append(_multiply(call, tile, functools.partial(fw.get_rows, part=slice(expert, expert + 1))))
    return join_chunks(fw, pieces + zeros(count - offsets[-1]))


def by_framework(call: GroupedGemmCall) -> Tensor:
    fw, offsets = call.fw, _device_offsets(call)
    result = fw.grouped_matmul(call.rows, call.weights, offsets[1:], call.layout == "out_in")
    rows = fw.arange(call.rows.shape[0], offsets)
    if call.bias is not None:
        bias = fw.cast(fw.take(call.bias, run_of(fw, offsets, rows)), "float32")
        result = fw.cast(fw.cast(result, "float32") + bias, fw.dtype(call.rows))
    return fw.where(_is_owned(rows, offsets).reshape([-1, 1]), result, 0.0)
