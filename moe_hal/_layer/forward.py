"""What a MoE layer computes. `MoELayer` and the framework modules differ only in how they hold the tensors."""

from __future__ import annotations

import functools
import math
from typing import Any

from moe_hal._base.limits import MAX_ROWS
from moe_hal._base.validate import check_size
from moe_hal._contract import ExpertWeights, RouterConfig, Routing, logits_of
from moe_hal._contract.logits import router_operand
from moe_hal._contract.parallel import InStep, takes_capacity
from moe_hal._dispatch.tracing import Tracer, adapter_for
from moe_hal._frameworks import CPU, INDICES, Framework, Tensor
from moe_hal._frameworks.naming import float_dtype_named
from moe_hal._frameworks.quirks import add, reshaped
from moe_hal._frameworks.storage import check_all_stored
from moe_hal._frameworks.tracing import is_traced, outside_paddle_graph
from moe_hal._kit.tiles import in_equal_tiles
from moe_hal._ops import experts, grouped_gemm, route
from moe_hal._warmup import token_counts, warmup

# Routing over a single expert gives the sigmoid gate and the shared expert's id in one kernel.
_SHARED_GATE = RouterConfig(1, "sigmoid")
_LARGEST_ID = {"int8": 127, "uint8": 255, "int16": 32767} | dict.fromkeys(INDICES, 2**31 - 1)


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


def _record_ids(fw: Framework, record: Any, ids: Tensor, num_experts: int, may_skip: bool) -> None:
    if not issubclass(type(record), fw.tensor_type):
        if not callable(record):
            raise TypeError(f"record is a {type(record).__name__}; expected a {fw.name} tensor or a function")
        record(ids)
        return
    if tuple(record.shape) != tuple(ids.shape):
        raise ValueError(f"record has shape {list(record.shape)}; expected [T, K], {list(ids.shape)}")
    if _LARGEST_ID.get(fw.dtype(record), -1) < num_experts - 1:
        raise TypeError(f"record has dtype {fw.dtype(record)}; expected an integer type that holds {num_experts - 1}")
    check_all_stored({"record": record})
    if ids.shape[0] == 0:
        return
    if may_skip and fw.dtype(record) not in INDICES:  # a cast could turn a skipped id into an expert's
        ids = fw.where((ids >= 0) & (ids < num_experts), ids, -1)
        if (fw.dtype(record), num_experts) == ("uint8", 256) and _may_be_negative(fw, ids):
            raise TypeError(
                "record has dtype uint8, in which 256 experts leave no value for a slot that the given ids skip; "
                "expected a wider type, or a RoutingRecord"
            )
    fw.copy_into(record, fw.cast(ids, fw.dtype(record)))


