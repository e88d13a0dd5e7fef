"""The ops in float64 NumPy, written for reading. They share no arithmetic with any backend.

Each function takes the arguments of the op of the same name, as tensors of any framework on any device,
and returns NumPy arrays. Arguments are assumed to be valid.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from moe_hal._contract import SILU, Activation, ExpertWeights, Permuted, RouterConfig, Routing, as_activation
from moe_hal._formats import Linear, format_of
from moe_hal._frameworks import Tensor, framework_of
from moe_hal._reference.formats import matrix_of

__all__ = [
    "experts",
    "grouped_gemm",
    "layer",
    "masked_experts",
    "permute",
    "route",
    "router_logits",
    "select",
    "swiglu",
    "unpermute",
]

_FLOAT32 = np.finfo(np.float32)
_INT32 = np.iinfo(np.int32)
_BLOCK = 128
_E4M3_MAX = 448.0


def _host(tensor: Tensor) -> Any:
    return framework_of(tensor).to_numpy(tensor)


def _float64(tensor: Tensor) -> Any:
    return _host(tensor).astype(np.float64)


def _finite(values: Any) -> Any:
    highest = float(_FLOAT32.max)
    return np.where(np.isnan(values), -highest, np.clip(values, -highest, highest))


def _sigmoid(values: Any) -> Any:
    return np.exp(-np.logaddexp(0.0, -values))


def _sqrt_softplus(values: Any) -> Any:
    return np.sqrt(np.logaddexp(0.0, values))


def _best_first(values: Any) -> Any:
    return np.argsort(-values, axis=-1, kind="stable")


def _scores_and_choice(logits: Tensor, config: RouterConfig, bias: Tensor | None) -> tuple[Any, Any]:
    clean = _finite(_float64(logits))
    if config.scoring == "softmax":
        powers = np.exp(clean - clean.max(axis=1, keepdims=True))
        scores = powers / powers.sum(axis=1, keepdims=True)
    else:
        scores = {"sigmoid": _sigmoid, "sqrtsoftplus": _sqrt_softplus}[config.scoring](clean)
    # Scores are fp32 by contract, and it shows: one that underflows is 0, and stays 0 when renormalised.
    scores[scores < float(_FLOAT32.smallest_subnormal) / 2] = 0.0
    if bias is None:
        return scores, clean if config.n_group == 1 else scores
    return scores, _finite(scores + _float64(bias).reshape(-1))


def _group_leaders(choice: Any, config: RouterConfig) -> Any:
    """For one token, the experts whose choices add up to each group's score: [n_group, 1 or 2]."""
    groups = choice.reshape(config.n_group, -1)
    first_of_group = np.arange(config.n_group)[:, None] * groups.shape[1]
    return first_of_group + _best_first(groups)[:, : 2 if config.group_score == "top2" else 1]


