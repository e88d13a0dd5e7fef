"""A small random transformers model of each family."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

HIDDEN, VOCABULARY = 64, 50
_COMMON = dict(
    hidden_size=HIDDEN,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    vocab_size=VOCABULARY,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
WIDTH = object()  # stands for the experts' width, which a test chooses
_LATENT_ATTENTION = dict(kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8)
_INDEXER = dict(index_head_dim=16, index_n_heads=2)
_SPARSE = dict(num_experts_per_tok=3, moe_intermediate_size=WIDTH, intermediate_size=40)
_ROUTED = _SPARSE | dict(n_routed_experts=16)
_DEEPSEEK = _ROUTED | dict(first_k_dense_replace=1, n_shared_experts=2)
_GROUPS = dict(n_group=4, topk_group=2, routed_scaling_factor=2.5)
_DEEPSEEK_V4 = dict(n_routed_experts=16, num_experts_per_tok=3, moe_intermediate_size=WIDTH, swiglu_limit=1.5)
_DEEPSEEK_V4 |= _INDEXER | dict(num_key_value_heads=1, head_dim=16, q_lora_rank=8, o_lora_rank=8, o_groups=2)
_NEMOTRON = _ROUTED | dict(hybrid_override_pattern="*E", moe_shared_expert_intermediate_size=WIDTH, head_dim=16)
_ERNIE = dict(moe_num_experts=16, moe_k=3, moe_intermediate_size=WIDTH, intermediate_size=40)
_QWEN = _SPARSE | dict(num_experts=16, mlp_only_layers=[0])
_QWEN_SHARED = dict(shared_expert_intermediate_size=40, layer_types=["full_attention"] * 2)
_MIXTRAL = dict(num_local_experts=16, num_experts_per_tok=3, intermediate_size=WIDTH)

# The key is the model_type, then anything that tells two variants apart.
MODELS = {
    "deepseek_v2": _DEEPSEEK | _LATENT_ATTENTION | _GROUPS | dict(topk_method="group_limited_greedy"),
    "deepseek_v2-lite": _DEEPSEEK | _LATENT_ATTENTION | _GROUPS | dict(topk_method="greedy", mlp_bias=True),
    "deepseek_v3": _DEEPSEEK | _LATENT_ATTENTION | _GROUPS,
    "deepseek_v3-kimi": _DEEPSEEK | _LATENT_ATTENTION | dict(n_group=1, topk_group=1, routed_scaling_factor=2.827),
    "deepseek_v32": _DEEPSEEK | _LATENT_ATTENTION | _INDEXER | _GROUPS,
    "deepseek_v4": _DEEPSEEK_V4 | dict(num_hash_layers=1),
    "deepseek_v4-hashed": _DEEPSEEK_V4 | dict(num_hash_layers=2, scoring_func="sigmoid", mlp_bias=True),
    "ernie4_5_moe": _ERNIE | dict(use_bias=True, moe_norm_min=0.5),
    "ernie4_5_moe-no-shared": _ERNIE | dict(moe_num_shared_experts=0),
    "glm4_moe": _DEEPSEEK | dict(routed_scaling_factor=2.5, norm_topk_prob=False),
    "glm4_moe_lite": _ROUTED | _LATENT_ATTENTION,
    "glm5_next": _ROUTED
    | _LATENT_ATTENTION
    | _INDEXER
    | dict(
        mlp_layer_types=["dense", "sparse"], swiglu_limit=1.5, qk_rope_head_dim=0, linear_num_heads=2, linear_head_dim=8
    ),
    "glm_moe_dsa": _DEEPSEEK | _LATENT_ATTENTION | _INDEXER,
    "gpt_oss": _MIXTRAL | dict(swiglu_limit=1.5),
    "granitemoe": _MIXTRAL,
    "granitemoehybrid": _MIXTRAL | dict(shared_intermediate_size=WIDTH, layer_types=["attention"] * 2, mamba_n_heads=2),
    "granitemoeshared": _MIXTRAL | dict(shared_intermediate_size=40),
    "kimi_k25": _DEEPSEEK | _LATENT_ATTENTION | dict(n_group=1, topk_group=1, routed_scaling_factor=2.827),
    "lfm2_moe": _SPARSE | dict(num_experts=16, num_dense_layers=1, layer_types=["conv", "full_attention"]),
    "lfm2_moe-no-bias": _SPARSE
    | dict(num_experts=16, num_dense_layers=0, layer_types=["conv"] * 2, use_expert_bias=False, norm_topk_prob=False),
    "llama4_text": _MIXTRAL | dict(num_experts_per_tok=2, interleave_moe_layer_step=2, intermediate_size_mlp=16),
    "mimo_v2_flash": _ROUTED | dict(num_key_value_heads=1, routed_scaling_factor=None),
    "minimax_m2": _MIXTRAL,
    "minimax_m3_vl": _MIXTRAL
    | dict(shared_intermediate_size=40, dense_intermediate_size=40, moe_layer_freq=[0, 1], swiglu_limit=1.5),
    "mixtral": _MIXTRAL | dict(hidden_act="gelu"),
    "nemotron_h": _NEMOTRON | _GROUPS | dict(moe_latent_size=32, mlp_bias=True),
    "nemotron_h-nano": _NEMOTRON,
    "qwen2_moe": _QWEN | dict(shared_expert_intermediate_size=40),
    "qwen3_5_moe": _SPARSE | _QWEN_SHARED | dict(num_experts=16),
    "qwen3_moe": _QWEN | dict(norm_topk_prob=True, hidden_act="gelu_pytorch_tanh"),
    "qwen3_next": _QWEN | _QWEN_SHARED,
    "qwen3_vl_moe": _QWEN,
    "step3p7": _ROUTED
    | dict(
        moe_layers_enum="1",
        share_expert_dim=WIDTH,
        moe_router_scaling_factor=3.0,
        head_dim=16,
        sliding_window=8,
        swiglu_limits=[0, 1.5],
        swiglu_limits_shared=[0, 0.75],
    ),
}

# These are published with a vision tower, which gives their tensors other names.
_TOWER = dict(hidden_size=32, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
_QWEN_TOWER = dict(hidden_size=16, intermediate_size=16, depth=1, num_heads=2, out_hidden_size=HIDDEN)
_VISION = {
    "glm5_next": _QWEN_TOWER | dict(projection_intermediate_size=16),
    "kimi_k25": _TOWER,
    "minimax_m3_vl": _TOWER,
    "qwen3_5_moe": _QWEN_TOWER,
    "qwen3_vl_moe": _QWEN_TOWER | dict(deepstack_visual_indexes=[]),
    "step3p7": dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=28),
}


def model_type_of(name):
    model_type = name.partition("-")[0]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    return model_type


def tiny_model(name, experts_implementation="eager", width=48, **overrides):
    """In fp32, with every MoE tensor random, the biases that start at zero included. Layer 1 is a MoE layer."""
    torch.manual_seed(0)
    model_type, auto = model_type_of(name), transformers.AutoModelForCausalLM
    values = {key: width if value is WIDTH else value for key, value in (_COMMON | MODELS[name] | overrides).items()}
    if model_type in _VISION:
        values = {"text_config": values, "vision_config": dict(_VISION[model_type])}
        auto = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(model_type, **values)
    model = auto.from_config(config, experts_implementation=experts_implementation)
    for index in range(len(layers_of(model))):
        for module in filter(None, (moe_block(model, index), shared_mlp(model, index))):
            for key, tensor in module.state_dict().items():
                if "tid2eid" in key:
                    tensor.copy_(torch.rand(VOCABULARY, 16).argsort()[:, : tensor.shape[1]])
                    continue
                tensor.normal_(std=0.03 if "e_score" in key or "expert_bias" in key else 0.15)
        if name == "gpt_oss":  # transformers 5.17 fixes the limit at 7, whatever the config says
            moe_block(model, index).experts.limit = config.swiglu_limit
    return model.eval()


def layers_of(model):
    return getattr(model.model, "language_model", model.model).layers


def moe_block(model, index):
    layer, names = layers_of(model)[index], ("mlp", "block_sparse_moe", "feed_forward", "mixer")
    return next(getattr(layer, name) for name in names if hasattr(layer, name))


def shared_mlp(model, index):
    """Granite keeps its shared expert beside the block."""
    return getattr(layers_of(model)[index], "shared_mlp", None)


def run_block(block, x, token_ids=None):
    with torch.no_grad():
        y = block(x, token_ids) if getattr(block, "is_hash", False) else block(x)
    return (y[0] if isinstance(y, tuple) else y).reshape(x.shape)


def run_layer(model, index, x, token_ids=None):
    """What transformers computes for the part of a decoder layer that a `MoELayer` stands for."""
    modules = filter(None, (moe_block(model, index), shared_mlp(model, index)))
    return sum(run_block(module, x, token_ids) for module in modules)
