"""What users would run instead of moe_hal. They all take PyTorch tensors, with weights in layout "out_in".

Each function takes one layer's weights, and returns a function of (x, routing weights, ids).
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable

from moe_hal import ExpertWeights, RouterConfig
from moe_hal._frameworks import Tensor
from moe_hal.testing import Target

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
Peer = Callable[[ExpertWeights], Experts]


def _transformers(implementation: str, weights: ExpertWeights) -> Experts:
    import torch
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    config = Qwen3MoeConfig(
        num_experts=weights.num_experts,
        hidden_size=weights.hidden_size,
        moe_intermediate_size=weights.intermediate_size,
    )
    config._experts_implementation = implementation
    with torch.device("meta"):
        module = Qwen3MoeExperts(config)
    module.gate_up_proj = torch.nn.Parameter(weights.gate_up, requires_grad=False)
    module.down_proj = torch.nn.Parameter(weights.down, requires_grad=False)
    return lambda x, routing_weights, ids: module(x, ids.long(), routing_weights)


def _plain_torch(weights: ExpertWeights) -> Experts:
    import torch

    def run(x: Tensor, routing_weights: Tensor, ids: Tensor) -> Tensor:
        y, slots = torch.zeros_like(x), ids.flatten()
        for expert, own in enumerate(slots.argsort().split(slots.bincount().tolist())):
            if len(own):
                tokens = own // ids.shape[1]
                gate, up = (x[tokens] @ weights.gate_up[expert].T).chunk(2, dim=1)
                activated = torch.nn.functional.silu(gate) * up * routing_weights.flatten()[own, None]
                y.index_add_(0, tokens, activated @ weights.down[expert].T)
        return y

    return run


def _vllm(weights: ExpertWeights) -> Experts:
    fused_experts = importlib.import_module("vllm.model_executor.layers.fused_moe").fused_experts
    return lambda x, routing_weights, ids: fused_experts(x, weights.gate_up, weights.down, routing_weights, ids)


def has_vllm(target: Target) -> bool:
    return (target.framework, target.device.kind) == ("torch", "cuda") and bool(importlib.util.find_spec("vllm"))


def vllm_noaux_tc(logits: Tensor, config: RouterConfig, bias: Tensor) -> Tensor:
    grouped_topk, sigmoid = importlib.import_module("vllm._custom_ops").grouped_topk, 1
    grouping = config.n_group, config.topk_group, config.top_k
    return grouped_topk(logits, *grouping, config.renormalize, config.scale, bias, sigmoid)


def installed_peers(target: Target) -> dict[str, Peer]:
    peers: dict[str, Peer] = {}
    if target.framework == "torch" and importlib.util.find_spec("transformers"):
        peers = {name: functools.partial(_transformers, name) for name in ("eager", "grouped_mm")}
    return {**peers, "vllm": _vllm} if has_vllm(target) else peers


def fp32_peers(target: Target) -> dict[str, Peer]:
    """Ways to run fp32 weights in PyTorch, which on most CPUs has its only fast matmul in that dtype."""
    if (target.framework, target.device.kind) != ("torch", "cpu"):
        return {}
    return {f"fp32 {name}": peer for name, peer in {**installed_peers(target), "loop": _plain_torch}.items()}
