"""What a MoE layer computes. `MoELayer` and the framework modules differ only in how they hold the tensors."""

from __future__ import annotations

import functools
import math
from typing import Any

from moe_hal._base.limits import MAX_ROWS
from moe_hal._base.validate import check_count, check_size
from moe_hal._contract import Call, ExpertWeights, LayerCall, RouterConfig, RouterLogitsCall, Routing, empty_result
from moe_hal._contract.parallel import InStep, takes_capacity
from moe_hal._dispatch.dispatcher import COMPOSITE, choose, forced_backend, runner_for
from moe_hal._dispatch.parts import Run, layer_routing, shared_output, shared_routing
from moe_hal._dispatch.record import record_ids
from moe_hal._dispatch.tracing import Tracer, adapter_for, run_or_record
from moe_hal._frameworks import CPU, INDICES, Framework, Tensor
from moe_hal._frameworks.naming import float_dtype_named
from moe_hal._frameworks.paddle_translators import WeakSelf, described_by
from moe_hal._frameworks.quirks import add
from moe_hal._frameworks.storage import check_all_stored, check_storage
from moe_hal._frameworks.tracing import is_traced, outside_paddle_graph
from moe_hal._layer.described import describe_forward, describe_route
from moe_hal._ops import experts, run_layer
from moe_hal._warmup import default_dtype, token_counts, warmup


def _look_up(fw: Framework, table: Tensor, token_ids: Tensor | None, x: Tensor) -> Tensor:
    """Each token's row of `table`. A check of the ids would wait for the device, so one outside it gets no expert."""
    if token_ids is None:
        raise ValueError("token_ids is None; expected the id of each token, from which this layer chooses experts")
    if adapter_for(token_ids, "token_ids").name != fw.name or fw.dtype(token_ids) not in INDICES:
        raise TypeError(
            f"token_ids is a {type(token_ids).__name__} of {token_ids.dtype}; expected {fw.name}'s int32 or int64"
        )
    if fw.device(token_ids) != fw.device(table):
        raise ValueError(f"token_ids is on {fw.device(token_ids)}; expected {fw.device(table)}, like the layer")
    tokens = math.prod(x.shape[:-1])
    either_is_flat = len(x.shape) == 2 or len(token_ids.shape) == 1
    if not (math.prod(token_ids.shape) == tokens if either_is_flat else tuple(token_ids.shape) == tuple(x.shape[:-1])):
        raise ValueError(f"token_ids has shape {list(token_ids.shape)}; expected {list(x.shape[:-1])}")
    if tokens == 0:
        return fw.zeros((0, table.shape[1]), "int32", table)
    check_all_stored({"token_ids": token_ids, "token_experts": table})
    ids = token_ids.reshape([tokens, 1])
    known = (ids >= 0) & (ids < table.shape[0])
    return fw.where(known, fw.take(table, fw.where(known, ids, 0).reshape([tokens])), -1)


