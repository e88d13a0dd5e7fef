"""`grouped_gemm`."""

from __future__ import annotations

import functools

from moe_hal.backends._gpu import params, rows
from moe_hal.backends._gpu.declare import gpu_kernel
from moe_hal.backends._gpu.gemm import SIMT, GemmEngine, GemmProblem, staged_input
from moe_hal.backends._gpu.operands import (
    MAX_SPAN_BYTES,
    Flat,
    Rows,
    ceil_div,
    lay_out,
    most_gathered_rows,
    overlap,
    side_of,
    vector_width,
)
from moe_hal.backends._gpu.program import load
from moe_hal.backends._gpu.projection import part_readers, projection_of
from moe_hal.backends._gpu.runtime import Gpu, Runtime
from moe_hal.backends._gpu.sort import ScheduleOffsets, schedule_bytes
from moe_hal.backends._gpu.weights import weights_at
from moe_hal.plugin import GroupedGemmCall, Kernel, Runner, Tensor


def _most_rows(call: GroupedGemmCall) -> int:
    """Of 16-bit values, once they are contiguous."""
    return int(MAX_SPAN_BYTES // (2 * call.rows.shape[1]))


def _objection(engine: GemmEngine, gpu: Gpu, call: GroupedGemmCall) -> str | None:
    if engine is not SIMT and call.rows.shape[0] > _most_rows(call):
        return f"the rows take more than {MAX_SPAN_BYTES >> 30} GiB"
    return engine.objection_to(gpu, projection_of(call))


def _token_range(engine: GemmEngine, call: GroupedGemmCall) -> range:
    count = call.rows.shape[0]
    in_reach = overlap(side_of(_most_rows(call), count), side_of(most_gathered_rows(call.fw, call.rows), count))
    return overlap(in_reach, engine.tier_of(projection_of(call), count)[1])


def _prepare(engine: GemmEngine, gpu: Gpu, call: GroupedGemmCall) -> Runner:
    fw, device, projection = call.fw, call.fw.device(call.rows), projection_of(call)
    source = Rows(fw, call.rows, must_align=engine is not SIMT or projection.fp8, gathered=True)
    starts, readers = Flat(fw, call.offsets), part_readers(fw, call.linear)
    experts, outputs, dtype = projection.experts, projection.outputs, projection.dtype

    gemm = engine.plan(GemmProblem(gpu, projection, engine.tier_of(projection, call.rows.shape[0])[0]))
    schedule, staged = ScheduleOffsets(gpu, experts, gemm.tile_rows), staged_input(gemm)
    zero = rows.zero_unused_rows(gpu, dtype, outputs, vector_width(source.item_size, outputs))
    load(gpu, [schedule.function, zero, gemm.function, *([staged.kernel] if staged else [])])
    most_zeroing_rows = ceil_div(2 * gpu.sm_count * rows.THREADS, zero.threads_per_row)  # its grid strides on

    def run(call: GroupedGemmCall) -> Tensor:
        x, offsets, count = source.of(call.rows), starts.of(call.offsets), call.rows.shape[0]
        parts = {name: readers[name](part) for name, part in call.linear.tensors().items()}
        staged_bytes = (count * staged.row_bytes, count * staged.scale_bytes) if staged else (0, 0)
        *places, size = lay_out(8, schedule_bytes(count, experts, gemm.tile_rows), *staged_bytes)
        out, scratch = fw.empty((count, outputs), dtype, x), fw.empty((size,), "uint8", x)
        bounds, jobs, copy, scales = (fw.pointer(scratch) + place for place in places)

        zeroing = params.PERMUTE.pack(bounds=bounds, rows=fw.pointer(out), row_count=count)
        launches = [
            schedule.launch(count, starts.indices(fw.pointer(offsets)), bounds=bounds, schedule=jobs),
            zero.launch(min(count, most_zeroing_rows), zeroing),
        ]
        input, row_bytes = fw.pointer(x), source.stride_bytes
        if staged:
            staging = params.STAGE_INPUT.pack(x=input, x_stride=source.stride, out=copy, scales=scales, row_count=count)
            launches.append(staged.kernel.launch(count, staging))
            input, row_bytes = copy, staged.row_bytes
        weights = weights_at(projection, {name: fw.pointer(part) for name, part in parts.items()})
        argument = params.GEMM.pack(
            linear=weights.linear,
            input=input,
            input_scales=scales,
            schedule=jobs,
            output=fw.pointer(out),
            input_row_bytes=row_bytes,
        )
        launches.append(gemm.launch(count, argument, weights=weights, input=(input, count, row_bytes)))
        gpu.runtime.enqueue(gpu, fw.stream(device), launches)
        return out

    return run


def kernel(runtime: Runtime, engine: GemmEngine) -> Kernel:
    prepare, objection = functools.partial(_prepare, engine), functools.partial(_objection, engine)
    token_range = functools.partial(_token_range, engine)
    return gpu_kernel(runtime, "grouped_gemm", engine.name, prepare, objection, token_range, engine.formats)
