"""The contract of `layer`."""

from __future__ import annotations

from typing import Any, NamedTuple

from moe_hal._base.limits import MAX_EXPERTS, MAX_ROWS
from moe_hal._base.validate import check_choice, check_size
from moe_hal._contract.base import Op, Result, signature_by
from moe_hal._contract.checks import check_distinct_rows, check_operand, check_selection_bias
from moe_hal._contract.config import WEIGHT_AT, RouterConfig, as_activation
from moe_hal._contract.experts import ExpertsCall
from moe_hal._contract.route import RouteCall, check_grouping, for_kernels
from moe_hal._contract.router_logits import RouterLogitsCall, check_linear_layer
from moe_hal._contract.weights import ExpertWeights, check_weights
from moe_hal._frameworks import FLOATS, INDICES, Framework, Tensor
from moe_hal._frameworks.checks import check_tensor
from moe_hal._frameworks.storage import distinct_rows


class LayerCall(NamedTuple):
    """Returns the output [T,H] in the dtype of `x`, and the int32 ids [T,K] if `returns_ids` or else None.

    The output is `experts` on the routing that `route` makes of `router_logits`, plus the one expert of `shared` times
    `sigmoid(x @ shared_gate.T)`, or times 1 without a gate. Neither `config.scale` nor `weight_at` applies to that
    term. A kernel may write to `out` and return it; otherwise the op copies. `config.topk_reduce_func` is None for
    every kernel but the composite's. The methods give the calls that the steps would be as ops of their own.
    """

    fw: Framework
    x: Tensor
    router_weight: Tensor
    config: RouterConfig
    weights: ExpertWeights
    selection_bias: Tensor | None = None
    logit_bias: Tensor | None = None
    shared: ExpertWeights | None = None
    shared_gate: Tensor | None = None
    replay_ids: Tensor | None = None
    weight_at: str = "output"
    batch_invariant: bool = False
    returns_ids: bool = False
    out: Tensor | None = None

    def logits_call(self) -> RouterLogitsCall:
        return RouterLogitsCall(self.fw, self.x, self.router_weight, self.logit_bias, self.batch_invariant)

    def route_call(self, logits: Tensor) -> RouteCall:
        config = for_kernels(self.config)
        return RouteCall(self.fw, logits, config, self.selection_bias, self.replay_ids, None, self.batch_invariant)

    def experts_call(self, routing_weights: Tensor, ids: Tensor) -> ExpertsCall:
        """For the routed experts. It has no `out`."""
        return ExpertsCall(self.fw, self.x, routing_weights, ids, self.weights, self.weight_at, self.batch_invariant)

    def shared_call(self, gates: Tensor, zeros: Tensor) -> ExpertsCall:
        """For the shared expert, given its weights and ids, each [T,1]."""
        assert self.shared is not None
        return ExpertsCall(self.fw, self.x, gates, zeros, self.shared, "output", self.batch_invariant)


def check_sizes_of_experts(name: str, weights: Any, count: int, hidden: int) -> None:
    if not isinstance(weights, ExpertWeights):
        raise TypeError(f"{name} is a {type(weights).__name__}; expected an ExpertWeights")
    if (weights.num_experts, weights.hidden_size) != (count, hidden):
        raise ValueError(
            f"{name} has {weights.num_experts} expert(s) of hidden size {weights.hidden_size}; "
            f"expected {count} of {hidden}"
        )


def check_router(config: Any, router_weight: Tensor) -> None:
    if not isinstance(config, RouterConfig):
        raise TypeError(f"config is a {type(config).__name__}; expected a RouterConfig")
    check_size("router_weight", "experts", router_weight.shape[0], 1, MAX_EXPERTS)
    check_grouping(config, router_weight.shape[0])