def _choose(choice: Any, config: RouterConfig) -> Any:
    ids = np.empty((len(choice), config.top_k), np.int32)
    for token, row in enumerate(choice):
        kept = _best_first(row[_group_leaders(row, config)].sum(axis=1))[: config.topk_group]
        ranking = _best_first(row)
        ids[token] = ranking[np.isin(ranking // (len(row) // config.n_group), kept)][: config.top_k]
    return ids


def _weights_and_gain(scores: Any, ids: Any, config: RouterConfig) -> tuple[Any, Any]:
    """The final weights of `ids`, and the factor [T,1] that took their scores there."""
    known = (ids >= 0) & (ids < scores.shape[1])
    chosen = np.where(known, np.take_along_axis(scores, np.where(known, ids, 0), axis=1), 0.0)
    total = chosen.sum(axis=1, keepdims=True)
    if not config.renormalize:
        divisor = np.ones_like(total)
    elif config.topk_reduce_func is not None:
        divisor = config.topk_reduce_func(chosen)
    else:
        divisor = total + config.eps if config.eps_mode == "add" else np.maximum(total, config.eps)
    gain = np.divide(config.scale, divisor, out=np.zeros_like(total), where=divisor != 0)
    return chosen * gain, gain


def router_logits(x: Tensor, weight: Tensor, *, bias: Tensor | None = None) -> Any:
    """`x @ weight.T + bias`."""
    logits = _float64(x) @ _float64(weight).T
    return logits if bias is None else logits + _float64(bias)


def route(
    logits: Tensor, config: RouterConfig, *, bias: Tensor | None = None, replay_ids: Tensor | None = None
) -> Routing:
    """A `topk_reduce_func` is called with a NumPy array."""
    scores, choice = _scores_and_choice(logits, config, bias)
    if replay_ids is None:
        ids = _choose(choice, config)
    else:
        ids = np.clip(_host(replay_ids), _INT32.min, _INT32.max).astype(np.int32)
    return Routing(_weights_and_gain(scores, ids, config)[0], ids)


def select(scores: Tensor, choice: Tensor, config: RouterConfig) -> Routing:
    """`route` from scores, and the values to choose by."""
    ids = _choose(_finite(_float64(choice)), config)
    return Routing(_weights_and_gain(_float64(scores), ids, config)[0], ids)


def permute(x: Tensor, ids: Tensor, num_experts: int, alignment: int = 1) -> Permuted:
    """`rows` is as long as the op's: the most that any ids of this shape can need."""
    x, ids = _float64(x), _host(ids)
    most_busy = min(ids.size, num_experts)
    rows = np.zeros(((most_busy + (ids.size - most_busy) // alignment) * alignment, x.shape[1]))
    offsets = np.zeros(num_experts + 1, np.int32)
    row_of = np.full(ids.shape, -1, np.int32)
    for expert in range(num_experts):
        tokens, slots = np.nonzero(ids == expert)
        places = offsets[expert] + np.arange(len(tokens))
        rows[places] = x[tokens]
        row_of[tokens, slots] = places
        offsets[expert + 1] = offsets[expert] + math.ceil(len(tokens) / alignment) * alignment
    return Permuted(rows, offsets, row_of)


def _round_to_e4m3(values: Any) -> Any:
    # Four significant bits, and a fixed step of 2^-9 among the subnormals. Ties go to even.
    step = np.exp2(np.maximum(np.frexp(values)[1] - 4.0, -9.0))
    return np.clip(np.rint(values / step) * step, -_E4M3_MAX, _E4M3_MAX)


def _through_fp8(rows: Any, power_of_two_scales: bool) -> Any:
    """What a GEMM on FP8 weights sees of `rows`. The scale and the quotient are fp32 numbers."""
    seen = np.empty_like(rows)
    for start in range(0, rows.shape[1], _BLOCK):
        block = rows[:, start : start + _BLOCK]
        scale = _float32(np.maximum(np.abs(block).max(axis=1, keepdims=True), 1e-10) / _E4M3_MAX)
        if power_of_two_scales:
            scale = np.exp2(np.ceil(np.log2(scale)))
        seen[:, start : start + _BLOCK] = _round_to_e4m3(_float32(block / scale)) * scale
    return seen


def _float32(values: Any) -> Any:
    return values.astype(np.float32).astype(np.float64)


def _linear(rows: Any, expert: int, linear: Linear, power_of_two_scales: bool, is_fp8: bool = False) -> Any:
    """`rows` through one expert of `linear`, whose parts are on the host. `is_fp8` says that they came as FP8."""
    if linear.format.fp8_activations and not is_fp8:
        rows = _through_fp8(rows, power_of_two_scales)
    result = rows @ matrix_of(linear, expert).T
    return result if linear.bias is None else result + linear.bias[expert].astype(np.float64)


def grouped_gemm(
    rows: Tensor,
    weights: Tensor,
    offsets: Tensor,
    *,
    layout: str = "out_in",
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    power_of_two_scales: bool = False,
    format: str | None = None,
    zero: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> Any:
    """With FP8 weights, the rows are quantised as the op quantises them."""
    rows = _float64(rows)
    linear = Linear(format_of(format, weights, scale), layout, weights, scale, zero, global_scale, bias).map(_host)
    bounds = np.maximum.accumulate(np.clip(_host(offsets), 0, len(rows)))
    result = np.zeros((len(rows), linear.outputs))
    for expert in np.flatnonzero(np.diff(bounds)):
        mine = slice(bounds[expert], bounds[expert + 1])
        result[mine] = _linear(rows[mine], int(expert), linear, power_of_two_scales)
    return result


def _silu(values: Any) -> Any:
    return values * _sigmoid(values)


def _clipped(values: Any, activation: Activation) -> Any:
    return np.clip(values, -activation.limit, activation.limit)


def _clamped_silu(gate: Any, up: Any, activation: Activation) -> Any:
    gate = np.minimum(gate, activation.limit)
    return gate * _sigmoid(activation.alpha * gate) * (_clipped(up, activation) + 1)


_erfc = np.vectorize(math.erfc, otypes=[np.float64])

_ACTIVATIONS: dict[str, Callable[[Any, Any, Activation], Any]] = {
    "silu": lambda gate, up, _: _silu(gate) * up,
    "gelu": lambda gate, up, _: gate * _erfc(-gate / math.sqrt(2)) / 2 * up,
    "gelu_tanh": lambda gate, up, _: (
        gate * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2 * up
    ),
    "clamped_silu": _clamped_silu,
    "limited_silu": lambda gate, up, a: _silu(np.minimum(gate, a.limit)) * _clipped(up, a),
    "capped_silu": lambda gate, up, a: np.minimum(_silu(gate), a.limit) * _clipped(up, a),
    "relu2": lambda gate, up, _: np.maximum(up, 0) ** 2,
}


def swiglu(
    x: Tensor, row_scale: Tensor | None = None, *, activation: Activation | str = SILU, interleaved: bool = False
) -> Any:
    """Any of the activations."""
    x, activation = _float64(x), as_activation(activation)
    gate, up = None, x
    if activation.gated:
        gate, up = (x[:, 0::2], x[:, 1::2]) if interleaved else np.split(x, 2, axis=1)
    result = _ACTIVATIONS[activation.kind](gate, up, activation)
    return result if row_scale is None else result * _float64(row_scale).reshape(-1, 1)


def unpermute(rows: Tensor, row_of: Tensor, weights: Tensor | None = None) -> Any:
    """Slots whose row is out of range are skipped."""
    rows, row_of = _float64(rows), _host(row_of)
    factors = np.ones(row_of.shape) if weights is None else _float64(weights)
    result = np.zeros((len(row_of), rows.shape[1]))
    for token, slot in np.argwhere((row_of >= 0) & (row_of < len(rows))):
        result[token] += factors[token, slot] * rows[row_of[token, slot]]
    return result


def _hidden_states(x: Tensor | Sequence[Tensor]) -> tuple[Any, bool]:
    """The values, and whether they came as FP8 rows and scales."""
    if not isinstance(x, (tuple, list)):
        return _float64(x), False
    rows, scales = map(_float64, x)
    return rows * scales[..., np.arange(rows.shape[-1]) // _BLOCK], True


def experts(
    x: Tensor | Sequence[Tensor],
    routing: Sequence[Tensor],
    weights: ExpertWeights,
    *,
    weight_at: str = "output",
    expert_map: Tensor | None = None,
) -> Any:
    """With FP8 weights, each GEMM's input is quantised, after any routing weight that comes before it.

    Rows that come as FP8 are not quantised again.
    """
    (values, is_fp8), factors, ids = _hidden_states(x), _float64(routing[0]), _host(routing[1])
    if expert_map is not None:
        local = np.append(_host(expert_map), -1)
        ids = local[np.where((ids >= 0) & (ids < len(local)), ids, -1)]
    gate_up, down = (linear.map(_host) for linear in weights.linears)
    result = np.zeros_like(values)
    for expert in np.unique(ids[(ids >= 0) & (ids < weights.num_experts)]):
        tokens, slots = np.nonzero(ids == expert)
        at = {"input": 1.0, "activation": 1.0, "output": 1.0, weight_at: factors[tokens, slots][:, None]}
        projected = _linear(values[tokens] * at["input"], expert, gate_up, weights.power_of_two_scales, is_fp8)
        hidden = swiglu(projected, activation=weights.activation, interleaved=weights.interleaved)
        output = _linear(hidden * at["activation"], expert, down, weights.power_of_two_scales)
        np.add.at(result, tokens, output * at["output"])
    return result


def masked_experts(x: Tensor | Sequence[Tensor], counts: Tensor, weights: ExpertWeights) -> Any:
    """Dead rows, which the op leaves unspecified, are NaN here."""
    values, is_fp8 = _hidden_states(x)
    gate_up, down = (linear.map(_host) for linear in weights.linears)
    result = np.full(values.shape, np.nan)
    for expert, count in enumerate(np.clip(_host(counts), 0, values.shape[1])):
        if count:
            projected = _linear(values[expert, :count], expert, gate_up, weights.power_of_two_scales, is_fp8)
            hidden = swiglu(projected, activation=weights.activation, interleaved=weights.interleaved)
            result[expert, :count] = _linear(hidden, expert, down, weights.power_of_two_scales)
    return result


def layer(
    x: Tensor,
    router_weight: Tensor,
    config: RouterConfig,
    weights: ExpertWeights,
    *,
    selection_bias: Tensor | None = None,
    logit_bias: Tensor | None = None,
    shared: ExpertWeights | None = None,
    shared_gate: Tensor | None = None,
    replay_ids: Tensor | None = None,
    record: Callable[[Any], object] | None = None,
    weight_at: str = "output",
) -> Any:
    """Where two experts nearly tie, fp32 may choose the other. To compare such a token, replay the op's ids."""
    routing = route(
        router_logits(x, router_weight, bias=logit_bias), config, bias=selection_bias, replay_ids=replay_ids
    )
    if record is not None:
        record(routing.ids)
    result = experts(x, routing, weights, weight_at=weight_at)
    if shared is None:
        return result
    gates = np.ones((len(result), 1)) if shared_gate is None else _sigmoid(router_logits(x, shared_gate))
    return result + experts(x, (gates, np.zeros(gates.shape, np.int32)), shared)
