"""The CPU kernels: each allocates its results, and hands C the tensors where they lie."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moe_hal.backends.cpu._library import library
from moe_hal.backends.cpu._threads import team
from moe_hal.plugin import (
    Activation,
    Call,
    ExpertsCall,
    Framework,
    GroupedGemmCall,
    Kernel,
    PermuteCall,
    Permuted,
    RouteCall,
    Routing,
    SwigluCall,
    Tensor,
    UnpermuteCall,
    scores_and_choice,
)


class _Function:
    """One C function, for the calls of one signature. Only their tensors' addresses differ."""

    def __init__(self, name: str, fw: Framework) -> None:
        self.name, self.fw = name, fw
        self.ffi, self.library = library()
        self.function = getattr(self.library, f"moe_{name}")
        self.arguments_type, self.team_type = self.ffi.typeof(self.function).args
        self.formats: dict[str, tuple[Any, ...]] = {}

    def constant(self, name: str) -> int:
        return int(getattr(self.library, name.upper()))

    def activation(self, activation: Activation, interleaved: bool) -> tuple[Any, ...]:
        return self.constant(activation.kind), activation.alpha, activation.limit, interleaved

    def __call__(self, tensors: dict[str, Tensor | None], **fields: Any) -> None:
        """`tensors` and `fields` fill the function's struct in api.h. cffi releases the GIL."""
        fw = self.fw
        for name, tensor in tensors.items():
            if tensor is not None:
                if name not in self.formats:
                    self.formats[name] = self.constant(fw.dtype(tensor)), tuple(tensor.shape), fw.strides(tensor)
                address = fw.pointer(tensor)
                if not address:
                    raise ValueError(f"{name} has a shape but no memory; expected a tensor that holds values")
                fields[name] = (address, *self.formats[name])
        if self.function(self.ffi.new(self.arguments_type, fields), self.ffi.new(self.team_type, team(fw))):
            raise MemoryError(f"moe_hal could not allocate scratch memory for {self.name}")


def _select(function: _Function, call: RouteCall) -> Routing:
    fw, config = call.fw, call.config
    scores, choice = map(fw.contiguous, scores_and_choice(call))
    shape = (scores.shape[0], config.top_k)
    weights, ids = fw.empty(shape, "float32", scores), fw.empty(shape, "int32", scores)
    division = "divide_by_sum_plus_eps" if config.eps_mode == "add" else "divide_by_clamped_sum"
    function(
        {"scores": scores, "choice": choice, "replay_ids": call.replay_ids, "weights": weights, "ids": ids},
        n_group=config.n_group,
        topk_group=config.topk_group,
        top2=config.group_score == "top2",
        renormalize=function.constant(division if config.renormalize else "keep_weights"),
        eps=config.eps,
        scale=config.scale,
    )
    return Routing(weights, ids)


def _permute(function: _Function, call: PermuteCall) -> Permuted:
    fw, x = call.fw, call.x
    permuted = Permuted(
        fw.empty((call.num_rows, x.shape[1]), fw.dtype(x), x),
        fw.empty((call.num_experts + 1,), "int32", x),
        fw.empty(call.ids.shape, "int32", x),
    )
    function({"x": x, "ids": call.ids, **permuted._asdict()}, alignment=call.alignment)
    return permuted


def _grouped_gemm(function: _Function, call: GroupedGemmCall) -> Tensor:
    fw, rows, in_out = call.fw, call.rows, call.layout == "in_out"
    out = fw.empty((rows.shape[0], call.weights.shape[2 if in_out else 1]), fw.dtype(rows), rows)
    projection = {"weights": call.weights, "bias": call.bias, "scale": call.scale}
    function({"rows": rows, "offsets": call.offsets, "out": out, **projection}, in_out=in_out)
    return out


def _swiglu(function: _Function, call: SwigluCall) -> Tensor:
    fw, x = call.fw, call.x
    out = fw.empty((x.shape[0], x.shape[1] // 2), fw.dtype(x), x)
    activation = function.activation(call.activation, call.interleaved)
    function({"x": x, "row_scale": call.row_scale, "out": out}, activation=activation)
    return out


def _unpermute(function: _Function, call: UnpermuteCall) -> Tensor:
    fw, rows = call.fw, call.rows
    out = fw.empty((call.row_of.shape[0], rows.shape[1]), fw.dtype(rows), rows)
    function({"rows": rows, "row_of": call.row_of, "weights": call.weights, "out": out})
    return out


def _experts(function: _Function, call: ExpertsCall) -> Tensor:
    fw, x, weights = call.fw, call.x, call.weights
    out = fw.empty(x.shape, fw.dtype(x), x) if call.out is None else call.out
    function(
        {"x": x, "routing_weights": call.routing_weights, "ids": call.ids, "out": out, **weights.tensors()},
        in_out=weights.layout == "in_out",
        activation=function.activation(call.activation, weights.interleaved),
        weight_at=function.constant(f"at_{call.weight_at}"),
    )
    return out


def _objection(call: Call) -> str | None:
    fw = call.fw
    tensors: list[Tensor] = [value for value in call if isinstance(value, fw.tensor_type)]
    if isinstance(call, ExpertsCall):
        tensors += call.weights.tensors().values()
    if any(fw.dtype(tensor) == "float8_e4m3fn" for tensor in tensors):
        return "it has no FP8 arithmetic"
    if fw.name == "numpy" and any(stride % tensor.itemsize for tensor in tensors for stride in tensor.strides):
        return "an array's strides are not whole elements"
    return None


def _kernel(op: str, name: str, function: str, run: Callable[[_Function, Any], Any]) -> Kernel:
    def prepare(first: Call) -> Callable[[Call], Any]:
        prepared = _Function(function, first.fw)
        return lambda call: run(prepared, call)

    return Kernel(op, name, objection=_objection, prepare=prepare)


KERNELS = (
    _kernel("route", "select", "select", _select),
    _kernel("permute", "native", "permute", _permute),
    _kernel("grouped_gemm", "native", "grouped_gemm", _grouped_gemm),
    _kernel("swiglu", "native", "swiglu", _swiglu),
    _kernel("unpermute", "native", "unpermute", _unpermute),
    _kernel("experts", "fused", "experts", _experts),
)
