"""Chooses a GEMM's tile from the weights' format and the rows per expert. Nothing here names a model."""

from __future__ import annotations

from dataclasses import dataclass, replace

from moe_hal.backends.cuda._program import Constants
from moe_hal.backends.cuda._projection import Projection
from moe_hal.plugin import FP8_BLOCK

_HOPPER_SHARED = 227 * 1024  # an SM's, all of which goes to one block
_PORTABLE_SHARED = 99 * 1024  # what every card from sm_80 on gives one block


@dataclass(frozen=True)
class Tiling:
    """csrc/cuda/gemm_*.cu* explain the fields, under the names that `constants` gives them."""

    tile_rows: int
    warpgroups: int = 1
    slabs: int = 1
    stages: int = 0
    gather: bool = True
    overlap_steps: bool = True
    upright: bool = False  # tokens are the instruction's rows

    @property
    def grain(self) -> int:
        return 64 if self.upright else 16

    @property
    def weight_bytes(self) -> int:
        """In a stage."""
        return self.slabs * self.warpgroups * 128 * 128

    def constants(self) -> Constants:
        names = ("tile_rows", "warpgroups", "slabs", "stages", "gather", "overlap_steps", "grain")
        return {name.upper(): getattr(self, name) for name in names}

    def stage_bytes(self, projection: Projection) -> int:
        per_token = 256 if projection.int8 else 132 if projection.fp8 else 128
        return self.weight_bytes + self.slabs * (self.tile_rows * per_token + 64 * projection.fp8)

    def hopper_shared_bytes(self, projection: Projection) -> int:
        epilogue, rings = self.warpgroups * (4 if self.upright else 2) * 16 * 144, 16 * self.stages + 192
        return self.stages * self.stage_bytes(projection) + epilogue + rings


def _fill_stages(tiling: Tiling, projection: Projection) -> Tiling:
    room = _HOPPER_SHARED - tiling.hopper_shared_bytes(projection)
    return replace(tiling, stages=room // (tiling.stage_bytes(projection) + 16))


def _can_stand_upright(projection: Projection) -> bool:
    """Whether csrc/cuda/gemm_wgmma_upright.cu can serve it."""
    whole_blocks = not projection.gated or (not projection.interleaved and projection.channels % FP8_BLOCK == 0)
    return projection.fp8 and not projection.transposed and whole_blocks


def wgmma_tiling(projection: Projection, rows_per_expert: float) -> Tiling:
    """Both projections of a layer get the same `tile_rows`, since they share a schedule."""
    fewest = 2 if projection.fp8 else 1  # an FP8 scale spans two warpgroups' channels
    # Up to about 100 rows an expert, memory is the limit, and one warpgroup with a deep pipeline reads fastest.
    # Beyond that, the largest tile that fits the registers takes the least from L2.
    if rows_per_expert <= (100 if projection.item_size == 2 else 40):
        tile_rows = 32 if rows_per_expert <= 12 else 64 if rows_per_expert <= 40 else 128
        tiling = Tiling(tile_rows, fewest, 2 // fewest, overlap_steps=False)
    else:
        tiling = Tiling(128 if projection.item_size == 1 else 176, 2, upright=_can_stand_upright(projection))
    return _fill_stages(replace(tiling, gather=projection.gated or projection.fp8), projection)


def mma_tiling(projection: Projection, rows_per_expert: float) -> Tiling:
    tiling = Tiling(32 if rows_per_expert <= 24 else 64 if projection.int8 else 128)
    return replace(tiling, stages=min(4, _PORTABLE_SHARED // tiling.stage_bytes(projection)))


def simt_tiling(projection: Projection, rows_per_expert: float) -> Tiling:
    return Tiling(16 if rows_per_expert <= 16 else 64)
