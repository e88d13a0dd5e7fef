"""One set of Mixture-of-Experts ops for every accelerator and framework."""

import importlib as _importlib
from typing import Any as _Any

from moe_hal._base.errors import FallbackWarning, UnsupportedError
from moe_hal._contract import Activation, ExpertWeights, Permuted, RouterConfig, Routing
from moe_hal._dispatch.dispatcher import Explanation
from moe_hal._dispatch.platform import Platform, current_platform, platform_of
from moe_hal._layer import MoELayer
from moe_hal._ops import (
    experts,
    explain,
    grouped_gemm,
    layer,
    masked_experts,
    permute,
    route,
    router_logits,
    swiglu,
    unpermute,
)
from moe_hal._warmup import warmup

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "ExpertWeights",
    "Explanation",
    "FallbackWarning",
    "MoELayer",
    "Permuted",
    "Platform",
    "RouterConfig",
    "Routing",
    "UnsupportedError",
    "current_platform",
    "experts",
    "explain",
    "grouped_gemm",
    "layer",
    "masked_experts",
    "permute",
    "platform_of",
    "route",
    "router_logits",
    "swiglu",
    "unpermute",
    "warmup",
]


def __getattr__(name: str) -> _Any:
    """Lets `moe_hal.parallel` and its like work with no import of their own, and cost nothing until used."""
    if name in ("parallel", "rl", "testing"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
