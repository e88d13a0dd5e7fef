"""Every op, and what follows from an op's contract.

A call holds an op's arguments as kernels receive them: checked, and with at least one token or row. Its tensors may
be strided views, and must not be modified. Values held in them (ids, offsets, row maps) are unchecked, so a kernel
must stay in bounds whatever they are.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

from moe_hal._base.errors import gradient_error
from moe_hal._contract import (
    experts,
    grouped_gemm,
    layer,
    masked_experts,
    permute,
    route,
    router_logits,
    swiglu,
    unpermute,
)
from moe_hal._contract.base import Op
from moe_hal._contract.weights import ExpertWeights
from moe_hal._frameworks import Tensor
from moe_hal._frameworks.storage import check_storage

Call: TypeAlias = (
    route.RouteCall
    | permute.PermuteCall
    | grouped_gemm.GroupedGemmCall
    | swiglu.SwigluCall
    | unpermute.UnpermuteCall
    | experts.ExpertsCall
    | masked_experts.MaskedExpertsCall
    | router_logits.RouterLogitsCall
    | layer.LayerCall
)

OP_OF_CALL: dict[type, Op] = {
    file.OP.call_type: file.OP
    for file in (route, permute, grouped_gemm, swiglu, unpermute, experts, masked_experts, router_logits, layer)
}
OPS = tuple(op.name for op in OP_OF_CALL.values())

# The arguments that a kernel gets only if it lists them: by the name that it lists, the call's field.
_FIELD_OF_EXTRA = {"fp8_x": "x_scale", "expert_map": "expert_map"}


def lead_tensor(call: Call) -> Tensor:
    """The tensor that decides the call's framework and platform."""
    return call[1]


def extras_of(call: Call) -> list[str]:
    if isinstance(call, route.RouteCall):
        return ["invariant_routing"] if call.batch_invariant else []
    if isinstance(call, layer.LayerCall):
        return [] if call.config.topk_reduce_func is None else ["topk_reduce_func"]
    return [extra for extra, field in _FIELD_OF_EXTRA.items() if getattr(call, field, None) is not None]


def tensors_of(call: Call) -> dict[str, Tensor]:
    """Every tensor among the call's arguments, by name."""
    arguments = OP_OF_CALL[type(call)].arguments(call)
    return {name: value for name, value in arguments.items() if isinstance(value, call.fw.tensor_type)}


def map_tensors(call: Call, function: Callable[[Tensor], Tensor]) -> Call:
    """`call` with `function` applied to each of `tensors_of`."""

    def mapped(value: Any) -> Any:
        if isinstance(value, ExpertWeights):
            return dataclasses.replace(value, **{name: function(tensor) for name, tensor in value.tensors().items()})
        return function(value) if isinstance(value, call.fw.tensor_type) else value

    make: Callable[..., Call] = type(call)
    return make(*map(mapped, call))


def check_call(call: Call) -> None:
    """Raise what the op would raise for invalid arguments."""
    tensors = tensors_of(call)
    for name, tensor in tensors.items():
        check_storage(call.fw, name, tensor)
    OP_OF_CALL[type(call)].check(call)
    for name, tensor in tensors.items():
        if call.fw.needs_grad(tensor):
            raise gradient_error(name, call.fw.name)


def is_empty(call: Call) -> bool:
    """Whether a valid call has no tokens or no rows. No kernel has to handle such a call."""
    return 0 in lead_tensor(call).shape or OP_OF_CALL[type(call)].signature(call)[1] == 0


def empty_result(call: Call) -> Any:
    op = OP_OF_CALL[type(call)]
    return op.pack(*(call.fw.zeros(shape, dtype, lead_tensor(call)) for shape, dtype in op.results(call)))


def parts_of(result: Any) -> list[Tensor]:
    """The tensors of an op's result."""
    return [part for part in result if part is not None] if isinstance(result, tuple) else [result]
