"""What each op takes and returns. An op has one file here, which `ops` lists."""

from moe_hal._contract.base import Op
from moe_hal._contract.checks import ANY_FLOAT
from moe_hal._contract.config import (
    SCORINGS,
    SILU,
    WEIGHT_AT,
    Activation,
    Permuted,
    RouterConfig,
    Routing,
    as_activation,
)
from moe_hal._contract.experts import ExpertsCall
from moe_hal._contract.grouped_gemm import GroupedGemmCall, gemm_call
from moe_hal._contract.hidden_states import rows_and_scales
from moe_hal._contract.layer import LayerCall
from moe_hal._contract.masked_experts import MaskedExpertsCall
from moe_hal._contract.ops import (
    OP_OF_CALL,
    OPS,
    Call,
    check_call,
    empty_result,
    extras_of,
    is_empty,
    lead_tensor,
    parts_of,
    tensors_of,
)
from moe_hal._contract.permute import PermuteCall
from moe_hal._contract.route import RouteCall, check_grouping, for_kernels
from moe_hal._contract.router_logits import RouterLogitsCall
from moe_hal._contract.scoring import finish_weights, make_finite, scores_and_choice
from moe_hal._contract.swiglu import SwigluCall
from moe_hal._contract.unpermute import UnpermuteCall
from moe_hal._contract.weights import (
    FIELD_OF_PART,
    TENSOR_FIELDS,
    ExpertWeights,
    fields_of,
    hold_weights,
    quantize_like,
    stated_format,
    with_linears,
)
from moe_hal._formats import LAYOUTS

__all__ = [
    "ANY_FLOAT",
    "FIELD_OF_PART",
    "LAYOUTS",
    "OPS",
    "OP_OF_CALL",
    "SCORINGS",
    "SILU",
    "TENSOR_FIELDS",
    "WEIGHT_AT",
    "Activation",
    "Call",
    "ExpertWeights",
    "ExpertsCall",
    "GroupedGemmCall",
    "LayerCall",
    "MaskedExpertsCall",
    "Op",
    "PermuteCall",
    "Permuted",
    "RouteCall",
    "RouterConfig",
    "RouterLogitsCall",
    "Routing",
    "SwigluCall",
    "UnpermuteCall",
    "as_activation",
    "check_call",
    "check_grouping",
    "empty_result",
    "extras_of",
    "fields_of",
    "finish_weights",
    "for_kernels",
    "gemm_call",
    "hold_weights",
    "is_empty",
    "lead_tensor",
    "make_finite",
    "parts_of",
    "quantize_like",
    "rows_and_scales",
    "scores_and_choice",
    "stated_format",
    "tensors_of",
    "with_linears",
]
