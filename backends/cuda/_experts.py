"""`experts`: picks a pipeline, hands it pointers, and cuts long batches into chunks."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from moe_hal.backends.cuda._driver import Gpu, Step, enqueue
from moe_hal.backends.cuda._gemm import ENGINES, engine_objection
from moe_hal.backends.cuda._gemv import GemvPipeline, gemv_objection
from moe_hal.backends.cuda._operands import Packed, Rows, ceil_div, cuda_kernel, gpu_of, unchanged
from moe_hal.backends.cuda._pipeline import Pipeline, Pointers, Problem, SortedPipeline
from moe_hal.backends.cuda._program import load
from moe_hal.backends.cuda._projection import projections_of
from moe_hal.plugin import ExpertsCall, Runner, Tensor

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


@functools.lru_cache(maxsize=4096)
def _remembered(steps_at: Callable[..., list[Step]], *addresses: int) -> list[Step]:
    """Steps hold nothing but addresses, and a framework's allocator hands a serving loop the same ones again."""
    return steps_at(*addresses)


def _prepare(make: Callable[[Problem], Pipeline], call: ExpertsCall) -> Runner:
    fw, gpu, device, w = call.fw, gpu_of(call), call.fw.device(call.x), call.weights
    (up, down), (tokens, top_k) = projections_of(call), call.ids.shape
    source = Rows(fw, call.x, must_align=up.objection_to_vectors() is None)
    slots, factors = Packed(fw, call.ids), Packed(fw, call.routing_weights)
    extras = {name: Packed(fw, tensor) for name, tensor in w.tensors().items() if name not in ("gate_up", "down")}
    paths = ["x", "routing_weights", "ids", *(f"weights.{name}" for name in w.tensors())]
    names = [path.removeprefix("weights.") for path in paths]
    writes_out = call.out is not None and fw.is_contiguous(call.out) and fw.pointer(call.out) % 16 == 0

    def build(count: int) -> Pipeline:
        return make(Problem(gpu, up, down, count, top_k, source.stride))

    size, whole = _chunk_size(build, tokens)
    last = build(tokens % size) if tokens % size else whole
    load([*whole.launches, *last.launches])

    def steps_at(out: int, scratch: int, *inputs: int) -> list[Step]:
        address = dict(zip(names, inputs, strict=True))

        def projection(name: str) -> tuple[int, int, int, int]:
            scale, bias = f"{name}_scale", f"{name}_bias"
            return address[name], address.get(scale, 0), address.get(bias, 0), extras[bias].tag if bias in extras else 0

        steps = []
        for first in range(0, tokens, size):
            pointers = Pointers(
                address["x"] + first * source.stride_bytes,
                (address["ids"] + first * top_k * slots.item_size, slots.tag),
                (address["routing_weights"] + first * top_k * factors.item_size, factors.tag),
                projection("gate_up"),
                projection("down"),
                out + first * source.width * source.item_size,
                scratch,
            )
            steps += (whole if first + size <= tokens else last).steps(pointers)
        return steps

    views: dict[str, Rows | Packed] = {"x": source, "ids": slots, "routing_weights": factors, **extras}
    readers = [views[name].of if name in views else unchanged for name in names]
    operands_of, copies = operator.attrgetter(*paths), any(of is not unchanged for of in readers)
    new_out, pointer = fw.allocator((tokens, source.width), source.dtype, call.x), fw.pointer
    new_scratch = fw.allocator((max(whole.scratch_bytes, last.scratch_bytes),), "uint8", call.x)

    def run(call: ExpertsCall) -> Tensor:
        operands = operands_of(call)
        if copies:
            operands = tuple(of(operand) for of, operand in zip(readers, operands, strict=True))
        out, scratch = call.out if writes_out else new_out(call.x), new_scratch(call.x)
        enqueue(gpu, fw.stream(device), _remembered(steps_at, pointer(out), pointer(scratch), *map(pointer, operands)))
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
