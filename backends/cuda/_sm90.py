"""The grouped GEMM for Hopper, with TMA and wgmma. Its tile follows from the format and the rows per expert."""

from __future__ import annotations

from dataclasses import replace

from moe_hal.backends._gpu.formats import FORMATS
from moe_hal.backends._gpu.gemm import Gemm, GemmEngine, GemmProblem
from moe_hal.backends._gpu.operands import ceil_div
from moe_hal.backends._gpu.program import Constants, Function
from moe_hal.backends._gpu.projection import Projection
from moe_hal.backends._gpu.runtime import Geometry, Gpu, Launch
from moe_hal.backends.cuda import _tma
from moe_hal.backends.cuda._tiling import Tiling, tensor_core_objection
from moe_hal.backends.cuda._wgmma import wgmma_header
from moe_hal.plugin import FP8_BLOCK, ITEM_SIZE

PARAMS = _tma.HEADER.struct("Sm90GemmParams")
# What each block prefetches while the sort runs, if experts have at least this many rows and so are likely in use.
_PREFETCH_BYTES, _PREFETCH_FROM_ROWS = 128 << 10, 0.5


def _tiers(projection: Projection) -> tuple[int, ...]:
    return (12, 40, 100) if projection.item_size == 2 else (12, 40)


def _needs_swap_ab(projection: Projection) -> bool:
    """Whether csrc/cuda/sm90_gemm_fp8.cu cannot serve it."""
    whole_blocks = not projection.first or (not projection.interleaved and projection.channels % FP8_BLOCK == 0)
    return not projection.fp8 or projection.transposed or not whole_blocks


def _tiling(projection: Projection, tier: int) -> Tiling:
    # Up to about 100 rows an expert, memory is the limit, and one warpgroup with a deep pipeline reads fastest.
    if tier < len(_tiers(projection)):
        warpgroups = 2 if projection.fp8 else 1  # an FP8 scale spans two warpgroups' channels
        return Tiling((32, 64, 128)[tier], warpgroups, k_blocks=2 // warpgroups)
    # Beyond that, the largest tile that fits the registers takes the least from L2.
    return Tiling(128 if projection.item_size == 1 else 176, 2, swap_ab=_needs_swap_ab(projection))


def _shared_bytes(tiling: Tiling, projection: Projection) -> int:
    epilogue, barriers = tiling.warpgroups * (2 if tiling.swap_ab else 4) * 16 * 144, 16 * tiling.stages + 192
    return tiling.stages * tiling.stage_bytes(projection) + epilogue + barriers


class Sm90Gemm(Gemm):
    """Its blocks are persistent, so its grid is the card's."""

    def __init__(self, problem: GemmProblem) -> None:
        gpu, projection = problem.gpu, problem.projection
        tiling = _tiling(projection, problem.tier)
        room = gpu.shared_bytes - _shared_bytes(tiling, projection)
        tiling = replace(tiling, stages=room // (tiling.stage_bytes(projection) + 16))
        geometry = Geometry(128 * (tiling.warpgroups + 1), _shared_bytes(tiling, projection))

        self.blocks, self.gathers = gpu.sm_count, projection.first or projection.fp8
        self.dependency: Constants = {"LATE_TILES": 0, "SIGNALS": 0}
        if isinstance(problem.follows, Sm90Gemm):
            self.dependency = problem.follows.dependency
        elif projection.first:
            late_tiles = ceil_div(self.blocks, ceil_div(projection.outputs, tiling.tile_outputs))
            self.dependency = {"LATE_TILES": late_tiles, "SIGNALS": self.blocks * tiling.warpgroups}
        constants = {
            **problem.constants(),
            **tiling.constants(),
            **self.dependency,
            "GATHER": self.gathers,
            "OVERLAP_STEPS": problem.tier == len(_tiers(projection)),
            "SHARED_BYTES": geometry.shared_bytes,
        }
        operands = "float8_e4m3fn" if projection.fp8 else projection.dtype
        headers = {**projection.headers(), "wgmma.cuh": wgmma_header(operands, tiling.tile_rows)}
        entry = "sm90_gemm.cu:gemm" if tiling.swap_ab else "sm90_gemm_fp8.cu:gemm"
        function = Function(gpu, entry, PARAMS, constants, geometry, headers)
        super().__init__(problem, function, tiling.tile_rows, tiling.tile_outputs)

        self.weight_layout = _tma.weight_layout(projection, 128 // projection.item_size)
        self.prefetch_steps = _PREFETCH_BYTES // tiling.weight_bytes
        self.prefetch_from = _PREFETCH_FROM_ROWS * projection.experts

    def _input_map(self, count: int, input: int, row_bytes: int) -> bytes:
        item, sizes = ITEM_SIZE[self.projection.dtype], (self.projection.inputs, count, 1)
        return _tma.encode(
            self.gpu, _tma.TensorLayout(item, sizes, (row_bytes, row_bytes * count), (128 // item, 16, 1)), input
        )

    def launch(self, count: int, argument: bytes, *, weights: int, input: int, input_row_bytes: int) -> Launch:
        whole = PARAMS.pack(
            weight_map=_tma.weight_map(self.gpu, self.weight_layout, weights),
            input_map=b"" if self.gathers else self._input_map(count, input, input_row_bytes),
            gemm=argument,
            prefetch_steps=self.prefetch_steps if count >= self.prefetch_from else 0,
        )
        return self.function.handle, self.blocks, whole


def _objection(gpu: Gpu, projection: Projection) -> str | None:
    if gpu.capability != 90:
        return f"the GPU is sm_{gpu.capability}, and wgmma needs sm_90"
    return tensor_core_objection(gpu, projection)


WGMMA = GemmEngine("wgmma", tuple(FORMATS), _objection, _tiers, Sm90Gemm)
