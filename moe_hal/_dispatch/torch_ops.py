"""The ops as PyTorch custom ops, `torch.ops.moe_hal.*`, for torch.compile, torch.export and torch.jit.trace.

Only traced calls come this way: PyTorch's dispatcher would add several microseconds to an eager one.
Arguments are checked when the graph runs, by the same code as in eager mode.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from moe_hal._base.errors import gradient_error
from moe_hal._contract import (
    OP_OF_CALL,
    TENSOR_FIELDS,
    Activation,
    Call,
    ExpertsCall,
    ExpertWeights,
    GroupedGemmCall,
    LayerCall,
    MaskedExpertsCall,
    Op,
    PermuteCall,
    RouteCall,
    RouterConfig,
    RouterLogitsCall,
    SwigluCall,
    UnpermuteCall,
    as_activation,
    hold_weights,
    parts_of,
)
from moe_hal._contract.layer import check_shared_gate, check_sizes_of_experts
from moe_hal._dispatch.dispatcher import COMPOSITE, forced_backend, runner_for
from moe_hal._dispatch.parts import layer_from_parts
from moe_hal._dispatch.tracing import Tracer
from moe_hal._frameworks import Tensor, framework_of
from moe_hal._frameworks.torch_adapter import ADAPTER, TorchFramework

_LIBRARY = torch.library.Library("moe_hal", "DEF")
_ACTIVATION = "str activation, float alpha, float limit"

_router_config = functools.lru_cache(maxsize=256)(RouterConfig)
_activation = functools.lru_cache(maxsize=256)(Activation)


class _Schema(NamedTuple):
    """One op's arguments after the backend. Saved graphs hold them, so a new one goes last and has a default."""

    arguments: str
    call_of: Callable[..., Call]
    arguments_of: Callable[[Any], Sequence[Any]]
    results: str = "Tensor"


_ROUTER = (
    "int top_k, str scoring, int n_group, int topk_group, str group_score, bool renormalize, float eps, str eps_mode, "
    "float scale, bool fused"
)
_ROUTER_FIELDS = tuple(argument.split()[1] for argument in _ROUTER.split(", "))


def _router(arguments: Sequence[Any]) -> RouterConfig:
    *options, fused = arguments[: len(_ROUTER_FIELDS)]
    return _router_config(*options, fused=fused)


def _router_arguments(config: RouterConfig) -> Sequence[Any]:
    return [getattr(config, name) for name in _ROUTER_FIELDS]


def _route(logits: Tensor, bias: Tensor, replay_ids: Tensor, choice: Tensor, *rest: Any) -> Call:
    return RouteCall(ADAPTER, logits, _router(rest), bias, replay_ids, choice, *rest[len(_ROUTER_FIELDS) :])


def _route_arguments(call: RouteCall) -> Sequence[Any]:
    return call.logits, call.bias, call.replay_ids, call.choice, *_router_arguments(call.config), call.batch_invariant


def _swiglu(x: Tensor, row_scale: Tensor, interleaved: bool, *activation: Any) -> Call:
    return SwigluCall(ADAPTER, x, row_scale, _activation(*activation), interleaved)


def _swiglu_arguments(call: SwigluCall) -> Sequence[Any]:
    return call.x, call.row_scale, call.interleaved, call.activation.kind, call.activation.alpha, call.activation.limit


# The fields of `ExpertWeights` that come before its activation's three arguments, and those that come after.
_EARLIER_FIELDS = (*TENSOR_FIELDS[:6], "layout", "interleaved", "power_of_two_scales")
_LATER_FIELDS = ("format", *TENSOR_FIELDS[6:])


_WEIGHTS = (
    "Tensor gate_up, Tensor down, Tensor? gate_up_bias, Tensor? down_bias, Tensor? gate_up_scale, Tensor? down_scale, "
    f"str layout, bool interleaved, bool power_of_two_scales, {_ACTIVATION}, str? format=None, "
    + ", ".join(f"Tensor? {name}=None" for name in _LATER_FIELDS[1:])
)
_WEIGHTS_COUNT = len(_EARLIER_FIELDS) + 3 + len(_LATER_FIELDS)
# `dtype` is the result's, if `x` holds FP8 rows.
_FP8_X = "Tensor? x_scale=None, str? dtype=None"


def _weights(arguments: Sequence[Any]) -> ExpertWeights:
    count = len(_EARLIER_FIELDS)
    # PyTorch leaves out the last arguments while they have their defaults.
    fields = dict(zip(_EARLIER_FIELDS + _LATER_FIELDS, (*arguments[:count], *arguments[count + 3 :]), strict=False))
    return hold_weights(**fields, activation=_activation(*arguments[count : count + 3]))


def _weights_arguments(w: ExpertWeights) -> Sequence[Any]:
    if not isinstance(w, ExpertWeights):
        raise TypeError(f"weights is a {type(w).__name__}; expected an ExpertWeights")
    earlier, later = [getattr(w, name) for name in _EARLIER_FIELDS], [getattr(w, name) for name in _LATER_FIELDS]
    a = as_activation(w.activation)
    return *earlier, a.kind, a.alpha, a.limit, *later


