"""`permute`, `swiglu` and `unpermute`."""

from __future__ import annotations

from moe_hal.backends._gpu import params, rows
from moe_hal.backends._gpu.declare import gpu_kernel
from moe_hal.backends._gpu.operands import Flat, Rows, lay_out
from moe_hal.backends._gpu.program import load
from moe_hal.backends._gpu.runtime import Gpu, Runtime
from moe_hal.backends._gpu.sort import Sort, too_many_experts
from moe_hal.plugin import Kernel, PermuteCall, Permuted, Runner, SwigluCall, Tensor, UnpermuteCall


def _prepare_permute(gpu: Gpu, call: PermuteCall) -> Runner:
    fw, device, experts, top_k = call.fw, call.fw.device(call.x), call.num_experts, call.ids.shape[1]
    source, slots = Rows(fw, call.x), Flat(fw, call.ids)
    sort = Sort(gpu, experts, call.alignment)
    gather = rows.gather_rows(gpu, source.dtype, source.width, source.vector(source.width), top_k)
    load(gpu, [*sort.functions, gather])

    def run(call: PermuteCall) -> Permuted:
        x, ids, tokens, count = source.of(call.x), slots.of(call.ids), call.x.shape[0], call.num_rows
        result = Permuted(
            fw.empty((count, source.width), source.dtype, x),
            fw.empty((experts + 1,), "int32", x),
            fw.empty((tokens, top_k), "int32", x),
        )
        counts_at, slots_at, size = lay_out(sort.counts_bytes(tokens * top_k), 4 * count)
        scratch = fw.empty((size,), "uint8", x)
        base, offsets = fw.pointer(scratch), fw.pointer(result.offsets)
        sorting = sort.launches(
            tokens * top_k,
            slots.indices(fw.pointer(ids)),
            block_counts=base + counts_at,
            slot_of_row=base + slots_at,
            row_of=fw.pointer(result.row_of),
            offsets=offsets,
        )
        argument = params.PERMUTE.pack(
            x=fw.pointer(x),
            x_stride=source.stride,
            slot_of_row=base + slots_at,
            bounds=offsets + 4 * experts,
            rows=fw.pointer(result.rows),
            row_count=count,
        )
        gpu.runtime.enqueue(gpu, fw.stream(device), [*sorting, gather.launch(count, argument)])
        return result

    return run


def _prepare_swiglu(gpu: Gpu, call: SwigluCall) -> Runner:
    fw, device = call.fw, call.fw.device(call.x)
    source, scale = Rows(fw, call.x), Flat(fw, call.row_scale)
    width = source.width // 2 if call.activation.gated else source.width
    kernel = rows.swiglu(gpu, source.dtype, width, source.vector(width), call.activation, call.interleaved)
    load(gpu, [kernel])

    def run(call: SwigluCall) -> Tensor:
        x, row_scale, count = source.of(call.x), scale.of(call.row_scale), call.x.shape[0]
        out = fw.empty((count, width), source.dtype, x)
        argument = params.SWIGLU.pack(
            x=fw.pointer(x),
            x_stride=source.stride,
            row_scale=scale.floats(scale.pointer(row_scale)),
            out=fw.pointer(out),
            row_count=count,
        )
        gpu.runtime.enqueue(gpu, fw.stream(device), [kernel.launch(count, argument)])
        return out

    return run


def _prepare_unpermute(gpu: Gpu, call: UnpermuteCall) -> Runner:
    fw, device = call.fw, call.fw.device(call.rows)
    source, places, factors = Rows(fw, call.rows), Flat(fw, call.row_of), Flat(fw, call.weights)
    width, top_k = source.width, call.row_of.shape[1]
    kernel = rows.unpermute(gpu, source.dtype, width, source.vector(width), top_k, call.weights is not None)
    load(gpu, [kernel])

    def run(call: UnpermuteCall) -> Tensor:
        inputs, row_of, weights = source.of(call.rows), places.of(call.row_of), factors.of(call.weights)
        tokens = row_of.shape[0]
        out = fw.empty((tokens, width), source.dtype, inputs)
        argument = params.UNPERMUTE.pack(
            rows=fw.pointer(inputs),
            row_stride=source.stride,
            indices=places.indices(fw.pointer(row_of)),
            weights=factors.floats(factors.pointer(weights)),
            out=fw.pointer(out),
            index_limit=inputs.shape[0],
            tokens=tokens,
        )
        gpu.runtime.enqueue(gpu, fw.stream(device), [kernel.launch(tokens, argument)])
        return out

    return run


def kernels(runtime: Runtime) -> list[Kernel]:
    return [
        gpu_kernel(runtime, "permute", "counting_sort", _prepare_permute, lambda _, c: too_many_experts(c.num_experts)),
        gpu_kernel(runtime, "swiglu", "elementwise", _prepare_swiglu),
        gpu_kernel(runtime, "unpermute", "gather_sum", _prepare_unpermute),
    ]
