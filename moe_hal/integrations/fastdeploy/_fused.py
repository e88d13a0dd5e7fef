"""FastDeploy's whole MoE block as one function."""

from __future__ import annotations

from moe_hal import ExpertWeights, RouterConfig, UnsupportedError, route, router_logits
from moe_hal.integrations.fastdeploy._conventions import as_rows
from moe_hal.integrations.fastdeploy._ffn import moe_ffn
from moe_hal.integrations.fastdeploy._routing import moe_topk_select
from moe_hal.plugin import FLOATS, Tensor, check_tensor, framework_of


def _best_of_each_group(logits: Tensor, groups: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    fw, (tokens, experts) = framework_of(logits), logits.shape
    if not 1 <= groups <= experts or experts % groups:
        raise ValueError(f"moe_topk is {groups}, with group_moe; expected a divisor of the {experts} experts")
    size = experts // groups
    weights, ids = (
        part.reshape([tokens, groups]) for part in route(logits.reshape([tokens * groups, size]), RouterConfig(1))
    )
    return ids + fw.arange(groups, ids) * size, weights / fw.sum(weights) if renormalize else weights


def _bias(name: str, bias: Tensor | None) -> Tensor | None:
    """FastDeploy's biases are [E,1,N]."""
    return None if bias is None else as_rows(name, bias)


def fused_expert_moe(
    input: Tensor,
    gate_weight: Tensor,
    up_gate_proj_weight: Tensor,
    down_proj_weight: Tensor,
    up_gate_proj_bias: Tensor | None,
    up_gate_proj_scale: Tensor | None,
    down_proj_bias: Tensor | None,
    down_proj_scale: Tensor | None,
    quant_method: str,
    moe_topk: int,
    norm_topk_prob: bool,
    group_moe: bool,
) -> Tensor:
    """Softmax routing by `gate_weight` [H,E], then the experts, on [T,H] or [B,S,H].

    Args:
        up_gate_proj_weight, down_proj_weight: Floats, [E,H,2I] and [E,I,H].
        up_gate_proj_bias, down_proj_bias: [E,1,2I] and [E,1,H], with or without the middle axis.
        quant_method: "None". FastDeploy's weight-only tensors are permuted for its own kernels, and are refused.
        group_moe: Whether each of `moe_topk` equal groups has its own softmax, and gives its best expert.
    """
    if str(quant_method).lower() != "none" or up_gate_proj_scale is not None or down_proj_scale is not None:
        raise UnsupportedError(
            f"quant_method is {quant_method!r}; expected 'None' and no scales, because FastDeploy permutes quantised "
            "weights for its own kernels. Use ExpertWeights.quantize on the floats, and moe_ffn"
        )
    weights = ExpertWeights(
        up_gate_proj_weight,
        down_proj_weight,
        layout="in_out",
        gate_up_bias=_bias("up_gate_proj_bias", up_gate_proj_bias),
        down_bias=_bias("down_proj_bias", down_proj_bias),
    )
    x, fw = as_rows("input", input), framework_of(input)
    check_tensor("input", x, ("T", weights.hidden_size), FLOATS, ("down_proj_weight", down_proj_weight))
    check_tensor("gate_weight", gate_weight, (weights.hidden_size, weights.num_experts), FLOATS, ("input", x))
    if x.shape[0] == 0:
        return fw.zeros(input.shape, fw.dtype(x), x)
    logits = router_logits(x, as_rows("gate_weight", gate_weight).T)
    with fw.plain_arithmetic(x):
        if group_moe:
            ids, routing_weights = _best_of_each_group(logits, moe_topk, norm_topk_prob)
        else:
            ids, routing_weights = moe_topk_select(logits, None, moe_topk, norm_topk_prob)
    return moe_ffn(x, ids, routing_weights, weights).reshape(input.shape)