def _optional_fields(x: Tensor, x_scale: Tensor = None, dtype: str | None = None, expert_map: Tensor = None) -> Any:
    fields = {"x_scale": x_scale, "out": None if dtype is None else ADAPTER.empty(x.shape, dtype, x)}
    return fields if expert_map is None else {**fields, "expert_map": expert_map}


def _check_out(x: Tensor, out: Tensor, has_own_dtype: bool = False) -> None:
    if out is x or out.shape != x.shape or out.device != x.device or not (has_own_dtype or out.dtype == x.dtype):
        raise ValueError("out does not fit x; expected separate memory of the same shape, dtype and device")


def _fp8_x_arguments(call: ExpertsCall | MaskedExpertsCall) -> Sequence[Any]:
    if call.out is None:
        return call.x_scale, None
    _check_out(call.x, call.out, call.x_scale is not None)
    return call.x_scale, None if call.x_scale is None else call.dtype


def _experts(x: Tensor, routing_weights: Tensor, ids: Tensor, weight_at: str, invariant: bool, *rest: Any) -> Call:
    optional = _optional_fields(x, *rest[_WEIGHTS_COUNT:])
    return ExpertsCall(ADAPTER, x, routing_weights, ids, _weights(rest), weight_at, invariant, **optional)


def _experts_arguments(call: ExpertsCall) -> Sequence[Any]:
    inputs = call.x, call.routing_weights, call.ids, call.weight_at, call.batch_invariant
    return *inputs, *_weights_arguments(call.weights), *_fp8_x_arguments(call), call.expert_map


def _masked_experts(x: Tensor, counts: Tensor, *rest: Any) -> Call:
    return MaskedExpertsCall(ADAPTER, x, counts, _weights(rest), **_optional_fields(x, *rest[_WEIGHTS_COUNT:]))


def _masked_experts_arguments(call: MaskedExpertsCall) -> Sequence[Any]:
    return call.x, call.counts, *_weights_arguments(call.weights), *_fp8_x_arguments(call)


_LAYER = (
    "Tensor x, Tensor router_weight, Tensor? selection_bias, Tensor? logit_bias, Tensor? shared_gate, "
    "Tensor? replay_ids, str weight_at, bool batch_invariant, bool returns_ids"
)
_LAYER_FIELDS = tuple(argument.split()[1] for argument in _LAYER.split(", "))
# The arguments of `_WEIGHTS` again, each optional and with a prefix.
_SHARED = ", ".join(re.sub(r"(\w+)\?? (\w+).*", r"\1? shared_\2=None", argument) for argument in _WEIGHTS.split(", "))


def _layer(*args: Any) -> Call:
    router = args[len(_LAYER_FIELDS) :]
    routed = router[len(_ROUTER_FIELDS) :]
    shared = routed[_WEIGHTS_COUNT:]
    return LayerCall(
        ADAPTER,
        config=_router(router),
        weights=_weights(routed),
        shared=_weights(shared) if shared else None,
        **dict(zip(_LAYER_FIELDS, args, strict=False)),
    )


def _layer_arguments(call: LayerCall) -> Sequence[Any]:
    if call.out is not None:
        _check_out(call.x, call.out)
    if call.config.topk_reduce_func is not None:  # it is recorded in parts, and none of those sees these
        check_sizes_of_experts("weights", call.weights, *call.router_weight.shape)
        if call.shared is not None:
            check_sizes_of_experts("shared", call.shared, 1, call.router_weight.shape[1])
        check_shared_gate(call.shared, call.shared_gate, call.router_weight)
    own = [getattr(call, name) for name in _LAYER_FIELDS]
    shared = () if call.shared is None else _weights_arguments(call.shared)
    return *own, *_router_arguments(call.config), *_weights_arguments(call.weights), *shared


def _as_in_call(call_type: Callable[..., Call], arguments: str, results: str = "Tensor") -> _Schema:
    return _Schema(arguments, functools.partial(call_type, ADAPTER), lambda call: call[1:], results)


_SCHEMAS = {
    "route": _Schema(
        f"Tensor logits, Tensor? bias, Tensor? replay_ids, Tensor? choice, {_ROUTER}, bool batch_invariant=False",
        _route,
        _route_arguments,
        "(Tensor, Tensor)",
    ),
    "permute": _as_in_call(
        PermuteCall, "Tensor x, Tensor ids, int num_experts, int alignment", "(Tensor, Tensor, Tensor)"
    ),
    "grouped_gemm": _as_in_call(
        GroupedGemmCall,
        "Tensor rows, Tensor weights, Tensor offsets, str layout, Tensor? bias, Tensor? scale, "
        "bool power_of_two_scales, str? format=None, Tensor? zero=None, Tensor? global_scale=None",
    ),
    "swiglu": _Schema(f"Tensor x, Tensor? row_scale, bool interleaved, {_ACTIVATION}", _swiglu, _swiglu_arguments),
    "unpermute": _as_in_call(UnpermuteCall, "Tensor rows, Tensor row_of, Tensor? weights"),
    "experts": _Schema(
        f"Tensor x, Tensor routing_weights, Tensor ids, str weight_at, bool batch_invariant, {_WEIGHTS}, {_FP8_X}, "
        "Tensor? expert_map=None",
        _experts,
        _experts_arguments,
    ),
    "masked_experts": _Schema(
        f"Tensor x, Tensor counts, {_WEIGHTS}, {_FP8_X}", _masked_experts, _masked_experts_arguments
    ),
    "router_logits": _as_in_call(RouterLogitsCall, "Tensor x, Tensor weight, Tensor? bias, bool batch_invariant"),
    # The list has the output, and then the ids if they are asked for.
    "layer": _Schema(f"{_LAYER}, {_ROUTER}, {_WEIGHTS}, {_SHARED}", _layer, _layer_arguments, "Tensor[]"),
}


