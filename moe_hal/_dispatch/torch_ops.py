"""The ops as PyTorch custom ops, `torch.ops.moe_hal.*`, for torch.compile, torch.export and torch.jit.trace.

Only traced calls come this way: PyTorch's dispatcher would add several microseconds to an eager one.
Arguments are checked when the graph runs, by the same code as in eager mode.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from moe_hal._base.errors import gradient_error
from moe_hal._contract import (
    Activation,
    Call,
    ExpertsCall,
    ExpertWeights,
    GroupedGemmCall,
    PermuteCall,
    Permuted,
    RouteCall,
    RouterConfig,
    Routing,
    SwigluCall,
    UnpermuteCall,
    hold_weights,
    logits_of,
)
from moe_hal._dispatch.dispatcher import forced_backend, runner_for
from moe_hal._dispatch.tracing import Tracer
from moe_hal._frameworks import Tensor, framework_of
from moe_hal._frameworks.torch_adapter import ADAPTER, TorchFramework

_LIBRARY = torch.library.Library("moe_hal", "DEF")
_ACTIVATION = "str activation, float alpha, float limit"

_router_config = functools.lru_cache(maxsize=256)(RouterConfig)
_activation = functools.lru_cache(maxsize=256)(Activation)


def _define(schema: str, call_of: Callable[..., Call], fake: Callable[..., Any]) -> None:
    """Every op's first argument is the backend. `call_of` and `fake` take the rest."""

    def run(backend: str | None, *args: Any) -> Any:
        call = call_of(*args)
        result = runner_for(call, forced_backend(backend))(call)
        # The compiler lays out the code that follows by the fake result's strides.
        return tuple(part.contiguous() for part in result) if isinstance(result, tuple) else result.contiguous()

    name, _, rest = schema.partition("(")
    _LIBRARY.define(f"{name}(str? backend, {rest}")
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moe_hal::{name}", lambda backend, *args: fake(*args), lib=_LIBRARY)


def _route(logits: Tensor, bias: Tensor, replay_ids: Tensor, choice: Tensor, *options: Any) -> Call:
    return RouteCall(ADAPTER, logits, _router_config(*options[:-1], fused=options[-1]), bias, replay_ids, choice)


def _fake_route(logits: Tensor, bias: Tensor, replay_ids: Tensor, choice: Tensor, top_k: int, *options: Any) -> Any:
    return tuple(logits.new_empty((logits.shape[0], top_k), dtype=dtype) for dtype in (torch.float32, torch.int32))


def _fake_permute(x: Tensor, ids: Tensor, num_experts: int, alignment: int) -> Any:
    slots = ids.numel()
    rows = (slots + torch.sym_min(slots, num_experts) * (alignment - 1)) // alignment * alignment
    offsets = x.new_empty(num_experts + 1, dtype=torch.int32)
    return x.new_empty((rows, x.shape[-1])), offsets, x.new_empty(ids.shape, dtype=torch.int32)


def _experts(x: Tensor, routing_weights: Tensor, ids: Tensor, weight_at: str, invariant: bool, *weights: Any) -> Call:
    *fields, kind, alpha, limit = weights
    held = hold_weights(*fields, _activation(kind, alpha, limit))  # type: ignore[call-arg]
    return ExpertsCall(ADAPTER, x, routing_weights, ids, held, weight_at, invariant)


