"""`permute`, `swiglu` and `unpermute`."""

from __future__ import annotations

from moe_hal.backends.cuda import _row_launches
from moe_hal.backends.cuda._driver import enqueue
from moe_hal.backends.cuda._operands import Packed, Rows, Scratch, cuda_kernel, gpu_of
from moe_hal.backends.cuda._program import load
from moe_hal.backends.cuda._sort import Sort, too_many_experts
from moe_hal.plugin import PermuteCall, Permuted, Runner, SwigluCall, Tensor, UnpermuteCall


def _prepare_permute(call: PermuteCall) -> Runner:
    fw, gpu, device = call.fw, gpu_of(call), call.fw.device(call.x)
    source, slots = Rows(fw, call.x), Packed(fw, call.ids)
    (tokens, top_k), experts, count = call.ids.shape, call.num_experts, call.num_rows
    sort = Sort(gpu, experts, tokens * top_k, call.alignment)
    gather = _row_launches.gather_rows(gpu, source.dtype, count, source.width, source.vector(source.width), top_k)
    load([*sort.launches, gather])
    layout = Scratch()
    counts_at, slots_at = layout.take(sort.counts_bytes), layout.take(4 * count)

    def run(call: PermuteCall) -> Permuted:
        x, ids = source.of(call.x), slots.of(call.ids)
        rows = fw.empty((count, source.width), source.dtype, x)
        offsets, row_of = fw.empty((experts + 1,), "int32", x), fw.empty((tokens, top_k), "int32", x)
        scratch = fw.empty((layout.size,), "uint8", x)
        base, starts = fw.pointer(scratch), fw.pointer(offsets)
        outputs = fw.pointer(row_of), base + slots_at, 0, starts, 0
        steps = [
            *sort.steps((fw.pointer(ids), slots.tag), (0, 0), base + counts_at, *outputs),
            gather.step(fw.pointer(x), source.stride, base + slots_at, starts + 4 * experts, fw.pointer(rows), count),
        ]
        enqueue(gpu, fw.stream(device), steps)
        return Permuted(rows, offsets, row_of)

    return run


def _prepare_swiglu(call: SwigluCall) -> Runner:
    fw, device = call.fw, call.fw.device(call.x)
    source, scale = Rows(fw, call.x), Packed(fw, call.row_scale)
    count, width = call.x.shape[0], source.width // 2
    vector = source.vector(width)
    launch = _row_launches.swiglu(gpu_of(call), source.dtype, count, width, vector, call.activation, call.interleaved)
    load([launch])

    def run(call: SwigluCall) -> Tensor:
        x, row_scale = source.of(call.x), scale.of(call.row_scale)
        out = fw.empty((count, width), source.dtype, x)
        step = launch.step(fw.pointer(x), source.stride, scale.pointer(row_scale), scale.tag, fw.pointer(out), count)
        enqueue(launch.gpu, fw.stream(device), [step])
        return out

    return run


def _prepare_unpermute(call: UnpermuteCall) -> Runner:
    fw, device = call.fw, call.fw.device(call.rows)
    source, places, factors = Rows(fw, call.rows), Packed(fw, call.row_of), Packed(fw, call.weights)
    (tokens, top_k), (count, width) = call.row_of.shape, call.rows.shape
    weighted = call.weights is not None
    launch = _row_launches.unpermute(gpu_of(call), source.dtype, tokens, width, source.vector(width), top_k, weighted)
    load([launch])

    def run(call: UnpermuteCall) -> Tensor:
        rows, row_of, weights = source.of(call.rows), places.of(call.row_of), factors.of(call.weights)
        out = fw.empty((tokens, width), source.dtype, rows)
        step = launch.step(
            *(fw.pointer(rows), source.stride, fw.pointer(row_of), places.tag),
            *(factors.pointer(weights), factors.tag, fw.pointer(out), count, tokens, False),
        )
        enqueue(launch.gpu, fw.stream(device), [step])
        return out

    return run


KERNELS = [
    cuda_kernel("permute", "counting_sort", _prepare_permute, lambda call, gpu: too_many_experts(call.num_experts)),
    cuda_kernel("swiglu", "elementwise", _prepare_swiglu),
    cuda_kernel("unpermute", "gather_sum", _prepare_unpermute),
]
