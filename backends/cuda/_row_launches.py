"""Launches of the memory-bound kernels, in which a thread has a few neighbouring elements of one row."""

from __future__ import annotations

from moe_hal.backends.cuda._driver import Gpu
from moe_hal.backends.cuda._operands import ceil_div
from moe_hal.backends.cuda._program import Constants, Launch
from moe_hal.plugin import FP8_BLOCK, Activation

_THREADS = 256


def activation_constants(activation: Activation | None) -> Constants:
    given = activation or Activation()
    kind = given.kind if activation else "none"
    return {"ACTIVATION": f"Activation::{kind}", "ALPHA": given.alpha, "LIMIT": given.limit}


def _launch(
    gpu: Gpu, entry: str, params: str, dtype: str, width: int, vector: int, threads: int, **more: int | float | str
) -> Launch:
    constants = {"T": dtype, "WIDTH": width, "VECTOR": vector, "THREADS": _THREADS, **more}
    return Launch(gpu, entry, params, constants, ceil_div(threads, _THREADS), _THREADS)


def gather_rows(gpu: Gpu, dtype: str, rows: int, width: int, vector: int, top_k: int) -> Launch:
    return _launch(gpu, "permute.cu:gather_rows", "PqPPPq", dtype, width, vector, rows * width // vector, TOP_K=top_k)


def zero_unused_rows(gpu: Gpu, dtype: str, rows: int, width: int, vector: int) -> Launch:
    threads = min(rows * width // vector, 2 * gpu.sm_count * _THREADS)
    return _launch(gpu, "permute.cu:zero_unused_rows", "PqPPPq", dtype, width, vector, threads, TOP_K=1)


def unpermute(
    gpu: Gpu, dtype: str, tokens: int, width: int, vector: int, top_k: int, weighted: bool, by_slot: bool = False
) -> Launch:
    threads, options = tokens * width // vector, {"TOP_K": top_k, "WEIGHTED": weighted, "BY_SLOT": by_slot}
    return _launch(gpu, "unpermute.cu:unpermute", "PqPqPqPiii", dtype, width, vector, threads, **options)


def swiglu(
    gpu: Gpu, dtype: str, rows: int, width: int, vector: int, activation: Activation, interleaved: bool
) -> Launch:
    options = {**activation_constants(activation), "INTERLEAVED": interleaved}
    return _launch(gpu, "swiglu.cu:swiglu", "PqPqPq", dtype, width, vector, rows * width // vector, **options)


def quantize(gpu: Gpu, dtype: str, rows: int, width: int, power_of_two: bool, weighted_copies: int = 0) -> Launch:
    threads = rows * ceil_div(width, FP8_BLOCK) * FP8_BLOCK // 16
    options = {"POWER_OF_TWO_SCALES": power_of_two, "WEIGHTED_COPIES": weighted_copies}
    return _launch(gpu, "quantize.cu:quantize", "PqPqPPq", dtype, width, 16, threads, **options)


def fp8_scale_bytes(rows: int, width: int) -> int:
    return 4 * rows * ceil_div(width, FP8_BLOCK)
