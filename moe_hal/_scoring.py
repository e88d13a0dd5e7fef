"""The steps of routing that run in the caller's framework, around any kernel that only selects."""

from __future__ import annotations

from moe_hal._calls import RouteCall
from moe_hal._config import RouterConfig
from moe_hal._frameworks import Framework, Tensor


def scores_and_choice(call: RouteCall) -> tuple[Tensor, Tensor]:
    """The unbiased scores, and the values to choose by. Both are fp32 [T,E]."""
    raise NotImplementedError


def finish_weights(fw: Framework, weights: Tensor, config: RouterConfig) -> Tensor:
    """Renormalise and scale the chosen scores [T,K]."""
    raise NotImplementedError
