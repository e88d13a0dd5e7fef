"""Hygon's lightop."""

import functools
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from vendor_stand_ins.arithmetic import (
    HALVES,
    gated,
    read,
    routed,
    write,
)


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
