"""The grouped GEMM for cards from sm_80 on, with `mma.sync`."""

from __future__ import annotations

from dataclasses import replace

from moe_hal.backends._gpu import params
from moe_hal.backends._gpu.formats import FORMATS
from moe_hal.backends._gpu.gemm import Gemm, GemmEngine, GemmProblem
from moe_hal.backends._gpu.program import Function
from moe_hal.backends._gpu.runtime import Geometry
from moe_hal.backends.cuda._tiling import LEAST_SHARED_BYTES, Tiling, tensor_core_objection


def _plan(problem: GemmProblem) -> Gemm:
    projection = problem.projection
    tile_rows = (32, 128 if projection.bits == 16 else 64)[problem.tier]
    warpgroups = 2 if projection.fp8 else 1  # an FP8 scale spans two warpgroups' channels
    tiling = Tiling(tile_rows, warpgroups, k_block_bytes=64 if projection.bits == 4 else 128)
    stage_bytes = tiling.stage_bytes(projection)
    tiling = replace(tiling, stages=min(4, LEAST_SHARED_BYTES // stage_bytes))
    geometry = Geometry(128 * tiling.warpgroups, tiling.stages * stage_bytes)
    constants = {**problem.constants(), **tiling.constants(), "SHARED_BYTES": geometry.shared_bytes}
    function = Function(problem.gpu, "sm80_gemm.cu:gemm", params.GEMM, constants, geometry, projection.headers())
    return Gemm(problem, function, tiling.tile_rows, tiling.tile_outputs, reorders=projection.bits == 4)


MMA = GemmEngine("mma", tuple(FORMATS), tensor_core_objection, lambda projection: (24,), _plan)
