"""What each op takes and returns."""

from moe_hal._contract.call import (
    OP_OF_CALL,
    OPS,
    SIGNATURE_OF,
    Call,
    ExpertsCall,
    GroupedGemmCall,
    PermuteCall,
    RouteCall,
    SwigluCall,
    UnpermuteCall,
    input_paths,
    lead_tensor,
)
from moe_hal._contract.checks import ANY_FLOAT, check_call, check_grouping
from moe_hal._contract.config import (
    LAYOUTS,
    SILU,
    WEIGHT_AT,
    Activation,
    Permuted,
    RouterConfig,
    Routing,
    as_activation,
)
from moe_hal._contract.empty import empty_result, is_empty
from moe_hal._contract.logits import logits_of
from moe_hal._contract.scoring import finish_weights, make_finite, scores_and_choice
from moe_hal._contract.weights import TENSOR_FIELDS, ExpertWeights, hold_weights

__all__ = [
    "ANY_FLOAT",
    "LAYOUTS",
    "OPS",
    "OP_OF_CALL",
    "SIGNATURE_OF",
    "SILU",
    "TENSOR_FIELDS",
    "WEIGHT_AT",
    "Activation",
    "Call",
    "ExpertWeights",
    "ExpertsCall",
    "GroupedGemmCall",
    "PermuteCall",
    "Permuted",
    "RouteCall",
    "RouterConfig",
    "Routing",
    "SwigluCall",
    "UnpermuteCall",
    "as_activation",
    "check_call",
    "check_grouping",
    "empty_result",
    "finish_weights",
    "hold_weights",
    "input_paths",
    "is_empty",
    "lead_tensor",
    "logits_of",
    "make_finite",
    "scores_and_choice",
]