def _define(op: Op) -> None:
    arguments, call_of, _, results = _SCHEMAS[op.name]

    def packed(tensors: list[Tensor]) -> Any:
        return tensors[0] if results == "Tensor" else tensors if results == "Tensor[]" else tuple(tensors)

    def run(backend: str | None, *args: Any) -> Any:
        call = call_of(*args)
        result = runner_for(call, forced_backend(backend))(call)
        # The compiler lays out the code that follows by the fake result's strides.
        return packed([part.contiguous() for part in parts_of(result)])

    def fake(backend: str | None, *args: Any) -> Any:
        described = op.results(call_of(*args))
        return packed([args[0].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in described])

    _LIBRARY.define(f"{op.name}(str? backend, {arguments}) -> {results}")
    _LIBRARY.impl(op.name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moe_hal::{op.name}", fake, lib=_LIBRARY)


for _op in OP_OF_CALL.values():
    _define(_op)


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    call = RouterLogitsCall(ADAPTER, x, weight, bias)
    return runner_for(call, COMPOSITE)(call)


# Nothing records this op now, but saved graphs hold it.
_LIBRARY.define("logits(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_LIBRARY.impl("logits", _logits, "CompositeExplicitAutograd")
torch.library.register_fake(
    "moe_hal::logits",
    lambda x, weight, bias: x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32),
    lib=_LIBRARY,
)


_ERRORS = {kind.__name__: kind for kind in (TypeError, ValueError, RuntimeError)}


def _refuse(like: Tensor, kind: str, message: str) -> Tensor:
    raise _ERRORS[kind](message)


_LIBRARY.define("refuse(Tensor like, str kind, str message) -> Tensor")
_LIBRARY.impl("refuse", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("moe_hal::refuse", lambda like, kind, message: like.new_empty(like.shape), lib=_LIBRARY)


def _refused(problem: Exception, like: Tensor) -> Tensor:
    """Raise `problem`. Under torch.compile, return a tensor shaped as `like` that raises it when the graph runs.

    After an error that reaches it while tracing, torch.compile gives up on the caller's function for good.
    """
    # In PyTorch 2.11, `is_exporting()` is true under torch.compile too.
    if not torch.compiler.is_dynamo_compiling() or getattr(torch.compiler, "_is_exporting_flag", False):
        raise problem
    kind = (
        "TypeError"
        if isinstance(problem, TypeError)
        else "ValueError"
        if isinstance(problem, ValueError)
        else "RuntimeError"
    )
    return torch.ops.moe_hal.refuse(like.detach(), kind, problem.args[0])


def _record(op: Any, *args: Any) -> Any:
    # PyTorch would let a gradient pass the op unnoticed, and the eager check runs too late to see it.
    if torch.is_grad_enabled() and any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args):
        problem = gradient_error("an input", "torch")
        return op(*[_refused(problem, arg) if isinstance(arg, torch.Tensor) else arg for arg in args])
    return op(*args)


class TorchTracer(TorchFramework, Tracer):
    def refused(self, problem: Exception, like: Tensor) -> Tensor:
        return _refused(problem, like)

    def run(self, call: Call, backend: str | None) -> Any:
        op = OP_OF_CALL[type(call)]
        out = call.out if isinstance(call, (ExpertsCall, MaskedExpertsCall, LayerCall)) else None
        try:
            arguments = _SCHEMAS[op.name].arguments_of(call)
        except (TypeError, ValueError) as problem:  # from an op whose result is shaped as its first tensor
            if isinstance(call, LayerCall) and call.returns_ids:
                raise
            # A caller with `out` may ignore the result, and the compiler drops what nothing uses.
            return op.pack(_refused(problem, call[1]) if out is None else out.copy_(_refused(problem, out)))
        if isinstance(call, LayerCall) and call.config.topk_reduce_func is not None:  # no op can take a function
            result = layer_from_parts(call._replace(out=None), lambda part: self.run(part, backend))
        else:
            result = _record(getattr(torch.ops.moe_hal, op.name), backend, *arguments)
        first, *rest = [result] if isinstance(result, torch.Tensor) else result
        return op.pack(first if out is None else out.copy_(first), *rest)


TORCH_TRACER = TorchTracer()

# torch.compile cannot follow the first look-up of a tensor type, which imports its adapter.
framework_of(torch.empty(0, device="cpu"))
