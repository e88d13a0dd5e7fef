"""Launches a grouped GEMM on one of three engines: "wgmma" (Hopper), "mma" (sm_80 on) or "simt" (no tensor cores)."""

from __future__ import annotations

from moe_hal.backends.cuda import _driver, _tiling
from moe_hal.backends.cuda._driver import Gpu, Step, TensorLayout
from moe_hal.backends.cuda._operands import ceil_div
from moe_hal.backends.cuda._program import Constants, Launch
from moe_hal.backends.cuda._projection import Projection
from moe_hal.backends.cuda._sort import most_tiles, too_many_experts
from moe_hal.backends.cuda._wgmma import wgmma_header
from moe_hal.plugin import ITEM_SIZE

ENGINES = ("wgmma", "mma", "simt")
_PARAMS = "128s128sPPPqPPPPPPPIi"
# What each block prefetches while the sort runs, if experts have at least this many rows and so are likely in use.
_PREFETCH_BYTES, _PREFETCH_FROM_ROWS = 128 << 10, 0.5


def engine_objection(engine: str, gpu: Gpu, projection: Projection) -> str | None:
    if reason := too_many_experts(projection.experts):
        return reason
    if engine == "wgmma" and not gpu.is_hopper:
        return f"the GPU is sm_{gpu.capability}, and wgmma needs sm_90"
    if engine != "wgmma" and projection.fp8:
        return "it has no FP8 arithmetic"
    if engine == "simt":
        return None
    if projection.dtype == "float32":
        return "tensor cores would round fp32 activations"
    return projection.objection_to_vectors()


class Gemm:
    """Multiplies up to `rows` sorted rows. A down projection is given the gated one that it directly follows."""

    def __init__(
        self,
        gpu: Gpu,
        engine: str,
        projection: Projection,
        rows: int,
        input_stride: int,
        slots_per_input: int = 1,
        follows: Gemm | None = None,
    ) -> None:
        choose = {"wgmma": _tiling.wgmma_tiling, "mma": _tiling.mma_tiling, "simt": _tiling.simt_tiling}[engine]
        tiling = choose(projection, rows / projection.experts)
        self.gpu, self.tile_rows, self.input_stride = gpu, tiling.tile_rows, input_stride
        likely = rows >= _PREFETCH_FROM_ROWS * projection.experts
        self.prefetch_steps = _PREFETCH_BYTES // tiling.weight_bytes if likely else 0
        self.weight_layout: TensorLayout | None = None
        self.input_layout: TensorLayout | None = None

        weight_tiles = ceil_div(projection.outputs, 128 * tiling.warpgroups)
        jobs = most_tiles(rows, projection.experts, tiling.tile_rows) * weight_tiles
        constants = {**projection.constants(), **tiling.constants(), "SLOTS_PER_INPUT": slots_per_input}
        threads, shared, generated = 256, 0, {}
        self.handover: Constants = follows.handover if follows else {"LATE_TILES": 0, "SIGNALS": 0}
        if engine == "mma":
            threads, shared = 128 * tiling.warpgroups, tiling.stages * tiling.stage_bytes(projection)
        elif engine == "wgmma":
            threads, shared = 128 * (tiling.warpgroups + 1), tiling.hopper_shared_bytes(projection)
            jobs = gpu.sm_count
            if projection.gated:
                self.handover = {"LATE_TILES": ceil_div(jobs, weight_tiles), "SIGNALS": jobs * tiling.warpgroups}
            operands = projection.weight_dtype if projection.fp8 else projection.dtype
            generated["wgmma.cuh"] = wgmma_header(operands, tiling.tile_rows)
            self.weight_layout = projection.tensor_layout(128 // projection.item_size)
            if not tiling.gather:
                item, strides = ITEM_SIZE[projection.dtype], (input_stride, input_stride * rows)
                self.input_layout = TensorLayout(item, (projection.inputs, rows, 1), strides, (128 // item, 16))
        constants |= {**self.handover, "SECOND": follows is not None, "SHARED_BYTES": shared}
        entry = f"gemm_{engine}{'_upright' * tiling.upright}.cu:gemm"
        self.launch = Launch(gpu, entry, _PARAMS, constants, jobs, threads, shared, generated)

    def step(self, projection: tuple[int, ...], rows: int, *pointers: int) -> Step:
        """The arguments are the fields of gemm_params.cuh, from `projection` to `output_scales`."""
        weight_map = _driver.tensor_map(self.gpu, self.weight_layout, projection[0]) if self.weight_layout else b""
        input_map = _driver.tensor_map(self.gpu, self.input_layout, rows) if self.input_layout else b""
        return self.launch.step(
            weight_map, input_map, *projection, rows, *pointers, self.input_stride, self.prefetch_steps
        )
