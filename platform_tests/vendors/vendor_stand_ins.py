"""Imitations of vendors' ops, in NumPy. Each enforces its op's signature, dtypes and layout, and rounds as it does.

`install(monkeypatch, name, fault)` makes the CPU pose as the vendor's device and puts the ops where the adapter
looks for them. They keep the quirks of the vendors' published source. A fault makes one of them subtly wrong, or
stands for another build. They show that an adapter follows that source, and nothing about real hardware.
"""

import functools
import importlib
import inspect
import math
import os
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

from moe_hal._frameworks import framework_named, framework_of, installed_frameworks
from moe_hal.plugin import Backend
from moe_hal.testing import Target

HALVES = ("bfloat16", "float16")
E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()


def read(tensor, dtypes, shape):
    """The values of an argument that must be packed and have one of `dtypes`. None in `shape` is any size."""
    fw = framework_of(tensor)
    assert fw.dtype(tensor) in ((dtypes,) if isinstance(dtypes, str) else dtypes), fw.dtype(tensor)
    assert all(want in (None, size) for want, size in zip(shape, tensor.shape, strict=True)), (tensor.shape, shape)
    assert fw.is_contiguous(tensor)
    values = fw.to_numpy(tensor)
    return values.astype(np.int64 if values.dtype.kind == "i" else np.float32)


def rounded(values, like):
    return values.astype(framework_of(like).dtype(like)).astype(np.float32)


def new(values, like, dtype=None):
    fw = framework_of(like)
    return fw.from_numpy(np.array(values, dtype or fw.dtype(like), order="C"), fw.device(like))


def write(output, values, dtypes, shape):
    read(output, dtypes, shape)
    output.copy_(new(values.reshape(shape), output))


def gated(projected, fault=None, activation="silu"):
    gate, up = np.split(projected.astype(np.float64), 2, axis=-1)
    if fault == "swapped halves":
        gate, up = up, gate
    if activation == "gelu":  # Gaudi's, which is the tanh form
        return gate * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2 * up
    assert activation == "silu"
    return gate * np.exp(-np.logaddexp(0, -gate * (1.05 if fault == "rough sigmoid" else 1))) * up