def check_shared_gate(shared: ExpertWeights | None, shared_gate: Tensor | None, router_weight: Tensor) -> None:
    if shared_gate is not None:
        if shared is None:
            raise ValueError("shared_gate is given, but shared is None; expected the expert that it gates")
        check_tensor("shared_gate", shared_gate, (1, router_weight.shape[1]), FLOATS, ("router_weight", router_weight))


def _check_experts(name: str, weights: ExpertWeights, count: int, x: Tensor, stack_name: str) -> None:
    if isinstance(weights, ExpertWeights):
        check_weights(weights)  # again, since `param.data = ...` can change a tensor under its holder
    check_sizes_of_experts(name, weights, count, x.shape[1])
    check_operand("x", x, stack_name, weights.linears[0])


def _check(call: LayerCall) -> None:
    x, beside = call.x, ("x", call.x)
    check_linear_layer(call.logits_call(), "router_weight", "logit_bias")
    check_router(call.config, call.router_weight)
    experts, slots = call.router_weight.shape[0], (x.shape[0], call.config.top_k)
    check_size("x", "tokens", slots[0], 0, MAX_ROWS // slots[1])
    if call.selection_bias is not None:
        check_selection_bias("selection_bias", call.selection_bias, experts, beside)
    if call.replay_ids is not None:
        check_tensor("replay_ids", call.replay_ids, slots, INDICES, beside)
    _check_experts("weights", call.weights, experts, x, "gate_up")
    if call.shared is not None:
        _check_experts("shared", call.shared, 1, x, "shared.gate_up")
    check_shared_gate(call.shared, call.shared_gate, call.router_weight)
    check_choice("weight_at", call.weight_at, WEIGHT_AT)
    check_choice("returns_ids", call.returns_ids, (True, False))
    if call.out is not None:
        check_tensor("out", call.out, tuple(x.shape), (call.fw.dtype(x),), beside)
        check_distinct_rows(call.fw, call.out)


_COUNTED = 3


def _operands(call: LayerCall) -> tuple[object, tuple[Tensor | None, ...]]:
    _, x, router_weight, config, w, selection_bias, logit_bias, shared, gate, replay_ids, at, invariant, ids, out = call
    # Any `topk_reduce_func` gets the same kernel, and the cache keeps none alive.
    router = config if config.topk_reduce_func is None else (for_kernels(config),)
    options, tensors = w._operands
    tensors = (x, replay_ids, out, router_weight, selection_bias, logit_bias, gate, *tensors)
    if shared is None:
        return (router, options, None, at, invariant, type(invariant), ids), tensors
    of_shared, more = shared._operands
    return (router, options, of_shared, at, invariant, type(invariant), ids), tensors + more


def _most_tokens(call: LayerCall) -> int:
    most = MAX_ROWS // call.config.top_k
    return most if call.out is None else min(most, distinct_rows(call.fw, call.out))


def _results(call: LayerCall) -> list[Result]:
    output = Result(tuple(call.x.shape), call.fw.dtype(call.x))
    return [output, Result((call.x.shape[0], call.config.top_k), "int32")] if call.returns_ids else [output]


def _needs(call: LayerCall) -> list[tuple[str, str]]:
    needs = [("scorings", call.config.scoring)]
    for w in filter(None, (call.weights, call.shared)):
        needs += [("formats", w.linears[0].format.name), ("activations", as_activation(w.activation).kind)]
    return needs


def _arguments(call: LayerCall) -> dict[str, Any]:
    arguments = call._asdict()
    for prefix, weights in (("", call.weights), ("shared.", call.shared)):
        if isinstance(weights, ExpertWeights):
            arguments |= {prefix + name: tensor for name, tensor in weights.tensors().items()}
    return arguments


OP = Op(
    "layer",
    LayerCall,
    _check,
    signature_by(_operands, _COUNTED),
    _most_tokens,
    _results,
    pack=lambda output, ids=None: (output, ids),
    needs=_needs,
    arguments=_arguments,
    operands=_operands,
    counted=_COUNTED,
    is_optional=lambda call: True,
)
