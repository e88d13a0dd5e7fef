"""The tile that the tensor-core GEMMs share, and the shared memory that it takes."""

from __future__ import annotations

from dataclasses import dataclass

from moe_hal.backends._gpu.program import Constants
from moe_hal.backends._gpu.projection import Projection
from moe_hal.backends._gpu.runtime import Gpu


@dataclass(frozen=True)
class Tiling:
    """csrc/cuda/gemm_tile.cuh explains the fields, under the names that `constants` gives them."""

    tile_rows: int
    warpgroups: int = 1
    k_blocks: int = 1
    stages: int = 0
    swap_ab: bool = True  # weights are the instruction's A operand, and tokens its B

    @property
    def tile_outputs(self) -> int:
        return 128 * self.warpgroups

    @property
    def row_step(self) -> int:
        return 16 if self.swap_ab else 64

    @property
    def weight_bytes(self) -> int:
        """In a stage."""
        return self.k_blocks * self.tile_outputs * 128

    def constants(self) -> Constants:
        return {
            name.upper(): getattr(self, name) for name in ("tile_rows", "warpgroups", "k_blocks", "stages", "row_step")
        }

    def stage_bytes(self, projection: Projection) -> int:
        per_token = 256 if projection.int8 else 132 if projection.fp8 else 128
        return self.weight_bytes + self.k_blocks * (self.tile_rows * per_token + 64 * projection.fp8)


def tensor_core_objection(gpu: Gpu, projection: Projection) -> str | None:
    if projection.dtype == "float32":
        return "tensor cores would round fp32 activations"
    return projection.objection_to_vectors()
