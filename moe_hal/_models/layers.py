"""Says which of a model's layers have an MoE block, and where a checkpoint keeps each one."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from moe_hal._models.config import ModelConfig
from moe_hal._models.family import Family

_MAX_LAYERS = 1 << 12
# Listed, not matched by pattern: a multi-token-prediction head has "layers" of its own.
_MODELS = ("model.", "", "language_model.model.", "model.language_model.", "language_model.", "ernie.", "backbone.")
_MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")

# Nemotron spells each layer as a letter, and has no feed-forward block in most of them.
_DENSE_KINDS = ("dense", "mlp", "mamba", "linear_attention", "attention", "full_attention", "m", "*", "-")
_KINDS = {"sparse": "moe", "moe": "moe", "e": "moe", "hash_moe": "hash", **dict.fromkeys(_DENSE_KINDS, "dense")}

# Each key's least value, and whether a value leaves a layer sparse.
_RULES: dict[str, tuple[int, Callable[[int, int], bool]]] = {
    "first_k_dense_replace": (0, lambda value, layer: layer >= value),
    "num_dense_layers": (0, lambda value, layer: layer >= value),
    "moe_layer_start_index": (0, lambda value, layer: layer >= value),
    "moe_layer_end_index": (-1, lambda value, layer: value == -1 or layer <= value),
    "moe_layer_freq": (1, lambda value, layer: layer % value == 0),
    "moe_layer_interval": (1, lambda value, layer: (layer + 1) % value == 0),
    "decoder_sparse_step": (1, lambda value, layer: (layer + 1) % value == 0),
    "interleave_moe_layer_step": (1, lambda value, layer: (layer + 1) % value == 0),
}


def _kinds_key(family: Family, config: ModelConfig) -> str | None:
    return next(filter(config.has, family.layer_kinds), None)


def layer_count(family: Family, config: ModelConfig) -> int:
    """Without the multi-token-prediction blocks."""
    if (key := _kinds_key(family, config)) and not config.has("num_hidden_layers"):
        return len(config.entries(key))
    return config.count("num_hidden_layers", most=_MAX_LAYERS)


def listed_kind(family: Family, config: ModelConfig, layer: int) -> str | None:
    """ "dense", "moe" or "hash", if the config lists the kind of every layer."""
    key = _kinds_key(family, config)
    return None if key is None else str(config.entry(key, layer).choice(key, _KINDS))


def _is_sparse(family: Family, config: ModelConfig, layer: int) -> bool:
    """A list of layers decides if there is one. Otherwise any key can make a layer dense."""
    if kind := listed_kind(family, config, layer):
        return kind != "dense"
    for key in filter(config.has, ("moe_layers", "moe_layers_enum")):
        return layer in config.counts(key)
    if isinstance(config.values.get("moe_layer_freq"), list | tuple):
        return config.entry("moe_layer_freq", layer).flag("moe_layer_freq")
    config = replace(config, defaults=family.dense_layers)
    if config.has("mlp_only_layers") and layer in config.counts("mlp_only_layers"):
        return False
    return all(
        allows(config.count(key, least=least, null=0 if key == "first_k_dense_replace" else None), layer)
        for key, (least, allows) in _RULES.items()
        if config.has(key) or key in family.dense_layers
    )


def layer_prefixes(family: Family, config: ModelConfig, layer: Any) -> list[str]:
    """Where a checkpoint may keep MoE layer `layer`. Multi-token-prediction blocks come after the last layer."""
    if isinstance(layer, bool) or not isinstance(layer, numbers.Integral):
        raise TypeError(f"layer is {layer!r}; expected an integer")
    layer, count = int(layer), layer_count(family, config)
    predictors = config.count(*_MTP_COUNTS, least=0) if family.mtp and any(map(config.has, _MTP_COUNTS)) else 0
    if not 0 <= layer < count + predictors:
        raise ValueError(f"layer is {layer}; expected 0 to {count + predictors - 1}")
    if layer < count and not _is_sparse(family, config, layer):
        sparse = [str(index) for index in range(count) if _is_sparse(family, config, index)] or ["none"]
        listed = sparse if len(sparse) < 6 else [*sparse[:3], "...", sparse[-1]]
        raise ValueError(f"layer {layer} is dense; expected one of this model's MoE layers: {', '.join(listed)}")
    if family.mtp and layer >= count:
        return [model + family.mtp.format(layer=layer, index=layer - count) for model in _MODELS]
    return [f"{model}{layers}.{layer}." for layers in family.layers for model in _MODELS]


def config_of_layer(config: ModelConfig, layer: int) -> ModelConfig:
    """`config` with the values that its per_layer_config gives one layer."""
    overrides: Mapping[str, Any] = {}
    layers = replace(config, values=config.section("per_layer_config"))
    for index in layers.values:
        if str(index).strip().isdecimal() and int(index) == layer:  # transformers pads them with zeros
            overrides = layers.section(index)
    if overrides.get("skip"):
        raise ValueError(
            f"per_layer_config in {config.origin} has layer {layer} skip {overrides['skip']!r}, "
            "which moe_hal does not support"
        )
    return replace(config, values={**config.values, **overrides})
