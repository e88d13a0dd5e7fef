"""Experts spread over several processes, on paddle.distributed or torch.distributed."""

from moe_hal.parallel._exchange import Dispatched
from moe_hal.parallel._expert_parallel import ExpertParallel
from moe_hal.parallel._placement import Placement, rebalance
from moe_hal.parallel._tensor_parallel import TensorParallel, shard_intermediate

__all__ = ["Dispatched", "ExpertParallel", "Placement", "TensorParallel", "rebalance", "shard_intermediate"]
