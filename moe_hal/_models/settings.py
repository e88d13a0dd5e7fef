"""Works out a layer's settings from its family's row and its config."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from moe_hal._base.limits import MAX_EXPERTS, MAX_TOP_K, MAX_WIDTH
from moe_hal._contract import Activation, RouterConfig, check_grouping
from moe_hal._models.config import ModelConfig
from moe_hal._models.family import Family, Key
from moe_hal._models.ignored_keys import ACTIVATIONS, warn_of_contradictions, warn_of_stray_keys
from moe_hal._models.layers import layer_count, listed_kind

_SCORINGS = {name: name for name in ("softmax", "sigmoid", "sqrtsoftplus")}
_TOPK_METHODS = {name: name for name in ("greedy", "group_limited_greedy")}


@dataclass(frozen=True)
class Settings:
    """All that a config says of one layer. A size of 0 stands for a part that the layer lacks."""

    router: RouterConfig
    experts: int
    selection_bias: bool
    hashed_tokens: int  # the size of the vocabulary, if token ids choose the experts
    hidden: int
    latent: int
    width: int
    activation: Activation
    shared_width: int
    shared_activation: Activation


def _read(config: ModelConfig, setting: Any, getter: Callable[..., Any], **options: Any) -> Any:
    """A fixed setting as it is, or a `Key`'s value through one of `ModelConfig`'s getters."""
    if not isinstance(setting, Key):
        return setting
    name = next(filter(config.has, setting.names), setting.names[0])
    return getter(replace(config, defaults={} if setting.default is None else {name: setting.default}), name, **options)


def _size(config: ModelConfig, setting: int | Key, most: int = MAX_WIDTH) -> int:
    """The size of an optional part."""
    return int(_read(config, setting, ModelConfig.count, least=0, most=most, null=0))


def router_of(family: Family, config: ModelConfig) -> tuple[RouterConfig, bool]:
    """The routing, and whether it has a selection bias."""
    biased = _read(config, family.selection_bias, ModelConfig.flag)
    method = "noaux_tc" if biased else _read(config, family.topk_method, ModelConfig.choice, choices=_TOPK_METHODS)
    groups = {
        name: _read(config, setting, ModelConfig.count, most=MAX_EXPERTS, null=1)
        for name, setting in (("n_group", family.n_group), ("topk_group", family.topk_group))
    }
    router = RouterConfig(
        _read(config, family.top_k, ModelConfig.count, most=MAX_TOP_K),
        _read(config, family.scoring, ModelConfig.choice, choices=_SCORINGS),
        **({} if method == "greedy" else groups),
        group_score="max" if method == "group_limited_greedy" else "top2",
        renormalize=_read(config, family.renormalize, ModelConfig.flag),
        eps=_read(config, family.eps, ModelConfig.number),
        eps_mode=family.eps_mode,
        scale=_read(config, family.scale, ModelConfig.number),
    )
    used = {name: getattr(router, name) for name in ("top_k", "scoring", "renormalize", "eps", "scale")}
    warn_of_contradictions(family, config, **used, **groups, topk_method=method, selection_bias=biased)
    warn_of_stray_keys(family, config)
    return router, biased


def _activation(family: Family, config: ModelConfig, layer: int, limit: float | Key) -> Activation:
    kinds = {"silu"} if family.clamp else {"silu", "gelu", "gelu_tanh"} if family.gated else {"relu2"}
    choices = {name: kind for name, kind in ACTIVATIONS.items() if kind in kinds}
    kind = _read(config, family.hidden_act, ModelConfig.choice, choices=choices)
    if isinstance(limit, Key) and isinstance(config.values.get(limit.names[0]), list | tuple):
        config = config.entry(limit.names[0], layer)
    if family.clamp == "clamped_silu":
        return Activation(family.clamp, *(_read(config, each, ModelConfig.number) for each in (family.alpha, limit)))
    bound = _read(config, limit, ModelConfig.number, null=0.0)
    return Activation(family.clamp, limit=bound) if family.clamp and bound else Activation(kind)


def _is_hashed(family: Family, config: ModelConfig, layer: int) -> bool:
    if not family.hash_layers or layer >= layer_count(family, config):
        return False
    kind = listed_kind(family, config, layer)
    return kind == "hash" if kind else layer < _size(config, family.hash_layers)


def settings_of(family: Family, config: ModelConfig, layer: int) -> Settings:
    router, selection_bias = router_of(family, config)
    experts = _read(config, family.experts, ModelConfig.count, most=MAX_EXPERTS)
    check_grouping(router, experts)
    hashed = _is_hashed(family, config, layer)
    width = _read(config, family.width, ModelConfig.count, most=MAX_WIDTH)
    shared_width = width * _size(config, family.shared_count, MAX_WIDTH // width) or _size(config, family.shared_width)
    activation = _activation(family, config, layer, family.limit)
    shared_activation = _activation(family, config, layer, family.shared_limit or family.limit)
    latent = _size(config, family.latent_size)

    clamped = activation.kind == family.clamp
    warn_of_contradictions(
        family,
        config,
        experts=experts,
        width=width,
        latent_size=latent,
        shared_width=shared_width,
        # A config that gives the width may count the shared expert as one, however wide it is.
        shared_count={shared_width / width, *([1] if shared_width and family.shared_width else [])},
        activation={activation.kind, "silu" if clamped else activation.kind},
        limit=activation.limit if clamped else 0.0,
        alpha=activation.alpha if activation.kind == "clamped_silu" else 1.0,
        hash_layers=_size(config, family.hash_layers),
    )
    return Settings(
        router,
        experts,
        selection_bias and not hashed,
        config.count("vocab_size", most=1 << 24) if hashed else 0,
        config.count("hidden_size", most=MAX_WIDTH),
        latent,
        width,
        activation,
        shared_width,
        shared_activation,
    )
