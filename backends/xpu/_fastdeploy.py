"""`experts` from FastDeploy's dispatch, FFN and combine ops."""

from __future__ import annotations

from typing import Any

from moe_hal.backends.xpu._slots import fill_skipped_slots
from moe_hal.plugin import ExpertsCall, Tensor, aligned, any_count, experts_objection, vendor_kernel

# What dispatch and the FFN call each kind of weights. An FFN that predates these names for it takes any
# unknown one to mean the same.
_QUANT_METHODS = {
    "dense": ("w16a16", "w_bfloat16_a_bfloat16"),
    "int8": ("weight_only_int8", "w_channelwise_int8_a_float32"),
}
_INT8_MAX = 127.0
_NO_HADAMARD = -1


def _objection(call: ExpertsCall) -> str | None:
    return experts_objection(call, ["bfloat16"])


def _experts(ops: Any, call: ExpertsCall) -> Tensor:
    fw, w = call.fw, call.weights
    weights, ids, served = fill_skipped_slots(call)
    (tokens, top_k), (dispatch_method, ffn_method) = ids.shape, _QUANT_METHODS[w.linears[0].format.name]
    count = tokens * top_k
    # Only the length of the list of counts is read, so nothing waits for the host.
    rows, row_of, offsets, _, _ = ops.ep_moe_expert_dispatch(
        aligned(fw, call.x), ids, weights, None, [0] * w.num_experts, count, dispatch_method
    )
    # The op wants each channel's largest magnitude. It is derived on every call, so it follows updates.
    maxima = [None if scale is None else aligned(fw, scale * _INT8_MAX) for scale in (w.gate_up_scale, w.down_scale)]
    biases = activation_scales = shift_and_smooth = (None, None)
    optional = (*biases, *activation_scales, *maxima, *shift_and_smooth)
    rows = ops.moe_expert_ffn(rows, offsets, w.gate_up, w.down, *optional, ffn_method, _NO_HADAMARD, count)
    y = ops.ep_moe_expert_combine(rows, row_of, fw.cast(weights, "bfloat16"), tokens, count, w.hidden_size, top_k)
    return fw.where(served, y, 0)


KERNELS = [
    vendor_kernel(
        "experts",
        "fastdeploy",
        _experts,
        _objection,
        framework="paddle",
        package="fastdeploy.model_executor.ops.xpu",
        needs=["ep_moe_expert_dispatch", "moe_expert_ffn", "ep_moe_expert_combine"],
        formats=tuple(_QUANT_METHODS),
        activations=("silu",),
        token_range=any_count,
    )
]
