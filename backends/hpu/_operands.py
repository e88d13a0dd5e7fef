"""A call's tensors and options in the form that Gaudi's `mixture_of_experts` ops take."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from moe_hal.plugin import ExpertsCall, ExpertWeights, Tensor, aligned, in_range

# Gaudi's "gelu" is the tanh form. It is 2e-4 from the exact one, which only a half's tolerance allows for.
ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu", "gelu": "gelu"}

# The ops take one tensor per expert. These are views, so they follow in-place updates, and they go when
# their holder does. Beside them is where the stacks were, in case a parameter is given other storage.
_views: weakref.WeakKeyDictionary[ExpertWeights, tuple[object, dict[str, list[Tensor]]]] = weakref.WeakKeyDictionary()


def _unbind(stack: Tensor) -> list[Tensor]:
    return list(stack.unbind())


def per_expert(call: ExpertsCall, split: Callable[[Tensor], list[Tensor]] = _unbind) -> dict[str, list[Tensor]]:
    """Each of the weights' tensors, by its field's name, as a list of views."""
    fw, stacks = call.fw, call.weights.tensors()
    storage = [(fw.pointer(stack), fw.signature(stack)) for stack in stacks.values()]
    known = _views.get(call.weights)
    # Nothing would show that a lazy tensor has been given other storage.
    if known is None or known[0] != storage or not all(map(fw.has_address, stacks.values())):
        known = _views[call.weights] = storage, {name: split(fw.detach(stack)) for name, stack in stacks.items()}
    return known[1]


def distinct_slots(call: ExpertsCall, id_dtype: str) -> tuple[Tensor, Tensor]:
    """Ids, and weights in x's dtype, such that no token names one of the experts twice.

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
    return aligned(fw, ids, id_dtype), aligned(fw, weights, fw.dtype(call.x))
