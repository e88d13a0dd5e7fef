"""What a MoE layer computes. `MoELayer` and the framework modules differ only in how they hold the tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from moe_hal._contract import ExpertWeights, RouterConfig, Routing, logits_of
from moe_hal._contract.parallel import InStep, takes_capacity
from moe_hal._dispatch.platform import platform_of
from moe_hal._dispatch.tracing import Tracer, adapter_for
from moe_hal._frameworks import INDICES, Framework, Tensor
from moe_hal._frameworks.naming import float_dtype_named
from moe_hal._frameworks.quirks import add, reshaped
from moe_hal._frameworks.tracing import outside_paddle_graph
from moe_hal._ops import experts, route
from moe_hal._warmup import warmup

# Routing over a single expert gives the sigmoid gate and the shared expert's id in one kernel.
_SHARED_GATE = RouterConfig(1, "sigmoid")
_CUDA_TILE = 64
_LARGEST_ID = {"int8": 127, "uint8": 255, "int16": 32767} | dict.fromkeys(INDICES, 2**31 - 1)

Choose = Callable[[Tensor, Tensor], Routing]


def _in_equal_tiles(fw: Framework, choose: Choose, rows: Tensor, replay_ids: Tensor | None) -> Routing:
    """Frameworks pick a GEMM kernel by shape, so a token's bits stay put only if every call has the same one.

    Tensor cores treat all rows of a tile alike. A CPU's vector loops do not, so there a tile is one token.
    """
    height = _CUDA_TILE if not isinstance(fw, Tracer) and platform_of(rows).is_cuda() else 1
    tokens = rows.shape[0]

    def tile(tensor: Tensor, start: int) -> Tensor:
        spare = start + height - tokens
        padding = [fw.zeros((spare, tensor.shape[1]), fw.dtype(tensor), tensor)] if spare > 0 else []
        return fw.clone(fw.concat([tensor[start : start + height], *padding]))

    parts = [
        choose(tile(rows, start), None if replay_ids is None else tile(replay_ids, start))
        for start in range(0, tokens, height)
    ]
    return Routing(fw.concat([p.weights for p in parts])[:tokens], fw.concat([p.ids for p in parts])[:tokens])


def _record_ids(fw: Framework, record: Any, ids: Tensor, num_experts: int) -> None:
    if not issubclass(type(record), fw.tensor_type):
        if not callable(record):
            raise TypeError(f"record is a {type(record).__name__}; expected a {fw.name} tensor or a function")
        record(ids)
        return
    if tuple(record.shape) != tuple(ids.shape):
        raise ValueError(f"record has shape {list(record.shape)}; expected [T, K], {list(ids.shape)}")
    if _LARGEST_ID.get(fw.dtype(record), -1) < num_experts - 1:
        raise TypeError(f"record has dtype {fw.dtype(record)}; expected an integer type that holds {num_experts - 1}")
    if ids.shape[0]:
        fw.copy_into(record, fw.cast(ids, fw.dtype(record)))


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

    def _rows(self, fw: Framework, x: Tensor) -> Tensor:
        shape, hidden = x.shape, self.router_weight.shape[1]
        if not shape or shape[-1] != hidden:
            raise ValueError(f"x has shape {list(shape)}; expected [..., {hidden}]")
        return x if len(shape) == 2 else reshaped(fw, x, [math.prod(shape[:-1]), hidden])

    def _logits(self, fw: Framework, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return fw.logits(rows, weight, bias) if isinstance(fw, Tracer) else logits_of(fw, rows, weight, bias)

    def _choose(self, fw: Framework, rows: Tensor, replay_ids: Tensor | None) -> Routing:
        logits = self._logits(fw, rows, self.router_weight, self.logit_bias)
        return route(logits, self.config, bias=self.selection_bias, replay_ids=replay_ids, backend=self.backend)

    def _choose_shared(self, fw: Framework, rows: Tensor, replay_ids: None) -> Routing:
        if self.shared_gate is not None:
            return route(self._logits(fw, rows, self.shared_gate, None), _SHARED_GATE, backend=self.backend)
        shape = (rows.shape[0], 1)
        return Routing(fw.full(shape, 1.0, "float32", rows), fw.zeros(shape, "int32", rows))

    def _route(self, fw: Framework, choose: Any, rows: Tensor, replay_ids: Tensor | None) -> Routing:
        if replay_ids is not None:
            if adapter_for(replay_ids, "replay_ids").name != fw.name:
                raise TypeError(f"replay_ids is a {type(replay_ids).__name__}; expected a {fw.name} tensor, like x")
            if len(replay_ids.shape) > 2:
                replay_ids = reshaped(fw, replay_ids, [math.prod(replay_ids.shape[:-1]), replay_ids.shape[-1]])
            if tuple(replay_ids.shape) != (rows.shape[0], self.config.top_k):
                raise ValueError(
                    f"replay_ids has shape {list(replay_ids.shape)}; expected [{rows.shape[0]}, {self.config.top_k}]"
                )
        if self.batch_invariant and rows.shape[0]:
            return _in_equal_tiles(fw, functools.partial(choose, fw), rows, replay_ids)
        routing: Routing = choose(fw, rows, replay_ids)
        return routing

    def route(self, x: Tensor, *, replay_ids: Tensor | None = None) -> Routing:
        """The router alone: weights and logical ids [T,K] for the T tokens of `x` [..., H]."""
        return outside_paddle_graph(self._route_alone, x, replay_ids)

    def _route_alone(self, x: Tensor, replay_ids: Tensor | None) -> Routing:
        fw = adapter_for(x, "x")
        return self._route(fw, self._choose, self._rows(fw, x), replay_ids)

    def forward(
        self, x: Tensor, *, replay_ids: Tensor | None = None, record: Any = None, capacity: int | None = None
    ) -> Tensor:
        """The router, the experts and the shared expert, from `x` [..., H] to the same shape and dtype.

        Args:
            replay_ids: [T,K] or [..., K] experts to use instead of choosing.
            record: Receives the logical ids: an integer tensor [T,K], or a function of them.
            capacity: For `ExpertParallel`: the size of its fixed exchange, which needs no host sync.
        """
        return outside_paddle_graph(self._forward, x, replay_ids, record, capacity)

    def _forward(self, x: Tensor, replay_ids: Tensor | None, record: Any, capacity: int | None) -> Tensor:
        parallel = self.parallel
        is_in_step = parallel is not None and isinstance(parallel, InStep)
        try:
            fw = adapter_for(x, "x")
            if capacity is not None and not takes_capacity(parallel):
                raise ValueError(f"capacity is {capacity!r}, but the layer is not expert-parallel; expected None")
            rows = self._rows(fw, x)
            routing = self._route(fw, self._choose, rows, replay_ids)
            if record is not None:
                _record_ids(fw, record, routing.ids, self.router_weight.shape[0])
        except Exception as problem:
            if is_in_step:
                parallel._refuse(problem, x, capacity)
            raise

        options: dict[str, Any] = {"batch_invariant": self.batch_invariant, "backend": self.backend}
        run = experts if parallel is None else parallel.experts
        if is_in_step:
            run = functools.partial(parallel._serve, self.router_weight)
        exchange = {} if capacity is None else {"capacity": capacity}
        y = run(rows, routing, self.weights, weight_at=self.weight_at, **options, **exchange)  # type: ignore[arg-type]
        shared = self.shared
        if shared is not None and rows.shape[0]:
            y = add(fw, y, experts(rows, self._route(fw, self._choose_shared, rows, None), shared, **options))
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
        weights, shared = self.weights, self.shared
        if weights is not None:
            # An expert-parallel rank holds fewer experts than its router scores, so the two warm up apart.
            router = self.config if weights.num_experts == self.router_weight.shape[0] else self.config.top_k
            bias = self.selection_bias if router is self.config else None
            warmup(weights, router, bias=bias, weight_at=self.weight_at, **options)
        if shared is not None:
            warmup(shared, 1 if self.shared_gate is None else _SHARED_GATE, **options)
        fw, like = adapter_for(self.router_weight, "router_weight"), self.router_weight
        self.route(fw.zeros((1, like.shape[1]), options["dtype"] or fw.dtype(like), like))

    def _summary(self) -> str:
        shared = "" if self.shared is None else f", shared I={self.shared.intermediate_size}"
        return f"top {self.config.top_k} of {self.router_weight.shape[0]}, {self.weights}{shared}"
