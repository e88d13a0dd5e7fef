"""`route`. No framework's topk is used, since none promises an order among ties."""

from __future__ import annotations

import math
from collections.abc import Callable

from moe_hal.backends.composite._indexing import index_or
from moe_hal.backends.composite._tiles import in_equal_tiles
from moe_hal.plugin import (
    Framework,
    RouteCall,
    RouterConfig,
    Routing,
    Tensor,
    chunks,
    finish_weights,
    join_chunks,
    make_finite,
    run_primitive,
    scores_and_choice,
    scratch_values,
)

# The int32 columns of each row's `count` best values, best first, with ties going to the lower column.
# A row must have that many values above -inf, and no NaN.
Best = Callable[[Framework, Tensor, int], Tensor]


def best_by_sorting(fw: Framework, values: Tensor, count: int) -> Tensor:
    # Subtracting from zero turns both zeros into +0.0, which a radix sort would otherwise tell apart.
    return fw.argsort(0.0 - values)[:, :count]


def _countdown(fw: Framework, values: Tensor) -> Tensor:
    """Marks the columns from their number down to 1, so that a maximum finds the first of several."""
    width = values.shape[-1]
    return fw.cast(width - fw.arange(width, values), "float32")


def _remove_best(fw: Framework, values: Tensor, countdown: Tensor) -> tuple[Tensor, Tensor]:
    """`values` with each row's first maximum at -inf, and that column's mark."""
    mark = fw.max(fw.cast(values >= fw.max(values), "float32") * countdown)
    return fw.where(countdown != mark, values, -math.inf), mark


def best_by_rounds(fw: Framework, values: Tensor, count: int) -> Tensor:
    countdown, marks = _countdown(fw, values), []
    for _ in range(count):
        values, mark = _remove_best(fw, values, countdown)
        marks.append(mark)
    return values.shape[1] - fw.cast(fw.concat(marks, 1), "int32")


def _mask_dropped_groups(fw: Framework, choice: Tensor, config: RouterConfig, best: Best) -> Tensor:
    tokens, groups = choice.shape[0], config.n_group
    members = choice.reshape([tokens, groups, -1])
    score = fw.max(members)
    if config.group_score == "top2" and members.shape[2] > 1:
        score = make_finite(fw, score + fw.max(_remove_best(fw, members, _countdown(fw, members))[0]))
    score = score.reshape([tokens, groups])
    # The kept groups are those that rank no lower than the last of them.
    last = best(fw, score, config.topk_group)[:, -1:]
    bar = _take_columns(fw, score, last)
    kept = (score > bar) | ((score >= bar) & (fw.arange(groups, score).reshape([1, -1]) <= last))
    return fw.where(kept.reshape([tokens, groups, 1]), members, -math.inf).reshape([tokens, -1])


def _take_columns(fw: Framework, values: Tensor, columns: Tensor) -> Tensor:
    rows, width = values.shape
    return fw.take(values.reshape([-1]), columns + (fw.arange(rows, values) * width).reshape([-1, 1]))


def _choose(fw: Framework, choice: Tensor, config: RouterConfig, best: Best) -> Tensor:
    if config.topk_group < config.n_group:
        choice = _mask_dropped_groups(fw, choice, config, best)
    return best(fw, choice, config.top_k)


def _replayed_ids(fw: Framework, ids: Tensor) -> Tensor:
    """A fresh int32 copy. An id too large for that saturates, and so stays out of range."""
    if fw.dtype(ids) == "int32":
        return fw.clone(ids)
    ids = fw.where(ids < 2**31, ids, 2**31 - 1)
    return fw.cast(fw.where(ids >= -(2**31), ids, -(2**31)), "int32")


def _in_tiles(call: RouteCall) -> Routing:
    def plain(logits: Tensor, replay_ids: Tensor | None, choice: Tensor | None) -> Routing:
        routing: Routing = run_primitive(RouteCall(call.fw, logits, call.config, call.bias, replay_ids, choice))
        return routing

    return Routing(*in_equal_tiles(call.fw, plain, call.logits, call.replay_ids, call.choice))


def route(call: RouteCall, best: Best) -> Routing:
    if call.batch_invariant:
        return _in_tiles(call)
    fw, (tokens, experts) = call.fw, call.logits.shape
    # Scored in one piece, as a trainer would: a framework's sigmoid may round by position.
    scores, choice = scores_and_choice(call)
    weights, ids = [], []
    for part in chunks(tokens, experts, scratch_values(fw, scores)):
        if call.replay_ids is None:
            ids.append(_choose(fw, choice[part], call.config, best))
            weights.append(_take_columns(fw, scores[part], ids[-1]))
        else:
            columns, valid = index_or(fw, call.replay_ids[part], experts, 0)
            ids.append(_replayed_ids(fw, call.replay_ids[part]))
            weights.append(fw.where(valid, _take_columns(fw, scores[part], columns), 0.0))
    return Routing(finish_weights(fw, join_chunks(fw, weights), call.config), join_chunks(fw, ids))
