"""The expert layer for the smallest batches: two matrix-vector launches, with no sort and no combine."""

from __future__ import annotations

from collections.abc import Sequence

from moe_hal._frameworks import ITEM_SIZE
from moe_hal._tensor_checks import FP8_BLOCK
from moe_hal.backends.cuda._driver import Gpu
from moe_hal.backends.cuda._operands import ceil_div
from moe_hal.backends.cuda._pipeline import Pointers, Problem
from moe_hal.backends.cuda._program import Launch
from moe_hal.backends.cuda._projection import Projection

_PARAMS = "PPPqPqPqPqP"
_MAX_TOKENS = 4
# Each slot reads its expert's weights for itself. Past this many repeated bytes, sorting is cheaper.
_MAX_REPEATED_BYTES = 12 << 20


def gemv_objection(gpu: Gpu, projection: Projection, tokens: int, top_k: int) -> str | None:
    expert_bytes = 3 * projection.channels * projection.inputs * projection.item_size
    repeats = tokens * (tokens - 1) / 2 * top_k**2 / projection.experts
    if tokens > _MAX_TOKENS or repeats * expert_bytes > _MAX_REPEATED_BYTES:
        return f"with {tokens} tokens, sorting them by expert is faster"
    if projection.fp8 and (gpu.capability < 89 or projection.inputs % FP8_BLOCK):
        return f"for FP8 it needs sm_89 and sizes that are multiples of {FP8_BLOCK}"
    if projection.transposed and (gpu.capability < 90 or projection.item_size != 2):
        return "for weights with contiguous outputs it needs sm_90 and a 16-bit dtype"
    return projection.objection_to_vectors()


def _row_tuning(projection: Projection, slots: int) -> dict[str, int]:
    vectors = slots * projection.inputs * projection.item_size // 16
    # The block size that leaves the fewest threads idle in the last pass.
    sizes = (128, 160, 192, 96) if vectors <= 1024 else (256, 224, 192, 160)
    threads, loads = min(sizes, key=lambda size: -vectors % size), 16
    rows = 1 << max(loads // ceil_div(vectors, threads), 2).bit_length() - 1
    return {"THREADS": threads, "LOADS": loads, "ROWS": rows, "BLOCKS_PER_SM": 512 // threads}


def _column_tuning(projection: Projection, slots: int) -> dict[str, int]:
    lanes, threads = (16 if projection.gated else 8), 256
    passes = ceil_div(slots * projection.inputs * lanes, threads)
    split = min(8, 1 << (ceil_div(passes, 16) - 1).bit_length())
    return {"THREADS": threads, "LOADS": 16, "LANES": lanes, "SPLIT": split, "BLOCKS_PER_SM": 2}


def _launch(problem: Problem, projection: Projection) -> Launch:
    slots, blocks = (1, problem.tokens * problem.top_k) if projection.gated else (problem.top_k, problem.tokens)
    if projection.transposed:
        source, tuning = "gemv_columns.cu", _column_tuning(projection, slots)
        grid = (ceil_div(projection.outputs, 8 * tuning["LANES"]), blocks, tuning["SPLIT"])
    else:
        source, tuning = "gemv_rows.cu", _row_tuning(projection, slots)
        grid = (ceil_div(projection.outputs, tuning["ROWS"]), blocks, 1)
    constants = {**projection.constants(), **tuning, "TOP_K": problem.top_k}
    return Launch(problem.gpu, f"{source}:gemv", _PARAMS, constants, grid, tuning["THREADS"])


class GemvPipeline:
    def __init__(self, problem: Problem) -> None:
        self.x_stride, self.h_stride = problem.x_stride, problem.down.inputs
        self.launches: Sequence[Launch] = [_launch(problem, problem.up), _launch(problem, problem.down)]
        self.scratch_bytes = problem.tokens * problem.top_k * self.h_stride * ITEM_SIZE[problem.up.dtype]

    def __call__(self, stream: int, p: Pointers) -> None:
        up, down = self.launches
        up.run(stream, *p.up, p.x, self.x_stride, *p.ids, *p.routing_weights, p.scratch)
        down.run(stream, *p.down, p.scratch, self.h_stride, *p.ids, *p.routing_weights, p.out)
