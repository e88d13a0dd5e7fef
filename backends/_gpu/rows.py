"""The memory-bound kernels, in which a thread has a few neighbouring elements of one row."""

from __future__ import annotations

from moe_hal.backends._gpu import params
from moe_hal.backends._gpu.operands import ceil_div
from moe_hal.backends._gpu.params import Struct
from moe_hal.backends._gpu.program import Constants, Function
from moe_hal.backends._gpu.runtime import Geometry, Gpu, Launch
from moe_hal.plugin import FP8_BLOCK, Activation

THREADS = 256


def activation_constants(activation: Activation | None) -> Constants:
    given = activation or Activation()
    kind = given.kind if activation else "none"
    return {"ACTIVATION": f"Activation::{kind}", "ALPHA": given.alpha, "LIMIT": given.limit}


class RowKernel(Function):
    """Writes rows of `width`, `vector` elements to a thread."""

    def __init__(
        self, gpu: Gpu, entry: str, struct: Struct, dtype: str, width: int, vector: int, **more: int | float | str
    ) -> None:
        constants = {"T": dtype, "WIDTH": width, "VECTOR": vector, "THREADS": THREADS, **more}
        super().__init__(gpu, entry, struct, constants, Geometry(THREADS))
        self.threads_per_row = width // vector

    def launch(self, rows: int, argument: bytes) -> Launch:
        return self.handle, -(-rows * self.threads_per_row // THREADS), argument


def gather_rows(gpu: Gpu, dtype: str, width: int, vector: int, top_k: int) -> RowKernel:
    return RowKernel(gpu, "permute.cu:gather_rows", params.PERMUTE, dtype, width, vector, TOP_K=top_k)


def zero_unused_rows(gpu: Gpu, dtype: str, width: int, vector: int) -> RowKernel:
    return RowKernel(gpu, "permute.cu:zero_unused_rows", params.PERMUTE, dtype, width, vector, TOP_K=1)


def unpermute(
    gpu: Gpu,
    dtype: str,
    width: int,
    vector: int,
    top_k: int,
    weighted: bool,
    by_slot: bool = False,
    map_size: int = 0,
    has_addend: bool = False,
) -> RowKernel:
    options = {"TOP_K": top_k, "WEIGHTED": weighted, "BY_SLOT": by_slot, "MAP_SIZE": map_size, "HAS_ADDEND": has_addend}
    return RowKernel(gpu, "unpermute.cu:unpermute", params.UNPERMUTE, dtype, width, vector, **options)


def swiglu(gpu: Gpu, dtype: str, width: int, vector: int, activation: Activation, interleaved: bool) -> RowKernel:
    options = {**activation_constants(activation), "INTERLEAVED": interleaved}
    return RowKernel(gpu, "swiglu.cu:swiglu", params.SWIGLU, dtype, width, vector, **options)


def quantize(gpu: Gpu, dtype: str, width: int, power_of_two: bool, weighted_copies: int, masked: bool) -> RowKernel:
    options = {"POWER_OF_TWO_SCALES": power_of_two, "WEIGHTED_COPIES": weighted_copies, "MASKED": masked}
    kernel = RowKernel(gpu, "quantize.cu:quantize", params.STAGE_INPUT, dtype, width, 16, **options)
    kernel.threads_per_row = ceil_div(width, FP8_BLOCK) * FP8_BLOCK // 16  # whole blocks, which shuffle
    return kernel


def reorder(gpu: Gpu, dtype: str, width: int, masked: bool) -> RowKernel:
    return RowKernel(gpu, "reorder.cu:reorder", params.STAGE_INPUT, dtype, width, 8, MASKED=masked)
