"""The grouped GEMM on matrix cores."""

from __future__ import annotations

from moe_hal.backends._gpu import params
from moe_hal.backends._gpu.formats import FORMATS
from moe_hal.backends._gpu.gemm import Gemm, GemmEngine, GemmProblem, weight_rows
from moe_hal.backends._gpu.program import Function
from moe_hal.backends._gpu.projection import Projection
from moe_hal.backends._gpu.runtime import Geometry, Gpu
from moe_hal.backends.hip._targets import WITH_MATRIX_STEP


def _objection(gpu: Gpu, projection: Projection) -> str | None:
    if gpu.architecture not in WITH_MATRIX_STEP:
        return f"{gpu.architecture} has no matrix instruction of 16 x 16 x 16 for both bf16 and fp16"
    if projection.dtype == "float32":
        return "matrix cores would round fp32 activations"
    return projection.objection_to_vectors()


def _plan(problem: GemmProblem) -> Gemm:
    projection = problem.projection
    # 128 rows take half of a compute unit's LDS, and scales beside them would leave room for only one block.
    tile_rows = (32, 64 if projection.fp8 or projection.group_size else 128)[problem.tier]
    constants, outputs = {**problem.constants(), "TILE_ROWS": tile_rows}, weight_rows(projection)
    geometry = Geometry(2 * outputs)  # a wave for each 32
    function = Function(problem.gpu, "gemm_matrix.cu:gemm", params.GEMM, constants, geometry, projection.headers())
    return Gemm(problem, function, tile_rows, outputs)


MATRIX_CORES = GemmEngine("matrix", tuple(FORMATS), _objection, lambda projection: (24,), _plan)
