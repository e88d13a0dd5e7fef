"""What a backend is written against. In-tree backends import nothing else of moe_hal."""

from moe_hal._base.errors import KernelFailedError, KernelUnavailable, warn_once
from moe_hal._base.limits import MAX_ROWS
from moe_hal._contract import (
    SCORINGS,
    Activation,
    Call,
    ExpertsCall,
    ExpertWeights,
    GroupedGemmCall,
    LayerCall,
    MaskedExpertsCall,
    PermuteCall,
    Permuted,
    RouteCall,
    RouterConfig,
    RouterLogitsCall,
    Routing,
    SwigluCall,
    UnpermuteCall,
    check_call,
    finish_weights,
    hold_weights,
    lead_tensor,
    make_finite,
    scores_and_choice,
)
from moe_hal._dispatch.backend import Backend, Evidence, Kernel, Runner, any_count
from moe_hal._dispatch.dispatcher import run_primitive
from moe_hal._dispatch.parts import layer_from_parts
from moe_hal._dispatch.platform import hardware_of, platform_of
from moe_hal._dispatch.tracing import run_call
from moe_hal._formats import FORMATS, FP8_BLOCK, Linear, int4_from_awq, round_rows_to_fp8
from moe_hal._frameworks import CPU, FLOATS, INDICES, ITEM_SIZE, Device, Framework, Tensor, framework_of
from moe_hal._frameworks.checks import check_stored_tensor as check_tensor
from moe_hal._frameworks.chunking import chunks, join_chunks, scratch_values
from moe_hal._frameworks.writes import spread
from moe_hal._kit.cache import cached_build
from moe_hal._kit.primitives import experts_from_primitives
from moe_hal._kit.routing import route_by, router_objection
from moe_hal._kit.saving import refuse_save_pretrained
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
from moe_hal._warmup import token_counts

__all__ = [
    "CPU",
    "FLOATS",
    "FORMATS",
    "FP8_BLOCK",
    "INDICES",
    "ITEM_SIZE",
    "MAX_ROWS",
    "SCORINGS",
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
    "KernelFailedError",
    "KernelUnavailable",
    "LayerCall",
    "Linear",
    "MaskedExpertsCall",
    "PermuteCall",
    "Permuted",
    "RouteCall",
    "RouterConfig",
    "RouterLogitsCall",
    "Routing",
    "Runner",
    "SwigluCall",
    "Tensor",
    "UnpermuteCall",
    "aligned",
    "any_count",
    "cached_build",
    "check_call",
    "check_tensor",
    "chunks",
    "dtype_objection",
    "experts_from_primitives",
    "experts_objection",
    "finish_weights",
    "framework_of",
    "gemm_objection",
    "hardware_of",
    "hold_weights",
    "host_bounds",
    "in_range",
    "int4_from_awq",
    "join_chunks",
    "layer_from_parts",
    "lead_tensor",
    "make_finite",
    "platform_of",
    "refuse_save_pretrained",
    "round_rows_to_fp8",
    "route_by",
    "router_objection",
    "run_call",
    "run_primitive",
    "scores_and_choice",
    "scratch_values",
    "spread",
    "swiglu_objection",
    "token_counts",
    "vendor_kernel",
    "warn_once",
]
