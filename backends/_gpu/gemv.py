"""The expert layer for the smallest batches: two matrix-vector launches, with no sort and no combine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from moe_hal.backends._gpu import params
from moe_hal.backends._gpu.formats import FORMATS
from moe_hal.backends._gpu.operands import ceil_div, tier_among
from moe_hal.backends._gpu.pipeline import Batch, ExpertsEngine, Operands, Problem
from moe_hal.backends._gpu.program import Constants, Function
from moe_hal.backends._gpu.projection import Projection
from moe_hal.backends._gpu.runtime import Geometry, Gpu, Launch
from moe_hal.backends._gpu.weights import Weights
from moe_hal.plugin import FP8_BLOCK, ITEM_SIZE

MAX_TOKENS = 4
# Each slot reads its expert's weights for itself. Past this many repeated bytes, sorting is cheaper.
_MAX_REPEATED_BYTES = 12 << 20


class GemvProblem(NamedTuple):
    """One of the two launches. It makes `sums` result rows, each from `slots` slots."""

    gpu: Gpu
    projection: Projection
    top_k: int
    map_size: int
    slots: int
    sums: int
    has_addend: bool = False

    def constants(self) -> Constants:
        options = {"TOP_K": self.top_k, "MAP_SIZE": self.map_size, "HAS_ADDEND": self.has_addend}
        return {**self.projection.constants(), **options}


class Gemv(NamedTuple):
    """`argument` takes a `GemvParams` and the weights, and adds whatever else the kernel needs."""

    function: Function
    blocks: int
    argument: Callable[[bytes, Weights], bytes] = lambda gemv, weights: gemv

    def launch(self, gemv: bytes, weights: Weights) -> Launch:
        return self.function.handle, self.blocks, self.argument(gemv, weights)


class GemvEngine(NamedTuple):
    objection: Callable[[Gpu, Projection], str | None]
    plan: Callable[[GemvProblem], Gemv]


def _objection_to_batch(projection: Projection, batch: Batch) -> str | None:
    tokens, top_k, invariant, map_size = batch
    if invariant:
        return "it sums in another order than the kernels for larger batches"
    if tokens > MAX_TOKENS:
        return f"with more than {MAX_TOKENS} tokens, sorting them by expert is faster"
    # A 4-bit weight takes as long to unpack as a byte does to read.
    expert_bytes = 3 * projection.channels * projection.inputs * projection.item_size
    chance = ((top_k - projection.pieces) / (map_size or projection.experts)) ** 2
    # A shared expert's repeats run side by side, so L2 serves much of them.
    repeats = (tokens - 1) / 2 * (tokens * chance * projection.experts + projection.pieces)
    if repeats * expert_bytes > _MAX_REPEATED_BYTES:
        return f"with {tokens} tokens, sorting them by expert is faster"
    return None


def _objection_to_rows(gpu: Gpu, projection: Projection) -> str | None:
    if projection.fp8 and projection.inputs % FP8_BLOCK:
        return f"for FP8 it needs sizes that are multiples of {FP8_BLOCK}"
    return projection.objection_to_vectors()


def _row_tuning(projection: Projection, slots: int, lanes: int) -> dict[str, int]:
    vectors = slots * projection.row_bytes // 16
    # The block size that leaves the fewest threads idle in the last pass.
    sizes = [n for n in ((128, 160, 192, 96) if vectors <= 1024 else (256, 224, 192, 160)) if n % lanes == 0]
    if projection.bits == 4:  # unpacking is the limit, and more threads hide its latency better than more loads
        threads = min((*sizes, 64), key=lambda size: -vectors % size)
        if projection.first and vectors <= threads:  # but a block of one pass is then over too soon
            return {"THREADS": threads, "LOADS": 8, "ROWS": 8, "BLOCKS_PER_SM": 640 // threads}
        return {"THREADS": threads, "LOADS": 4, "ROWS": 4, "BLOCKS_PER_SM": 768 // threads}
    threads, rows = min(sizes, key=lambda size: -vectors % size), 4
    if projection.fp8:
        # Every block rounds all of its inputs anew, so it takes the rows that fit one round of loads, or else eight.
        rows = {1: 16, 2: 8, 3: 4, 4: 4}.get(ceil_div(vectors, threads), 8)
    return {"THREADS": threads, "LOADS": 16, "ROWS": rows, "BLOCKS_PER_SM": 512 // threads}


def _plan_rows(problem: GemvProblem) -> Gemv:
    projection, tuning = problem.projection, _row_tuning(problem.projection, problem.slots, problem.gpu.runtime.lanes)
    constants, geometry = {**problem.constants(), **tuning}, Geometry(tuning["THREADS"], grid_y=problem.sums)
    function = Function(problem.gpu, "gemv_rows.cu:gemv", params.GEMV, constants, geometry, projection.headers())
    return Gemv(function, ceil_div(projection.outputs, tuning["ROWS"]))


BY_ROWS = GemvEngine(_objection_to_rows, _plan_rows)


class GemvPipeline:
    """It serves only the count that it is built for."""

    def __init__(self, engine_for: Callable[[Projection], GemvEngine], problem: Problem) -> None:
        gpu, up, down, tokens, top_k, *_ = self.problem = problem
        self.up = engine_for(up).plan(GemvProblem(gpu, up, top_k, problem.map_size, slots=1, sums=tokens * top_k))
        summing = GemvProblem(
            gpu, down, top_k, problem.map_size, slots=top_k, sums=tokens, has_addend=problem.has_addend
        )
        self.down = engine_for(down).plan(summing)
        self.functions: Sequence[Function] = [self.up.function, self.down.function]

    def scratch_bytes(self, tokens: int) -> int:
        return tokens * self.problem.top_k * self.problem.down.inputs * ITEM_SIZE[self.problem.down.dtype]

    def launches(self, tokens: int, operands: Operands) -> list[Launch]:
        x, _, ids, expert_map, weights, up, down, out, h, addend = operands
        pack = functools.partial(params.GEMV.pack, ids=ids, expert_map=expert_map, routing_weights=weights)
        first = pack(linear=up.linear, input=x, input_stride=self.problem.x_stride, output=h)
        second = pack(linear=down.linear, input=h, input_stride=self.problem.down.inputs, addend=addend, output=out)
        return [self.up.launch(first, up), self.down.launch(second, down)]


def gemv_engine(by_columns: GemvEngine) -> ExpertsEngine:
    """`by_columns` reads the weights whose outputs are contiguous."""

    def engine_for(projection: Projection) -> GemvEngine:
        return by_columns if projection.transposed else BY_ROWS

    def objection(gpu: Gpu, up: Projection, down: Projection, batch: Batch) -> str | None:
        first, second = (_objection_to_batch(one, batch) or engine_for(one).objection(gpu, one) for one in (up, down))
        return first or second

    def token_range(up: Projection, batch: Batch) -> range:
        return tier_among(range(1, MAX_TOKENS + 1), batch.tokens)[1]

    plan = functools.partial(GemvPipeline, engine_for)
    return ExpertsEngine("gemv", tuple(FORMATS), ("expert_map",), objection, token_range, plan)
