"""Finds the family that a config belongs to."""

from __future__ import annotations

from typing import Any

from moe_hal._contract import RouterConfig
from moe_hal._models.config import ModelConfig, read_config
from moe_hal._models.family import Family
from moe_hal._models.settings import router_of
from moe_hal._models.table import FAMILIES

_OTHER_WAYS = (
    "moe_hal does not guess a model's formula. Build the layer by hand, as MoELayer(router_weight, RouterConfig(...), "
    "ExpertWeights(gate_up, down)), from the tensors and the formula in the model's own code. If transformers has the "
    "model, its hook may serve it: call moe_hal.integrations.transformers.register(), then load the model with "
    "experts_implementation='moe_hal'"
)


def identify(source: Any) -> tuple[Family, ModelConfig]:
    """The config at `source`, and its family."""
    config = read_config(source)
    try:
        return config.choice("model_type", FAMILIES), config
    except ValueError as error:
        raise ValueError(f"{error}. {_OTHER_WAYS}") from None


def router_config_of(source: Any) -> RouterConfig:
    return router_of(*identify(source))[0]
