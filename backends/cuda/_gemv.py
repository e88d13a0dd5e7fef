"""The expert layer for the smallest batches: two matrix-vector launches, with no sort and no combine."""

from __future__ import annotations

from collections.abc import Sequence

from moe_hal.backends.cuda import _driver
from moe_hal.backends.cuda._driver import Gpu, Step, TensorLayout
from moe_hal.backends.cuda._operands import ceil_div
from moe_hal.backends.cuda._pipeline import Pointers, Problem
from moe_hal.backends.cuda._program import Launch
from moe_hal.backends.cuda._projection import Projection
from moe_hal.plugin import FP8_BLOCK, ITEM_SIZE

_PARAMS = "PPPqPqPqPqP"
_MAX_TOKENS = 4
# Each slot reads its expert's weights for itself. Past this many repeated bytes, sorting is cheaper.
_MAX_REPEATED_BYTES = 12 << 20
_COLUMN_STAGE_BYTES = 128 * 128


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


def _column_tuning(gpu: Gpu, projection: Projection, slots: int, sums: int) -> dict[str, int]:
    panels = 4 if projection.gated else 1
    strips, stage_inputs = sums * ceil_div(projection.outputs, 64 * panels), 128 // panels
    # About a block for each SM, and between them just enough loads in flight: with more, some blocks fall behind.
    split = min(max(int(gpu.sm_count / strips + 0.5), 1), 8, slots * ceil_div(projection.inputs, stage_inputs))
    # The same bytes suit an H100 and an H200. Scaling them with the card's bandwidth measured slower.
    bytes_in_flight, lead, ahead = (6.3e6, 4, 0) if projection.gated else (9.05e6, 0, 2)
    stages = round(bytes_in_flight / (strips * split * _COLUMN_STAGE_BYTES))
    ring = {"STAGES": min(max(stages, 2), 6), "STAGE_INPUTS": stage_inputs, "LEAD": lead, "AHEAD": ahead}
    return {"THREADS": 128, "PANELS": panels, "SPLIT": split, **ring}


class _Gemv:
    """One of the two launches. It makes `sums` result rows, each from `slots` slots."""

    def __init__(self, problem: Problem, projection: Projection) -> None:
        slots, sums = (1, problem.tokens * problem.top_k) if projection.gated else (problem.top_k, problem.tokens)
        self.layout: TensorLayout | None = None
        if projection.transposed:
            source, params = "gemv_columns.cu", f"{_driver.TENSOR_MAP_BYTES}s{_PARAMS}"
            tuning = _column_tuning(problem.gpu, projection, slots, sums)
            grid = (ceil_div(projection.outputs, 64 * tuning["PANELS"]), sums, tuning["SPLIT"])
            shared = tuning["STAGES"] * _COLUMN_STAGE_BYTES
            self.layout = projection.tensor_layout(tuning["STAGE_INPUTS"])
        else:
            source, params, tuning = "gemv_rows.cu", _PARAMS, _row_tuning(projection, slots)
            grid, shared = (ceil_div(projection.outputs, tuning["ROWS"]), sums, 1), 0
        constants = {**projection.constants(), **tuning, "TOP_K": problem.top_k}
        self.launch = Launch(problem.gpu, f"{source}:gemv", params, constants, grid, tuning["THREADS"], shared)

    def step(self, *fields: int) -> Step:
        """The fields of gemv.cuh's `Params`, which start with the weights."""
        weight_map = [_driver.tensor_map(self.launch.gpu, self.layout, fields[0])] if self.layout else []
        return self.launch.step(*weight_map, *fields)


class GemvPipeline:
    def __init__(self, problem: Problem) -> None:
        self.x_stride, self.h_stride = problem.x_stride, problem.down.inputs
        self.up, self.down = _Gemv(problem, problem.up), _Gemv(problem, problem.down)
        self.launches: Sequence[Launch] = [self.up.launch, self.down.launch]
        self.scratch_bytes = problem.tokens * problem.top_k * self.h_stride * ITEM_SIZE[problem.up.dtype]

    def steps(self, p: Pointers) -> list[Step]:
        return [
            self.up.step(*p.up, p.x, self.x_stride, *p.ids, *p.routing_weights, p.scratch),
            self.down.step(*p.down, p.scratch, self.h_stride, *p.ids, *p.routing_weights, p.out),
        ]
