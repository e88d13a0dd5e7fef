"""`grouped_gemm`."""

from __future__ import annotations

import functools

from moe_hal.backends.cuda import _row_launches
from moe_hal.backends.cuda._driver import Gpu, enqueue
from moe_hal.backends.cuda._gemm import ENGINES, Gemm, engine_objection
from moe_hal.backends.cuda._operands import MAX_SPAN_BYTES, Packed, Rows, Scratch, cuda_kernel, gpu_of, vector_width
from moe_hal.backends.cuda._program import load
from moe_hal.backends.cuda._projection import projection_of
from moe_hal.backends.cuda._sort import ScheduleOffsets, schedule_bytes
from moe_hal.plugin import GroupedGemmCall, Runner, Tensor


def _objection(engine: str, call: GroupedGemmCall, gpu: Gpu) -> str | None:
    if engine != "simt" and 2 * call.rows.shape[0] * call.rows.shape[1] > MAX_SPAN_BYTES:
        return f"the rows take more than {MAX_SPAN_BYTES >> 30} GiB"
    return engine_objection(engine, gpu, projection_of(call))


def _prepare(engine: str, call: GroupedGemmCall) -> Runner:
    fw, gpu, device, projection = call.fw, gpu_of(call), call.fw.device(call.rows), projection_of(call)
    source, starts = Rows(fw, call.rows, must_align=engine != "simt"), Packed(fw, call.offsets)
    biases, scales = Packed(fw, call.bias), Packed(fw, call.scale)
    count, (experts, outputs, inputs), dtype = call.rows.shape[0], projection.sizes, projection.dtype

    gemm = Gemm(gpu, engine, projection, count, inputs if projection.fp8 else source.stride_bytes)
    schedule = ScheduleOffsets(gpu, experts, count, gemm.tile_rows)
    zero = _row_launches.zero_unused_rows(gpu, dtype, count, outputs, vector_width(source.item_size, outputs))
    quantize = _row_launches.quantize(gpu, dtype, count, inputs, call.power_of_two_scales)
    load([schedule.launch, zero, gemm.launch, *([quantize] if projection.fp8 else [])])

    layout = Scratch()
    bounds_at, schedule_at = layout.take(8), layout.take(schedule_bytes(count, experts, gemm.tile_rows))
    fp8_at = layout.take(count * inputs * projection.fp8)
    fp8_scales_at = layout.take(_row_launches.fp8_scale_bytes(count, inputs) * projection.fp8)

    def run(call: GroupedGemmCall) -> Tensor:
        rows, offsets = source.of(call.rows), starts.of(call.offsets)
        bias, scale = biases.of(call.bias), scales.of(call.scale)
        out, scratch = fw.empty((count, outputs), dtype, rows), fw.empty((layout.size,), "uint8", rows)
        base, operand = fw.pointer(scratch), fw.pointer(rows)
        steps = [
            schedule.step(fw.pointer(offsets), starts.tag, base + bounds_at, base + schedule_at),
            zero.step(0, 0, 0, base + bounds_at, fw.pointer(out), count),
        ]
        if projection.fp8:
            steps.append(quantize.step(operand, source.stride, 0, 0, base + fp8_at, base + fp8_scales_at, count))
            operand = base + fp8_at
        weights = fw.pointer(call.weights), scales.pointer(scale), biases.pointer(bias), biases.tag
        steps.append(gemm.step(weights, operand, base + fp8_scales_at, 0, 0, base + schedule_at, fw.pointer(out), 0))
        enqueue(gpu, fw.stream(device), steps)
        return out

    return run


KERNELS = [
    cuda_kernel("grouped_gemm", engine, functools.partial(_prepare, engine), functools.partial(_objection, engine))
    for engine in ENGINES
]
