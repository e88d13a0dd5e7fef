"""`masked_experts`: the rows come grouped, so a schedule and the two GEMMs are all of it."""

from __future__ import annotations

import functools
import operator

from moe_hal.backends._gpu import params
from moe_hal.backends._gpu.declare import gpu_kernel
from moe_hal.backends._gpu.gemm import GemmEngine, GemmProblem, operand_bytes, staged_input
from moe_hal.backends._gpu.operands import MAX_SPAN_BYTES, Flat, can_write, lay_out
from moe_hal.backends._gpu.program import load
from moe_hal.backends._gpu.projection import projections_of
from moe_hal.backends._gpu.runtime import Gpu, Launch, Runtime
from moe_hal.backends._gpu.sort import ScheduleCounts, schedule_bytes
from moe_hal.backends._gpu.weights import WeightsReader, objection_to_fp8_rows
from moe_hal.plugin import Kernel, MaskedExpertsCall, Runner, Tensor

# The host never sees the counts. A tile for half the capacity loses little on a full buffer, and a job costs only
# what its rows need however wide its tile is.
_LIKELY_SHARE = 2
_STAGING_THREADS_PER_SM = 4096  # twice what is resident. Each walks down its expert's live rows


def _objection(engine: GemmEngine, gpu: Gpu, call: MaskedExpertsCall) -> str | None:
    (experts, capacity, hidden), (up, down) = call.x.shape, projections_of(call)
    if 2 * experts * capacity * max(hidden, down.inputs) > MAX_SPAN_BYTES:
        return f"the rows take more than {MAX_SPAN_BYTES >> 30} GiB"
    return objection_to_fp8_rows(call, up) or engine.objection_to(gpu, up, down)


def _prepare(engine: GemmEngine, gpu: Gpu, call: MaskedExpertsCall) -> Runner:
    fw, device, (up, down) = call.fw, call.fw.device(call.x), projections_of(call)
    experts, capacity, hidden = shape = tuple(map(int, call.x.shape))
    rows, x_is_fp8 = experts * capacity, call.x_scale is not None
    tier = engine.tier_of(up, max(rows // _LIKELY_SHARE, 1))[0]
    first = engine.plan(GemmProblem(gpu, up, tier, slots_per_input=0))
    second = engine.plan(GemmProblem(gpu, down, tier, slots_per_input=0, follows=first))
    schedule = ScheduleCounts(gpu, experts, capacity, first.tile_rows)
    staged = None if x_is_fp8 else staged_input(first, masked=True)
    load(gpu, [schedule.function, first.function, second.function, *([staged.kernel] if staged else [])])

    (x_row_bytes, x_scale_bytes), (h_row_bytes, h_scale_bytes) = operand_bytes(up), operand_bytes(down)
    quantizes = staged is not None and not first.reorders  # a reordered x borrows the result, as in `experts`
    *places, size = lay_out(
        schedule_bytes(rows, experts, first.tile_rows),
        *(rows * row_bytes for row_bytes in (h_row_bytes, h_scale_bytes)),
        *(rows * row_bytes * quantizes for row_bytes in (x_row_bytes, x_scale_bytes)),
    )
    counts, weights = Flat(fw, call.counts), WeightsReader(fw, (up, down), weights=call.weights)
    readers = {"x": Flat(fw, call.x, must_align=True).of, "counts": counts.of, **weights.readers}
    readers |= {"x_scale": Flat(fw, call.x_scale).of} if x_is_fp8 else {}

    @functools.lru_cache(maxsize=1024)
    def launches_at(out: int, scratch: int, x: int, counts_at: int, *rest: int) -> list[Launch]:
        jobs, h, h_scales, x_copy, x_scales = (scratch + place for place in places)
        (up_weights, down_weights), live = weights.at(*rest[: len(weights.readers)]), counts.indices(counts_at)
        launches = [schedule.launch(live, schedule=jobs)]
        if staged:
            x_copy = x_copy if quantizes else out
            at_once = max(gpu.sm_count * _STAGING_THREADS_PER_SM // (experts * staged.kernel.threads_per_row), 1)
            at_once = min(at_once, capacity)
            staging = params.STAGE_INPUT.pack(
                x=x,
                x_stride=hidden,
                out=x_copy,
                scales=x_scales,
                row_count=experts * at_once,
                counts=live,
                capacity=capacity,
                rows_at_once=at_once,
            )
            launches.append(staged.kernel.launch(experts * at_once, staging))
            x = x_copy
        for gemm, own, input, scales, row_bytes, output in (
            (first, up_weights, x, rest[-1] if x_is_fp8 else x_scales, x_row_bytes, h),
            (second, down_weights, h, h_scales, h_row_bytes, out),
        ):
            argument = params.GEMM.pack(
                linear=own.linear,
                input=input,
                input_scales=scales,
                schedule=jobs,
                output=output,
                output_scales=h_scales,
                input_row_bytes=row_bytes,
            )
            launches.append(gemm.launch(rows, argument, weights=own, input=(input, rows, row_bytes)))
        return launches

    tensors_of, writes_out = operator.attrgetter(*readers), can_write(fw, call.out)
    new_out, new_scratch = fw.allocator(shape, up.dtype, call.x), fw.allocator((size,), "uint8", call.x)

    def run(call: MaskedExpertsCall) -> Tensor:
        tensors = [of(tensor) for of, tensor in zip(readers.values(), tensors_of(call), strict=True)]
        out, scratch = call.out if writes_out else new_out(call.x), new_scratch(call.x)
        gpu.runtime.enqueue(gpu, fw.stream(device), launches_at(*map(fw.pointer, (out, scratch, *tensors))))
        return out

    return run


def kernel(runtime: Runtime, engine: GemmEngine) -> Kernel:
    prepare, objection = functools.partial(_prepare, engine), functools.partial(_objection, engine)
    return gpu_kernel(runtime, "masked_experts", engine.name, prepare, objection, None, engine.formats, ("fp8_x",))
