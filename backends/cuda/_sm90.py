"""The grouped GEMM for Hopper, with TMA and wgmma. Its tile follows from the format and the rows per expert."""

from __future__ import annotations

from dataclasses import dataclass, replace

from moe_hal.backends._gpu.formats import FORMATS
from moe_hal.backends._gpu.gemm import Gemm, GemmEngine, GemmProblem
from moe_hal.backends._gpu.operands import ceil_div
from moe_hal.backends._gpu.program import Constants, Function
from moe_hal.backends._gpu.projection import Projection
from moe_hal.backends._gpu.runtime import Geometry, Gpu, Launch
from moe_hal.backends._gpu.weights import Weights
from moe_hal.backends.cuda import _tma
from moe_hal.backends.cuda._tiling import Tiling, tensor_core_objection
from moe_hal.backends.cuda._wgmma import wgmma_header
from moe_hal.plugin import FP8_BLOCK, ITEM_SIZE

PARAMS = _tma.HEADER.struct("Sm90GemmParams")
# What each block prefetches while the sort runs, if experts have at least this many rows and so are likely in use.
_PREFETCH_BYTES, _PREFETCH_FROM_ROWS = 128 << 10, 0.5
_RESERVED_BYTES = 1024  # of shared memory, by the driver, for each block


@dataclass(frozen=True)
class Sm90Tiling(Tiling):
    blocks_per_sm: int = 1
    producer_registers: int = 0  # 0 leaves each thread an even share
    overlap_steps: bool = False
    mma_sync_rows: int = 0
    cluster: int = 1  # blocks that share their loads of the weights

    def constants(self) -> Constants:
        share = 65536 // (128 * (self.warpgroups + 1) * self.blocks_per_sm) // 8 * 8
        left = (share * (self.warpgroups + 1) - self.producer_registers) // self.warpgroups
        return {
            **super().constants(),
            "BLOCKS_PER_SM": self.blocks_per_sm,
            "PRODUCER_REGISTERS": self.producer_registers,
            "CONSUMER_REGISTERS": min(left // 8 * 8, 240),
            "OVERLAP_STEPS": self.overlap_steps,
            "MMA_SYNC_ROWS": self.mma_sync_rows,
            "CLUSTER": self.cluster,
        }

    def shared_bytes(self, projection: Projection) -> int:
        epilogue, barriers = self.warpgroups * (2 if self.swap_ab else 4) * 16 * 144, 16 * self.stages + 224
        return self.stages * self.stage_bytes(projection) + epilogue + barriers


def _tiers(projection: Projection) -> tuple[int, ...]:
    if projection.weight_only:
        return (16, 36, 100)
    return (12, 40, 100) if projection.bits == 16 else (12, 40)


def _needs_swap_ab(projection: Projection) -> bool:
    """Whether csrc/cuda/sm90_gemm_fp8.cu cannot serve it."""
    whole_blocks = not projection.first or (not projection.interleaved and projection.channels % FP8_BLOCK == 0)
    return not projection.fp8 or projection.transposed or not whole_blocks


def _weight_only_tiling(projection: Projection, tier: int) -> Sm90Tiling:
    """Widening the weights keeps the SM busy at every size, so it always has two warpgroups at it."""
    if tier == 0:  # as two blocks, so that one's epilogue and waits are the other's turn
        return Sm90Tiling(32, k_blocks=projection.bits // 4, blocks_per_sm=2, mma_sync_rows=16)
    if tier == 1:
        return Sm90Tiling(48, 2, producer_registers=56, overlap_steps=True)
    tile_rows, k_block_bytes = 128 if tier == 2 else 160, 16 * projection.bits
    return Sm90Tiling(tile_rows, 2, k_block_bytes=k_block_bytes, producer_registers=56, overlap_steps=tier == 3)


def _tiling(projection: Projection, tier: int) -> Sm90Tiling:
    if projection.weight_only:
        return _weight_only_tiling(projection, tier)
    # Up to about 100 rows an expert, memory is the limit, and one warpgroup with a deep pipeline reads fastest.
    # Beyond that, the largest tile that fits the registers, in pairs of blocks, takes the least from L2.
    if tier == len(_tiers(projection)):
        wide = Sm90Tiling(128 if projection.fp8 else 176, 2, producer_registers=56, overlap_steps=True, cluster=2)
        return wide if _needs_swap_ab(projection) else replace(wide, swap_ab=False, scale_steps=4)
    if projection.fp8:  # a scale spans two warpgroups' channels
        return Sm90Tiling((32, 64)[tier], 2, producer_registers=(56, 88)[tier])  # with fewer, 64 rows' gather can spill
    return Sm90Tiling((32, 64, 128)[tier], k_blocks=2)


def _with_stages(gpu: Gpu, projection: Projection, tiling: Sm90Tiling) -> Sm90Tiling:
    """As many as fit."""
    own = (gpu.shared_bytes + _RESERVED_BYTES) // tiling.blocks_per_sm - _RESERVED_BYTES
    return replace(tiling, stages=(own - tiling.shared_bytes(projection)) // (tiling.stage_bytes(projection) + 16))


class Sm90Gemm(Gemm):
    """Its blocks are persistent, so its grid is the card's."""

    def __init__(self, problem: GemmProblem) -> None:
        gpu, projection = problem.gpu, problem.projection
        tiling = _with_stages(gpu, projection, _tiling(projection, problem.tier))
        geometry = Geometry(128 * (tiling.warpgroups + 1), tiling.shared_bytes(projection))

        self.blocks = gpu.sm_count * tiling.blocks_per_sm // tiling.cluster * tiling.cluster
        self.gathers = projection.first or projection.fp8 or projection.group_size > 0  # scales come with a gather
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
            "SHARED_BYTES": geometry.shared_bytes,
        }
        operands = "float8_e4m3fn" if projection.fp8 else projection.dtype
        headers = {**projection.headers(), "wgmma.cuh": wgmma_header(operands, tiling.tile_rows)}
        entry = "sm90_gemm.cu:gemm" if tiling.swap_ab else "sm90_gemm_fp8.cu:gemm"
        function = Function(gpu, entry, PARAMS, constants, geometry, headers)
        super().__init__(problem, function, tiling.tile_rows, tiling.tile_outputs, reorders=projection.bits == 4)

        self.maps = _tma.weight_maps(gpu, projection, tiling.k_block_bytes // projection.item_size)
        self.input_map = _tma.rows_maps(gpu, ITEM_SIZE[projection.dtype], projection.inputs)
        self.prefetch_steps = _PREFETCH_BYTES // tiling.weight_bytes
        self.prefetch_from = _PREFETCH_FROM_ROWS * projection.experts

    def launch(self, count: int, argument: bytes, *, weights: Weights, input: tuple[int, int, int]) -> Launch:
        weight_map, shared_map = self.maps(weights)
        whole = PARAMS.pack(
            weight_map=weight_map,
            shared_map=shared_map,
            input_map=b"" if self.gathers else self.input_map(*input),
            gemm=argument,
            prefetch_steps=self.prefetch_steps if count >= self.prefetch_from else 0,
        )
        return self.function.handle, self.blocks, whole


def _objection(gpu: Gpu, projection: Projection) -> str | None:
    if gpu.capability != 90:
        return f"the GPU is sm_{gpu.capability}, and wgmma needs sm_90"
    return tensor_core_objection(gpu, projection)


WGMMA = GemmEngine("wgmma", tuple(FORMATS), _objection, _tiers, Sm90Gemm)