_define(
    "route(Tensor logits, Tensor? bias, Tensor? replay_ids, Tensor? choice, int top_k, str scoring, int n_group, "
    "int topk_group, str group_score, bool renormalize, float eps, str eps_mode, float scale, bool fused) "
    "-> (Tensor, Tensor)",
    _route,
    _fake_route,
)
_define(
    "permute(Tensor x, Tensor ids, int num_experts, int alignment) -> (Tensor, Tensor, Tensor)",
    functools.partial(PermuteCall, ADAPTER),
    _fake_permute,
)
_define(
    "grouped_gemm(Tensor rows, Tensor weights, Tensor offsets, str layout, Tensor? bias, Tensor? scale, "
    "bool power_of_two_scales) -> Tensor",
    functools.partial(GroupedGemmCall, ADAPTER),
    lambda rows, weights, offsets, layout, *rest: rows.new_empty(
        (rows.shape[0], weights.shape[-2 if layout == "out_in" else -1])
    ),
)
_define(
    f"swiglu(Tensor x, Tensor? row_scale, bool interleaved, {_ACTIVATION}) -> Tensor",
    lambda x, row_scale, interleaved, *options: SwigluCall(ADAPTER, x, row_scale, _activation(*options), interleaved),
    lambda x, *rest: x.new_empty((x.shape[0], x.shape[-1] // 2)),
)
_define(
    "unpermute(Tensor rows, Tensor row_of, Tensor? weights) -> Tensor",
    functools.partial(UnpermuteCall, ADAPTER),
    lambda rows, row_of, weights: rows.new_empty((row_of.shape[0], rows.shape[-1])),
)
_define(
    "experts(Tensor x, Tensor routing_weights, Tensor ids, str weight_at, bool batch_invariant, Tensor gate_up, "
    "Tensor down, Tensor? gate_up_bias, Tensor? down_bias, Tensor? gate_up_scale, Tensor? down_scale, str layout, "
    f"bool interleaved, bool power_of_two_scales, {_ACTIVATION}) -> Tensor",
    _experts,
    lambda x, *rest: x.new_empty(x.shape),
)

_LIBRARY.define("logits(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_LIBRARY.impl("logits", lambda x, weight, bias: logits_of(ADAPTER, x, weight, bias), "CompositeExplicitAutograd")
torch.library.register_fake(
    "moe_hal::logits",
    lambda x, weight, bias: x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32),
    lib=_LIBRARY,
)


def _record(op: Any, *args: Any) -> Any:
    # PyTorch would let a gradient pass the op unnoticed, and the eager check runs too late to see it.
    if torch.is_grad_enabled() and any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args):
        raise gradient_error("an input", "torch")
    return op(*args)


def _record_route(call: RouteCall, backend: str | None) -> Routing:
    c = call.config
    choosing = (c.top_k, c.scoring, c.n_group, c.topk_group, c.group_score)
    weighting = (c.renormalize, c.eps, c.eps_mode, c.scale, c.fused)
    tensors = (call.logits, call.bias, call.replay_ids, call.choice)
    return Routing(*_record(torch.ops.moe_hal.route, backend, *tensors, *choosing, *weighting))


def _record_experts(call: ExpertsCall, backend: str | None) -> Tensor:
    x, w, out = call.x, call.weights, call.out
    if not isinstance(w, ExpertWeights):
        raise TypeError(f"weights is a {type(w).__name__}; expected an ExpertWeights")
    if out is not None and (out is x or out.shape != x.shape or out.dtype != x.dtype or out.device != x.device):
        raise ValueError("out does not fit x; expected separate memory of the same shape, dtype and device")
    inputs = (x, call.routing_weights, call.ids, call.weight_at, call.batch_invariant)
    tensors = (w.gate_up, w.down, w.gate_up_bias, w.down_bias, w.gate_up_scale, w.down_scale)
    a = call.activation
    options = (w.layout, w.interleaved, w.power_of_two_scales, a.kind, a.alpha, a.limit)
    result = _record(torch.ops.moe_hal.experts, backend, *inputs, *tensors, *options)
    return result if out is None else out.copy_(result)


class TorchTracer(TorchFramework, Tracer):
    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _record(torch.ops.moe_hal.logits, x, weight, bias)

    def run(self, call: Call, backend: str | None) -> Any:
        ops = torch.ops.moe_hal
        if isinstance(call, RouteCall):
            return _record_route(call, backend)
        if isinstance(call, ExpertsCall):
            return _record_experts(call, backend)
        if isinstance(call, PermuteCall):
            return Permuted(*_record(ops.permute, backend, *call[1:]))
        if isinstance(call, SwigluCall):
            a = call.activation
            return _record(ops.swiglu, backend, call.x, call.row_scale, call.interleaved, a.kind, a.alpha, a.limit)
        return _record(ops.grouped_gemm if isinstance(call, GroupedGemmCall) else ops.unpermute, backend, *call[1:])


TORCH_TRACER = TorchTracer()

# torch.compile cannot follow the first look-up of a tensor type, which imports its adapter.
framework_of(torch.empty(0, device="cpu"))
