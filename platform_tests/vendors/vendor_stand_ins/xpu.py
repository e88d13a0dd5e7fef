"""Kunlunxin's ops: FastDeploy's under Paddle, and kunlun_ops under PyTorch."""

import numpy as np

from moe_hal._frameworks import framework_of
from vendor_stand_ins.arithmetic import (
    HALVES,
    by_expert,
    combined,
    gated,
    new,
    read,
    rounded,
    routed,
    sort_slots,
    write,
)


def fastdeploy(fault):
    def moe_topk_select(logits, bias, top_k, apply_norm_weight, /):
        assert apply_norm_weight is True
        return routed(logits, bias, "softmax", 1, 1, top_k, fault)[::-1]

    def fused_noaux_tc(logits, bias, n_group, topk_group, top_k, apply_norm_weight, scale, /):
        assert apply_norm_weight is True
        weights, ids = routed(logits, bias, "sigmoid", n_group, topk_group, top_k, fault)
        return logits, weights * scale, ids

    def ep_moe_expert_dispatch(x, ids, weights, in_scale, tokens_per_expert, count, quant_method, /):
        values, slots = read(x, HALVES, (None, None)), read(ids, "int32", (x.shape[0], None))
        read(weights, "float32", slots.shape)
        assert (in_scale, count) == (None, slots.size) and quant_method in ("w16a16", "weight_only_int8")
        rows, row_of, offsets = sort_slots(values, slots, len(tokens_per_expert))
        return new(rows, x), new(row_of, ids), new(offsets, ids), weights, new(np.full(count, np.nan), weights)

    def moe_expert_ffn(rows, offsets, w1, w2, b1, b2, a1, a2, max1, max2, shift, smooth, method, hadamard, count, /):
        assert all(unused is None for unused in (b1, b2, a1, a2, shift, smooth)) and hadamard == -1
        dtype = {"w_bfloat16_a_bfloat16": "bfloat16", "w_channelwise_int8_a_float32": "int8"}[method]
        values = read(rows, "bfloat16", (count, None))
        gate_up = read(w1, dtype, (None, None, values.shape[1]))
        down = read(w2, dtype, (len(gate_up), values.shape[1], gate_up.shape[1] // 2))
        if dtype == "int8":
            top = 128 if fault == "int8 range" else 127
            gate_up = gate_up * read(max1, "float32", gate_up.shape[:2])[..., None] / top
            down = down * read(max2, "float32", down.shape[:2])[..., None] / top
        bounds = read(offsets, "int32", (len(gate_up) + 1,))
        hidden = rounded(gated(rounded(by_expert(values, gate_up, bounds), rows), fault), rows)
        return new(by_expert(hidden, down, bounds), rows)

    def ep_moe_expert_combine(rows, row_of, weights, tokens, count, hidden, top_k, /):
        dtype = "float32" if fault == "combines with fp32 weights" else framework_of(rows).dtype(rows)
        factors = read(weights, dtype, (tokens, top_k))
        return new(combined(read(rows, HALVES, (count, hidden)), read(row_of, "int32", factors.shape), factors), rows)

    # The package imports, empty, even when its library does not.
    ops = [moe_topk_select, fused_noaux_tc, ep_moe_expert_dispatch, moe_expert_ffn, ep_moe_expert_combine]
    return {"fastdeploy.model_executor.ops.xpu": [] if fault == "not compiled" else ops}


def kunlun_ops(fault):
    def moe_sigmoid_group_topk_norm(*, x, norm_score, topk_index, block_static, bias, n_group, topk_group, scale):
        weights, ids = routed(x, bias, "sigmoid", n_group, topk_group, topk_index.shape[1], fault)
        write(norm_score, weights.numpy() * scale, "float32", ids.shape)
        write(topk_index, ids.numpy(), "int32", ids.shape)
        gen_block_statistic(topk_index, block_static)

    def gen_block_statistic(ids, statistic, /):
        assert not read(statistic, "int32", (12, None)).any()
        statistic[0] = new(np.bincount(read(ids, "int32", (None, None)).ravel(), minlength=statistic.shape[1]), ids)

    def moe_pre_sorted(x, ids, statistic, rows, row_of, counts, offsets, /):
        experts = statistic.shape[1]
        assert experts <= 512 and statistic.sum() == ids.numel()
        found = sort_slots(read(x, HALVES, (None, None)), read(ids, "int32", (len(x), None)), experts)
        write(rows, found[0], HALVES, (ids.numel(), x.shape[1]))
        write(row_of, found[1], "int32", (ids.numel(),))
        write(offsets, found[2], "int32", (experts + 1,))
        write(counts, np.diff(found[2]), "int32", (experts,))

    def moe_fc(*, x, weight, sorted_tokens_num_lod, sorted_tokens_idx, moe_topk, y, topk_ids, act):
        assert act is None and x.dtype == weight.dtype == y.dtype
        tokens = len(read(topk_ids, "int32", (None, moe_topk)))
        rows, matrices = read(x, HALVES, (tokens * moe_topk, None)), read(weight, HALVES, (None, None, x.shape[1]))
        read(sorted_tokens_idx, "int32", (len(rows),))
        bounds = read(sorted_tokens_num_lod, "int32", (len(matrices) + 1,))
        write(y, by_expert(rows, matrices, bounds), HALVES, (tokens, moe_topk, matrices.shape[1]))

    def swiglu(x, y):
        write(y, gated(read(x, HALVES, x.shape), fault), HALVES, (*x.shape[:-1], x.shape[-1] // 2))

    def moe_post(rows, row_of, weights, dequant_scale, y, /):
        slots = rows.shape[:2]
        factors = read(weights, "float32", slots) * read(dequant_scale, "float32", slots)
        values = read(rows, HALVES, (*slots, None)).reshape(-1, rows.shape[2])
        write(y, combined(values, read(row_of, "int32", slots), factors), HALVES, (slots[0], rows.shape[2]))

    return {"kunlun_ops": [moe_sigmoid_group_topk_norm, gen_block_statistic, moe_pre_sorted, moe_fc, swiglu, moe_post]}