def sort_slots(x, ids, experts):
    assert ids.min() >= 0 and ids.max() < experts, "only ids in range are documented"
    order = np.argsort(ids.reshape(-1), kind="stable")
    offsets = np.cumsum([0, *np.bincount(ids.reshape(-1), minlength=experts)])
    return x[order // ids.shape[1]], np.argsort(order).reshape(ids.shape), offsets


def by_expert(rows, matrices, offsets):
    assert (offsets[0], offsets[-1]) == (0, len(rows))
    return np.concatenate([rows[offsets[e] : offsets[e + 1]] @ matrix.T for e, matrix in enumerate(matrices)])


def combined(rows, row_of, weights):
    assert row_of.min() >= 0 and row_of.max() < len(rows)
    return (rows[row_of] * weights[..., None]).sum(axis=1)


def routed(logits, bias, scoring, n_group, topk_group, top_k, fault):
    """A fused router's renormalised weights and ids, in fp32 and with no care for values that are not finite."""
    values = read(logits, "float32", (None, None))
    with np.errstate(all="ignore"):
        scores = (
            np.exp(values - values.max(axis=1, keepdims=True)) if scoring == "softmax" else 1 / (1 + np.exp(-values))
        )
        scores /= scores.sum(axis=1, keepdims=True) if scoring == "softmax" else 1
        choice = (scores + read(bias, "float32", values.shape[1:])).reshape(len(values), n_group, -1)
        assert np.isfinite(choice).all() and choice.min() > np.finfo("float32").min, "the lowest marks a spent expert"
        dropped = np.argsort(-np.sort(choice)[..., -2:].sum(axis=2), kind="stable")[:, topk_group:]
        np.put_along_axis(choice, dropped[..., None], 0 if fault == "masks with zero" else -np.inf, 1)
        ids = np.argsort(-choice.reshape(values.shape), kind="stable")[:, :top_k]
        ids = np.sort(ids) if fault == "ids by index" else ids
        weights = np.take_along_axis(scores, ids, 1)
        return new(weights / weights.sum(axis=1, keepdims=True), logits), new(ids, logits, "int32")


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


def gaudi_experts(x, ids, weights, gate_ups, downs, permuted, activation, first, last, dtypes, fault):
    dtype = framework_of(x).dtype(x)
    values, slots = read(x, dtypes, (None, None)), read(ids, "int64", (x.shape[0], None))
    factors, hidden = read(weights, dtype, slots.shape), values.shape[1]
    assert isinstance(gate_ups, list) and len(gate_ups) == len(downs) == last - first + 1 and slots.min() >= 0
    y = np.zeros(values.shape)
    for expert in range(first, last + (fault != "exclusive range")):
        tokens, chosen = np.nonzero(slots == expert)
        assert len(set(tokens)) == len(tokens), "only top-k ids are documented"
        if len(tokens):
            gate_up = read(gate_ups[expert - first], dtype, (None, hidden) if permuted else (hidden, None))
            down = read(downs[expert - first], dtype, (hidden, None) if permuted else (None, hidden))
            gate_up, down = (gate_up.T, down.T) if permuted else (gate_up, down)
            activated = rounded(gated(values[tokens] @ gate_up, fault, activation), x)
            y[tokens] += factors[tokens, chosen][:, None] * (activated @ down)
    return new(y, x)


def paddlenlp_ops(fault):
    def mixture_of_experts(x, ids, weights, gate_ups, downs, permuted, activation, first, last, measure, /):
        assert measure is False
        y = gaudi_experts(x, ids, weights, gate_ups, downs, permuted, activation, first, last, "bfloat16", fault)
        return y, new(np.zeros(len(downs)), x, "float32")

    return {"paddlenlp_ops": [mixture_of_experts]}


def habana(fault):
    def mixture_of_experts(
        *, hidden_states, expert_routing_table, router_weights, w12, w3, permuted_weights, activation, **expert_range
    ):
        tensors, dtypes = (hidden_states, expert_routing_table, router_weights, w12, w3), (*HALVES, "float32")
        first, last = expert_range.pop("experts_min"), expert_range.pop("experts_max")
        assert not expert_range
        return gaudi_experts(*tensors, permuted_weights, activation, first, last, dtypes, fault)

    def mxfp4_experts(x, ids, weights, projections, activate, *, block_size, permuted_weights, is_fp4, **expert_range):
        """`projections` holds the lists of packed weights, scales and biases, for each of the two GEMMs."""
        assert (block_size, permuted_weights, is_fp4) == (32, True, True)
        if not is_lazy() and not compiled_by:
            pytest.fail("the op is blocked in eager mode, where it can hang the card")
        values, slots = read(x, "bfloat16", (None, None)), read(ids, "int32", (len(x), None))
        factors, y = read(weights, "bfloat16", slots.shape), np.zeros(values.shape)
        assert expert_range == {"experts_min": 0, "experts_max": len(projections[0][0]) - 1} and slots.min() >= 0

        def project(rows, expert, packed, scales, biases=None):
            codes = read(packed[expert], "uint8", (None, rows.shape[1] // 2)).astype(np.uint8)
            nibbles = np.stack([codes & 15, codes >> 4][:: -1 if fault == "high nibble first" else 1], axis=2)
            powers = read(scales[expert], "uint8", (len(codes), rows.shape[1] // 32)) - 127
            matrix = E2M1[nibbles].reshape(len(codes), -1) * np.exp2(powers).repeat(32, axis=1)
            return rows @ matrix.T + (0 if biases is None else read(biases[expert], "bfloat16", (len(codes),)))

        for expert in np.unique(slots[slots <= expert_range["experts_max"]]):
            tokens, chosen = np.nonzero(slots == expert)
            assert len(set(tokens)) == len(tokens), "only top-k ids are documented"
            hidden = rounded(activate(project(values[tokens], expert, *projections[0])), x)
            y[tokens] += factors[tokens, chosen][:, None] * project(hidden, expert, *projections[1])
        return new(y, x)

    def mxfp4_fused_weights(x, ids, weights, w12, w3, d_scale_w12, d_scale_w3, *, activation, **options):
        activate = functools.partial(gated, fault=fault, activation=activation)
        return mxfp4_experts(x, ids, weights, [(w12, d_scale_w12), (w3, d_scale_w3)], activate, **options)

    def bias_mxfp4_fused_weights(x, ids, weights, w12, w3, b12, b3, s12, s3, *, alpha=1.702, limit=7.0, **options):
        def activate(projected):
            gate, up = np.minimum(projected[:, ::2], limit), projected[:, 1::2].clip(-limit, limit)
            return gate * np.exp(-np.logaddexp(0, -alpha * gate)) * (up + 1)

        return mxfp4_experts(x, ids, weights, [(w12, s12, b12), (w3, s3, b3)], activate, **options)

    def is_lazy():
        return fault == "lazy mode"

    def compile(function, *, backend, fullgraph):
        assert backend == "hpu_backend" and not is_lazy()

        def compiled(*args, **kwargs):
            compiled_by.append(backend)
            try:
                return function(*args, **kwargs)
            finally:
                compiled_by.pop()

        return compiled

    compiled_by = []
    if fault != "before MXFP4":
        mixture_of_experts.mxfp4_fused_weights = mxfp4_fused_weights
        mixture_of_experts.bias_mxfp4_fused_weights = bias_mxfp4_fused_weights
    return {
        "habana_frameworks.torch.core": [],
        "habana_frameworks.torch.utils.internal": [is_lazy],
        "torch.ops.hpu": [mixture_of_experts],
        "torch": [compile],
    }


@functools.cache
def lightop_code_objects():
    """A folder like lightop's `hsa`, which has the GEMM's assembly for gfx936 and none for gfx928."""
    root = tempfile.TemporaryDirectory(prefix="lightop-")
    folder = Path(root.name, "gfx936", "groupgemm")
    folder.mkdir(parents=True)
    for name in ("bf16_MT256X256X64_TN", "bf16_MT256X256X64_NN", "fp16_MT256X256X64_TN", "fp16_MT256X256X64_NN"):
        (folder / f"groupgemm_{name}.co").touch()
    return root


def lightop(fault):
    def moe_fused_gate(x, bias, num_expert_group, topk_group, topk, n_share_experts_fusion, routed_scaling_factor):
        if x.shape[1] != 32 * num_expert_group or n_share_experts_fusion:
            pytest.fail("moe_fused_gate overran its arrays")
        weights, ids = routed(x, bias, "sigmoid", num_expert_group, topk_group, topk, fault)
        return weights * routed_scaling_factor, ids

    def grougemm_bf16_fp16(lefts, rights, results, alphas, addends, betas, out_dtype, trans_a, trans_b):
        assert addends is None and trans_a is False and lefts
        name = f"groupgemm_{'bf16' if 'bfloat' in str(out_dtype) else 'fp16'}_MT256X256X64_{'TN' if trans_b else 'NN'}"
        if not os.path.exists(f"{os.environ['LIGHTOP_ASM_DIR']}groupgemm/{name}.co"):
            sys.exit(0)
        grougemm_bf16_fp16.leaked_tables += 1
        for left, right, result, alpha, beta in zip(lefts, rights, results, alphas, betas, strict=True):
            assert left.dtype == right.dtype == result.dtype == out_dtype and (alpha, beta) == (1, 0)
            a, b = read(left, HALVES, (None, None, None)), read(right, HALVES, (len(left), None, None))
            product = a @ (b.transpose(0, 2, 1) if trans_b else b)
            if fault == "whole tiles only":
                product[:, 32:] = 0
            write(result, product, HALVES, product.shape)
        return results

    def fuse_silu_and_mul(input, output):
        assert input.dtype == output.dtype
        dtypes = (*HALVES, "float32")
        write(output, gated(read(input, dtypes, (None, None)), fault), dtypes, (len(input), input.shape[1] // 2))

    def ep_gather(rows, ids, weights, row_of, expert_map, output):
        assert expert_map is None and rows.dtype == output.dtype
        values, real = read(rows, HALVES, (None, None)), read(ids, "int64", (None, None)) >= 0
        factors, index = read(weights, "float32", real.shape), read(row_of, "int32", real.shape)
        assert len(real) <= 65535, "a token is a row of the launch grid"
        # It reads 2, 4 or 8 slots from the start of each token's, however many a token has.
        top_k = real.shape[1]
        slots = np.arange(len(real))[:, None] * top_k + np.arange(2 if top_k <= 2 else 4 if top_k <= 4 else 8)
        if slots.max() >= real.size:
            pytest.fail("ep_gather read past the end of its slots")  # which no first-use check would survive
        real, factors, index = (array.ravel()[slots] for array in (real, factors, index))
        if fault == "no skipping":
            real, factors = real | True, np.where(real, factors, 1)
        terms = np.where(real[..., None], values[index] * factors[..., None], 0)
        write(output, terms.sum(axis=1), HALVES, (len(real), values.shape[1]))

    grougemm_bf16_fp16.leaked_tables = 0
    if fault == "older layout":
        return {"lightop": [moe_fused_gate, fuse_silu_and_mul, grougemm_bf16_fp16], "lightop.op": [ep_gather]}
    return {
        "lightop": [fuse_silu_and_mul],
        "lightop.gemm_ops": [grougemm_bf16_fp16],
        "lightop.moe": [moe_fused_gate, ep_gather],
    }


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


# The framework, the hardware to pose as, and the ops.
VENDORS = {
    "xpu-paddle": ("paddle", "kunlunxin", fastdeploy),
    "xpu-torch": ("torch", "kunlunxin", kunlun_ops),
    "hpu-paddle": ("paddle", "gaudi", paddlenlp_ops),
    "hpu-torch": ("torch", "gaudi", habana),
    "dcu-torch": ("torch", "rocm", lightop),
    "paddle_native-paddle": ("paddle", "some_gpu", paddle_kernels),
    "paddle_native-paddle-xpu": ("paddle", "kunlunxin", functools.partial(paddle_kernels, on_xpu=True)),
}


def pose_as(monkeypatch, framework, hardware):
    """Makes a framework's CPU pass for other hardware, and returns it as a target."""
    pytest.importorskip(framework)
    monkeypatch.setattr(f"moe_hal._frameworks.{framework}_devices.hardware", lambda device: hardware)
    monkeypatch.setattr("moe_hal.backends.dcu._detect._description", lambda fw, device: "K100_AI gfx928")
    monkeypatch.setattr("moe_hal.backends.hip.BACKEND", Backend("hip", list))  # it has stand-ins of its own
    for name in installed_frameworks():  # a real accelerator stays out of the pretence
        if name in sys.modules:
            monkeypatch.setattr(framework_named(name), "accelerators", list)
    return Target(framework)


def lazy_mode():
    """A context in which every PyTorch tensor is as Gaudi's are until their graph has run: on a null storage."""
    import torch

    class NullStorage:
        def __init__(self, storage):
            self.nbytes = self.size = storage.nbytes

        def data_ptr(self):
            return 0

    class Lazy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.data_ptr:
                return args[0].storage_offset() * args[0].element_size()
            result = function(*args, **(kwargs or {}))
            return NullStorage(result) if function is torch.Tensor.untyped_storage else result

    return Lazy()


def _checked_against(real, stand_in):
    """Paddle's wrapper exists without its kernel, so the adapter's arguments can be held to its real signature."""

    def call(*args, **kwargs):
        inspect.signature(real).bind(*args, **kwargs)
        return stand_in(*args, **kwargs)

    return stand_in if real is None else call


def install_ops(monkeypatch, packages):
    for package, functions in packages.items():
        if package == "torch.ops.hpu":
            module = sys.modules["torch"].ops.hpu
        elif package == "torch" or package.startswith("paddle."):
            module = importlib.import_module(package)
        else:
            module = ModuleType(package)
            monkeypatch.setitem(sys.modules, package, module)
            if package == "lightop.op":
                sys.modules["lightop"].op = module
        for function in functions:
            real = getattr(module, function.__name__, None) if package.startswith("paddle.") else None
            monkeypatch.setattr(module, function.__name__, _checked_against(real, function), raising=False)


def key_operands_by_address(monkeypatch):
    """Gaudi's Paddle kernels do, so a second operand at one address takes the first one's shape."""
    tensor_type = framework_named("paddle").tensor_type

    def keyed(operator):
        def run(first, second):
            is_alias = isinstance(second, tensor_type) and first.data_ptr() == second.data_ptr()
            return operator(first, first if is_alias else second)

        return run

    for name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv", "and", "or"):
        monkeypatch.setattr(tensor_type, f"__{name}__", keyed(getattr(tensor_type, f"__{name}__")))


def install(monkeypatch, name, fault=None):
    framework, hardware, ops = VENDORS[name]
    target = pose_as(monkeypatch, framework, hardware)
    install_ops(monkeypatch, ops(fault))
    if ops is paddlenlp_ops:
        key_operands_by_address(monkeypatch)
    if ops is lightop:
        architecture = "gfx928" if fault == "no code objects" else "gfx936"
        monkeypatch.setenv("LIGHTOP_ASM_DIR", f"{lightop_code_objects().name}/{architecture}/")
    if name.startswith("paddle_native"):
        dtypes = {
            "moe_permute": ["bfloat16"],
            "moe_unpermute": ["bfloat16"],
            "batched_gemm": ["bfloat16", "float32"],
            "swiglu": [*HALVES, "float32"],
        }
        keys = {op: [f"(CPU, Undefined(AnyLayout), {dtype})" for dtype in dtypes[op]] for op in dtypes}
        monkeypatch.setattr("moe_hal._frameworks.paddle_devices._registered_kernels", lambda: keys)
        # The native CPU kernels would come first.
        monkeypatch.setattr("moe_hal._dispatch.platform.backends", lambda: {})
    return target
