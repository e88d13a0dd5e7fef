"""The CPU kernels: each allocates its results, and hands C the tensors where they lie."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moe_hal.backends.cpu._arguments import FORMATS, address_of, constant, linear_argument
from moe_hal.backends.cpu._library import library
from moe_hal.backends.cpu._threads import team
from moe_hal.plugin import (
    SCORINGS,
    Activation,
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
    any_count,
    scores_and_choice,
)

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "clamped_silu", "limited_silu", "capped_silu", "relu2")


class _Function:
    """One C function, for the calls of one signature. Their tensors keep their dtypes, but not their lengths."""

    def __init__(self, name: str, fw: Framework) -> None:
        self.name, self.fw = name, fw
        self.ffi, self.library = library()
        self.function = getattr(self.library, f"moe_{name}")
        self.arguments_type, self.team_type = self.ffi.typeof(self.function).args
        self.dtypes: dict[str, int] = {}

    def constant(self, name: str) -> int:
        return constant(self.library, name)

    def activation(self, activation: Activation, interleaved: bool) -> tuple[Any, ...]:
        return self.constant(activation.kind), activation.alpha, activation.limit, interleaved

    def __call__(self, tensors: dict[str, Tensor | None], **fields: Any) -> None:
        """`tensors` and `fields` fill the function's struct in api.h. cffi releases the GIL."""
        fw = self.fw
        for name, tensor in tensors.items():
            if tensor is not None:
                if name not in self.dtypes:
                    self.dtypes[name] = self.constant(fw.dtype(tensor))
                fields[name] = address_of(fw, name, tensor), self.dtypes[name], tuple(tensor.shape), fw.strides(tensor)
        if self.function(self.ffi.new(self.arguments_type, fields), self.ffi.new(self.team_type, team(fw))):
            raise MemoryError(f"moe_hal could not allocate scratch memory for {self.name}")


def _select(first: RouteCall) -> Callable[[RouteCall], Routing]:
    fw, config, function = first.fw, first.config, _Function("select", first.fw)
    division = "divide_by_sum_plus_eps" if config.eps_mode == "add" else "divide_by_clamped_sum"
    options = {
        "n_group": config.n_group,
        "topk_group": config.topk_group,
        "top2": config.group_score == "top2",
        "renormalize": function.constant(division if config.renormalize else "keep_weights"),
        "eps": config.eps,
        "scale": config.scale,
    }

    def run(call: RouteCall) -> Routing:
        scores, choice = map(fw.contiguous, scores_and_choice(call))
        shape = (scores.shape[0], call.config.top_k)
        routing = Routing(fw.empty(shape, "float32", scores), fw.empty(shape, "int32", scores))
        function({"scores": scores, "choice": choice, "replay_ids": call.replay_ids, **routing._asdict()}, **options)
        return routing

    return run


def _permute(first: PermuteCall) -> Callable[[PermuteCall], Permuted]:
    fw, dtype, function = first.fw, first.fw.dtype(first.x), _Function("permute", first.fw)

    def run(call: PermuteCall) -> Permuted:
        x = call.x
        permuted = Permuted(
            fw.empty((call.num_rows, x.shape[1]), dtype, x),
            fw.empty((call.num_experts + 1,), "int32", x),
            fw.empty(call.ids.shape, "int32", x),
        )
        function({"x": x, "ids": call.ids, **permuted._asdict()}, alignment=call.alignment)
        return permuted

    return run


def _grouped_gemm(first: GroupedGemmCall) -> Callable[[GroupedGemmCall], Tensor]:
    fw, dtype, function = first.fw, first.fw.dtype(first.rows), _Function("grouped_gemm", first.fw)
    linear = linear_argument(fw, first.linear, ("weights", ""), dtype, first.power_of_two_scales)
    outputs = first.linear.outputs

    def run(call: GroupedGemmCall) -> Tensor:
        out = fw.empty((call.rows.shape[0], outputs), dtype, call.rows)
        function({"rows": call.rows, "offsets": call.offsets, "out": out}, linear=linear(call))
        return out

    return run


def _swiglu(first: SwigluCall) -> Callable[[SwigluCall], Tensor]:
    fw, dtype, function = first.fw, first.fw.dtype(first.x), _Function("swiglu", first.fw)
    activation = function.activation(first.activation, first.interleaved)
    width = first.x.shape[1] // (2 if first.activation.gated else 1)

    def run(call: SwigluCall) -> Tensor:
        out = fw.empty((call.x.shape[0], width), dtype, call.x)
        function({"x": call.x, "row_scale": call.row_scale, "out": out}, activation=activation)
        return out

    return run


def _unpermute(first: UnpermuteCall) -> Callable[[UnpermuteCall], Tensor]:
    fw, dtype, function = first.fw, first.fw.dtype(first.rows), _Function("unpermute", first.fw)

    def run(call: UnpermuteCall) -> Tensor:
        out = fw.empty((call.row_of.shape[0], call.rows.shape[1]), dtype, call.rows)
        function({"rows": call.rows, "row_of": call.row_of, "weights": call.weights, "out": out})
        return out

    return run


def _experts(first: ExpertsCall) -> Callable[[ExpertsCall], Tensor]:
    fw, dtype, function = first.fw, first.fw.dtype(first.x), _Function("experts", first.fw)
    gate_up, down = (
        linear_argument(fw, linear, (name, f"{name}_"), dtype, first.weights.power_of_two_scales)
        for name, linear in zip(("gate_up", "down"), first.weights.linears, strict=True)
    )
    activation = function.activation(first.activation, first.weights.interleaved)
    weight_at = function.constant(f"at_{first.weight_at}")

    def run(call: ExpertsCall) -> Tensor:
        out = fw.empty(call.x.shape, dtype, call.x) if call.out is None else call.out
        function(
            {"x": call.x, "routing_weights": call.routing_weights, "ids": call.ids, "out": out},
            gate_up=gate_up(call.weights),
            down=down(call.weights),
            activation=activation,
            weight_at=weight_at,
        )
        return out

    return run


KERNELS = (
    Kernel("route", "select", prepare=_select, scorings=SCORINGS, token_range=any_count),
    Kernel("permute", "native", prepare=_permute, token_range=any_count),
    Kernel("grouped_gemm", "native", prepare=_grouped_gemm, formats=(*FORMATS,), token_range=any_count),
    Kernel("swiglu", "native", prepare=_swiglu, activations=_ACTIVATIONS, token_range=any_count),
    Kernel("unpermute", "native", prepare=_unpermute, token_range=any_count),
    Kernel("experts", "fused", prepare=_experts, formats=(*FORMATS,), activations=_ACTIVATIONS, token_range=any_count),
)
