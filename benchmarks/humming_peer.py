"""Humming's indexed GEMMs as a whole `experts` call: after vLLM's sort, with its own tuning rules, as vLLM runs it."""

from __future__ import annotations

import functools
import json
from typing import Any

import torch
import triton
import triton.language as tl
from gpu_peers import vllm_ops
from torch import Tensor

# Humming's settings for the weights and for the activations, by moe_hal's name for the format.
FORMATS: dict[str, tuple[dict[str, Any], dict[str, Any] | None]] = {
    "mxfp4": ({"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}, None),
    "int4": ({"dtype": "int4"}, None),
    "int8": ({"dtype": "int8"}, None),
    "fp8_block": (
        {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
        {"dtype": "float8e4m3", "group_size": 128},
    ),
}
_SWIGLU = {"activation_type": "binary_split", "activation_impl": "__fdividef(a, 1.f + __expf(-a)) * b"}


@triton.jit
def _combine(rows, weights, out, width, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for k in tl.static_range(TOP_K):
        slot = token * TOP_K + k
        total += tl.load(weights + slot) * tl.load(rows + slot * width + columns, columns < width).to(tl.float32)
    tl.store(out + token * width + columns, total, columns < width)


def _layer(matrices: Tensor, format: str, group_size: int | None) -> Any:
    """Humming quantises the floats itself, and repacks them."""
    from humming.layer import HummingLayer

    (weights, activations), (experts, outputs, inputs) = FORMATS[format], matrices.shape
    settings = weights | ({"group_size": group_size} if group_size else {}), activations and dict(activations)
    padding = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
    with torch.device("cuda"):
        layer = HummingLayer(outputs, inputs, *settings, **padding, num_experts=experts, torch_dtype=torch.bfloat16)
    layer.load_from_unquantized(matrices)
    layer.transform()
    return layer


@functools.cache
def _tuning(config: Any, slots: int) -> tuple[int, str]:
    """The rows of a block, and all the settings."""
    from humming.tune import get_heuristics_config

    tuning = get_heuristics_config(config, shape_m=slots, gemm_type="indexed")
    return tuning["block_shape"][0], json.dumps(tuning)


def _sort(ids: Tensor, experts: int, block: int) -> dict[str, Tensor]:
    rows = min(ids.numel() * block, ids.numel() + experts * (block - 1))
    order, block_expert, used = ids.new_empty(rows), ids.new_empty(triton.cdiv(rows, block)), ids.new_empty(1)
    vllm_ops().moe_align_block_size(ids, experts, block, order, block_expert, used, None)
    return {"sorted_ids": order, "expert_ids": block_expert, "num_tokens_padded": used}


class Experts:
    def __init__(self, gate_up: Tensor, down: Tensor, format: str, group_size: int | None) -> None:
        self.layers = _layer(gate_up, format, group_size), _layer(down, format, group_size)

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        from humming.forward import may_process_input

        slots, top_k, rows = ids.numel(), ids.shape[1], x
        sort = functools.cache(functools.partial(_sort, ids, self.layers[0].num_experts))  # once, if the blocks agree
        for layer, rows_per_input, activation in zip(self.layers, (top_k, 1), ({}, _SWIGLU), strict=True):
            block, tuning = _tuning(layer.humming_config, slots)
            schedule = sort(block)
            rows, group_scales, token_scales = may_process_input(layer.humming_config, rows, **activation)
            rows = layer(
                rows,
                x.new_empty(slots, layer.shape_n),
                token_scales if group_scales is None else group_scales,
                **schedule,
                top_k=rows_per_input,
                valid_shape_m=slots,
                compute_config='{"gemm_type": "indexed"}',
                tuning_config=tuning,
            )
        out = torch.empty_like(x)
        _combine[(len(x), triton.cdiv(x.shape[1], 1024))](rows, weights, out, x.shape[1], top_k, 1024)
        return out
