"""The tile that the tensor-core GEMMs share, and the shared memory that it takes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from moe_hal.backends._gpu.operands import ceil_div
from moe_hal.backends._gpu.program import Constants
from moe_hal.backends._gpu.projection import Projection
from moe_hal.backends._gpu.runtime import Gpu
from moe_hal.plugin import ITEM_SIZE

LEAST_SHARED_BYTES = 99 * 1024  # what every card from sm_80 on gives one block


@dataclass(frozen=True)
class Tiling:
    """csrc/cuda/gemm_tile.cuh explains the fields, under the names that `constants` gives them."""

    tile_rows: int
    warpgroups: int = 1
    k_blocks: int = 1
    k_block_bytes: int = 128
    stages: int = 0
    swap_ab: bool = True  # weights are the instruction's A operand, and tokens its B
    scale_steps: int = 1  # see csrc/cuda/gemm_scales.cuh

    @property
    def tile_outputs(self) -> int:
        return 128 * self.warpgroups

    @property
    def row_step(self) -> int:
        return 16 if self.swap_ab else 64

    @property
    def weight_bytes(self) -> int:
        """In a stage."""
        return self.k_blocks * self.tile_outputs * self.k_block_bytes

    def constants(self) -> Constants:
        names = "tile_rows", "warpgroups", "k_blocks", "k_block_bytes", "stages", "row_step", "scale_steps"
        return {name.upper(): getattr(self, name) for name in names}

    def stage_bytes(self, projection: Projection) -> int:
        """The weights, the tokens and the scales. Each kernel asserts that its own count fits."""
        stage_k = 8 * self.k_blocks * self.k_block_bytes // projection.bits
        if projection.fp8:
            return self.weight_bytes + self.tile_rows * stage_k + 4 * (self.tile_rows * self.scale_steps + 16)
        tables = [projection.part_dtypes.get(part or "") for part in (projection.format.group_scales, "zero")]
        pitches = [_table_pitch(projection, stage_k, ITEM_SIZE[dtype]) for dtype in tables if dtype]
        return self.weight_bytes + 2 * self.tile_rows * stage_k + self.tile_outputs * sum(pitches)


def _table_pitch(projection: Projection, stage_k: int, item_size: int) -> int:
    """`GroupTable::PITCH` in csrc/cuda/gemm_scales.cuh."""
    step_bytes = max(stage_k // projection.group_size, 1) * item_size
    alignment = math.gcd(ceil_div(projection.inputs, projection.group_size) * item_size, step_bytes, 16)
    return ceil_div(step_bytes + 16 - alignment, 16) * 16


def tensor_core_objection(gpu: Gpu, projection: Projection) -> str | None:
    if projection.dtype == "float32":
        return "tensor cores would round fp32 activations"
    return projection.objection_to_vectors()
