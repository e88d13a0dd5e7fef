"""The expert layer for batches: sort, gated GEMM with a gather, down GEMM, combine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from moe_hal._frameworks import ITEM_SIZE
from moe_hal.backends.cuda import _row_launches
from moe_hal.backends.cuda._driver import Gpu
from moe_hal.backends.cuda._gemm import Gemm
from moe_hal.backends.cuda._operands import Scratch
from moe_hal.backends.cuda._program import Launch
from moe_hal.backends.cuda._projection import Projection
from moe_hal.backends.cuda._sort import Sort, schedule_bytes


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

    def __call__(self, stream: int, p: Pointers) -> None: ...


class SortedPipeline:
    def __init__(self, engine: str, problem: Problem) -> None:
        gpu, up, down, tokens, top_k, x_stride = self.problem = problem
        slots, hidden, inter, item = tokens * top_k, up.inputs, down.inputs, ITEM_SIZE[up.dtype]
        h_row_bytes = inter if up.fp8 else inter * item
        self.up = Gemm(gpu, engine, up, slots, hidden if up.fp8 else x_stride * item)
        self.down = Gemm(gpu, engine, down, slots, h_row_bytes, follows=self.up)
        assert self.up.tile_rows == self.down.tile_rows
        self.sort = Sort(gpu, up.experts, slots, top_k, tile_rows=self.up.tile_rows)
        vector, self.weigh_last = 16 // item if hidden * item % 16 == 0 else 1, up.weight_at == "output"
        self.combine = _row_launches.unpermute(gpu, up.dtype, tokens, hidden, vector, top_k, self.weigh_last)
        self.quantize = (
            _row_launches.quantize(gpu, up.dtype, tokens, hidden, up.power_of_two_scales) if up.fp8 else None
        )
        self.launches: Sequence[Launch] = [
            *self.sort.launches,
            *([self.quantize] if self.quantize else []),
            *(self.up.launch, self.down.launch, self.combine),
        ]

        layout = Scratch()
        self.schedule_at = layout.take(schedule_bytes(slots, up.experts, self.up.tile_rows))
        self.row_of_at = layout.take(4 * slots)
        self.h_at = layout.take(slots * h_row_bytes)
        self.h_scales_at = layout.take(_row_launches.fp8_scale_bytes(slots, inter) * up.fp8)
        self.y_at = layout.take(slots * hidden * item)
        # What only the first GEMM reads borrows the result's memory if it fits, since that is written last.
        early = Scratch()
        self.counts_at, self.tokens_at = early.take(self.sort.counts_bytes), early.take(4 * slots)
        self.row_weights_at = early.take(4 * slots)
        self.x_at = early.take(tokens * hidden * up.fp8)
        self.x_scales_at = early.take(_row_launches.fp8_scale_bytes(tokens, hidden) * up.fp8)
        borrows = vector > 1 and early.size <= tokens * hidden * item
        self.early_at = None if borrows else layout.take(early.size)
        self.scratch_bytes = layout.size

    def __call__(self, stream: int, p: Pointers) -> None:
        _, up, _, tokens, top_k, x_stride = self.problem
        base, x = p.scratch, p.x
        early = p.out if self.early_at is None else base + self.early_at
        schedule, row_of, token_of_row = base + self.schedule_at, base + self.row_of_at, early + self.tokens_at
        h, h_scales, x_scales, y = base + self.h_at, base + self.h_scales_at, early + self.x_scales_at, base + self.y_at
        row_weights = 0 if self.weigh_last else early + self.row_weights_at

        if self.quantize:
            x = early + self.x_at
            self.quantize.run(stream, p.x, x_stride, x, x_scales, tokens)
        self.sort(
            stream, *p.ids, *p.routing_weights, early + self.counts_at, row_of, token_of_row, row_weights, 0, schedule
        )
        self.up(stream, p.up, x, x_scales, token_of_row, row_weights, schedule, h, h_scales)
        self.down(stream, p.down, h, h_scales, 0, 0, schedule, y, 0)
        self.combine.run(stream, y, up.inputs, row_of, 4, *p.routing_weights, p.out, tokens * top_k, tokens)
