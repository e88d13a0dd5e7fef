"""Checks each op's arguments. Dispatch runs these once per call signature."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moe_hal._base.errors import gradient_error
from moe_hal._base.limits import MAX_ALIGNMENT, MAX_EXPERTS, MAX_ROWS, MAX_TOP_K, MAX_WIDTH
from moe_hal._base.validate import check_choice, check_count, check_size
from moe_hal._contract.call import Call, ExpertsCall, GroupedGemmCall, PermuteCall, RouteCall, SwigluCall, UnpermuteCall
from moe_hal._contract.config import LAYOUTS, WEIGHT_AT, RouterConfig
from moe_hal._contract.weights import ExpertWeights, check_weights
from moe_hal._formats import QUANTIZATIONS, check_projection
from moe_hal._frameworks import FLOATS, INDICES, Tensor
from moe_hal._frameworks.checks import check_tensor
from moe_hal._frameworks.storage import check_storage, repeats_elements

ANY_FLOAT = (*FLOATS, "float64")


def _check_rows(name: str, tensor: Tensor, letters: tuple[str, str]) -> tuple[int, int]:
    rows, width = check_tensor(name, tensor, letters, FLOATS, None)
    check_size(name, "rows", rows, 0, MAX_ROWS)
    check_size(name, "columns", width, 1, MAX_WIDTH)
    return rows, width


def _check_slots(name: str, tensor: Tensor, tokens: int | str, beside: tuple[str, Tensor]) -> tuple[int, int]:
    count, top_k = check_tensor(name, tensor, (tokens, "K"), INDICES, beside)
    check_size(name, "slots per token", top_k, 1, MAX_TOP_K)
    check_size(name, "slots", count * top_k, 0, MAX_ROWS)
    return count, top_k


def check_grouping(config: RouterConfig, experts: int) -> None:
    """Check that `config` can choose among this many experts."""
    if experts % config.n_group:
        raise ValueError(f"n_group is {config.n_group}; expected a divisor of the {experts} experts")
    group_size = experts // config.n_group
    if config.top_k > config.topk_group * group_size:
        raise ValueError(
            f"top_k is {config.top_k}; expected at most {config.topk_group * group_size}, "
            f"the experts in {config.topk_group} kept group(s) of {group_size}"
        )


def _check_route(call: RouteCall) -> None:
    config, beside = call.config, ("logits", call.logits)
    tokens, experts = _check_rows("logits", call.logits, ("T", "E"))
    check_size("logits", "experts", experts, 1, MAX_EXPERTS)
    check_grouping(config, experts)
    if call.bias is not None:
        shape = (1, experts) if len(getattr(call.bias, "shape", ())) == 2 else (experts,)
        check_tensor("bias", call.bias, shape, FLOATS, beside)
    if call.replay_ids is not None:
        check_tensor("replay_ids", call.replay_ids, (tokens, config.top_k), INDICES, beside)
    if call.choice is not None:
        check_tensor("scores_with_bias", call.choice, (tokens, experts), FLOATS, ("scores", call.logits))


def _check_permute(call: PermuteCall) -> None:
    tokens, _ = _check_rows("x", call.x, ("T", "H"))
    _check_slots("ids", call.ids, tokens, ("x", call.x))
    check_count("num_experts", call.num_experts, MAX_EXPERTS)
    check_count("alignment", call.alignment, MAX_ALIGNMENT)
    check_size("the result", "rows", call.num_rows, 0, MAX_ROWS)


def _check_operand(name: str, tensor: Tensor, weights_name: str, weights: Tensor, call: Call) -> None:
    dtype = call.fw.dtype(tensor)
    check_tensor(weights_name, weights, "EMN", (dtype, *QUANTIZATIONS), (name, tensor))


def _check_grouped_gemm(call: GroupedGemmCall) -> None:
    _check_rows("rows", call.rows, ("R", "in"))
    check_choice("layout", call.layout, LAYOUTS)
    check_choice("power_of_two_scales", call.power_of_two_scales, (True, False))
    experts, _, inputs = check_projection(
        ("weights", "bias", "scale"), call.weights, call.bias, call.scale, call.layout
    )
    if call.power_of_two_scales and call.fw.dtype(call.weights) != "float8_e4m3fn":
        raise ValueError("power_of_two_scales is True, but the weights are not FP8; expected False")
    _check_operand("rows", call.rows, "weights", call.weights, call)
    check_tensor("rows", call.rows, ("R", inputs), FLOATS, None)
    check_tensor("offsets", call.offsets, (experts + 1,), INDICES, ("rows", call.rows))


def _check_swiglu(call: SwigluCall) -> None:
    rows, width = _check_rows("x", call.x, ("R", "2I"))
    if width % 2:
        raise ValueError(f"x has {width} columns; expected an even number, 2I")
    check_choice("interleaved", call.interleaved, (True, False))
    if call.row_scale is not None:
        shape = (rows, 1) if len(getattr(call.row_scale, "shape", ())) == 2 else (rows,)
        check_tensor("row_scale", call.row_scale, shape, ANY_FLOAT, ("x", call.x))


def _check_unpermute(call: UnpermuteCall) -> None:
    _check_rows("rows", call.rows, ("R", "H"))
    slots = _check_slots("row_of", call.row_of, "T", ("rows", call.rows))
    if call.weights is not None:
        check_tensor("weights", call.weights, slots, ANY_FLOAT, ("rows", call.rows))


def _check_experts(call: ExpertsCall) -> None:
    if not isinstance(call.weights, ExpertWeights):
        raise TypeError(f"weights is a {type(call.weights).__name__}; expected an ExpertWeights")
    check_weights(call.weights)  # again, since `param.data = ...` can change a tensor under its holder
    _check_rows("x", call.x, ("T", "H"))
    _check_operand("x", call.x, "gate_up", call.weights.gate_up, call)
    shape = check_tensor("x", call.x, ("T", call.weights.hidden_size), FLOATS, None)
    slots = _check_slots("routing ids", call.ids, shape[0], ("x", call.x))
    check_tensor("routing weights", call.routing_weights, slots, ANY_FLOAT, ("x", call.x))
    check_choice("weight_at", call.weight_at, WEIGHT_AT)
    check_choice("batch_invariant", call.batch_invariant, (True, False))
    if call.out is not None:
        check_tensor("out", call.out, shape, (call.fw.dtype(call.x),), ("x", call.x))
        if repeats_elements(call.fw, call.out):
            strides = list(call.fw.strides(call.out))
            raise ValueError(f"out has strides {strides}, so it overlaps itself; expected an address for each element")


_CHECKS: dict[type, Callable[[Any], None]] = {
    RouteCall: _check_route,
    PermuteCall: _check_permute,
    GroupedGemmCall: _check_grouped_gemm,
    SwigluCall: _check_swiglu,
    UnpermuteCall: _check_unpermute,
    ExpertsCall: _check_experts,
}


def _named_tensors(call: Call) -> dict[str, Tensor]:
    values = call._asdict()
    if isinstance(call, ExpertsCall) and isinstance(call.weights, ExpertWeights):
        values |= call.weights.tensors()
    return {name: value for name, value in values.items() if isinstance(value, call.fw.tensor_type)}


def check_call(call: Call) -> None:
    tensors = _named_tensors(call)
    for name, tensor in tensors.items():
        check_storage(call.fw, name, tensor)
    _CHECKS[type(call)](call)
    for name, tensor in tensors.items():
        if call.fw.needs_grad(tensor):
            raise gradient_error(name, call.fw.name)
