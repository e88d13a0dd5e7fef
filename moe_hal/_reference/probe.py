"""Builds a small call that resembles a real one, and checks a kernel's answer to it against the reference.

A probe keeps the real call's framework, device, dtypes, options, kind of strides, experts and top-k. Its values
are its own, and hold what vendor kernels tend to get wrong: ties, skipped slots, duplicate ids, idle experts
and NaN padding.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from moe_hal._contract import (
    OP_OF_CALL,
    Activation,
    Call,
    ExpertsCall,
    ExpertWeights,
    GroupedGemmCall,
    LayerCall,
    MaskedExpertsCall,
    PermuteCall,
    RouteCall,
    RouterLogitsCall,
    SwigluCall,
    UnpermuteCall,
    as_activation,
    gemm_call,
    lead_tensor,
    parts_of,
    tensors_of,
    with_linears,
)
from moe_hal._formats import Linear, recipe_of
from moe_hal._frameworks import Tensor
from moe_hal._reference import ops as reference
from moe_hal._reference.accuracy import (
    assert_close,
    assert_same_bits,
    gemm_tolerance,
    layer_tolerance,
    require,
    tolerance,
)
from moe_hal._reference.inputs import random_fp8_rows, random_linear
from moe_hal._reference.routing import assert_routing, assert_selection, is_clear_choice

_TOKENS = 37  # odd, and enough for an error to average out
_MOST_EXPERTS = 1024
_MOST_ELEMENTS = 1 << 22
# Weights shrink to the first of these widths that the kernel accepts.
_WIDTHS = (64, 256, 1024)
_LIMITED = ("clamped_silu", "limited_silu", "capped_silu")


def _shrink(size: int, to: int) -> int:
    """About `to`, with the same remainder, so that the kernel meets the same ragged edge."""
    return size if size < to else to + size % to


def _spread(activation: Activation) -> float:
    """Wide enough to reach a clamp, and no wider: large values would drown an error in the curved part."""
    return min(max(1.0, activation.limit / 2), 8.0) if activation.kind in _LIMITED else 1.0


class _Inputs:
    """Seeded tensors on a call's device."""

    def __init__(self, call: Call, width: int) -> None:
        self.fw, self.device = call.fw, call.fw.device(lead_tensor(call))
        self.width, self.rng = width, np.random.default_rng(0)

    def like(self, model: Tensor | None, values: Any) -> Tensor:
        """`values` with `model`'s dtype, and strided if it is."""
        if model is None:
            return None
        values = values.astype(self.fw.dtype(model))
        if self.fw.is_contiguous(model):
            return self.fw.from_numpy(values, self.device)
        columns = values.shape[-1]
        used = slice(0, columns) if self.fw.strides(model)[-1] == 1 else slice(0, 2 * columns, 2)
        wide = np.ones((*values.shape[:-1], 2 * columns), values.dtype)
        wide[..., used] = values
        return self.fw.from_numpy(wide, self.device)[..., used]

    def normal(self, *shape: int) -> Any:
        return self.rng.standard_normal(shape)

    def columns(self, real: int, rows: int) -> int:
        """The real width, unless that many rows of it would be large."""
        return _shrink(real, max(self.width, _MOST_ELEMENTS // rows // 64 * 64))

    def slots(self, count: int, top_k: int) -> tuple[Any, Any]:
        """Indices below `count` and their weights.

        Token 0 has only skipped slots, token 1 has a duplicate, and tokens 4 and 5 have one and two live slots.
        """
        tokens = max(_TOKENS, count // top_k + 7)
        busy = np.delete(np.arange(count), 1) if count > 2 else np.arange(count)
        ids = np.resize(self.rng.permutation(busy), (tokens, top_k))
        ids[0], ids[1, -1], ids[2, 0], ids[3, -1] = -1, ids[1, 0], -1, count
        ids[4, 1:] = ids[5, :-2] = -1
        weights = np.where((ids >= 0) & (ids < count), self.rng.uniform(0.1, 1.0, ids.shape), np.nan)
        weights[4, 0] /= 8  # far from 1, so that a kernel that drops a lone weight cannot pass by luck
        return ids, weights

    def tokens(self, count: int, width: int) -> Any:
        x = self.normal(count, width)
        x[0] = np.nan  # padding, all of whose slots are skipped
        return x

    def inputs(self, model: Linear) -> int:
        """How many inputs a stack like `model` gets: few, but whole groups."""
        group = model.group_size if model.group_size in model.format.group_sizes else None
        return _shrink(model.inputs, max(self.width, group or 1))

    def linear(self, model: Linear, experts: int, outputs: int, inputs: int) -> Linear:
        """A stack like `model`, of these sizes."""
        recipe = recipe_of(model)
        if recipe.group_size not in model.format.group_sizes:  # a whole channel
            recipe = recipe._replace(group_size=None)
        made = random_linear(self.rng, model.format, (experts, outputs, inputs), "float32", model.layout, recipe)
        made = made._replace(bias=self.normal(experts, outputs))
        return model._replace(**{name: self.like(part, getattr(made, name)) for name, part in model.tensors().items()})


def _route(call: RouteCall, make: _Inputs) -> Call:
    experts = call.logits.shape[1]
    logits = np.round(2 * make.normal(_TOKENS, experts)) / 2  # few distinct values, so many ties
    logits[0] = 0
    if call.choice is not None:
        return call._replace(logits=make.like(call.logits, np.exp(logits - 4)), choice=make.like(call.choice, logits))
    logits[1], logits[2, ::2], logits[3, -1] = np.nan, np.nan, np.inf
    # A negative bias exposes dropped groups that were masked with zero.
    bias = None if call.bias is None else make.rng.choice([-2.0, -2.004], tuple(call.bias.shape))
    return call._replace(
        logits=make.like(call.logits, logits),
        bias=make.like(call.bias, bias),
        replay_ids=make.like(call.replay_ids, make.slots(experts, call.config.top_k)[0][:_TOKENS]),
    )


def _permute(call: PermuteCall, make: _Inputs) -> Call:
    experts = _shrink(int(call.num_experts), _MOST_EXPERTS)
    ids, _ = make.slots(experts, call.ids.shape[1])
    x = make.tokens(len(ids), make.columns(call.x.shape[1], ids.size + experts * call.alignment))
    return call._replace(x=make.like(call.x, x), ids=make.like(call.ids, ids), num_experts=experts)


def _grouped_gemm(call: GroupedGemmCall, make: _Inputs) -> Call:
    real = call.linear
    experts = _shrink(real.experts, _MOST_EXPERTS)
    outputs, inputs = _shrink(real.outputs, make.width), make.inputs(real)
    counts = np.resize([_TOKENS, 0, 1, 3], experts)
    offsets = 2 + np.cumsum([0, *counts])
    rows = make.normal(offsets[-1] + 3, inputs)
    rows[:2] = rows[-3:] = np.nan  # these belong to no expert
    linear = make.linear(real, experts, outputs, inputs)
    return gemm_call(
        call.fw, make.like(call.rows, rows), linear, make.like(call.offsets, offsets), call.power_of_two_scales
    )


def _swiglu(call: SwigluCall, make: _Inputs) -> Call:
    x = _spread(call.activation) * make.normal(_TOKENS, make.columns(call.x.shape[1], _TOKENS))
    scale = None if call.row_scale is None else make.normal(_TOKENS, *call.row_scale.shape[1:])
    return call._replace(x=make.like(call.x, x), row_scale=make.like(call.row_scale, scale))


def _unpermute(call: UnpermuteCall, make: _Inputs) -> Call:
    count = _TOKENS * call.row_of.shape[1]
    row_of, weights = make.slots(count, call.row_of.shape[1])
    rows = make.normal(count, make.columns(call.rows.shape[1], count))
    rows[1] = np.nan  # no slot refers to it
    return UnpermuteCall(
        call.fw, make.like(call.rows, rows), make.like(call.row_of, row_of), make.like(call.weights, weights)
    )


def _weights(
    real: ExpertWeights, make: _Inputs, experts: int | None = None, hidden: int | None = None
) -> ExpertWeights:
    experts, hidden = experts or _shrink(real.num_experts, _MOST_EXPERTS), hidden or make.inputs(real.linears[0])
    intermediate, halves = make.inputs(real.linears[1]), 2 if as_activation(real.activation).gated else 1
    gate_up = make.linear(real.linears[0], experts, halves * intermediate, hidden)
    return with_linears(real, gate_up, make.linear(real.linears[1], experts, hidden, intermediate))


def _hidden_states(call: ExpertsCall | MaskedExpertsCall, make: _Inputs, is_dead: Any, width: int) -> dict[str, Tensor]:
    """`x`, `x_scale` and `out`, with a row for each entry of `is_dead`. A dead row is NaN."""
    spread, rows = _spread(call.activation), make.normal(is_dead.size, width)
    parts = {"x": spread * rows, "out": rows * np.nan}
    if call.x_scale is not None:
        parts["x"], scales = random_fp8_rows(make.rng, *rows.shape)
        parts["x_scale"] = spread * scales
    for values in parts.values():
        values[is_dead.reshape(-1)] = np.nan
    return {name: make.like(getattr(call, name), values.reshape(*is_dead.shape, -1)) for name, values in parts.items()}


def _experts(call: ExpertsCall, make: _Inputs) -> Call:
    weights, expert_map = _weights(call.weights, make), None
    count = weights.num_experts
    if call.expert_map is not None:
        expert_map = make.rng.permutation(np.arange(-2, count + 2))
        count = len(expert_map)
    ids, routing_weights = make.slots(count, call.ids.shape[1])
    return call._replace(
        routing_weights=make.like(call.routing_weights, routing_weights),
        ids=make.like(call.ids, ids),
        weights=weights,
        expert_map=make.like(call.expert_map, expert_map),
        **_hidden_states(call, make, np.arange(len(ids)) == 0, weights.hidden_size),
    )


def _masked_experts(call: MaskedExpertsCall, make: _Inputs) -> Call:
    weights, capacity = _weights(call.weights, make), _shrink(call.x.shape[1], make.width)
    counts = np.resize([capacity + 1, 0, 1, -1, capacity // 2, capacity], weights.num_experts)
    states = _hidden_states(call, make, np.arange(capacity) >= counts[:, None], weights.hidden_size)
    return call._replace(counts=make.like(call.counts, counts), weights=weights, **states)


def _router_logits(call: RouterLogitsCall, make: _Inputs) -> Call:
    outputs = _shrink(call.weight.shape[0], _MOST_EXPERTS)
    width = make.columns(call.x.shape[1], outputs)
    return call._replace(
        x=make.like(call.x, make.normal(_TOKENS, width)),
        weight=make.like(call.weight, make.normal(outputs, width) / width**0.5),
        bias=make.like(call.bias, make.normal(outputs)),
    )


def _layer(call: LayerCall, make: _Inputs) -> Call:
    experts, spread = call.router_weight.shape[0], _spread(as_activation(call.weights.activation))
    hidden = max(make.inputs(w.linears[0]) for w in filter(None, (call.weights, call.shared)))
    router, gate = np.split(make.normal(experts + 1, hidden) / (spread * hidden**0.5), [experts])
    bias = None if call.selection_bias is None else make.rng.uniform(-1.1, -1.0, tuple(call.selection_bias.shape))
    probe = call._replace(
        router_weight=make.like(call.router_weight, router),
        logit_bias=make.like(call.logit_bias, make.normal(experts) / 2),
        selection_bias=make.like(call.selection_bias, bias),
        weights=_weights(call.weights, make, experts, hidden),
        shared=None if call.shared is None else _weights(call.shared, make, 1, hidden),
        shared_gate=make.like(call.shared_gate, gate),
        replay_ids=make.like(call.replay_ids, make.slots(experts, call.config.top_k)[0][:_TOKENS]),
        out=make.like(call.out, np.full((_TOKENS, hidden), np.nan)),
    )
    x = (spread * make.normal(4 * _TOKENS, hidden)).astype(call.fw.dtype(call.x))
    logits = reference.router_logits(x, probe.router_weight, bias=probe.logit_bias)
    clearest = np.argsort(~is_clear_choice(logits, call.config, probe.selection_bias), kind="stable")[:_TOKENS]
    return probe._replace(x=make.like(call.x, x[clearest]))


def _judge_route(call: RouteCall, result: Any) -> None:
    if call.choice is None:
        assert_routing(result, call.logits, call.config, bias=call.bias, replay_ids=call.replay_ids)
    else:
        assert_selection(result, call.logits, call.choice, call.config)


def _judge_permute(call: PermuteCall, result: Any) -> None:
    rows, offsets, row_of = reference.permute(*call[1:])
    assert_same_bits(result.offsets, offsets, "its offsets and the reference's")
    assert_same_bits(result.row_of, row_of, "its row_of and the reference's")
    assert_same_bits(result.rows, rows.astype(call.fw.dtype(call.x)), "its rows and the reference's")


def _judge_rows(call: Call, result: Tensor, expected: Any, limit: Callable[[str], float] = tolerance) -> None:
    dtype = OP_OF_CALL[type(call)].results(call)[0].dtype
    require(call.fw.dtype(result) == dtype, f"the dtype is {call.fw.dtype(result)}; expected {dtype}")
    assert_close(result, expected, limit(dtype))


def _judge_grouped_gemm(call: GroupedGemmCall, result: Tensor) -> None:
    expected = reference.grouped_gemm(**{name: value for name, value in call._asdict().items() if name != "fw"})
    _judge_rows(call, result, expected, lambda dtype: gemm_tolerance(dtype, call.linear.format.name))


def _judge_swiglu(call: SwigluCall, result: Tensor) -> None:
    expected = reference.swiglu(call.x, call.row_scale, activation=call.activation, interleaved=call.interleaved)
    _judge_rows(call, result, expected)


def _judge_unpermute(call: UnpermuteCall, result: Tensor) -> None:
    _judge_rows(call, result, reference.unpermute(*call[1:]))


def _x_of(call: ExpertsCall | MaskedExpertsCall) -> Any:
    return call.x if call.x_scale is None else (call.x, call.x_scale)


def _judge_experts(call: ExpertsCall, result: Tensor) -> None:
    routing, format = (call.routing_weights, call.ids), call.weights.linears[0].format.name
    expected = reference.experts(
        _x_of(call), routing, call.weights, weight_at=call.weight_at, expert_map=call.expert_map
    )
    _judge_rows(call, result, expected, lambda dtype: tolerance(dtype, format, call.weight_at))


def _specified(call: Call, result: Tensor) -> Any:
    """A copy on the host of what the contract says something about."""
    values = call.fw.to_numpy(result)
    if not isinstance(call, MaskedExpertsCall):
        return values.copy()
    require(values.shape == tuple(call.x.shape), f"the shape is {list(values.shape)}; expected {list(call.x.shape)}")
    return values[np.arange(values.shape[1]) < call.fw.to_numpy(call.counts)[:, None]]


def _judge_masked_experts(call: MaskedExpertsCall, result: Tensor) -> None:
    expected = reference.masked_experts(_x_of(call), call.counts, call.weights)
    live, format = call.fw.from_numpy(_specified(call, result)), call.weights.linears[0].format.name
    _judge_rows(call, live, expected[~np.isnan(expected[..., 0])], lambda dtype: tolerance(dtype, format))


def _judge_router_logits(call: RouterLogitsCall, result: Tensor) -> None:
    _judge_rows(call, result, reference.router_logits(call.x, call.weight, bias=call.bias))


def _judge_layer(call: LayerCall, result: Any) -> None:
    is_pair = isinstance(result, tuple) and len(result) == 2 and (result[1] is not None) == call.returns_ids
    require(is_pair, f"it returned a {type(result).__name__}; expected the output, and the ids if they are asked for")
    unused, ids = ("fw", "batch_invariant", "returns_ids", "out"), list[Any]()
    expected = reference.layer(**{k: v for k, v in call._asdict().items() if k not in unused}, record=ids.append)
    if call.returns_ids:
        assert_same_bits(result[1], ids[0], "its ids and the reference's")
    _judge_rows(
        call, result[0], expected, lambda dtype: layer_tolerance(dtype, call.weights, call.shared, call.weight_at)
    )


# For each op, what builds a probe and what judges its result.
_PROBES: dict[type, tuple[Callable[[Any, _Inputs], Call], Callable[[Any, Any], None]]] = {
    RouteCall: (_route, _judge_route),
    PermuteCall: (_permute, _judge_permute),
    GroupedGemmCall: (_grouped_gemm, _judge_grouped_gemm),
    SwigluCall: (_swiglu, _judge_swiglu),
    UnpermuteCall: (_unpermute, _judge_unpermute),
    ExpertsCall: (_experts, _judge_experts),
    MaskedExpertsCall: (_masked_experts, _judge_masked_experts),
    RouterLogitsCall: (_router_logits, _judge_router_logits),
    LayerCall: (_layer, _judge_layer),
}


def probes_like(call: Call) -> Iterator[Call]:
    """Probes for `call`, smallest first."""
    return (_PROBES[type(call)][0](call, _Inputs(call, width)) for width in _WIDTHS)


def single_tokens(probe: Call) -> list[Call]:
    """A probe of `experts` as a call for each token, for a kernel that takes only the smallest batches."""
    if not isinstance(probe, ExpertsCall):
        return []
    by_token = {name: getattr(probe, name) for name in ("x", "x_scale", "routing_weights", "ids", "out")}
    return [
        probe._replace(**{name: rows[token : token + 1] for name, rows in by_token.items() if rows is not None})
        for token in range(probe.x.shape[0])
    ]


def disagreement(runner: Callable[[Call], Any], probe: Call) -> str | None:
    """Run `probe`, and say how the outcome breaks the contract, if it does."""
    fw, device = probe.fw, probe.fw.device(lead_tensor(probe))
    inputs = tensors_of(probe)
    before = {name: fw.to_numpy(tensor).copy() for name, tensor in inputs.items() if name != "out"}
    result = runner(probe)
    try:
        for part in parts_of(result):
            require(isinstance(part, fw.tensor_type), f"it returned a {type(part).__name__}; expected a tensor")
            require(fw.device(part) == device, f"the result is on {fw.device(part)}; expected {device}")
        for name, values in before.items():
            assert_same_bits(inputs[name], values, f"{name} before the call and after it")
        _PROBES[type(probe)][1](probe, result)
        first = [_specified(probe, part) for part in parts_of(result)]
        for values, part in zip(first, parts_of(runner(probe)), strict=True):
            assert_same_bits(_specified(probe, part), values, "the results of two equal calls")
    except AssertionError as error:
        return str(error)
    return None
