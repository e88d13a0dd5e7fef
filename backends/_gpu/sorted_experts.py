"""The expert layer for batches: sort, first GEMM with a gather and the activation, second GEMM, combine."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from moe_hal.backends._gpu import params, rows
from moe_hal.backends._gpu.gemm import GemmEngine, GemmProblem, operand_bytes, staged_input
from moe_hal.backends._gpu.operands import lay_out, vector_width
from moe_hal.backends._gpu.pipeline import ExpertsEngine, Operands, Problem
from moe_hal.backends._gpu.program import Function
from moe_hal.backends._gpu.runtime import Launch
from moe_hal.backends._gpu.sort import Sort, schedule_bytes
from moe_hal.plugin import ITEM_SIZE


class SortedPipeline:
    def __init__(self, engine: GemmEngine, problem: Problem) -> None:
        gpu, up, down, tokens, top_k, x_stride, x_is_fp8, map_size, has_addend, in_one_launch = self.problem = problem
        tier, item = engine.tier_of(up, tokens, top_k, map_size)[0], ITEM_SIZE[up.dtype]
        self.x_copies = top_k if up.preweighted else 1
        self.up = engine.plan(GemmProblem(gpu, up, tier, slots_per_input=top_k // self.x_copies))
        self.down = engine.plan(GemmProblem(gpu, down, tier, follows=self.up))
        assert self.up.tile_rows == self.down.tile_rows
        self.staged = None if x_is_fp8 else staged_input(self.up, top_k if up.preweighted else 0)
        self.sort = Sort(
            gpu, up.all_experts, tile_rows=self.up.tile_rows, map_size=map_size, in_one_launch=in_one_launch
        )
        self.vector, self.weigh_last = vector_width(item, up.inputs), up.weight_at == "output"
        self.combine = rows.unpermute(
            gpu,
            up.dtype,
            up.inputs,
            self.vector,
            top_k,
            self.weigh_last,
            by_slot=True,
            map_size=map_size,
            has_addend=has_addend,
        )
        self.functions: Sequence[Function] = [
            *([self.staged.kernel] if self.staged else []),
            *(*self.sort.functions, self.up.function, self.down.function, self.combine),
        ]
        self.y_row_bytes, (self.h_row_bytes, self.h_scale_bytes) = up.inputs * item, operand_bytes(down)
        self.hidden = up.inputs
        self.x_row_bytes = self.staged.row_bytes if self.staged else x_stride * (1 if x_is_fp8 else item)
        # Discarding rows that fit in L2 measured up to 3% faster, and slower for larger batches.
        self.most_discarded = int(0.8 * gpu.l2_bytes) // self.y_row_bytes
        self._tables = functools.lru_cache(maxsize=256)(self._lay_out_tables)
        self._layout = functools.lru_cache(maxsize=8)(self._lay_out)

    def _lay_out_tables(self, tokens: int) -> list[int]:
        """All that the combine does not read, for up to `tokens`."""
        slots, staged, x_rows = tokens * self.problem.top_k, self.staged, tokens * self.x_copies
        return lay_out(
            schedule_bytes(slots, self.sort.experts, self.up.tile_rows),
            self.sort.counts_bytes(slots),
            4 * slots,
            0 if self.weigh_last else 4 * slots,
            # A reordered x is as large as the result, so it borrows y, and the second GEMM's stores wait for the first.
            x_rows * staged.row_bytes if staged and not self.up.reorders else 0,
            x_rows * staged.scale_bytes if staged else 0,
        )

    def _lay_out(self, tokens: int) -> tuple[int, int, int, int, list[int]]:
        """Scratch starts with h, the first GEMM's result, and y has a row for each slot.

        Returns its size, the offsets of h's scales, of y and of the tables, and each table's from there. The tables
        borrow the result's memory if they fit, since that is written last, and then their offset is 0.
        """
        slots, room = tokens * self.problem.top_k, tokens * self.y_row_bytes if self.vector > 1 else 0
        scales_at = slots * self.h_row_bytes + 255 & -256
        y_at = scales_at + slots * self.h_scale_bytes + 255 & -256
        # A new token count must cost little, so it takes the tables of the next power of two, which `warmup` has met.
        end, tables = y_at + slots * self.y_row_bytes, self._tables(1 << (tokens - 1).bit_length())
        if tables[-1] <= room or (tables := self._tables(tokens))[-1] <= room:
            return end, scales_at, y_at, 0, tables
        _, tables_at, size = lay_out(end, tables[-1])
        return size, scales_at, y_at, tables_at, tables

    def scratch_bytes(self, tokens: int) -> int:
        return self._layout(tokens)[0]

    def launches(self, tokens: int, operands: Operands) -> list[Launch]:
        x, x_scales, ids, expert_map, routing_weights, up, down, out, h, addend = operands
        slots, (size, scales_at, y_at, tables_at, tables) = tokens * self.problem.top_k, self._layout(tokens)
        h_scales, y, base = h + scales_at, h + y_at, h + tables_at if tables_at else out
        # Other counts give the same power of two, and so share the description of h that a GEMM may need.
        h_rows = max(1 << (size // self.h_row_bytes).bit_length() - 1, slots)
        schedule, counts, slot_of_row, row_weights, x_copy, copy_scales, _ = [base + at for at in tables]

        launches = self.sort.launches(
            slots,
            ids,
            expert_map=expert_map,
            block_counts=counts,
            slot_of_row=slot_of_row,
            weights=routing_weights,
            row_weights=0 if self.weigh_last else row_weights,
            schedule=schedule,
        )
        if self.staged:  # it runs beside the sort
            x_copy = y if self.up.reorders else x_copy
            x_rows = tokens * self.x_copies
            staging = params.STAGE_INPUT.pack(
                x=x,
                x_stride=self.problem.x_stride,
                weights=routing_weights,
                out=x_copy,
                scales=copy_scales,
                row_count=x_rows,
            )
            launches.append(self.staged.kernel.launch(x_rows, staging))
            x, x_scales = x_copy, copy_scales
        first = params.GEMM.pack(
            linear=up.linear,
            input=x,
            input_scales=x_scales,
            slot_of_row=slot_of_row,
            row_weights=row_weights,
            schedule=schedule,
            output=h,
            output_scales=h_scales,
            input_row_bytes=self.x_row_bytes,
        )
        second = params.GEMM.pack(
            linear=down.linear,
            input=h,
            input_scales=h_scales,
            slot_of_row=slot_of_row,
            schedule=schedule,
            output=y,
            input_row_bytes=self.h_row_bytes,
        )
        combining = params.UNPERMUTE.pack(
            rows=y,
            row_stride=self.hidden,
            indices=ids,
            expert_map=expert_map,
            weights=routing_weights,
            addend=addend,
            out=out,
            index_limit=self.sort.experts,
            tokens=tokens,
            discard=slots <= self.most_discarded and y % 128 == 0,
        )
        return [
            *launches,
            self.up.launch(slots, first, weights=up, input=(x, tokens, self.x_row_bytes)),
            self.down.launch(slots, second, weights=down, input=(h, h_rows, self.h_row_bytes)),
            self.combine.launch(tokens, combining),
        ]


def sorted_engine(gemm: GemmEngine) -> ExpertsEngine:
    return ExpertsEngine(
        gemm.name,
        gemm.formats,
        ("fp8_x", "expert_map"),
        lambda gpu, up, down, batch: gemm.objection_to(gpu, up, down),
        lambda up, batch: gemm.tier_of(up, batch.tokens, batch.top_k, batch.map_size)[1],
        functools.partial(SortedPipeline, gemm),
    )
