"""Every kernel of a GPU backend, best first."""

from __future__ import annotations

from collections.abc import Sequence

from moe_hal.backends._gpu import experts, grouped_gemm, masked_experts, primitives, route
from moe_hal.backends._gpu.gemm import SIMT, GemmEngine
from moe_hal.backends._gpu.gemv import GemvEngine, gemv_engine
from moe_hal.backends._gpu.pipeline import ExpertsEngine
from moe_hal.backends._gpu.runtime import Runtime
from moe_hal.backends._gpu.sorted_experts import sorted_engine
from moe_hal.plugin import Kernel


def experts_engines(gemms: Sequence[GemmEngine], column_gemv: GemvEngine) -> list[ExpertsEngine]:
    return [gemv_engine(column_gemv), *map(sorted_engine, [*gemms, SIMT])]


def gpu_kernels(runtime: Runtime, gemms: Sequence[GemmEngine], column_gemv: GemvEngine) -> list[Kernel]:
    """`gemms` go ahead of the portable one. `column_gemv` reads the weights whose outputs are contiguous."""
    engines = [*gemms, SIMT]
    return [
        *route.kernels(runtime),
        *primitives.kernels(runtime),
        *(grouped_gemm.kernel(runtime, engine) for engine in engines),
        *(experts.kernel(runtime, engine) for engine in experts_engines(gemms, column_gemv)),
        *(masked_experts.kernel(runtime, engine) for engine in engines),
    ]
