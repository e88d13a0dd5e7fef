"""`experts`: builds a pipeline for a range of token counts, and binds each call's count and addresses to it."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable

from moe_hal.backends._gpu.declare import gpu_kernel
from moe_hal.backends._gpu.gemm import operand_bytes
from moe_hal.backends._gpu.operands import (
    Flat,
    Rows,
    can_write,
    most_gathered_rows,
    overlap,
    side_of,
    unchanged,
)
from moe_hal.backends._gpu.pipeline import Batch, ExpertsEngine, Operands, Pipeline, Problem, even_chunks, remembered
from moe_hal.backends._gpu.program import load
from moe_hal.backends._gpu.projection import projections_of
from moe_hal.backends._gpu.runtime import Gpu, Launch, Runtime
from moe_hal.backends._gpu.weights import WeightsReader, objection_to_fp8_rows
from moe_hal.plugin import ITEM_SIZE, ExpertsCall, Kernel, Runner, Tensor


def _batch(call: ExpertsCall) -> Batch:
    (tokens, top_k), map_size = call.ids.shape, 0 if call.expert_map is None else int(call.expert_map.shape[0])
    return Batch(tokens, top_k, call.batch_invariant, map_size)


def _prepare(make: Callable[[Problem], Pipeline], gpu: Gpu, call: ExpertsCall) -> Runner:
    fw, device, (up, down), top_k = call.fw, call.fw.device(call.x), projections_of(call), call.ids.shape[1]
    source = Rows(fw, call.x, must_align=up.objection_to_vectors() is None, gathered=True)
    slots, factors = Flat(fw, call.ids), Flat(fw, call.routing_weights)
    weights = WeightsReader(fw, (up, down), weights=call.weights)
    x_is_fp8, mapping = call.x_scale is not None, Flat(fw, call.expert_map)
    pipeline = make(Problem(gpu, up, down, call.x.shape[0], top_k, source.stride, x_is_fp8, _batch(call).map_size))
    load(gpu, pipeline.functions)
    chunks = functools.lru_cache(maxsize=1024)(functools.partial(even_chunks, pipeline.scratch_bytes))

    # Operands with a row for each token come first. `row_bytes` has the result's step and then each of theirs.
    readers = {"x": source.of, "ids": slots.of, "routing_weights": factors.of}
    row_bytes = [up.inputs * ITEM_SIZE[up.dtype], source.stride_bytes]
    row_bytes += top_k * slots.item_size, top_k * factors.item_size
    if x_is_fp8:
        readers["x_scale"] = Flat(fw, call.x_scale).of
        row_bytes.append(operand_bytes(up)[1])
    if is_mapped := call.expert_map is not None:
        readers["expert_map"] = mapping.of
    readers |= weights.readers
    first_part = x_is_fp8 + is_mapped

    def whole(tokens: int, scratch: int, out: int, x: int, ids: int, factor: int, *rest: int) -> list[Launch]:
        up_weights, down_weights = weights.at(*rest[first_part:])
        x_scales, table = rest[0] if x_is_fp8 else 0, mapping.indices(rest[x_is_fp8]) if is_mapped else b""
        chosen, routing_weights = slots.indices(ids), factors.floats(factor)
        operands = Operands(x, x_scales, chosen, table, routing_weights, up_weights, down_weights, out, scratch)
        return pipeline.launches(tokens, operands)

    def in_chunks(tokens: int, scratch: int, *addresses: int) -> list[Launch]:
        launches, size = [], chunks(tokens)[0]
        for first in range(0, tokens, size):
            moved = (at + first * step for at, step in itertools.zip_longest(addresses, row_bytes, fillvalue=0))
            launches += whole(min(size, tokens - first), scratch, *moved)
        return launches

    tensors_of, copies = operator.attrgetter(*readers), any(of is not unchanged for of in readers.values())
    writes_out = can_write(fw, call.out)
    new_out, new_scratch = fw.row_allocator(source.width, up.dtype, call.x), fw.row_allocator(None, "uint8", call.x)
    pointer, enqueue = fw.pointer, gpu.runtime.enqueue

    def run(call: ExpertsCall) -> Tensor:
        tensors, x = tensors_of(call), call.x
        if copies:
            tensors = tuple(of(tensor) for of, tensor in zip(readers.values(), tensors, strict=True))
        tokens = x.shape[0]
        size, scratch_bytes = chunks(tokens)
        out, scratch = call.out if writes_out else new_out(tokens, x), new_scratch(scratch_bytes, x)
        launches_at = whole if size == tokens else in_chunks
        launches = remembered(launches_at, tokens, pointer(scratch), pointer(out), *map(pointer, tensors))
        enqueue(gpu, fw.stream(device), launches)
        return out

    return run


def kernel(runtime: Runtime, engine: ExpertsEngine) -> Kernel:
    def objection(gpu: Gpu, call: ExpertsCall) -> str | None:
        up, down = projections_of(call)
        return objection_to_fp8_rows(call, up) or engine.objection(gpu, up, down, _batch(call))

    def token_range(call: ExpertsCall) -> range:
        in_reach = side_of(most_gathered_rows(call.fw, call.x), call.x.shape[0])
        return overlap(in_reach, engine.token_range(projections_of(call)[0], _batch(call)))

    prepare = functools.partial(_prepare, engine.plan)
    return gpu_kernel(runtime, "experts", engine.name, prepare, objection, token_range, engine.formats, engine.extras)
