"""Skipped slots, for ops that are only known to take ids in range."""

from __future__ import annotations

from moe_hal.plugin import ExpertsCall, Tensor, aligned, in_range


def fill_skipped_slots(call: ExpertsCall) -> tuple[Tensor, Tensor, Tensor]:
    """fp32 weights, int32 ids that are all in range, and the mask [T,1] of tokens with any real slot.

    A skipped slot gets weight 0 and an expert that its token uses anyway, because zero times the NaN of some
    other expert would be NaN. The caller zeroes the tokens that have no such expert.
    """
    fw = call.fw
    real = in_range(call.ids, call.weights.num_experts)
    ids = fw.cast(fw.where(real, call.ids, -1), "float32")
    highest = fw.max(ids)
    filled = fw.where(real, ids, fw.clip(highest, 0, None))
    weights = fw.where(real, fw.cast(call.routing_weights, "float32"), 0)
    return aligned(fw, weights), aligned(fw, filled, "int32"), highest >= 0
