"""A small random transformers model of each family."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

HIDDEN = 64
_COMMON = dict(
    hidden_size=HIDDEN,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    vocab_size=50,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
_LATENT_ATTENTION = dict(kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8)
_DEEPSEEK = dict(
    n_routed_experts=16, num_experts_per_tok=3, moe_intermediate_size=32, first_k_dense_replace=1, n_shared_experts=2
)
_GROUPS = dict(n_group=4, topk_group=2, routed_scaling_factor=2.5)
_QWEN = dict(num_experts=16, num_experts_per_tok=3, moe_intermediate_size=32, mlp_only_layers=[0])
_MIXTRAL = dict(num_local_experts=16, num_experts_per_tok=3)

# The key is the model_type, then anything that tells two variants apart.
MODELS = {
    "deepseek_v2": _DEEPSEEK | _LATENT_ATTENTION | _GROUPS | dict(topk_method="group_limited_greedy"),
    "deepseek_v2-lite": _DEEPSEEK | _LATENT_ATTENTION | _GROUPS | dict(topk_method="greedy", mlp_bias=True),
    "deepseek_v3": _DEEPSEEK | _LATENT_ATTENTION | _GROUPS,
    "deepseek_v3-kimi": _DEEPSEEK | _LATENT_ATTENTION | dict(n_group=1, topk_group=1, routed_scaling_factor=2.827),
    "ernie4_5_moe": dict(moe_num_experts=16, moe_k=3, moe_intermediate_size=32, use_bias=True, moe_norm_min=0.5),
    "ernie4_5_moe-no-shared": dict(moe_num_experts=16, moe_k=3, moe_intermediate_size=32, moe_num_shared_experts=0),
    "glm4_moe": _DEEPSEEK | dict(routed_scaling_factor=2.5, norm_topk_prob=False),
    "gpt_oss": _MIXTRAL | dict(swiglu_limit=1.5),
    "granitemoe": _MIXTRAL,
    "llama4_text": _MIXTRAL | dict(num_experts_per_tok=2, interleave_moe_layer_step=2, intermediate_size_mlp=16),
    "minimax_m2": _MIXTRAL,
    "mixtral": _MIXTRAL | dict(hidden_act="gelu"),
    "qwen2_moe": _QWEN | dict(shared_expert_intermediate_size=40),
    "qwen3_moe": _QWEN | dict(norm_topk_prob=True, hidden_act="gelu_pytorch_tanh"),
    "qwen3_next": _QWEN | dict(shared_expert_intermediate_size=40, layer_types=["full_attention"] * 2),
}


def tiny_model(name, experts_implementation="eager", **overrides):
    """In fp32, with every MoE tensor random, the biases that start at zero included. Layer 1 is a MoE layer."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name.partition("-")[0], **_COMMON | MODELS[name] | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts_implementation)
    for index in range(config.num_hidden_layers):
        for key, tensor in moe_block(model, index).state_dict().items():
            tensor.normal_(std=0.03 if "e_score" in key else 0.15)
        if name == "gpt_oss":  # transformers 5.17 fixes the limit at 7, whatever the config says
            moe_block(model, index).experts.limit = config.swiglu_limit
    return model.eval()


def moe_block(model, index):
    layer = model.model.layers[index]
    return next(getattr(layer, name) for name in ("mlp", "block_sparse_moe", "feed_forward") if hasattr(layer, name))


def run_block(block, x):
    with torch.no_grad():
        y = block(x)
    return (y[0] if isinstance(y, tuple) else y).reshape(x.shape)
