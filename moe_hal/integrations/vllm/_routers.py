"""Gives vLLM's routers moe_hal's `route`. What surrounds it stays theirs: route capture, and EPLB's replicas."""

from __future__ import annotations

from typing import Any

from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

import moe_hal as mh
from moe_hal.integrations.vllm._log import leave_if
from moe_hal.integrations.vllm._mixins import mix_in
from moe_hal.plugin import SCORINGS, Tensor

NEVER_PADDED = 2  # up to here vLLM captures a graph for every batch size


def bias_of(router: Any) -> Tensor | None:
    return getattr(router, "e_score_correction_bias", None)


class _Router:
    moe_hal_config: mh.RouterConfig
    batch_invariant: bool
    masks_padding: bool

    def _compute_routing(
        self, hidden_states: Tensor, router_logits: Tensor, indices_type: Any, *, input_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        config, invariant = self.moe_hal_config, self.batch_invariant
        weights, ids = mh.route(router_logits, config, bias=bias_of(self), batch_invariant=invariant)
        # The rows that fill up a captured graph's batch should read no expert's weights.
        padding = get_moe_padding_mask(ids.shape[0]) if self.masks_padding and ids.shape[0] > NEVER_PADDED else None
        return weights, ids if padding is None else ids.masked_fill_(padding[:, None], -1)


def _config_of(router: Any, experts: int) -> mh.RouterConfig:
    kind = type(router)
    known = kind in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter, CPURouter)
    leave_if(not known, f"it is a {kind.__name__}")
    leave_if(getattr(router, "custom_routing_function", None) is not None, "the model has its own routing function")
    leave_if(getattr(router, "_hash_indices_table", None) is not None, "it chooses experts by token id")
    leave_if(router.bias_vl is not None, "image tokens have a bias of their own")
    leave_if(router.scoring_func not in SCORINGS, f"it scores with {router.scoring_func}")

    biased = bias_of(router) is not None
    grouped = kind is GroupedTopKRouter or (kind is CPURouter and router.use_grouped_topk)
    groups, kept = (router.num_expert_group, router.topk_group) if grouped else (1, 1)
    leave_if(experts % groups or experts <= groups, f"its {experts} experts do not form {groups} groups")
    leave_if(kept > groups or router.top_k > kept * experts // groups, f"{kept} groups do not hold its top-k")
    # vLLM scales a plain softmax nowhere, and a plain sigmoid only on the CPU.
    scaled = grouped or biased or (kind is CPURouter and router.scoring_func != "softmax")
    return mh.RouterConfig(
        router.top_k,
        router.scoring_func,
        n_group=groups,
        topk_group=kept,
        group_score="top2" if biased else "max",
        renormalize=bool(router.renormalize),
        scale=router.routed_scaling_factor if scaled else 1.0,
    )


def serve_router(router: Any, experts: int, batch_invariant: bool) -> None:
    """Switch `router` over, in place, or raise `LeftToVllm`."""
    router.moe_hal_config = _config_of(router, experts)
    router.batch_invariant = batch_invariant
    mix_in(router, _Router)
