"""The arguments of each op, as kernels receive them: checked, and with at least one token or row.

Tensors may be strided views, and must not be modified. Values held in them (ids, offsets, row maps)
are unchecked, so a kernel must stay in bounds whatever they are.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

from moe_hal._contract.config import Activation, RouterConfig, as_activation
from moe_hal._contract.weights import ExpertWeights
from moe_hal._frameworks import Framework, Tensor


class RouteCall(NamedTuple):
    """Returns `Routing`. `config.topk_reduce_func` is always None: the op applies it afterwards.

    When `choice` is given, scoring is already done: `logits` holds the scores, and `bias` is None.
    """

    fw: Framework
    logits: Tensor
    config: RouterConfig
    bias: Tensor | None = None
    replay_ids: Tensor | None = None
    choice: Tensor | None = None


class PermuteCall(NamedTuple):
    """Returns `Permuted`, with `num_rows` rows."""

    fw: Framework
    x: Tensor
    ids: Tensor
    num_experts: int
    alignment: int

    @property
    def num_rows(self) -> int:
        """The most rows that any ids of this shape can need."""
        slots = int(self.ids.shape[0] * self.ids.shape[1])
        padded = slots + min(slots, int(self.num_experts)) * (int(self.alignment) - 1)
        return padded - padded % int(self.alignment)


class GroupedGemmCall(NamedTuple):
    """Returns [R,out] in the dtype of `rows`."""

    fw: Framework
    rows: Tensor
    weights: Tensor
    offsets: Tensor
    layout: str
    bias: Tensor | None = None
    scale: Tensor | None = None
    power_of_two_scales: bool = False


class SwigluCall(NamedTuple):
    """Returns [R,I] in the dtype of `x`."""

    fw: Framework
    x: Tensor
    row_scale: Tensor | None
    activation: Activation
    interleaved: bool


class UnpermuteCall(NamedTuple):
    """Returns [T,H] in the dtype of `rows`."""

    fw: Framework
    rows: Tensor
    row_of: Tensor
    weights: Tensor | None


class ExpertsCall(NamedTuple):
    """Returns [T,H] in the dtype of `x`. A kernel may write to `out` and return it; otherwise the op copies."""

    fw: Framework
    x: Tensor
    routing_weights: Tensor
    ids: Tensor
    weights: ExpertWeights
    weight_at: str = "output"
    batch_invariant: bool = False
    out: Tensor | None = None

    @property
    def activation(self) -> Activation:
        return as_activation(self.weights.activation)


def input_paths(call: ExpertsCall) -> list[str]:
    """The tensors that `call` reads, as `operator.attrgetter` names them."""
    return ["x", "routing_weights", "ids", *(f"weights.{name}" for name in call.weights.tensors())]


Call: TypeAlias = RouteCall | PermuteCall | GroupedGemmCall | SwigluCall | UnpermuteCall | ExpertsCall

OP_OF_CALL: dict[type, str] = {
    RouteCall: "route",
    PermuteCall: "permute",
    GroupedGemmCall: "grouped_gemm",
    SwigluCall: "swiglu",
    UnpermuteCall: "unpermute",
    ExpertsCall: "experts",
}
OPS = tuple(OP_OF_CALL.values())


def lead_tensor(call: Call) -> Tensor:
    """The tensor that decides the call's framework and platform."""
    return call[1]


def _route_signature(call: RouteCall) -> tuple[object, ...]:
    fw, logits, config, bias, replay_ids, choice = call
    of = fw.signature
    return (
        config,
        of(logits),
        bias is None or of(bias),
        replay_ids is None or of(replay_ids),
        choice is None or of(choice),
    )


def _experts_signature(call: ExpertsCall) -> tuple[object, ...]:
    # The holder's fields, not its identity: layers of one shape share a choice, and the cache keeps no weights alive.
    fw, x, routing_weights, ids, w, weight_at, batch_invariant, out = call
    of = fw.signature
    return (
        of(x),
        of(routing_weights),
        of(ids),
        of(w.gate_up),
        of(w.down),
        out is None or of(out),
        w.gate_up_bias is None or of(w.gate_up_bias),
        w.down_bias is None or of(w.down_bias),
        w.gate_up_scale is None or of(w.gate_up_scale),
        w.down_scale is None or of(w.down_scale),
        (type(w), w.layout, w.interleaved, w.activation, w.power_of_two_scales),
        (weight_at, batch_invariant, type(batch_invariant)),
    )


def _any_signature(call: Call) -> tuple[object, ...]:
    of, tensor_type = call.fw.signature, call.fw.tensor_type
    # With types, because 8.0 == 8 and only one of them is valid.
    parts: list[Any] = [of(value) if isinstance(value, tensor_type) else (type(value), value) for value in call[1:]]
    return OP_OF_CALL[type(call)], *parts


# Signatures are equal for two calls that pass the same checks and meet the same objections. For some invalid calls
# there is none, and the checks then say which argument is at fault. A layer's two ops have their own, for speed.
SIGNATURE_OF: dict[type, Callable[[Any], Hashable]] = dict.fromkeys(OP_OF_CALL, _any_signature) | {
    RouteCall: _route_signature,
    ExpertsCall: _experts_signature,
}
