"""Warns of a config's keys that bear on the result, but that the layer does not follow."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from moe_hal._models.config import ModelConfig
from moe_hal._models.family import Family, Key

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "swigluoai": "clamped_silu",
    "relu2": "relu2",
}


def _word(config: ModelConfig, key: str) -> str:
    return str(config.values[key]).strip().lower()


def _activation(config: ModelConfig, key: str) -> str:
    return str(config.choice(key, ACTIVATIONS))


_number, _flag = ModelConfig.number, ModelConfig.flag

# For each setting, how to read it, and the keys under which one publisher or another gives it.
_SPELLINGS: dict[str, tuple[Callable[[ModelConfig, str], Any], str]] = {
    "experts": (_number, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    "top_k": (_number, "num_experts_per_tok num_experts_per_token experts_per_token moe_k moe_top_k moe_topk"),
    "scoring": (
        _word,
        "scoring_func score_func score_function moe_gate_act moe_router_activation moe_router_activation_func",
    ),
    "topk_method": (_word, "topk_method"),
    "selection_bias": (_flag, "use_routing_bias use_expert_bias use_moe_router_bias moe_use_aux_free"),
    "n_group": (_number, "n_group num_expert_group"),
    "topk_group": (_number, "topk_group"),
    "renormalize": (_flag, "norm_topk_prob moe_renormalize norm_expert_weight moe_norm_gate_logits route_norm"),
    "eps": (_number, "moe_norm_min"),
    "scale": (_number, "routed_scaling_factor moe_router_scaling_factor router_scaling_factor route_scale"),
    "hash_layers": (_number, "num_hash_layers"),
    "width": (_number, "moe_intermediate_size"),
    "latent_size": (_number, "moe_latent_size routed_expert_hidden_size"),
    "shared_count": (_number, "n_shared_experts num_shared_experts moe_num_shared_experts"),
    "shared_width": (
        _number,
        "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size "
        "share_expert_dim share_expert_dims",
    ),
    "activation": (_activation, "hidden_act hidden_activation mlp_hidden_act"),
    "limit": (_number, "swiglu_limit"),
    "alpha": (_number, "swiglu_alpha"),
    "mlp_bias": (_flag, "mlp_bias use_bias"),
}
_KNOWN = {key for _, keys in _SPELLINGS.values() for key in keys.split()} | {"quantization_config"}

_ABOUT_THE_BLOCK = re.compile("moe|expert|rout|topk|swiglu|gating|scoring|^gate_|^shared_")
_HARMLESS = re.compile(
    "loss|jitter|dropout|capacity|recompute|output_router_logits"  # training
    "|parallel|overlap|implementation|backend|dispatch|fusion|gemm|subbatch|sonic|^moe_gate$|^moe_group$"  # engines
    "|layer|_dtype$|^use_moe$"  # the tensors themselves show these
    "|attn|attention|^index_|^sparse_|^mtp_"  # other parts of the model
)


def _warn(config: ModelConfig, key: str, reason: str) -> None:
    warnings.warn(
        f"{key} is {config.values[key]!r} in {config.origin}, but {reason}. moe_hal ignores the key; "
        "the publisher's own modelling code may not",
        stacklevel=2,
    )


def warn_of_contradictions(family: Family, config: ModelConfig, **used: Any) -> None:
    """`used` has the layer's settings. Where several values would describe it, they come as a set."""
    for setting, value in used.items():
        read, keys = _SPELLINGS[setting]
        agreeable = value if isinstance(value, set) else {value}
        for key in filter(config.has, keys.split()):
            with contextlib.suppress(ValueError):  # what cannot be read does not agree
                if key in family.unrelated or read(config, key) in agreeable:
                    continue
            described = " or ".join(sorted(map(repr, agreeable)))
            _warn(config, key, f"this {config.values['model_type']} layer's {setting} is {described}")


def _letters(key: object) -> str:
    return re.sub("[^a-z0-9]", "", str(key).lower())


def warn_of_stray_keys(family: Family, config: ModelConfig) -> None:
    """Keys that are misspelled, unknown or given twice. An unknown one that is false or zero is taken to be off."""
    known = _KNOWN.union(*(setting.names for setting in vars(family).values() if isinstance(setting, Key)))
    meant = {_letters(key): key for key in known}
    for key, value in config.values.items():
        if key in known:
            continue
        if _letters(key) in meant:
            _warn(config, key, f"the key is spelled {meant[_letters(key)]}")
        elif _ABOUT_THE_BLOCK.search(str(key)) and not _HARMLESS.search(str(key)) and value:
            _warn(config, key, "its meaning is not known")
    for key in sorted(known.intersection(config.overruled)):
        _warn(replace(config, values=config.overruled), key, f"its text_config has {config.values[key]!r}")
