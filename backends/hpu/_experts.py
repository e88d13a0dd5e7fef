"""`experts` from Gaudi's `mixture_of_experts`, with static shapes and no wait for the host."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from moe_hal.backends.hpu._operands import ACTIVATIONS, distinct_slots, per_expert
from moe_hal.plugin import (
    ExpertsCall,
    Tensor,
    aligned,
    any_count,
    experts_objection,
    vendor_kernel,
)


def _objection(call: ExpertsCall, dtypes: Sequence[str]) -> str | None:
    if call.activation.kind == "gelu" and call.fw.dtype(call.x) == "float32":
        return "its GELU is the tanh form, which is too far from the exact one for float32"
    return experts_objection(call, dtypes, layouts=("out_in", "in_out"))


def _split_paddle(stack: Tensor) -> list[Tensor]:
    # Indexing and unbind copy on a device without stride kernels. `_slice` never does.
    views = [stack._slice(expert, expert + 1) for expert in range(stack.shape[0])]
    for view in views:
        view.get_tensor()._set_dims(stack.shape[1:])
    return views


@functools.cache
def _takes_chunk_size(function: Callable[..., Any]) -> bool:
    return "chunk_size" in inspect.signature(function).parameters


def _paddle_experts(ops: Any, call: ExpertsCall) -> Tensor:
    w, measure = call.weights, False
    no_chunking = [0] if _takes_chunk_size(ops.mixture_of_experts) else []
    lists = per_expert(call, _split_paddle)
    tensors = (aligned(call.fw, call.x), *distinct_slots(call, "int64"), lists["gate_up"], lists["down"])
    options = (w.layout == "out_in", ACTIVATIONS[call.activation.kind], 0, w.num_experts - 1, measure, *no_chunking)
    y, _amax = ops.mixture_of_experts(*tensors, *options)
    return y


def _torch_experts(_bridge: Any, call: ExpertsCall) -> Tensor:
    import torch

    (ids, weights), lists = distinct_slots(call, "int64"), per_expert(call)
    return torch.ops.hpu.mixture_of_experts(
        hidden_states=aligned(call.fw, call.x),
        expert_routing_table=ids,
        router_weights=weights,
        w12=lists["gate_up"],
        w3=lists["down"],
        permuted_weights=call.weights.layout == "out_in",
        activation=ACTIVATIONS[call.activation.kind],
        experts_min=0,
        experts_max=call.weights.num_experts - 1,
    )


_kernel = functools.partial(
    vendor_kernel, "experts", formats=("dense",), activations=tuple(ACTIVATIONS), token_range=any_count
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
