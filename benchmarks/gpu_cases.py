"""The inputs of the GPU benchmarks, and moe_hal's time on them once its result has been checked."""

from __future__ import annotations

import dataclasses
import functools
import statistics
from typing import Any

import torch
from gpu_timing import graph_us
from torch import Tensor

import moe_hal as mh
from moe_hal._cli._shapes import Shape
from moe_hal.testing import assert_close, reference, tolerance

TOKENS = (1, 16, 128, 1024, 8192)

Batch = tuple[Tensor, Tensor, Tensor]  # x, routing weights, ids
Row = dict[str, Any]


def make_weights(shape: Shape) -> mh.ExpertWeights:
    experts, _, hidden, inter = shape
    draw = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    return mh.ExpertWeights(draw(experts, 2 * inter, hidden) * hidden**-0.5, draw(experts, hidden, inter) * inter**-0.5)


def make_batches(shape: Shape, tokens: int, skew: float = 0) -> list[Batch]:
    """Several routings, so that a replay does not find its weights in L2. `skew` spreads the experts' mean logits."""
    popularity, batches = skew * torch.randn(shape.experts, device="cuda"), []
    for _ in range(8 if tokens <= 16 else 2):
        weights, ids = (torch.randn(tokens, shape.experts, device="cuda") + popularity).softmax(-1).topk(shape.top_k)
        batches.append((torch.randn(tokens, shape.hidden, device="cuda", dtype=torch.bfloat16), weights, ids.int()))
    return batches


def exact_token(batch: Batch, token: int, weights: mh.ExpertWeights) -> Tensor:
    """In float64 on the GPU: the NumPy reference would have to copy gigabytes of weights to the host."""
    x, routing_weights, ids = (tensor[token] for tensor in batch)
    exact = torch.zeros_like(x, dtype=torch.float64)
    for expert, weight in zip(ids.tolist(), routing_weights.tolist(), strict=True):
        one = dataclasses.replace(weights, **{name: t[expert : expert + 1] for name, t in weights.tensors().items()})
        one = one.dequantize() if one.quantization else one
        gate_up, down = (m[0].double().T if one.layout == "out_in" else m[0].double() for m in (one.gate_up, one.down))
        hidden = activated(as_gemm_input(x.double(), weights) @ gate_up, weights.activation)
        exact += weight * (as_gemm_input(hidden, weights) @ down)
    return exact


def activated(product: Tensor, activation: mh.Activation) -> Tensor:
    exact = reference.swiglu(product[None].cpu().numpy(), activation=activation)
    return torch.from_numpy(exact[0]).to(product.device)


def as_gemm_input(rows: Tensor, weights: mh.ExpertWeights) -> Tensor:
    if not weights.linears[0].format.fp8_activations:
        return rows
    blocks = rows.view(-1, 128)
    scales = blocks.abs().amax(-1, keepdim=True) / 448
    return ((blocks / scales).float().to(torch.float8_e4m3fn).double() * scales).view_as(rows)


def ours_us(weights: mh.ExpertWeights, batches: list[Batch], **options: Any) -> float:
    calls = [functools.partial(mh.experts, x, (p, ids), weights, backend="cuda", **options) for x, p, ids in batches]
    format = weights.linears[0].format
    samples = [(0, 0), (0, -1), (1, 0), (1, -1)] if format.fp8_activations else [(0, -1)]
    got = torch.stack([calls[batch]()[token] for batch, token in samples])
    exact = torch.stack([exact_token(batches[batch], token, weights) for batch, token in samples])
    assert_close(got, exact.cpu().numpy(), tolerance(str(got.dtype).removeprefix("torch."), format.name))
    return graph_us(calls)


def floor_us(weights: mh.ExpertWeights, batches: list[Batch], limits: tuple[float, float]) -> float:
    """The longer of the arithmetic at the dense rate, which FP8 doubles, and one read of the experts in use."""
    (flops, bandwidth), (x, _, ids), linears = limits, batches[0], weights.linears
    products = 2 * ids.numel() * sum(linear.outputs * linear.inputs for linear in linears)
    expert_bytes = sum(tensor[0].nbytes for tensor in weights.tensors().values())
    moved = statistics.mean(batch[2].unique().numel() for batch in batches) * expert_bytes + 2 * x.nbytes
    return max(products / flops / (2 if linears[0].format.fp8_activations else 1), moved / bandwidth) * 1e6