def _rows(fw: Framework, x: Tensor, hidden: int, top_k: int) -> Tensor:
    shape = x.shape
    if not shape or shape[-1] != hidden:
        raise ValueError(f"x has shape {list(shape)}; expected [..., {hidden}]")
    is_flat, is_eager = len(shape) == 2, not isinstance(fw, Tracer)
    tokens = shape[0] if is_flat else math.prod(list(shape)[:-1])  # slicing a framework's own shape is slow
    # Under a tracer, a test of the size would bound the graph's dynamic shapes.
    if is_eager and tokens * top_k > MAX_ROWS:
        check_size("x", "tokens", tokens, 0, MAX_ROWS // top_k)
    if is_flat:
        return x
    if is_eager:
        check_storage(fw, "x", x)
    return fw._reshape(x, [tokens, hidden])


def _flat_ids(fw: Framework, ids: Tensor, slots: list[int]) -> Tensor:
    if adapter_for(ids, "replay_ids").name != fw.name:
        raise TypeError(f"replay_ids is a {type(ids).__name__}; expected a {fw.name} tensor, like x")
    shape = list(ids.shape)
    flat = [math.prod(shape[:-1]), shape[-1]] if len(shape) > 2 else shape
    if flat != slots:
        raise ValueError(f"replay_ids has shape {flat}; expected [{slots[0]}, {slots[1]}]")
    if len(shape) == 2:
        return ids
    check_all_stored({"replay_ids": ids})
    return fw._reshape(ids, flat)


def _project(call: LayerCall, run: Run, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A latent projection in fp32."""
    fw, linear = call.fw, RouterLogitsCall(call.fw, rows, weight, bias, call.batch_invariant)
    # A GPU's own GEMM suits a matrix this wide. On the CPU a framework would widen all of it on each call.
    return run(linear) if call.batch_invariant or fw.device(rows) == CPU else run_or_record(linear, COMPOSITE)


class LayerForward:
    """The methods of a layer, over the attributes that `MoELayer` documents."""

    router_weight: Tensor
    config: RouterConfig
    weights: ExpertWeights | None
    selection_bias: Tensor | None
    logit_bias: Tensor | None
    shared: ExpertWeights | None
    shared_gate: Tensor | None
    weight_at: str
    batch_invariant: bool
    parallel: Any
    backend: str | None
    token_experts: Tensor | None
    to_latent: Tensor | None
    from_latent: Tensor | None
    to_latent_bias: Tensor | None
    from_latent_bias: Tensor | None

    _weak_self = WeakSelf()

    def _parts(self, fw: Framework) -> tuple[Any, ...]:
        """The attributes that a module has to look up among its parameters, in the order of `LayerCall`."""
        return self.router_weight, self.weights, self.selection_bias, self.logit_bias, self.shared, self.shared_gate

    def _call(
        self, fw: Framework, x: Tensor, replay_ids: Tensor | None, token_ids: Tensor | None, returns_ids: bool = False
    ) -> LayerCall:
        """A parallel or latent layer's is no valid call, but its parts are."""
        router, weights, selection_bias, logit_bias, shared, gate = self._parts(fw)
        config, rows = self.config, _rows(fw, x, router.shape[1], self.config.top_k)
        if replay_ids is not None:
            replay_ids = _flat_ids(fw, replay_ids, [rows.shape[0], config.top_k])
        elif (table := self.token_experts) is not None:
            replay_ids = _look_up(fw, table, token_ids, x)
        at, invariant = self.weight_at, self.batch_invariant
        return LayerCall(
            fw,
            rows,
            router,
            config,
            weights,
            selection_bias,
            logit_bias,
            shared,
            gate,
            replay_ids,
            at,
            invariant,
            returns_ids,
        )

    def _run(self, call: Call) -> Any:
        return run_or_record(call, self.backend)

    def route(self, x: Tensor, *, replay_ids: Tensor | None = None, token_ids: Tensor | None = None) -> Routing:
        """The router alone: weights and logical ids [T,K] for the T tokens of `x` [..., H]."""
        return outside_paddle_graph(self._route_alone, x, replay_ids, token_ids)

    @described_by(describe_route)
    def _route_alone(self, x: Tensor, replay_ids: Tensor | None, token_ids: Tensor | None) -> Routing:
        return layer_routing(self._call(adapter_for(x, "x"), x, replay_ids, token_ids), self._run)

    def forward(
        self,
        x: Tensor,
        *,
        replay_ids: Tensor | None = None,
        record: Any = None,
        capacity: int | None = None,
        token_ids: Tensor | None = None,
    ) -> Tensor:
        """The router, the experts and the shared expert, from `x` [..., H] to the same shape and dtype.

        Args:
            replay_ids: [T,K] or [..., K] experts to use instead of choosing.
            record: Receives the logical ids: an integer tensor [T,K], or a function of them.
            capacity: For `ExpertParallel`: the size of its fixed exchange, which needs no host sync.
            token_ids: [T] or [...] ids in the vocabulary. A layer with `token_experts` needs them, and others
                ignore them.
        """
        return outside_paddle_graph(self._forward, x, replay_ids, record, capacity, token_ids)

    @described_by(describe_forward)
    def _forward(
        self, x: Tensor, replay_ids: Tensor | None, record: Any, capacity: int | None, token_ids: Tensor | None
    ) -> Tensor:
        parallel, to_latent = self.parallel, self.to_latent
        is_whole = parallel is None and to_latent is None
        is_in_step = parallel is not None and isinstance(parallel, InStep)
        try:
            fw = adapter_for(x, "x")
            if capacity is not None and not takes_capacity(parallel):
                raise ValueError(f"capacity is {capacity!r}, but the layer is not expert-parallel; expected None")
            call = self._call(fw, x, replay_ids, token_ids, record is not None)
            inputs = rows = call.x
            if not is_whole:
                routing = layer_routing(call, self._run)
                if record is not None:
                    record_ids(fw, record, routing.ids, call.router_weight.shape[0], call.replay_ids is not None)
                if to_latent is not None:
                    inputs = fw.cast(_project(call, self._run, rows, to_latent, self.to_latent_bias), fw.dtype(rows))
        except Exception as problem:
            if is_in_step:
                parallel._refuse(problem, x, capacity)
            # A caller with `record` may ignore the result, and a compiler would then drop the error with it.
            if record is None and is_traced(x) and isinstance(fw, Tracer):
                return fw.refused(problem, x)
            raise
        y = run_layer(call, record, self.backend) if is_whole else self._experts_apart(call, inputs, routing, capacity)
        return y if rows is x else fw._reshape(y, x.shape)

    def _experts_apart(self, call: LayerCall, inputs: Tensor, routing: Routing, capacity: int | None) -> Tensor:
        """For a parallel or latent layer, whose routed experts take `inputs`."""
        fw, parallel = call.fw, self.parallel
        options: dict[str, Any] = {"batch_invariant": call.batch_invariant, "backend": self.backend}
        run = experts if parallel is None else parallel.experts
        if isinstance(parallel, InStep):
            run = functools.partial(parallel._serve, call.router_weight)
        if capacity is not None:
            options["capacity"] = capacity
        y = run(inputs, routing, call.weights, weight_at=call.weight_at, **options)
        shared = shared_output(call, self._run) if call.shared is not None and call.x.shape[0] else None
        if self.from_latent is None:
            return y if shared is None else add(fw, y, shared)
        # Rounded once, because a compiler would drop a rounding between the two.
        y = _project(call, self._run, y, self.from_latent, self.from_latent_bias)
        return fw.cast(y if shared is None else y + fw.cast(shared, "float32"), fw.dtype(call.x))

    def warmup(self, max_tokens: int = 8192, dtype: Any = None) -> None:
        """Compile every kernel that batches of up to `max_tokens` need, so that no request waits for one.

        `dtype` is that of `x`. It defaults to the experts' own, or to bf16 if all of them are quantised.
        """
        fw, like, weights = adapter_for(self.router_weight, "router_weight"), self.router_weight, self.weights
        held = sorted(filter(None, (weights, self.shared)), key=lambda w: w.quantization is not None)
        dtype = float_dtype_named(dtype) if dtype is not None else default_dtype(held[0]) if held else fw.dtype(like)
        check_count("max_tokens", max_tokens, MAX_ROWS // self.config.top_k)
        forced, is_whole = forced_backend(self.backend), self.parallel is None and self.to_latent is None

        def prepare(call: Call) -> Any:
            runner_for(call, forced)
            return empty_result(call)

        needs_experts = not is_whole
        for tokens in token_counts(max_tokens):
            x = fw.zeros((tokens, like.shape[1]), dtype, like)
            call = self._call(fw, x, None, fw.zeros((tokens,), "int64", like))
            # A composite prepares its parts only when it runs, and in tiles a large batch would be slow.
            run = prepare if self.batch_invariant and tokens > 1 else self._run
            layer_routing(call, run)
            if is_whole:
                for either in (call, call._replace(returns_ids=True)):
                    prepare(either)
                    needs_experts |= choose(either, forced).explanation.backend == COMPOSITE
            if needs_experts and call.shared is not None:
                shared_routing(call, run)
            if self.to_latent is not None:
                latent = fw.cast(_project(call, run, x, self.to_latent, self.to_latent_bias), dtype)
                _project(call, run, latent, self.from_latent, self.from_latent_bias)
        options: dict[str, Any] = {"dtype": dtype, "max_tokens": max_tokens, "backend": self.backend}
        if needs_experts and weights is not None:
            warmup(
                weights, self.config.top_k, weight_at=self.weight_at, batch_invariant=self.batch_invariant, **options
            )
        if needs_experts and self.shared is not None:
            warmup(self.shared, 1, batch_invariant=self.batch_invariant, **options)
        fw.synchronize(fw.device(like))

    def _summary(self) -> str:
        shared = "" if self.shared is None else f", shared I={self.shared.intermediate_size}"
        chosen = "" if self.token_experts is None else " by token id"
        latent = "" if self.to_latent is None else f" projected from H={self.router_weight.shape[1]}"
        return f"top {self.config.top_k} of {self.router_weight.shape[0]}{chosen}, {self.weights}{latent}{shared}"
