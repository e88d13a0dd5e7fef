"""Results for calls with no tokens or no rows, so that no kernel has to handle them."""

from __future__ import annotations

from typing import Any

from moe_hal._contract.call import Call, GroupedGemmCall, PermuteCall, RouteCall, SwigluCall, UnpermuteCall, lead_tensor
from moe_hal._contract.config import Permuted, Routing


def is_empty(call: Call) -> bool:
    return 0 in lead_tensor(call).shape or (isinstance(call, UnpermuteCall) and 0 in call.row_of.shape)


def empty_result(call: Call) -> Any:
    lead = lead_tensor(call)

    def zeros(*shape: int, dtype: str = call.fw.dtype(lead)) -> Any:
        return call.fw.zeros(shape, dtype, lead)

    if isinstance(call, RouteCall):
        return Routing(zeros(0, call.config.top_k, dtype="float32"), zeros(0, call.config.top_k, dtype="int32"))
    if isinstance(call, PermuteCall):
        offsets = zeros(call.num_experts + 1, dtype="int32")
        return Permuted(zeros(*lead.shape), offsets, zeros(*call.ids.shape, dtype="int32"))
    if isinstance(call, GroupedGemmCall):
        return zeros(0, call.weights.shape[1 if call.layout == "out_in" else 2])
    if isinstance(call, SwigluCall):
        return zeros(0, lead.shape[1] // 2)
    if isinstance(call, UnpermuteCall):
        return zeros(call.row_of.shape[0], lead.shape[1])
    return zeros(*lead.shape)
