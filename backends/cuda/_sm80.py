"""The grouped GEMM for cards from sm_80 on, with `mma.sync`."""

from __future__ import annotations

from dataclasses import replace

from moe_hal.backends._gpu import params
from moe_hal.backends._gpu.formats import WITHOUT_FP8
from moe_hal.backends._gpu.gemm import Gemm, GemmEngine, GemmProblem
from moe_hal.backends._gpu.program import Function
from moe_hal.backends._gpu.runtime import Geometry
from moe_hal.backends.cuda._tiling import Tiling, tensor_core_objection

_SHARED_BYTES = 99 * 1024  # what every card from sm_80 on gives one block


def _plan(problem: GemmProblem) -> Gemm:
    projection = problem.projection
    tiling = Tiling((32, 64 if projection.int8 else 128)[problem.tier])
    stage_bytes = tiling.stage_bytes(projection)
    tiling = replace(tiling, stages=min(4, _SHARED_BYTES // stage_bytes))
    geometry = Geometry(128 * tiling.warpgroups, tiling.stages * stage_bytes)
    constants = {**problem.constants(), **tiling.constants(), "SHARED_BYTES": geometry.shared_bytes}
    function = Function(problem.gpu, "sm80_gemm.cu:gemm", params.GEMM, constants, geometry, projection.headers())
    return Gemm(problem, function, tiling.tile_rows, tiling.tile_outputs)


MMA = GemmEngine("mma", WITHOUT_FP8, tensor_core_objection, lambda projection: (24,), _plan)
