"""The matrix-vector kernel for 16-bit weights whose outputs are contiguous, from sm_90 on."""

from __future__ import annotations

from moe_hal.backends._gpu.gemv import Gemv, GemvEngine, GemvProblem
from moe_hal.backends._gpu.operands import ceil_div
from moe_hal.backends._gpu.program import Function
from moe_hal.backends._gpu.projection import Projection
from moe_hal.backends._gpu.runtime import Geometry, Gpu
from moe_hal.backends._gpu.weights import Weights
from moe_hal.backends.cuda import _tma

PARAMS = _tma.HEADER.struct("Sm90GemvParams")
_STAGE_BYTES = 128 * 128


def _objection(gpu: Gpu, projection: Projection) -> str | None:
    if gpu.capability < 90 or projection.item_size != 2:
        return "for weights with contiguous outputs it needs sm_90 and a 16-bit dtype"
    return projection.objection_to_vectors()


def _plan(problem: GemvProblem) -> Gemv:
    gpu, projection, slots, sums = problem.gpu, problem.projection, problem.slots, problem.sums
    boxes = 4 if projection.first else 1
    strips, stage_k = ceil_div(projection.outputs, 64 * boxes), 128 // boxes
    # About a block for each SM, and between them just enough loads in flight: with more, some blocks fall behind.
    split = min(max(int(gpu.sm_count / (sums * strips) + 0.5), 1), 8, slots * ceil_div(projection.inputs, stage_k))
    # The same bytes suit an H100 and an H200. Scaling them with the card's bandwidth measured slower.
    bytes_in_flight, lead, ahead = (6.3e6, 4, 0) if projection.first else (9.05e6, 0, 2)
    # The cluster's sums, the slots, and the barriers with the padding that aligns the stages.
    static_bytes = 4 * split * 64 * boxes + 8 * slots + 2048
    most_stages = min(6, (gpu.shared_bytes - static_bytes) // _STAGE_BYTES)
    stages = min(max(round(bytes_in_flight / (sums * strips * split * _STAGE_BYTES)), 2), most_stages)

    ring = {"STAGES": stages, "STAGE_K": stage_k, "LEAD": lead, "AHEAD": ahead}
    constants = {**problem.constants(), "THREADS": 128, "BOXES": boxes, "SPLIT": split, **ring}
    geometry, maps = Geometry(128, stages * _STAGE_BYTES, sums, split), _tma.weight_maps(gpu, projection, stage_k)
    function = Function(gpu, "sm90_gemv.cu:gemv", PARAMS, constants, geometry, projection.headers())

    def argument(gemv: bytes, weights: Weights) -> bytes:
        weight_map, shared_map = maps(weights)
        return PARAMS.pack(weight_map=weight_map, shared_map=shared_map, gemv=gemv)

    return Gemv(function, strips, argument)


BY_COLUMNS = GemvEngine(_objection, _plan)
