"""The model families that moe_hal can load. The docs' list is generated from this table."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from moe_hal._models.family import Family, key


def _like(base: Family, models: str, *model_types: str, **differences: Any) -> Family:
    return replace(base, models=models, model_types=model_types, **differences)


# A softmax over the chosen logits alone, as these models' code has it, is the same as a renormalised one.
_MIXTRAL = Family("Mixtral", ("mixtral",), width=key("intermediate_size"), blocks=("block_sparse_moe", "mlp"))
_GRANITE = _like(_MIXTRAL, "Granite-3", "granitemoe", blocks=("block_sparse_moe",), routers=("router.layer", "router"))
_MINIMAX_M2 = _like(
    _MIXTRAL,
    "MiniMax-M2",
    "minimax_m2",
    scoring="sigmoid",
    selection_bias=True,
    fp32_router=True,
    selection_biases=("e_score_correction_bias", "gate.e_score_correction_bias"),
)
_QWEN3 = Family(
    "Qwen3-MoE",
    ("qwen3_moe",),
    experts=key("num_experts", "num_local_experts"),
    renormalize=key("norm_topk_prob", default=False),
)
_QWEN2 = _like(
    _QWEN3,
    "Qwen2-MoE",
    "qwen2_moe",
    shared_width=key("shared_expert_intermediate_size"),
    shared=("shared_expert",),
    shared_gate="shared_expert_gate",
)
_QWEN3_NEXT = _like(
    _QWEN2, "Qwen3-Next", "qwen3_next", renormalize=key("norm_topk_prob", default=True), mtp="mtp.layers.{index}."
)
_GLM4 = Family(
    "GLM-4.5 to 4.7",
    ("glm4_moe",),
    experts=key("n_routed_experts", "num_local_experts", "num_experts"),
    scoring="sigmoid",
    selection_bias=True,
    n_group=key("n_group", default=1),
    topk_group=key("topk_group", default=1),
    renormalize=key("norm_topk_prob", default=True),
    eps=1e-20,
    scale=key("routed_scaling_factor", default=1.0),
    fp32_router=True,
    shared_count=key("n_shared_experts", default=1),
    dense_layers={"first_k_dense_replace": 1},
    mtp="layers.{layer}.",
    paddle_router="out_in",
)
_GLM5 = _like(
    _GLM4,
    "GLM-5 to 5.2",
    "glm_moe_dsa",
    scale=key("routed_scaling_factor", default=2.5),
    dense_layers={"first_k_dense_replace": 3},
)
_DEEPSEEK_V3 = _like(
    _GLM5,
    "DeepSeek-V3, R1 and V3.2",
    "deepseek_v3",
    "deepseek_v32",
    n_group=key("n_group", default=8),
    topk_group=key("topk_group", default=4),
    layers=("layers", "blocks"),  # transformers saves Kimi-K2.5 as this family, and renames its layers
    paddle_router="in_out",
)

ROWS = (
    _like(
        _GLM4,
        "DeepSeek-V2",
        "deepseek_v2",
        scoring="softmax",
        selection_bias=False,
        topk_method=key("topk_method", default="greedy"),
        renormalize=False,
        shared_count=key("n_shared_experts", default=2),
        dense_layers={},
        mtp=None,
        paddle_router="in_out",
    ),
    _DEEPSEEK_V3,
    _like(
        _GLM4,
        "DeepSeek-V4",
        "deepseek_v4",
        scoring=key("scoring_func", default="sqrtsoftplus"),
        n_group=1,
        topk_group=1,
        renormalize=True,
        scale=key("routed_scaling_factor", default=1.5),
        hash_layers=key("num_hash_layers", default=3),
        clamp="limited_silu",
        limit=key("swiglu_limit", default=10.0),
        dense_layers={},
        mtp="mtp.{index}.",
        blocks=("ffn", "mlp"),
        selection_biases=("gate.bias", "gate.e_score_correction_bias"),
    ),
    Family(
        "ERNIE-4.5",
        ("ernie4_5_moe",),
        experts=key("moe_num_experts", "num_experts"),
        top_k=key("moe_k", "num_experts_per_tok"),
        selection_bias=key("moe_use_aux_free", default=True),
        eps=key("moe_norm_min", default=1e-12),
        eps_mode="clamp",
        fp32_router=True,
        shared_count=key("moe_num_shared_experts", default=2),
        dense_layers={"moe_layer_start_index": 1},
        selection_biases=("moe_statics.e_score_correction_bias", "gate.moe_statics.e_score_correction_bias"),
    ),
    _GLM4,
    _like(_GLM4, "GLM-4.7-Flash", "glm4_moe_lite", scale=key("routed_scaling_factor", default=1.8)),
    _GLM5,
    _like(
        _GLM5, "GLM-5.3", "glm5_next", "glm5_next_text", clamp="limited_silu", limit=key("swiglu_limit", default=10.0)
    ),
    Family(
        "gpt-oss",
        ("gpt_oss",),
        top_k=key("num_experts_per_tok", "experts_per_token"),
        width=key("intermediate_size"),
        hidden_act="silu",
        clamp="clamped_silu",
        limit=key("swiglu_limit", default=7.0),
        alpha=key("swiglu_alpha", default=1.702),
        biased=True,
        routers=("router",),
        stack_layouts=("in_out",),
        interleaved=True,
    ),
    _GRANITE,
    _like(
        _GRANITE,
        "Granite-4",
        "granitemoehybrid",
        "granitemoeshared",
        shared_width=key("shared_intermediate_size", default=0),
        shared_beside=("shared_mlp",),
    ),
    _like(_GLM4, "Kimi-K2 and K2.5", "kimi_k2", "kimi_k25", scale=key("routed_scaling_factor"), dense_layers={}),
    Family(
        "LFM2",
        ("lfm2_moe",),
        experts=key("num_experts"),
        scoring="sigmoid",
        selection_bias=key("use_expert_bias", default=True),
        renormalize=key("norm_topk_prob", default=True),
        eps=1e-6,
        scale=key("routed_scaling_factor", default=1.0),
        hidden_act="silu",
        dense_layers={"num_dense_layers": 2},
        blocks=("feed_forward",),
        selection_biases=("expert_bias",),
    ),
    Family(
        "Llama-4",
        ("llama4", "llama4_text"),
        scoring="sigmoid",
        renormalize=False,
        eps=1e-20,
        weight_at="input",
        width=key("intermediate_size"),
        shared_width=key("intermediate_size"),
        blocks=("feed_forward",),
        routers=("router",),
        shared=("shared_expert",),
        stack_layouts=("in_out",),
    ),
    _like(_GLM4, "MiMo-V2", "mimo_v2_flash", shared_count=0, mtp=None),
    _MINIMAX_M2,
    _like(
        _MINIMAX_M2,
        "MiniMax-M3",
        "minimax_m3",
        "minimax_m3_vl",
        "minimax_m3_vl_text",
        scale=key("routed_scaling_factor", default=2.0),
        hidden_act="silu",
        clamp="clamped_silu",
        limit=key("swiglu_limit", default=7.0),
        alpha=key("swiglu_alpha", default=1.702),
        shared_width=key("shared_intermediate_size"),
    ),
    _MIXTRAL,
    _like(
        _GLM4,
        "Nemotron-3",
        "nemotron_h",
        gated=False,
        hidden_act=key("mlp_hidden_act", default="relu2"),
        latent_size=key("moe_latent_size", default=0),
        shared_count=0,
        shared_width=key("moe_shared_expert_intermediate_size"),
        dense_layers={},
        layer_kinds=("layers_block_type", "layer_types", "hybrid_override_pattern"),
        mtp=None,
        unrelated=("use_bias",),  # Mamba's
        blocks=("mixer",),
    ),
    _QWEN2,
    _QWEN3,
    _QWEN3_NEXT,
    # Qwen publishes these stacks as [E, in, out], and transformers saves them as [E, out, in].
    _like(
        _QWEN3, "Qwen3-VL", "qwen3_vl_moe", "qwen3_vl_moe_text", renormalize=True, stack_layouts=("in_out", "out_in")
    ),
    _like(_QWEN3_NEXT, "Qwen3.5", "qwen3_5_moe", "qwen3_5_moe_text", renormalize=True),
    Family(
        "Step-3.5 and 3.7",
        ("step3p5", "step3p7"),
        experts=key("n_routed_experts", "moe_num_experts", "num_experts", "num_local_experts"),
        top_k=key("num_experts_per_tok", "moe_top_k"),
        scoring="sigmoid",
        selection_bias=True,
        scale=key("moe_router_scaling_factor", default=1.0),
        fp32_router=True,
        hidden_act="silu",
        clamp="capped_silu",
        limit=key("swiglu_limits", default=0.0),
        shared_limit=key("swiglu_limits_shared", default=0.0),
        shared_width=key("share_expert_dim", "share_expert_dims"),
        dense_layers={"first_k_dense_replace": 3},
        blocks=("moe", "mlp"),
        selection_biases=("router_bias", "gate.e_score_correction_bias"),
        shared_beside=("share_expert",),
    ),
)
FAMILIES = {model_type: family for family in ROWS for model_type in family.model_types}
