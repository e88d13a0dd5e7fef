"""`layer`: the router and the experts as stages of one plan, with one scratch allocation."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from moe_hal.backends._gpu import params, route
from moe_hal.backends._gpu.declare import gpu_kernel
from moe_hal.backends._gpu.operands import (
    Flat,
    can_write,
    ceil_div,
    lay_out,
    most_gathered_rows,
    overlap,
    side_of,
    unchanged,
)
from moe_hal.backends._gpu.pipeline import Batch, ExpertsEngine, Operands, Problem, even_chunks, remembered
from moe_hal.backends._gpu.program import Function, load
from moe_hal.backends._gpu.projection import Projection, projections_of
from moe_hal.backends._gpu.runtime import Geometry, Gpu, Launch, Runtime
from moe_hal.backends._gpu.weights import WeightsReader
from moe_hal.backends.cuda import _router
from moe_hal.plugin import ITEM_SIZE, Kernel, LayerCall, Runner, Tensor

# Memory is idle while a small batch is routed, so this much of the shared expert starts for L2.
_PREFETCH_BYTES, _PREFETCH_UP_TO_TOKENS = 8 << 20, 256
_FP32 = params.FLOAT_DTYPES["float32"]


class _Stage(NamedTuple):
    """Experts that run in the same launches. `holders` names their weights in the call."""

    up: Projection
    down: Projection
    batch: Batch
    holders: tuple[str, ...]


def _stages(call: LayerCall) -> list[_Stage]:
    """The last has the routed experts. A shared expert that their kernels cannot take has one of its own."""
    up, down = projections_of(call.experts_call(None, None))
    batch = Batch(call.x.shape[0], call.config.top_k, call.batch_invariant)
    routed = _Stage(up, down, batch, ("weights",))
    if call.shared is None:
        return [routed]
    shared_up, shared_down = projections_of(call.shared_call(None, None))
    weighs_alike = call.shared_gate is None or call.weight_at == "output"
    if not (weighs_alike and up.can_share_with(shared_up) and down.can_share_with(shared_down)):
        return [_Stage(shared_up, shared_down, batch._replace(top_k=1), ("shared",)), routed]
    up, down = replace(up, shared=shared_up), replace(down, shared=shared_down)
    return [_Stage(up, down, batch._replace(top_k=batch.top_k + up.pieces), ("weights", "shared"))]


def _objection(engine: ExpertsEngine, gpu: Gpu, call: LayerCall) -> str | None:
    if not call.config.fused:
        return "config.fused is False"
    reasons = [
        route.beyond_limits(call.config, call.router_weight.shape[0]),
        _router.objection(gpu, call.logits_call()),
        *(engine.objection(gpu, up, down, batch) for up, down, batch, _ in _stages(call)),
    ]
    return next(filter(None, reasons), None)


def _token_range(engine: ExpertsEngine, call: LayerCall) -> range:
    tokens = call.x.shape[0]
    return overlap(
        side_of(most_gathered_rows(call.fw, call.x), tokens),
        side_of(route.WARPS, tokens),
        _router.token_range(call.logits_call()),
        *(engine.token_range(stage.up, stage.batch) for stage in _stages(call)),
    )


class _Scratch(NamedTuple):
    """Offsets. The router's parts, and then each stage's own scratch in its turn, start at 0."""

    flags: int
    slot_ids: int
    slot_weights: int
    shared_ids: int
    shared_weights: int
    shared_rows: int
    size: int


class _Plan:
    """`readers` has each tensor that the kernels read, by its path in a call."""

    def __init__(self, engine: ExpertsEngine, gpu: Gpu, call: LayerCall) -> None:
        fw, stages, tokens = call.fw, _stages(call), call.x.shape[0]
        self.config, self.gemm = call.config, _router.RouterGemm(gpu, call.logits_call(), gathered=True)
        self.slots, self.shared_apart = stages[-1].batch.top_k, len(stages) > 1
        self.routes_in_gemm = tokens <= route.WARPS
        self.row_bytes = self.gemm.x.width * self.gemm.x.item_size
        self.replay, self.pipelines, self.weights = Flat(fw, call.replay_ids), [], []
        for index, (up, down, batch, holders) in enumerate(stages):
            options = {"has_addend": index > 0, "sorts_in_one_launch": True}
            self.pipelines.append(
                engine.plan(Problem(gpu, up, down, tokens, batch.top_k, self.gemm.x.stride, **options))
            )
            self.weights.append(WeightsReader(fw, (up, down), **{name: getattr(call, name) for name in holders}))
        self.multiply, self.route = self._router_functions(gpu, call, stages[-1].up.pieces)
        load(gpu, [self.multiply, self.route, *(function for one in self.pipelines for function in one.functions)])

        own: dict[str, Callable[[Tensor], Tensor]] = {
            "x": self.gemm.x.of,
            "router_weight": self.gemm.weight.of,
            "logit_bias": self.gemm.bias.of,
            "selection_bias": Flat(fw, call.selection_bias, must_align=True).of,
            "shared_gate": Flat(fw, call.shared_gate, must_align=True).of,
            "replay_ids": self.replay.of,
        }
        self.readers = {name: of for name, of in own.items() if getattr(call, name) is not None}
        self.readers |= {path: of for weights in self.weights for path, of in weights.readers.items()}
        self.prefetchable = _prefetchable_bytes(call)
        self.scratch = functools.lru_cache(maxsize=8)(self._lay_out)
        self.chunks = functools.lru_cache(maxsize=1024)(functools.partial(even_chunks, lambda n: self.scratch(n).size))

    def _router_functions(self, gpu: Gpu, call: LayerCall, pieces: int) -> tuple[Function, Function]:
        bias_dtype, gate_dtype = (t if t is None else call.fw.dtype(t) for t in (call.selection_bias, call.shared_gate))
        options = {"replays": call.replay_ids is not None, "scored": False, "aligned": True}
        constants = {
            **self.gemm.constants,
            **route.constants(call.config, self.gemm.experts, "float32", bias_dtype, **options),
            "ROUTES": self.routes_in_gemm,
            "PIECES": pieces,
            "SHARED_APART": self.shared_apart,
            "HAS_GATE": gate_dtype is not None,
            "Gate": gate_dtype or "float32",
        }
        return (
            Function(gpu, "layer_router.cu:multiply", params.LAYER_ROUTER, constants, self.gemm.geometry),
            Function(gpu, "layer_router.cu:route", params.LAYER_ROUTER, constants, Geometry(32 * route.WARPS)),
        )

    def _lay_out(self, tokens: int) -> _Scratch:
        in_turn = max(self.gemm.parts_bytes(tokens), *(one.scratch_bytes(tokens) for one in self.pipelines))
        flags = self.gemm.blocks(tokens) * self.routes_in_gemm
        slots, apart = tokens * self.slots, tokens * self.shared_apart
        _, *offsets = lay_out(in_turn, 8 * flags, 4 * slots, 4 * slots, 4 * apart, 4 * apart, apart * self.row_bytes)
        return _Scratch(*offsets)

    def launches_at(self, tokens: int, out: int, ids: int, scratch: int, *addresses: int) -> list[Launch]:
        launches, size, at = [], self.chunks(tokens)[0], dict(zip(self.readers, addresses, strict=True))
        weights = [reader.at(*map(at.get, reader.readers)) for reader in self.weights]
        for first in range(0, tokens, size):
            count, x = min(size, tokens - first), at["x"] + first * self.gemm.x.stride_bytes
            places = _Scratch(*(scratch + offset for offset in self.scratch(count)))
            launches += self._routing(count, first * self.config.top_k, x, at, ids, scratch, places)
            shared = places.shared_ids, places.shared_weights, places.shared_rows, 0
            routed = places.slot_ids, places.slot_weights, out + first * self.row_bytes, places.shared_rows
            ends = [shared, routed] if self.shared_apart else [routed]
            for pipeline, own, (chosen, factors, result, addend) in zip(self.pipelines, weights, ends, strict=True):
                slot_ids = params.INDICES.pack(data=chosen, item_size=4)
                slot_weights = params.FLOATS.pack(data=factors, dtype=_FP32)
                operands = Operands(x, 0, slot_ids, b"", slot_weights, own[0], own[1], result, scratch, addend)
                launches += pipeline.launches(count, operands)
        return launches

    def _routing(
        self, tokens: int, first_slot: int, x: int, at: dict[str, int], ids: int, parts: int, places: _Scratch
    ) -> list[Launch]:
        blocks, replay = self.gemm.blocks(tokens), at.get("replay_ids")
        argument = params.LAYER_ROUTER.pack(
            gemm=self.gemm.argument(tokens, x=x, weight=at["router_weight"], bias=at.get("logit_bias", 0), parts=parts),
            route=params.ROUTE.pack(
                bias=at.get("selection_bias", 0),
                replay_ids=self.replay.indices(replay + first_slot * self.replay.item_size) if replay else b"",
                ids=ids and ids + 4 * first_slot,
                divisor=route.divisor_of(self.config),
                eps=self.config.eps,
                scale=self.config.scale,
            ),
            shared_gate=at.get("shared_gate", 0),
            slot_ids=places.slot_ids,
            slot_weights=places.slot_weights,
            shared_ids=places.shared_ids,
            shared_weights=places.shared_weights,
            flags=places.flags,
            prefetch=at.get("shared.gate_up", 0),
            prefetch_bytes=self.prefetchable // blocks // 128 * 128 if tokens <= _PREFETCH_UP_TO_TOKENS else 0,
        )
        multiply = self.multiply.handle, blocks, argument
        if self.routes_in_gemm:
            return [multiply]
        return [multiply, (self.route.handle, ceil_div(tokens, route.WARPS), argument)]


def _prefetchable_bytes(call: LayerCall) -> int:
    fw, first = call.fw, None if call.shared is None else call.shared.gate_up
    if first is None or not fw.is_contiguous(first) or fw.pointer(first) % 16:
        return 0
    return int(min(math.prod(first.shape) * ITEM_SIZE[fw.dtype(first)], _PREFETCH_BYTES))


def _prepare(engine: ExpertsEngine, gpu: Gpu, call: LayerCall) -> Runner:
    fw, device, plan = call.fw, call.fw.device(call.x), _Plan(engine, gpu, call)
    readers, launches_at, chunks = plan.readers, plan.launches_at, plan.chunks
    tensors_of, copies = operator.attrgetter(*readers), any(of is not unchanged for of in readers.values())
    writes_out, returns_ids = can_write(fw, call.out), call.returns_ids
    new_out, new_ids, new_scratch = (
        fw.row_allocator(columns, dtype, call.x)
        for columns, dtype in ((plan.gemm.x.width, plan.gemm.x.dtype), (call.config.top_k, "int32"), (None, "uint8"))
    )
    pointer, stream, enqueue = fw.pointer, fw.stream, gpu.runtime.enqueue

    def run(call: LayerCall) -> tuple[Tensor, Tensor | None]:
        tensors, x = tensors_of(call), call.x
        if copies:
            tensors = tuple(of(tensor) for of, tensor in zip(readers.values(), tensors, strict=True))
        tokens = x.shape[0]
        out, scratch = call.out if writes_out else new_out(tokens, x), new_scratch(chunks(tokens)[1], x)
        ids = new_ids(tokens, x) if returns_ids else None
        results = pointer(out), pointer(ids) if returns_ids else 0, pointer(scratch)
        enqueue(gpu, stream(device), remembered(launches_at, tokens, *results, *map(pointer, tensors)))
        return out, ids

    return run


def kernel(runtime: Runtime, engine: ExpertsEngine) -> Kernel:
    prepare, objection = functools.partial(_prepare, engine), functools.partial(_objection, engine)
    token_range = functools.partial(_token_range, engine)
    return gpu_kernel(runtime, "layer", engine.name, prepare, objection, token_range, engine.formats)
