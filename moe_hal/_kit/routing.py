"""`route` around a vendor's router, which scores and chooses in one op."""

from __future__ import annotations

from collections.abc import Callable

from moe_hal._contract import RouteCall, Routing, finish_weights, make_finite
from moe_hal._frameworks import Tensor
from moe_hal._frameworks.chunking import chunks, join_chunks
from moe_hal._kit.vendor import aligned

# Routers mark a spent expert with the lowest fp32 number and add choices up, so a bias stays well inside the range.
_LARGEST_BIAS = 1e30
_INT32_VALUES = 1 << 30


def router_objection(call: RouteCall, *, groups: bool) -> str | None:
    """For an op that chooses by `scores + bias`, and with `groups` by the sum of each group's two best."""
    config = call.config
    if call.choice is not None or call.replay_ids is not None or not config.fused:
        return "it scores the logits and chooses by itself"
    if call.bias is None:
        return "it needs a bias; without one the logits decide, even where their scores round to the same number"
    if config.n_group > 1 and not groups:
        return "it has no groups of experts"
    if config.n_group > 1 and (config.group_score != "top2" or config.n_group == call.logits.shape[1]):
        return "it scores a group by its two best experts"
    return None


def route_by(call: RouteCall, choose: Callable[[Tensor, Tensor], Tensor]) -> Routing:
    """Route with the int32 ids [T,K] that `choose` returns for finite fp32 logits [T,E] and a bias [E].

    The weights come from the framework. A vendor's are always renormalised, with no `eps` and no care for a zero sum.
    """
    fw, (tokens, experts) = call.fw, call.logits.shape
    logits = make_finite(fw, aligned(fw, call.logits, "float32"))
    scores = fw.sigmoid(logits) if call.config.scoring == "sigmoid" else fw.softmax(logits)
    bias = aligned(fw, call.bias, "float32").reshape([-1])
    bias = fw.where(bias > -_LARGEST_BIAS, fw.clip(bias, None, _LARGEST_BIAS), -_LARGEST_BIAS)
    weights, ids = [], []
    for part in chunks(tokens, experts, _INT32_VALUES):
        ids.append(choose(aligned(fw, logits[part]), bias))
        row_starts = (fw.arange(ids[-1].shape[0], logits) * experts).reshape([-1, 1])
        weights.append(fw.take(scores[part].reshape([-1]), ids[-1] + row_starts))
    return Routing(finish_weights(fw, join_chunks(fw, weights), call.config), join_chunks(fw, ids))
