"""The ops in float64 NumPy. They share no arithmetic with any backend.

Each function takes the arguments of the op of the same name, as tensors of any framework on any device,
and returns NumPy arrays. Arguments are assumed to be valid.
"""

from moe_hal._reference.ops import (
    experts,
    grouped_gemm,
    layer,
    masked_experts,
    permute,
    route,
    router_logits,
    select,
    swiglu,
    unpermute,
)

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