def _may_be_negative(fw: Framework, ids: Tensor) -> bool:
    """Only the host's own values can be read without a wait."""
    return isinstance(fw, Tracer) or fw.device(ids) != CPU or bool((fw.to_numpy(ids) < 0).any())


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

    def _rows(self, fw: Framework, x: Tensor) -> Tensor:
        shape, hidden = x.shape, self.router_weight.shape[1]
        if not shape or shape[-1] != hidden:
            raise ValueError(f"x has shape {list(shape)}; expected [..., {hidden}]")
        tokens = shape[0] if len(shape) == 2 else math.prod(shape[:-1])
        # Under a tracer, a test of the size would bound the graph's dynamic shapes.
        if not isinstance(fw, Tracer) and tokens * self.config.top_k > MAX_ROWS:
            check_size("x", "tokens", tokens, 0, MAX_ROWS // self.config.top_k)
        if len(shape) == 2:
            return x
        check_all_stored({"x": x})
        return reshaped(fw, x, [tokens, hidden])

    def _logits(self, fw: Framework, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return fw.logits(rows, weight, bias) if isinstance(fw, Tracer) else logits_of(fw, rows, weight, bias)

    def _scored(
        self,
        fw: Framework,
        rows: Tensor,
        weight: Tensor,
        logit_bias: Tensor | None,
        config: RouterConfig,
        bias: Tensor | None = None,
        replay_ids: Tensor | None = None,
    ) -> Routing:
        """A linear layer and then `route`."""

        def choose(rows: Tensor, replay_ids: Tensor | None) -> Routing:
            logits = self._logits(fw, rows, weight, logit_bias)
            return route(logits, config, bias=bias, replay_ids=replay_ids, backend=self.backend)

        if not (self.batch_invariant and rows.shape[0]):
            return choose(rows, replay_ids)
        check_all_stored({"x": rows, "the layer's weight": weight, "replay_ids": replay_ids})
        weight = router_operand(fw, rows, weight)
        return Routing(*in_equal_tiles(choose, rows, replay_ids))

    def _route_shared(self, fw: Framework, rows: Tensor) -> Routing:
        if self.shared_gate is not None:
            return self._scored(fw, rows, self.shared_gate, None, _SHARED_GATE)
        shape = (rows.shape[0], 1)
        return Routing(fw.full(shape, 1.0, "float32", rows), fw.zeros(shape, "int32", rows))

    def _route(self, fw: Framework, rows: Tensor, replay_ids: Tensor | None) -> Routing:
        if replay_ids is not None:
            if adapter_for(replay_ids, "replay_ids").name != fw.name:
                raise TypeError(f"replay_ids is a {type(replay_ids).__name__}; expected a {fw.name} tensor, like x")
            shape = list(replay_ids.shape)
            flat = [math.prod(shape[:-1]), shape[-1]] if len(shape) > 2 else shape
            if flat != [rows.shape[0], self.config.top_k]:
                raise ValueError(f"replay_ids has shape {flat}; expected [{rows.shape[0]}, {self.config.top_k}]")
            if len(shape) > 2:
                check_all_stored({"replay_ids": replay_ids})
                replay_ids = reshaped(fw, replay_ids, flat)
        return self._scored(fw, rows, self.router_weight, self.logit_bias, self.config, self.selection_bias, replay_ids)

    def _given_ids(
        self, fw: Framework, x: Tensor, replay_ids: Tensor | None, token_ids: Tensor | None
    ) -> Tensor | None:
        """The experts to use, unless the scores are to choose them."""
        table = self.token_experts
        return replay_ids if table is None or replay_ids is not None else _look_up(fw, table, token_ids, x)

    def _project(self, fw: Framework, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A linear layer, summed in fp32 and rounded once."""
        dtype, in_tiles = fw.dtype(rows), self.batch_invariant and rows.shape[0] > 0
        check_all_stored({"the layer's weight": weight, "the layer's bias": bias})
        if fw.device(rows) == CPU and fw.dtype(weight) == dtype:
            # On the CPU a framework would widen the whole matrix on each call, which takes longer than the experts.
            stack = weight.reshape([1, *weight.shape])
            biases = None if bias is None else bias.reshape([1, -1])
            offsets = fw.arange(2, rows) * MAX_ROWS  # the op clamps them

            def product(tile: Tensor) -> list[Tensor]:
                return [grouped_gemm(tile, stack, offsets, bias=biases, backend=self.backend)]

        else:
            operand = router_operand(fw, rows, weight) if in_tiles else weight

            def product(tile: Tensor) -> list[Tensor]:
                return [fw.cast(self._logits(fw, tile, operand, bias), dtype)]

        return (in_equal_tiles(product, rows) if in_tiles else product(rows))[0]

    def route(self, x: Tensor, *, replay_ids: Tensor | None = None, token_ids: Tensor | None = None) -> Routing:
        """The router alone: weights and logical ids [T,K] for the T tokens of `x` [..., H]."""
        return outside_paddle_graph(self._route_alone, x, replay_ids, token_ids)

    def _route_alone(self, x: Tensor, replay_ids: Tensor | None, token_ids: Tensor | None) -> Routing:
        fw = adapter_for(x, "x")
        return self._route(fw, self._rows(fw, x), self._given_ids(fw, x, replay_ids, token_ids))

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

    def _forward(
        self, x: Tensor, replay_ids: Tensor | None, record: Any, capacity: int | None, token_ids: Tensor | None
    ) -> Tensor:
        parallel = self.parallel
        is_in_step = parallel is not None and isinstance(parallel, InStep)
        try:
            fw = adapter_for(x, "x")
            if capacity is not None and not takes_capacity(parallel):
                raise ValueError(f"capacity is {capacity!r}, but the layer is not expert-parallel; expected None")
            rows = self._rows(fw, x)
            given = self._given_ids(fw, x, replay_ids, token_ids)
            routing = self._route(fw, rows, given)
            if record is not None:
                _record_ids(fw, record, routing.ids, self.router_weight.shape[0], may_skip=given is not None)
            to_latent = self.to_latent
            inputs = rows if to_latent is None else self._project(fw, rows, to_latent, self.to_latent_bias)
        except Exception as problem:
            if is_in_step:
                parallel._refuse(problem, x, capacity)
            # A caller with `record` may ignore the result, and a compiler would then drop the error with it.
            if record is None and is_traced(x) and isinstance(fw, Tracer):
                return fw.refused(problem, x)
            raise

        options: dict[str, Any] = {"batch_invariant": self.batch_invariant, "backend": self.backend}
        run = experts if parallel is None else parallel.experts
        if is_in_step:
            run = functools.partial(parallel._serve, self.router_weight)
        exchange = {} if capacity is None else {"capacity": capacity}
        y = run(inputs, routing, self.weights, weight_at=self.weight_at, **options, **exchange)  # type: ignore[arg-type]
        if to_latent is not None:
            y = self._project(fw, y, self.from_latent, self.from_latent_bias)
        shared = self.shared
        if shared is not None and rows.shape[0]:
            y = add(fw, y, experts(rows, self._route_shared(fw, rows), shared, **options))
        return y if rows is x else reshaped(fw, y, x.shape)

    def warmup(self, max_tokens: int = 8192, dtype: Any = None) -> None:
        """Compile every kernel that batches of up to `max_tokens` need, so that no request waits for one.

        `dtype` is that of `x`. It defaults to the experts' own, or to bf16 if they are quantised.
        """
        options: dict[str, Any] = {
            "dtype": None if dtype is None else float_dtype_named(dtype),
            "max_tokens": max_tokens,
            "batch_invariant": self.batch_invariant,
            "backend": self.backend,
        }
        weights, shared, table = self.weights, self.shared, self.token_experts
        if weights is not None:
            # An expert-parallel rank holds fewer experts than its router scores, so the two warm up apart.
            together = weights.num_experts == self.router_weight.shape[0] and table is None
            router = self.config if together else self.config.top_k
            bias = self.selection_bias if router is self.config else None
            warmup(weights, router, bias=bias, weight_at=self.weight_at, **options)
        if shared is not None:
            warmup(shared, 1 if self.shared_gate is None else _SHARED_GATE, **options)
        fw, like = adapter_for(self.router_weight, "router_weight"), self.router_weight
        x = fw.zeros((1, like.shape[1]), options["dtype"] or fw.dtype(like), like)
        self.route(x, token_ids=fw.zeros((1,), "int64", like))
        if self.to_latent is not None:
            for rows in (x, fw.concat([x, x])):  # one token may have a kernel of its own
                rows = self._project(fw, rows, self.to_latent, self.to_latent_bias)
                self._project(fw, rows, self.from_latent, self.from_latent_bias)
        if table is not None:
            for tokens in token_counts(max_tokens):
                logits = fw.zeros((tokens, like.shape[0]), "float32", like)
                ids = fw.zeros((tokens, self.config.top_k), fw.dtype(table), like)
                route(logits, self.config, bias=self.selection_bias, replay_ids=ids, backend=self.backend)

    def _summary(self) -> str:
        shared = "" if self.shared is None else f", shared I={self.shared.intermediate_size}"
        chosen = "" if self.token_experts is None else " by token id"
        latent = "" if self.to_latent is None else f" projected from H={self.router_weight.shape[1]}"
        return f"top {self.config.top_k} of {self.router_weight.shape[0]}{chosen}, {self.weights}{latent}{shared}"
