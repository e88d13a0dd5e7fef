"""The ops as PyTorch custom ops, `torch.ops.moe_hal.*`, for torch.compile, torch.export and torch.jit.trace.

Only traced calls come this way: PyTorch's dispatcher would add several microseconds to an eager one.
Arguments are checked when the graph runs, by the same code as in eager mode.
"""

from __future__ import annotations

import functools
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
    MaskedExpertsCall,
    Op,
    PermuteCall,
    RouteCall,
    RouterConfig,
    SwigluCall,
    UnpermuteCall,
    as_activation,
    hold_weights,
    logits_of,
)
from moe_hal._dispatch.dispatcher import forced_backend, runner_for
from moe_hal._dispatch.platform import platform_of_device
from moe_hal._dispatch.tracing import Tracer
from moe_hal._frameworks import Device, Tensor, framework_of
from moe_hal._frameworks.torch_adapter import ADAPTER, TorchFramework

_LIBRARY = torch.library.Library("moe_hal", "DEF")
_ACTIVATION = "str activation, float alpha, float limit"

_is_exporting = getattr(torch.compiler, "is_exporting", bool)  # from PyTorch 2.7
_router_config = functools.lru_cache(maxsize=256)(RouterConfig)
_activation = functools.lru_cache(maxsize=256)(Activation)


class _Schema(NamedTuple):
    """One op's arguments after the backend. Saved graphs hold them, so a new one goes last and has a default."""

    arguments: str
    call_of: Callable[..., Call]
    arguments_of: Callable[[Any], Sequence[Any]]
    results: str = "Tensor"


def _route(logits: Tensor, bias: Tensor, replay_ids: Tensor, choice: Tensor, *options: Any) -> Call:
    return RouteCall(ADAPTER, logits, _router_config(*options[:-1], fused=options[-1]), bias, replay_ids, choice)


def _route_arguments(call: RouteCall) -> Sequence[Any]:
    c = call.config
    choosing = (c.top_k, c.scoring, c.n_group, c.topk_group, c.group_score)
    weighting = (c.renormalize, c.eps, c.eps_mode, c.scale, c.fused)
    return call.logits, call.bias, call.replay_ids, call.choice, *choosing, *weighting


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


def _fp8_x_arguments(call: ExpertsCall | MaskedExpertsCall) -> Sequence[Any]:
    x, out = call.x, call.out
    if out is None:
        return call.x_scale, None
    if out is x or out.shape != x.shape or out.device != x.device or (call.x_scale is None and out.dtype != x.dtype):
        raise ValueError("out does not fit x; expected separate memory of the same shape, dtype and device")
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


def _as_in_call(call_type: Callable[..., Call], arguments: str, results: str = "Tensor") -> _Schema:
    return _Schema(arguments, functools.partial(call_type, ADAPTER), lambda call: call[1:], results)


_SCHEMAS = {
    "route": _Schema(
        "Tensor logits, Tensor? bias, Tensor? replay_ids, Tensor? choice, int top_k, str scoring, int n_group, "
        "int topk_group, str group_score, bool renormalize, float eps, str eps_mode, float scale, bool fused",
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
}


def _define(op: Op) -> None:
    arguments, call_of, _, results = _SCHEMAS[op.name]

    def run(backend: str | None, *args: Any) -> Any:
        call = call_of(*args)
        result = runner_for(call, forced_backend(backend))(call)
        # The compiler lays out the code that follows by the fake result's strides.
        return tuple(part.contiguous() for part in result) if isinstance(result, tuple) else result.contiguous()

    def fake(backend: str | None, *args: Any) -> Any:
        tensors = [args[0].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in op.results(call_of(*args))]
        return tuple(tensors) if len(tensors) > 1 else tensors[0]

    _LIBRARY.define(f"{op.name}(str? backend, {arguments}) -> {results}")
    _LIBRARY.impl(op.name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moe_hal::{op.name}", fake, lib=_LIBRARY)


for _op in OP_OF_CALL.values():
    _define(_op)

_LIBRARY.define("logits(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_LIBRARY.impl("logits", lambda x, weight, bias: logits_of(ADAPTER, x, weight, bias), "CompositeExplicitAutograd")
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
    if not torch.compiler.is_dynamo_compiling() or _is_exporting():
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


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_cuda(kind: str, ordinal: int) -> bool:
    return platform_of_device(ADAPTER, Device(kind, ordinal)).is_cuda()


class TorchTracer(TorchFramework, Tracer):
    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _record(torch.ops.moe_hal.logits, x, weight, bias)

    def is_cuda(self, tensor: Tensor) -> bool:
        return bool(_is_cuda(tensor.device.type, tensor.device.index or 0))

    def refused(self, problem: Exception, like: Tensor) -> Tensor:
        return _refused(problem, like)

    def run(self, call: Call, backend: str | None) -> Any:
        op = OP_OF_CALL[type(call)]
        out = call.out if isinstance(call, (ExpertsCall, MaskedExpertsCall)) else None
        try:
            arguments = _SCHEMAS[op.name].arguments_of(call)
        except (TypeError, ValueError) as problem:  # from an op whose result is shaped as its first tensor
            # A caller with `out` may ignore the result, and the compiler drops what nothing uses.
            return _refused(problem, call[1]) if out is None else out.copy_(_refused(problem, out))
        result = _record(getattr(torch.ops.moe_hal, op.name), backend, *arguments)
        if out is not None:
            return out.copy_(result)
        return result if isinstance(result, torch.Tensor) else op.pack(*result)


TORCH_TRACER = TorchTracer()

# torch.compile cannot follow the first look-up of a tensor type, which imports its adapter.
framework_of(torch.empty(0, device="cpu"))
