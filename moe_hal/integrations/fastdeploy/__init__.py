"""FastDeploy's MoE routing and expert FFN, with its names, results and environment switches, on every platform.

Like FastDeploy's own ops, these ignore autograd. They take Paddle, PyTorch or NumPy tensors.
"""

from moe_hal.integrations.fastdeploy._ffn import ep_prefill_ffn, moe_ffn
from moe_hal.integrations.fastdeploy._routing import get_moe_scores, grouped_topk, moe_select, noaux_tc

__all__ = ["ep_prefill_ffn", "get_moe_scores", "grouped_topk", "moe_ffn", "moe_select", "noaux_tc"]
