"""The portable kernels that run here, with the matrix cores' GEMM ahead of the portable one."""

from __future__ import annotations

from typing import NoReturn

from moe_hal.backends._gpu.gemv import GemvEngine, GemvProblem
from moe_hal.backends._gpu.kernels import gpu_kernels
from moe_hal.backends.hip._matrix import MATRIX_CORES
from moe_hal.backends.hip._runtime import RUNTIME

_BY_ROWS_ONLY = "it reads only weights whose inputs are contiguous"


def _no_plan(problem: GemvProblem) -> NoReturn:
    raise AssertionError(_BY_ROWS_ONLY)


KERNELS = [
    kernel
    for kernel in gpu_kernels(RUNTIME, [MATRIX_CORES], GemvEngine(lambda gpu, projection: _BY_ROWS_ONLY, _no_plan))
    if kernel.op != "route" or kernel.name == "select"  # only CUDA fuses the scores
]
