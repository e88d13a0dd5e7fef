"""The FastDeploy plugin, and FastDeploy's MoE functions with its names, results and switches, on every platform.

Like FastDeploy's own ops, the functions ignore autograd. They take Paddle, PyTorch or NumPy tensors.
"""

from moe_hal.integrations.fastdeploy._ffn import ep_prefill_ffn, moe_ffn
from moe_hal.integrations.fastdeploy._fused import fused_expert_moe
from moe_hal.integrations.fastdeploy._plugin import register
from moe_hal.integrations.fastdeploy._routing import (
    get_moe_scores,
    grouped_topk,
    moe_redundant_topk_select,
    moe_select,
    moe_topk_select,
    noaux_tc,
    noaux_tc_redundant,
)

__all__ = [
    "ep_prefill_ffn",
    "fused_expert_moe",
    "get_moe_scores",
    "grouped_topk",
    "moe_ffn",
    "moe_redundant_topk_select",
    "moe_select",
    "moe_topk_select",
    "noaux_tc",
    "noaux_tc_redundant",
    "register",
]
