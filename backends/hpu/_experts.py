"""`experts` from Gaudi's `mixture_of_experts`, with static shapes and no wait for the host."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from moe_hal.plugin import (
    ExpertsCall,
    ExpertWeights,
    Framework,
    Tensor,
    aligned,
    any_count,
    experts_objection,
    in_range,
    vendor_kernel,
)

# Gaudi's "gelu" is the tanh form. It is 2e-4 from the exact one, which only a half's tolerance allows for.
_ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu", "gelu": "gelu"}

# The op takes one tensor per expert. These are views, so they follow in-place updates, and they go when
# their holder does. Beside them is where the stacks were, in case a parameter is given other storage.
_views: weakref.WeakKeyDictionary[ExpertWeights, tuple[object, list[list[Tensor]]]] = weakref.WeakKeyDictionary()


def _objection(call: ExpertsCall, dtypes: Sequence[str]) -> str | None:
    if call.activation.kind == "gelu" and call.fw.dtype(call.x) == "float32":
        return "its GELU is the tanh form, which is too far from the exact one for float32"
    return experts_objection(call, dtypes, layouts=("out_in", "in_out"))


def _per_expert(fw: Framework, weights: ExpertWeights, split: Callable[[Tensor], list[Tensor]]) -> list[list[Tensor]]:
    stacks = (weights.gate_up, weights.down)
    if not all(map(fw.has_address, stacks)):  # nothing would show that a lazy tensor has been given other storage
        return [split(fw.detach(stack)) for stack in stacks]
    storage = [(fw.pointer(stack), fw.signature(stack)) for stack in stacks]
    known = _views.get(weights)
    if known is None or known[0] != storage:
        known = _views[weights] = storage, [split(fw.detach(stack)) for stack in stacks]
    return known[1]


def _split_paddle(stack: Tensor) -> list[Tensor]:
    # Indexing and unbind copy on a device without stride kernels. `_slice` never does.
    views = [stack._slice(expert, expert + 1) for expert in range(stack.shape[0])]
    for view in views:
        view.get_tensor()._set_dims(stack.shape[1:])
    return views


def _distinct_slots(call: ExpertsCall) -> tuple[Tensor, Tensor]:
    """int64 ids and weights in x's dtype, such that no token names one of the experts twice.

    The op is written for top-k ids, so the first of several equal slots takes their summed weight. The others,
    and skipped slots, get the id E, which the op takes for an expert on another rank.
    """
    fw, (tokens, top_k), experts = call.fw, call.ids.shape, call.weights.num_experts
    real = in_range(call.ids, experts)
    ids = fw.cast(fw.where(real, call.ids, experts), "int32")
    weights = fw.where(real, fw.cast(call.routing_weights, "float32"), 0)
    # Paddle's Gaudi kernels tell operands apart by address, so two reshapes of one tensor would get one shape.
    equal = ids.reshape([tokens, top_k, 1]) == fw.clone(ids).reshape([tokens, 1, top_k])
    slot = fw.arange(top_k, ids)
    earlier = slot.reshape([1, 1, top_k]) < fw.clone(slot).reshape([1, top_k, 1])
    is_first = fw.sum(fw.cast(equal & earlier, "float32")).reshape([tokens, top_k]) == 0
    totals = fw.sum(fw.where(equal, weights.reshape([tokens, 1, top_k]), 0)).reshape([tokens, top_k])
    ids, weights = fw.where(is_first, ids, experts), fw.where(is_first, totals, 0)
    return aligned(fw, ids, "int64"), aligned(fw, weights, fw.dtype(call.x))


@functools.cache
def _takes_chunk_size(function: Callable[..., Any]) -> bool:
    return "chunk_size" in inspect.signature(function).parameters


def _paddle_experts(ops: Any, call: ExpertsCall) -> Tensor:
    w, measure = call.weights, False
    no_chunking = [0] if _takes_chunk_size(ops.mixture_of_experts) else []
    tensors = (aligned(call.fw, call.x), *_distinct_slots(call), *_per_expert(call.fw, w, _split_paddle))
    options = (w.layout == "out_in", _ACTIVATIONS[call.activation.kind], 0, w.num_experts - 1, measure, *no_chunking)
    y, _amax = ops.mixture_of_experts(*tensors, *options)
    return y


def _torch_experts(_bridge: Any, call: ExpertsCall) -> Tensor:
    import torch

    ids, weights = _distinct_slots(call)
    gate_up, down = _per_expert(call.fw, call.weights, lambda stack: list(stack.unbind()))
    return torch.ops.hpu.mixture_of_experts(
        hidden_states=aligned(call.fw, call.x),
        expert_routing_table=ids,
        router_weights=weights,
        w12=gate_up,
        w3=down,
        permuted_weights=call.weights.layout == "out_in",
        activation=_ACTIVATIONS[call.activation.kind],
        experts_min=0,
        experts_max=call.weights.num_experts - 1,
    )


_kernel = functools.partial(
    vendor_kernel, "experts", formats=("dense",), activations=tuple(_ACTIVATIONS), token_range=any_count
)

KERNELS = [
    _kernel(
        "paddlenlp_ops",
        _paddle_experts,
        functools.partial(_objection, dtypes=["bfloat16"]),
        framework="paddle",
        package="paddlenlp_ops",
        needs=["mixture_of_experts"],
    ),
    _kernel(
        "habana",
        _torch_experts,
        functools.partial(_objection, dtypes=["bfloat16", "float16", "float32"]),
        framework="torch",
        package="habana_frameworks.torch.core",
    ),
]
