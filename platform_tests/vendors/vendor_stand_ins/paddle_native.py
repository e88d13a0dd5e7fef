"""Paddle's own MoE kernels, as they are on a GPU and on an XPU."""

import numpy as np

from vendor_stand_ins.arithmetic import HALVES, by_expert, gated, new, read


def paddle_kernels(fault, on_xpu=False):
    def moe_permute(hidden_states, scale, expert_routemap_topk, expert_prob_topk, num_experts, counts, alignment):
        x = read(hidden_states, "bfloat16", (None, None))
        ids = read(expert_routemap_topk, "int32", (len(x), None))
        probabilities = read(expert_prob_topk, "float32", ids.shape)
        assert scale is None and ids.min() >= -1 and ids.max() < num_experts <= (80 if on_xpu else 384)
        assert isinstance(counts, list) and alignment & (alignment - 1) == 0 and ids.shape[1] <= 16
        # The GPU kernel copies a token's values, and a run of tokens' ids, 32 aligned bytes at a time.
        assert on_xpu or not (hidden_states.data_ptr() % 32 or x.shape[1] % 16 or ids.size % 8)
        blocks, row_weights, row_by_expert = [], [], np.full((len(x), num_experts), -1)
        for expert, count in enumerate(counts):
            tokens = np.flatnonzero((ids == expert).any(axis=1))[:: -1 if fault == "unstable order" else 1]
            assert len(tokens) == count
            row_by_expert[tokens, expert] = sum(map(len, blocks)) + np.arange(count)
            blocks.append(np.pad(x[tokens], [(0, -count % alignment), (0, 0)]))
            weights = probabilities[tokens, (ids[tokens] == expert).argmax(axis=1)]
            row_weights.append(np.pad(weights, (0, -count % alignment)))
        rows, row_map = new(np.concatenate(blocks), hidden_states), new(row_by_expert, expert_routemap_topk)
        return rows, row_map, new(np.concatenate(row_weights), expert_prob_topk), None

    def moe_unpermute(rows, row_by_expert, ids, row_weights, tokens, experts, *, using_weighted_combine=False):
        values, row_of = read(rows, "bfloat16", (None, None)), read(row_by_expert, "int32", (tokens, experts))
        slots, factors = read(ids, "int32", (tokens, None)), read(row_weights, "float32", (len(values),))
        assert slots.min() >= -1 and slots.max() < experts <= (64 if on_xpu else 384) and row_of.max() < len(values)
        if on_xpu and using_weighted_combine:
            raise NotImplementedError("moe_unpermute on XPU does not support using_weighted_combine")
        real = row_of >= 0
        # A token's only row is stored as it was loaded, in weighted mode too.
        is_weighted = real.sum(axis=1, keepdims=True) > (0 if fault == "weights an only row" else 1)
        is_weighted &= using_weighted_combine and fault != "ignored weights"
        terms = values[row_of] * np.where(is_weighted, factors[row_of], 1)[..., None]
        return new(np.where(real[..., None], terms, 0).sum(axis=1), rows), None

    def batched_gemm(lhs, rhs, batch_sizes, trans_lhs=False, trans_rhs=False):
        assert isinstance(batch_sizes, list) and min(batch_sizes) >= 0 and trans_lhs is False and lhs.dtype == rhs.dtype
        rows = read(lhs, ("bfloat16", "float32"), (None, None))
        matrices = read(rhs, ("bfloat16", "float32"), (len(batch_sizes), None, None))
        if fault == "tf32":
            rows = rows.astype("float16")
        offsets = np.cumsum([0, *batch_sizes])
        return new(by_expert(rows, matrices if trans_rhs else matrices.transpose(0, 2, 1), offsets), lhs)

    def swiglu(x):
        return new(gated(read(x, (*HALVES, "float32"), (None, None)), fault), x)

    def fused_swiglu_scale(x, scale):
        factors = read(scale, "float32", (x.shape[0], *[1] * (scale.ndim - 1))).reshape(-1, 1)
        return new(gated(read(x, "bfloat16", (None, None)), fault) * factors, x)

    return {
        "paddlefleet_ops": [fused_swiglu_scale],
        "paddle.nn.functional": [moe_permute, moe_unpermute, swiglu],
        "paddle.incubate.nn.functional": [batched_gemm],
    }
