"""`experts`: picks a pipeline, hands it pointers, and cuts long batches into chunks."""

from __future__ import annotations

import functools
from collections.abc import Callable

from moe_hal.backends.cuda._driver import Gpu
from moe_hal.backends.cuda._gemm import ENGINES, engine_objection
from moe_hal.backends.cuda._gemv import GemvPipeline, gemv_objection
from moe_hal.backends.cuda._operands import Packed, Rows, Runner, ceil_div, cuda_kernel, gpu_of
from moe_hal.backends.cuda._pipeline import Pipeline, Pointers, Problem, SortedPipeline
from moe_hal.backends.cuda._program import load
from moe_hal.backends.cuda._projection import projections_of
from moe_hal.plugin import ExpertsCall, Tensor

# Each chunk reads the weights again, so the cap is generous: DeepSeek-V3 takes 14,000 tokens at once.
MAX_SCRATCH_BYTES = 2 << 30


def _gemv_objection(call: ExpertsCall, gpu: Gpu) -> str | None:
    if call.batch_invariant:
        return "it sums in another order than the kernels for larger batches"
    up, down = (gemv_objection(gpu, projection, *call.ids.shape) for projection in projections_of(call))
    return up or down


def _sorted_objection(engine: str, call: ExpertsCall, gpu: Gpu) -> str | None:
    up, down = (engine_objection(engine, gpu, projection) for projection in projections_of(call))
    return up or down


def _chunk_size(build: Callable[[int], Pipeline], tokens: int) -> tuple[int, Pipeline]:
    """The largest even cut whose scratch fits the cap, and the pipeline for it."""
    while (pipeline := build(tokens)).scratch_bytes > MAX_SCRATCH_BYTES and tokens > 1:
        tokens = ceil_div(tokens, ceil_div(pipeline.scratch_bytes, MAX_SCRATCH_BYTES))
    return tokens, pipeline


def _prepare(make: Callable[[Problem], Pipeline], call: ExpertsCall) -> Runner:
    fw, gpu, device, w = call.fw, gpu_of(call), call.fw.device(call.x), call.weights
    (up, down), (tokens, top_k) = projections_of(call), call.ids.shape
    source = Rows(fw, call.x, must_align=up.objection_to_vectors() is None)
    slots, factors = Packed(fw, call.ids), Packed(fw, call.routing_weights)
    up_scales, up_biases, down_scales, down_biases = (
        Packed(fw, tensor) for tensor in (w.gate_up_scale, w.gate_up_bias, w.down_scale, w.down_bias)
    )
    writes_out = call.out is not None and fw.is_contiguous(call.out) and fw.pointer(call.out) % 16 == 0

    def build(count: int) -> Pipeline:
        return make(Problem(gpu, up, down, count, top_k, source.stride))

    size, whole = _chunk_size(build, tokens)
    last = build(tokens % size) if tokens % size else whole
    load([*whole.launches, *last.launches])
    chunks = [(first, whole if first + size <= tokens else last) for first in range(0, tokens, size)]
    shape, scratch_shape = (tokens, source.width), (max(whole.scratch_bytes, last.scratch_bytes),)
    x_step, out_step = source.stride_bytes, source.width * source.item_size
    ids_step, weights_step = top_k * slots.item_size, top_k * factors.item_size
    pointer = fw.pointer

    def run(call: ExpertsCall) -> Tensor:
        w = call.weights
        x, ids, weights = source.of(call.x), slots.of(call.ids), factors.of(call.routing_weights)
        up_scale, up_bias = up_scales.of(w.gate_up_scale), up_biases.of(w.gate_up_bias)
        down_scale, down_bias = down_scales.of(w.down_scale), down_biases.of(w.down_bias)
        out = call.out if writes_out else fw.empty(shape, source.dtype, x)
        scratch, stream = fw.empty(scratch_shape, "uint8", x), fw.stream(device)
        for first, pipeline in chunks:
            pointers = Pointers(
                pointer(x) + first * x_step,
                (pointer(ids) + first * ids_step, slots.tag),
                (pointer(weights) + first * weights_step, factors.tag),
                (pointer(w.gate_up), up_scales.pointer(up_scale), up_biases.pointer(up_bias), up_biases.tag),
                (pointer(w.down), down_scales.pointer(down_scale), down_biases.pointer(down_bias), down_biases.tag),
                pointer(out) + first * out_step,
                pointer(scratch),
            )
            pipeline(stream, pointers)
        return out

    return run


KERNELS = [
    cuda_kernel("experts", "gemv", functools.partial(_prepare, GemvPipeline), _gemv_objection),
    *(
        cuda_kernel(
            "experts",
            engine,
            functools.partial(_prepare, functools.partial(SortedPipeline, engine)),
            functools.partial(_sorted_objection, engine),
        )
        for engine in ENGINES
    ),
]
