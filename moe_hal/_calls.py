"""The arguments of each op, as kernels receive them: checked, and with at least one token or row.

Tensors may be strided views, and must not be modified. Values held in them (ids, offsets, row maps)
are unchecked, so a kernel must stay in bounds whatever they are.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import NamedTuple, TypeAlias

from moe_hal._config import Activation, RouterConfig, as_activation
from moe_hal._frameworks import Framework, Tensor
from moe_hal._weights import ExpertWeights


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

_weight_fields = operator.attrgetter(*(field.name for field in dataclasses.fields(ExpertWeights)))


def lead_tensor(call: Call) -> Tensor:
    """The tensor that decides the call's framework and platform."""
    return call[1]


@functools.lru_cache(maxsize=1024)
def _tensor_positions(types: tuple[type, ...], tensor_type: type) -> list[int]:
    """Cached, since asking each argument whether it is a tensor would be most of a signature's cost."""
    return [position for position, kind in enumerate(types) if issubclass(kind, tensor_type)]


def signature_of(call: Call) -> tuple[object, ...]:
    """Equal for two calls that pass the same checks and meet the same objections.

    It raises TypeError for some invalid calls, and the checks then say which argument is at fault.
    """
    values: tuple[object, ...] = call[1:]
    if type(call) is ExpertsCall and isinstance(call.weights, ExpertWeights):
        # The holder's fields, not its identity: layers of one shape share a choice, and the cache
        # keeps no weights alive.
        values = call[1:4] + call[5:] + _weight_fields(call.weights)
    describe, tensor_type = call.fw.signature, call.fw.tensor_type
    # Types are included because 8.0 == 8, and a masked array looks like a plain one. Only one of each is valid.
    types = tuple(map(type, values))
    signature = [type(call), types, *values]
    try:
        for position in _tensor_positions(types, tensor_type):
            signature[2 + position] = describe(values[position])
        return tuple(signature)
    except (RuntimeError, ValueError) as error:
        raise TypeError(f"an argument has no strides or no address: {error}") from error
