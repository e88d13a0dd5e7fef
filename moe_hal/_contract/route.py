"""The contract of `route`."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from moe_hal._base.limits import MAX_EXPERTS, MAX_ROWS
from moe_hal._base.validate import check_choice, check_size
from moe_hal._contract.base import Op, Result, signature_by
from moe_hal._contract.checks import check_rows, check_selection_bias
from moe_hal._contract.config import RouterConfig, Routing
from moe_hal._frameworks import FLOATS, INDICES, Framework, Tensor
from moe_hal._frameworks.checks import check_tensor


class RouteCall(NamedTuple):
    """Returns `Routing`. `config.topk_reduce_func` is always None: the op applies it afterwards.

    When `choice` is given, scoring is already done: `logits` holds the scores, and `bias` is None. Only a kernel that
    lists "invariant_routing" in its `extras` gets a call with `batch_invariant`.
    """

    fw: Framework
    logits: Tensor
    config: RouterConfig
    bias: Tensor | None = None
    replay_ids: Tensor | None = None
    choice: Tensor | None = None
    batch_invariant: bool = False


def for_kernels(config: RouterConfig) -> RouterConfig:
    """Without the steps that a `topk_reduce_func` leaves to the framework."""
    if config.topk_reduce_func is None:
        return config
    return dataclasses.replace(config, renormalize=False, scale=1.0, topk_reduce_func=None)


def check_grouping(config: RouterConfig, experts: int) -> None:
    """Check that `config` can choose among this many experts."""
    if experts % config.n_group:
        raise ValueError(f"n_group is {config.n_group}; expected a divisor of the {experts} experts")
    group_size = experts // config.n_group
    if config.top_k > config.topk_group * group_size:
        raise ValueError(
            f"top_k is {config.top_k}; expected at most {config.topk_group * group_size}, "
            f"the experts in {config.topk_group} kept group(s) of {group_size}"
        )


def _check(call: RouteCall) -> None:
    config, beside = call.config, ("logits", call.logits)
    tokens, experts = check_rows("logits", call.logits, ("T", "E"))
    check_size("logits", "experts", experts, 1, MAX_EXPERTS)
    check_grouping(config, experts)
    check_size("the result", "slots", tokens * config.top_k, 0, MAX_ROWS)
    check_choice("batch_invariant", call.batch_invariant, (True, False))
    if call.bias is not None:
        check_selection_bias("bias", call.bias, experts, beside)
    if call.replay_ids is not None:
        check_tensor("replay_ids", call.replay_ids, (tokens, config.top_k), INDICES, beside)
    if call.choice is not None:
        check_tensor("scores_with_bias", call.choice, (tokens, experts), FLOATS, ("scores", call.logits))


_COUNTED = 3


def _operands(call: RouteCall) -> tuple[object, tuple[Tensor | None, ...]]:
    _, logits, config, bias, replay_ids, choice, invariant = call
    return (config, invariant, type(invariant)), (logits, replay_ids, choice, bias)


def _results(call: RouteCall) -> list[Result]:
    return [Result((call.logits.shape[0], call.config.top_k), dtype) for dtype in ("float32", "int32")]


OP = Op(
    "route",
    RouteCall,
    _check,
    signature_by(_operands, _COUNTED),
    most_tokens=lambda call: MAX_ROWS // call.config.top_k,
    results=_results,
    pack=Routing,
    operands=_operands,
    counted=_COUNTED,
    needs=lambda call: [("scorings", call.config.scoring)],
    is_optional=lambda call: call.batch_invariant,
)
