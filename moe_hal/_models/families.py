"""Each model family's routing formula, config keys and tensor names."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from moe_hal._base.limits import MAX_EXPERTS, MAX_TOP_K
from moe_hal._contract import Activation, RouterConfig
from moe_hal._models.config import ModelConfig, read_config

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

# What transformers assumes for a key that is absent, in every family that reads it.
_DEFAULTS = {
    "hidden_act": "silu",
    "norm_topk_prob": False,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "greedy",
    "first_k_dense_replace": 0,
    "decoder_sparse_step": 1,
    "mlp_only_layers": (),
    "interleave_moe_layer_step": 1,
    "moe_layer_interval": 1,
    "moe_layer_start_index": 1,
    "moe_layer_end_index": -1,
    "moe_norm_min": 1e-12,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}

Options = dict[str, Any]


@dataclass(frozen=True)
class Family:
    """Where a tuple holds several config keys or tensor names, the first one present is used."""

    routing: Callable[[ModelConfig], Options]  # RouterConfig's options
    is_moe_layer: Callable[[ModelConfig, int], bool] = lambda config, layer: True
    activation: Callable[[ModelConfig], Activation] = lambda config: Activation(
        config.choice("hidden_act", ACTIVATIONS)
    )
    weight_at: str = "output"
    fp32_router: bool = False  # the router's weight is never narrowed to the model's dtype

    experts_keys: tuple[str, ...] = ("num_local_experts", "num_experts")
    top_k_keys: tuple[str, ...] = ("num_experts_per_tok",)
    width_key: str = "intermediate_size"
    shared_count_key: str | None = None  # the shared expert is this many routed experts wide
    shared_width_key: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)

    blocks: tuple[str, ...] = ("mlp",)  # within a decoder layer; the names below are within a block
    routers: tuple[str, ...] = ("gate",)
    selection_biases: tuple[str, ...] = ()
    shared: str = "shared_experts"
    shared_gate: str | None = None
    layout: str = "out_in"  # of stacked experts; per-expert matrices are always [out, in]
    interleaved: bool = False
    biased: bool = False  # the router and the experts have additive biases


def _renormalized(config: ModelConfig) -> Options:
    # Also serves a softmax over the chosen logits alone, which is the same function.
    return {"renormalize": True, "eps": 0.0}


def _qwen_routing(config: ModelConfig) -> Options:
    return {"renormalize": config.flag("norm_topk_prob"), "eps": 0.0}


def _ernie_routing(config: ModelConfig) -> Options:
    return {"renormalize": True, "eps": config.number("moe_norm_min"), "eps_mode": "clamp"}


def _groups(config: ModelConfig) -> Options:
    return {key: config.count(key, most=MAX_EXPERTS, null=1) for key in ("n_group", "topk_group")}


def _warn_ignored(config: ModelConfig, key: str) -> None:
    warnings.warn(
        f"{key} is {config.values[key]!r} in {config.origin}. Like transformers, moe_hal ignores it for this "
        "model_type; the publisher's own modelling code may not",
        stacklevel=2,
    )


def _deepseek_v2_routing(config: ModelConfig) -> Options:
    if config.flag("norm_topk_prob"):
        _warn_ignored(config, "norm_topk_prob")
    if config.values.get("scoring_func") not in (None, "softmax"):
        _warn_ignored(config, "scoring_func")
    grouped = config.choice("topk_method", {"greedy": False, "group_limited_greedy": True})
    groups = {**_groups(config), "group_score": "max"} if grouped else {}
    return {**groups, "scale": config.number("routed_scaling_factor")}


def _noaux_tc_routing(config: ModelConfig) -> Options:
    for key, fixed in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")):
        if config.values.get(key) not in (None, fixed):
            _warn_ignored(config, key)
    renormalize, scale = config.flag("norm_topk_prob"), config.number("routed_scaling_factor")
    return {**_groups(config), "scoring": "sigmoid", "renormalize": renormalize, "scale": scale}


def _after_dense_layers(config: ModelConfig, layer: int) -> bool:
    return layer >= config.count("first_k_dense_replace", least=0, null=0)


def _qwen_layers(config: ModelConfig, layer: int) -> bool:
    return layer not in config.counts("mlp_only_layers") and (layer + 1) % config.count("decoder_sparse_step") == 0


def _ernie_layers(config: ModelConfig, layer: int) -> bool:
    first, last = config.count("moe_layer_start_index", least=0), config.count("moe_layer_end_index", least=-1)
    return first <= layer and (last == -1 or layer <= last) and (layer + 1) % config.count("moe_layer_interval") == 0


def _llama4_layers(config: ModelConfig, layer: int) -> bool:
    if config.has("moe_layers"):
        return layer in config.counts("moe_layers")
    return (layer + 1) % config.count("interleave_moe_layer_step") == 0


_DEEPSEEK_V2 = Family(
    _deepseek_v2_routing,
    _after_dense_layers,
    fp32_router=True,
    experts_keys=("n_routed_experts",),
    width_key="moe_intermediate_size",
    shared_count_key="n_shared_experts",
    defaults={"n_shared_experts": 2, "routed_scaling_factor": 1.0},
)
_NOAUX_TC_DEFAULTS = {"n_shared_experts": 1, "norm_topk_prob": True}
_NOAUX_TC = replace(
    _DEEPSEEK_V2,
    routing=_noaux_tc_routing,
    selection_biases=("gate.e_score_correction_bias",),
    defaults=_NOAUX_TC_DEFAULTS,
)
_QWEN3 = Family(
    _qwen_routing, _qwen_layers, experts_keys=("num_experts", "num_local_experts"), width_key="moe_intermediate_size"
)
_QWEN2 = replace(
    _QWEN3, shared_width_key="shared_expert_intermediate_size", shared="shared_expert", shared_gate="shared_expert_gate"
)
_MIXTRAL = Family(_renormalized, blocks=("block_sparse_moe", "mlp"))
_LLAMA4 = Family(
    lambda config: {"scoring": "sigmoid"},
    _llama4_layers,
    weight_at="input",
    shared_width_key="intermediate_size",
    blocks=("feed_forward",),
    routers=("router",),
    shared="shared_expert",
    layout="in_out",
)

FAMILIES = {
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": replace(
        _NOAUX_TC,
        defaults=_NOAUX_TC_DEFAULTS
        | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3},
    ),
    "ernie4_5_moe": Family(
        _ernie_routing,
        _ernie_layers,
        fp32_router=True,
        experts_keys=("moe_num_experts", "num_experts"),
        top_k_keys=("moe_k", "num_experts_per_tok"),
        width_key="moe_intermediate_size",
        shared_count_key="moe_num_shared_experts",
        defaults={"moe_num_shared_experts": 2},
        selection_biases=("moe_statics.e_score_correction_bias", "gate.moe_statics.e_score_correction_bias"),
    ),
    "glm4_moe": replace(
        _NOAUX_TC, defaults=_NOAUX_TC_DEFAULTS | {"routed_scaling_factor": 1.0, "first_k_dense_replace": 1}
    ),
    "gpt_oss": Family(
        _renormalized,
        activation=lambda config: Activation(
            "clamped_silu", config.number("swiglu_alpha"), config.number("swiglu_limit")
        ),
        top_k_keys=("num_experts_per_tok", "experts_per_token"),
        routers=("router",),
        layout="in_out",
        interleaved=True,
        biased=True,
    ),
    "granitemoe": Family(_renormalized, blocks=("block_sparse_moe",), routers=("router.layer", "router")),
    "kimi_k2": _NOAUX_TC,
    "llama4": _LLAMA4,
    "llama4_text": _LLAMA4,
    "minimax_m2": replace(
        _MIXTRAL,
        routing=lambda config: {**_renormalized(config), "scoring": "sigmoid"},
        fp32_router=True,
        selection_biases=("e_score_correction_bias",),
    ),
    "mixtral": _MIXTRAL,
    "qwen2_moe": _QWEN2,
    "qwen3_moe": _QWEN3,
    "qwen3_next": replace(_QWEN2, defaults={"norm_topk_prob": True}),
}


def identify(source: Any) -> tuple[Family, ModelConfig]:
    """The family of the config at `source`, and that config with the family's defaults."""
    config = read_config(source)
    if not config.has("model_type"):
        raise ValueError(f"{config.origin} gives no model_type; expected one of {', '.join(FAMILIES)}")
    family: Family = config.choice("model_type", FAMILIES)
    return family, replace(config, defaults={**_DEFAULTS, **family.defaults})


def router_config(family: Family, config: ModelConfig) -> RouterConfig:
    return RouterConfig(config.count(*family.top_k_keys, most=MAX_TOP_K), **family.routing(config))


def router_config_of(source: Any) -> RouterConfig:
    return router_config(*identify(source))
