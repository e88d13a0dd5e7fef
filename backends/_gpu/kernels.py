"""Every kernel of a GPU backend, best first."""

from __future__ import annotations

from collections.abc import Sequence

from moe_hal.backends._gpu import experts, grouped_gemm, masked_experts, primitives, route
from moe_hal.backends._gpu.gemm import SIMT, GemmEngine
from moe_hal.backends._gpu.gemv import BY_ROWS, GemvEngine
from moe_hal.backends._gpu.runtime import Runtime
from moe_hal.plugin import Kernel


def gpu_kernels(runtime: Runtime, gemms: Sequence[GemmEngine], column_gemv: GemvEngine) -> list[Kernel]:
    """`gemms` go ahead of the portable one. `column_gemv` reads the weights whose outputs are contiguous."""
    engines = [*gemms, SIMT]
    return [
        *route.kernels(runtime),
        *primitives.kernels(runtime),
        *(grouped_gemm.kernel(runtime, engine) for engine in engines),
        experts.gemv_kernel(runtime, lambda projection: column_gemv if projection.transposed else BY_ROWS),
        *(experts.sorted_kernel(runtime, engine) for engine in engines),
        *(masked_experts.kernel(runtime, engine) for engine in engines),
    ]
