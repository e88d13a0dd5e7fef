"""Compares a routing with the reference's, allowing either order where fp32 cannot tell two choices apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from moe_hal._contract import RouterConfig, for_kernels
from moe_hal._frameworks import Tensor
from moe_hal._reference import ops as reference
from moe_hal._reference.accuracy import require, to_numpy

_WEIGHT_TOLERANCE = {"sigmoid": 2e-6, "softmax": 1e-5, "sqrtsoftplus": 2e-6}
_ROUNDING = 2.0**-24
# Below this fp32 loses precision, and some devices flush to zero.
_SMALLEST_NORMAL = 2.0**-126


def _least_score(config: RouterConfig) -> float:
    """A score below this may count as zero. Under a square root, the number that underflows is its square."""
    return 2.0**-63 if config.scoring == "sqrtsoftplus" else _SMALLEST_NORMAL


def _must_precede(values: Any, slack: Any, parts: Any) -> Any:
    """[i,j] is True if i beats j however fp32 rounds. A value is a sum of `parts`, and equal parts are a true tie."""
    ahead = (values - slack)[:, None] > values + slack
    return ahead | np.triu((parts[:, None] == parts).all(axis=2), 1)


def _could_be_chosen(ids: Any, choice: Any, slack: Any, parts: Any, config: RouterConfig) -> bool:
    """Whether some rounding of one token's choices leads to `ids`."""
    beats = _must_precede(choice, slack, parts)
    if np.tril(beats[np.ix_(ids, ids)]).any():
        return False
    passed_over = beats[:, ids].any(axis=1)
    passed_over[ids] = False

    leaders = reference._group_leaders(choice, config)
    group_scores = choice[leaders].sum(axis=1)
    group_slack = slack[leaders].sum(axis=1) + (leaders.shape[1] - 1) * _ROUNDING * np.abs(group_scores)
    group_beats = _must_precede(group_scores, group_slack, parts[leaders].reshape(config.n_group, -1))
    # A group with an expert that was passed over has been dropped, and so has every group that it beats.
    dropped = passed_over.reshape(config.n_group, -1).any(axis=1)
    dropped |= group_beats[dropped].any(axis=0)
    kept = np.isin(np.arange(config.n_group), ids // (len(choice) // config.n_group))
    kept |= group_beats[:, kept].any(axis=1)
    return bool(not (kept & dropped).any() and kept.sum() <= config.topk_group <= (~dropped).sum())


def _check_ids(ids: Any, choice: Any, slack: Any, parts: Any, config: RouterConfig) -> None:
    expected = reference._choose(choice, config)
    for token in np.flatnonzero((ids != expected).any(axis=1)):
        row = ids[token]
        valid = len(set(row)) == len(row) and row.min() >= 0 and row.max() < choice.shape[1]
        require(
            valid and _could_be_chosen(row, choice[token], slack[token], parts[token], config),
            f"token {token} has ids {row.tolist()}; expected {expected[token].tolist()}",
        )


def _check_weights(weights: Any, ids: Any, scores: Any, config: RouterConfig) -> float:
    expected, gain = reference._weights_and_gain(scores, ids, config)
    underflow = _least_score(config) * (1 + config.top_k * np.abs(gain))
    limit = _WEIGHT_TOLERANCE[config.scoring]
    errors = np.abs(weights - expected) / (np.abs(expected) + underflow / limit)
    for token in np.flatnonzero(~(errors <= limit).all(axis=1))[:1]:
        raise AssertionError(
            f"token {token} has weights {weights[token].tolist()}; expected {expected[token].tolist()} within {limit:g}"
        )
    return float(errors.max(initial=0.0))


def _host_routing(routing: Sequence[Tensor], tokens: int, config: RouterConfig) -> tuple[Any, Any]:
    weights, ids = map(to_numpy, routing)
    for name, array, dtype in (("weights", weights, "float32"), ("ids", ids, "int32")):
        require(
            (array.dtype, array.shape) == (dtype, (tokens, config.top_k)),
            f"{name} are {array.dtype}{list(array.shape)}; expected {dtype}{[tokens, config.top_k]}",
        )
    return weights, ids


def assert_routing(
    routing: Sequence[Tensor],
    logits: Tensor,
    config: RouterConfig,
    *,
    bias: Tensor | None = None,
    replay_ids: Tensor | None = None,
) -> float:
    """Check what `route` returned for these arguments, and return the weights' largest relative error.

    Ids must be the reference's, except between choices or group scores that lie within fp32 rounding of each
    other without being equal. Weights must be those of the ids returned.
    """
    scores, choice = reference._scores_and_choice(logits, config, bias)
    weights, ids = _host_routing(routing, len(scores), config)
    if replay_ids is not None:
        given = to_numpy(replay_ids)
        # An id too large for int32 cannot be kept, but it must not wrap round to a real expert.
        kept = np.where(given == given.astype(np.int32), ids == given, (ids < 0) | (ids >= scores.shape[1]))
        require(kept.all(), f"replayed ids {given[~kept][:8].tolist()} came back as {ids[~kept][:8].tolist()}")
    elif bias is None and config.n_group == 1:
        _check_ids(ids, choice, np.zeros_like(choice), choice[..., None], config)
    else:
        slack = _WEIGHT_TOLERANCE[config.scoring] * scores + _ROUNDING * np.abs(choice) + _least_score(config)
        # Scores that saturate or underflow are equal by rounding alone. A choice that was clamped forgets its logit.
        causes = np.where(np.abs(choice) < np.finfo(np.float32).max, reference._finite(reference._float64(logits)), 0)
        _check_ids(ids, choice, slack, np.stack([causes, choice], axis=2), config)
    return _check_weights(weights, ids, scores, config)


def assert_selection(routing: Sequence[Tensor], scores: Tensor, choice: Tensor, config: RouterConfig) -> float:
    """`assert_routing` for scores and choices that were computed beforehand."""
    choice = reference._finite(reference._float64(choice))
    weights, ids = _host_routing(routing, len(choice), config)
    _check_ids(ids, choice, np.zeros_like(choice), choice[..., None], config)
    return _check_weights(weights, ids, reference._float64(scores), config)


def is_clear_choice(logits: Any, config: RouterConfig, bias: Tensor | None) -> Any:
    """For each token, whether its ids stand under errors in the logits far larger than an fp32 sum's."""
    noise = np.random.default_rng(0).normal(0, 2e-3, logits.shape)
    above, below = (reference.route(logits + sign * noise, for_kernels(config), bias=bias).ids for sign in (1, -1))
    return (above == below).all(axis=1)
