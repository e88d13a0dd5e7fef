"""The expert layer for batches: sort, gated GEMM with a gather, down GEMM, combine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from moe_hal.backends.cuda import _row_launches
from moe_hal.backends.cuda._driver import Gpu, Step
from moe_hal.backends.cuda._gemm import Gemm
from moe_hal.backends.cuda._operands import Scratch, vector_width
from moe_hal.backends.cuda._program import Launch
from moe_hal.backends.cuda._projection import Projection
from moe_hal.backends.cuda._sort import Sort, schedule_bytes
from moe_hal.plugin import ITEM_SIZE


class Problem(NamedTuple):
    """What a pipeline is built for."""

    gpu: Gpu
    up: Projection
    down: Projection
    tokens: int
    top_k: int
    x_stride: int  # in elements


class Pointers(NamedTuple):
    """What it runs on. The tuples are the fields of `Indices`, `Floats` and `Projection`."""

    x: int
    ids: tuple[int, int]
    routing_weights: tuple[int, int]
    up: tuple[int, int, int, int]
    down: tuple[int, int, int, int]
    out: int
    scratch: int


class Pipeline(Protocol):
    launches: Sequence[Launch]
    scratch_bytes: int

    def steps(self, p: Pointers) -> list[Step]: ...


class SortedPipeline:
    def __init__(self, engine: str, problem: Problem) -> None:
        gpu, up, down, tokens, top_k, x_stride = self.problem = problem
        slots, hidden, inter, item = tokens * top_k, up.inputs, down.inputs, ITEM_SIZE[up.dtype]
        h_row_bytes = inter if up.fp8 else inter * item
        self.x_rows, copies = (slots, top_k) if up.preweighted else (tokens, 0)
        self.up = Gemm(gpu, engine, up, slots, hidden if up.fp8 else x_stride * item, slots // self.x_rows)
        self.down = Gemm(gpu, engine, down, slots, h_row_bytes, follows=self.up)
        assert self.up.tile_rows == self.down.tile_rows
        self.sort = Sort(gpu, up.experts, slots, tile_rows=self.up.tile_rows)
        vector, self.weigh_last = vector_width(item, hidden), up.weight_at == "output"
        self.combine = _row_launches.unpermute(
            gpu, up.dtype, tokens, hidden, vector, top_k, self.weigh_last, by_slot=True
        )
        # Then the combine discards what it has read. That measured up to 3% faster, and slower for larger batches.
        self.y_stays_in_l2 = slots * hidden * item <= 0.8 * gpu.l2_bytes
        self.quantize = _row_launches.quantize(gpu, up.dtype, self.x_rows, hidden, up.power_of_two_scales, copies)
        first = [self.quantize] if up.fp8 else []
        self.launches: Sequence[Launch] = [*first, *self.sort.launches, self.up.launch, self.down.launch, self.combine]

        layout = Scratch()
        self.y_at = layout.take(slots * hidden * item)
        self.h_at = layout.take(slots * h_row_bytes)
        self.h_scales_at = layout.take(_row_launches.fp8_scale_bytes(slots, inter) * up.fp8)
        # What the combine does not read borrows the result's memory if it fits, since that is written last.
        early = Scratch()
        self.schedule_at = early.take(schedule_bytes(slots, up.experts, self.up.tile_rows))
        self.counts_at, self.slots_at = early.take(self.sort.counts_bytes), early.take(4 * slots)
        self.row_weights_at = early.take(4 * slots)
        self.x_at = early.take(self.x_rows * hidden * up.fp8)
        self.x_scales_at = early.take(_row_launches.fp8_scale_bytes(self.x_rows, hidden) * up.fp8)
        borrows = vector > 1 and early.size <= tokens * hidden * item
        self.early_at = None if borrows else layout.take(early.size)
        self.scratch_bytes = layout.size

    def steps(self, p: Pointers) -> list[Step]:
        _, up, _, tokens, _, x_stride = self.problem
        base = p.scratch
        early = p.out if self.early_at is None else base + self.early_at
        schedule, slot_of_row = early + self.schedule_at, early + self.slots_at
        h, h_scales, y = base + self.h_at, base + self.h_scales_at, base + self.y_at
        x, x_scales = early + self.x_at if up.fp8 else p.x, early + self.x_scales_at
        counts, row_weights = early + self.counts_at, 0 if self.weigh_last else early + self.row_weights_at
        discard = self.y_stays_in_l2 and y % 128 == 0
        return [
            *([self.quantize.step(p.x, x_stride, *p.routing_weights, x, x_scales, self.x_rows)] if up.fp8 else []),
            *self.sort.steps(p.ids, p.routing_weights, counts, 0, slot_of_row, row_weights, 0, schedule),
            self.up.step(p.up, x, x_scales, slot_of_row, row_weights, schedule, h, h_scales),
            self.down.step(p.down, h, h_scales, slot_of_row, 0, schedule, y, 0),
            self.combine.step(y, up.inputs, *p.ids, *p.routing_weights, p.out, up.experts, tokens, discard),
        ]
