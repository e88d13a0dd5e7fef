"""What a grouped GEMM offers to the ops that launch it, and the portable one, which uses no matrix cores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from moe_hal.backends._gpu import params, rows
from moe_hal.backends._gpu.formats import FORMATS
from moe_hal.backends._gpu.operands import ceil_div, tier_among
from moe_hal.backends._gpu.program import Constants, Function
from moe_hal.backends._gpu.projection import Projection
from moe_hal.backends._gpu.runtime import Geometry, Gpu, Launch
from moe_hal.backends._gpu.sort import most_tiles, too_many_experts
from moe_hal.backends._gpu.weights import Weights
from moe_hal.plugin import FP8_BLOCK, ITEM_SIZE


class GemmProblem(NamedTuple):
    """What a GEMM is compiled for. A layer's second GEMM `follows` its first, and shares its schedule."""

    gpu: Gpu
    projection: Projection
    tier: int  # see `GemmEngine.tiers`
    slots_per_input: int = 1  # 0 if a layer's rows come grouped by expert, and so have no slots
    follows: Gemm | None = None

    def constants(self) -> Constants:
        role = {"SLOTS_PER_INPUT": self.slots_per_input, "SECOND": self.follows is not None}
        return {**self.projection.constants(), **role}


class Gemm:
    """A kernel with a block for each job. A job is up to `tile_rows` rows by `tile_outputs` outputs."""

    def __init__(
        self, problem: GemmProblem, function: Function, tile_rows: int, tile_outputs: int, reorders: bool = False
    ) -> None:
        """With `reorders`, its input's columns must be in the order that csrc/gpu/formats/nibbles.cuh explains."""
        self.gpu, self.projection, self.reorders = problem.gpu, problem.projection, reorders
        self.function, self.tile_rows = function, tile_rows
        self.weight_tiles = ceil_div(self.projection.outputs, tile_outputs)

    def launch(self, count: int, argument: bytes, *, weights: Weights, input: tuple[int, int, int]) -> Launch:
        """For up to `count` sorted rows. `argument` is a `GemmParams`, and the keywords repeat some of its fields.

        `input` is an address, the rows that may be read from there, and the bytes from one to the next.
        """
        jobs = most_tiles(count, self.projection.all_experts, self.tile_rows) * self.weight_tiles
        return self.function.handle, jobs, argument


class StagedInput(NamedTuple):
    """A copy of a GEMM's input in the form that its weights need, and the kernel that makes it."""

    kernel: rows.RowKernel
    row_bytes: int
    scale_bytes: int  # of a row


def operand_bytes(projection: Projection) -> tuple[int, int]:
    """Of one input row as a GEMM reads it, and of its scales."""
    if projection.fp8:
        return projection.inputs, 4 * ceil_div(projection.inputs, FP8_BLOCK)
    return projection.inputs * ITEM_SIZE[projection.dtype], 0


def staged_input(gemm: Gemm, weighted_copies: int = 0, masked: bool = False) -> StagedInput | None:
    """None if the GEMM reads the caller's rows as they are."""
    p = gemm.projection
    if gemm.reorders:
        return StagedInput(rows.reorder(gemm.gpu, p.dtype, p.inputs, masked), *operand_bytes(p))
    if not p.fp8:
        return None
    return StagedInput(
        rows.quantize(gemm.gpu, p.dtype, p.inputs, p.power_of_two_scales, weighted_copies, masked), *operand_bytes(p)
    )


@dataclass(frozen=True)
class GemmEngine:
    """One way to multiply.

    Attributes:
        tiers: The rows per expert up to which each tile but the last is used. Each is at least twice the one before,
            so that `warmup` meets them all. Both projections of a layer get the same tiers and `tile_rows`.
    """

    name: str
    formats: tuple[str, ...]
    objection: Callable[[Gpu, Projection], str | None]
    tiers: Callable[[Projection], tuple[int, ...]]
    plan: Callable[[GemmProblem], Gemm]

    def objection_to(self, gpu: Gpu, *projections: Projection) -> str | None:
        reasons = (too_many_experts(one.all_experts) or self.objection(gpu, one) for one in projections)
        return next(filter(None, reasons), None)

    def tier_of(self, projection: Projection, tokens: int, top_k: int = 1, map_size: int = 0) -> tuple[int, range]:
        """The tier for this many tokens, and all the counts that share it. With a map, tokens spread over all of it."""
        spread, routed = map_size or projection.experts, top_k - projection.pieces
        return tier_among([rows * spread // routed for rows in self.tiers(projection)], tokens)


def weight_rows(projection: Projection) -> int:
    """Of a job, for the kernels that take WEIGHT_ROWS from csrc/gpu/gemm_job.cuh."""
    return 2 * FP8_BLOCK if projection.fp8 and projection.gated else 128


def _objection_to_simt(gpu: Gpu, projection: Projection) -> str | None:
    return projection.objection_to_vectors() if projection.fp8 else None  # its input is quantised in vectors


def _plan_simt(problem: GemmProblem) -> Gemm:
    tile_rows = (16, 32 if problem.projection.fp8 else 64)[problem.tier]
    constants, headers = {**problem.constants(), "TILE_ROWS": tile_rows}, problem.projection.headers()
    function = Function(problem.gpu, "gemm_simt.cu:gemm", params.GEMM, constants, Geometry(256), headers)
    return Gemm(problem, function, tile_rows, weight_rows(problem.projection))


SIMT = GemmEngine("simt", tuple(FORMATS), _objection_to_simt, lambda projection: (16,), _plan_simt)
