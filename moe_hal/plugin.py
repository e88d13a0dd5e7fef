"""What a backend is written against. In-tree backends import nothing else of moe_hal."""

from moe_hal._base.errors import KernelUnavailable
from moe_hal._contract import (
    Activation,
    Call,
    ExpertsCall,
    ExpertWeights,
    GroupedGemmCall,
    PermuteCall,
    Permuted,
    RouteCall,
    RouterConfig,
    Routing,
    SwigluCall,
    UnpermuteCall,
    finish_weights,
    lead_tensor,
    make_finite,
    scores_and_choice,
)
from moe_hal._dispatch.backend import Backend, Evidence, Kernel, Runner
from moe_hal._dispatch.dispatcher import run_primitive
from moe_hal._dispatch.platform import hardware_of, platform_of
from moe_hal._formats import FP8_BLOCK
from moe_hal._frameworks import CPU, FLOATS, ITEM_SIZE, Device, Framework, Tensor
from moe_hal._frameworks.chunking import chunks, join_chunks, scratch_values
from moe_hal._kit.cache import cached_build
from moe_hal._kit.vendor import (
    aligned,
    dtype_objection,
    experts_objection,
    gemm_objection,
    host_bounds,
    in_range,
    swiglu_objection,
    vendor_kernel,
)

__all__ = [
    "CPU",
    "FLOATS",
    "FP8_BLOCK",
    "ITEM_SIZE",
    "Activation",
    "Backend",
    "Call",
    "Device",
    "Evidence",
    "ExpertWeights",
    "ExpertsCall",
    "Framework",
    "GroupedGemmCall",
    "Kernel",
    "KernelUnavailable",
    "PermuteCall",
    "Permuted",
    "RouteCall",
    "RouterConfig",
    "Routing",
    "Runner",
    "SwigluCall",
    "Tensor",
    "UnpermuteCall",
    "aligned",
    "cached_build",
    "chunks",
    "dtype_objection",
    "experts_objection",
    "finish_weights",
    "gemm_objection",
    "hardware_of",
    "host_bounds",
    "in_range",
    "join_chunks",
    "lead_tensor",
    "make_finite",
    "platform_of",
    "run_primitive",
    "scores_and_choice",
    "scratch_values",
    "swiglu_objection",
    "vendor_kernel",
]
