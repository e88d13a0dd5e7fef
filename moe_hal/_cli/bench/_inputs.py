"""Random weights and batches, enough of them that no call finds its weights in a cache."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from moe_hal import ExpertWeights
from moe_hal._cli._shapes import Shape
from moe_hal._formats import FP8_BLOCK
from moe_hal._frameworks import ITEM_SIZE, Tensor
from moe_hal.testing import Target, random_routing, to_numpy

# Small layers are timed as a stack of about this size, as a real model's would be.
STACK_BYTES = 512 << 20
_MOST_LAYERS = 8


class Batch(NamedTuple):
    layer: int
    x: Tensor
    routing_weights: Tensor
    ids: Tensor
    experts_used: int


def layer_values(shape: Shape) -> int:
    return 3 * shape.experts * shape.hidden * shape.intermediate


def layer_count(shape: Shape, dtype: str) -> int:
    return min(_MOST_LAYERS, math.ceil(STACK_BYTES / (layer_values(shape) * ITEM_SIZE[dtype])))


def normal(target: Target, shape: tuple[int, ...], dtype: str, seed: int = 0) -> Tensor:
    return target.tensor(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)


def as_fp8(target: Target, x: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 rows and scales for values from `normal`, which one scale keeps within e4m3's range."""
    scales = np.full((*x.shape[:-1], -(-x.shape[-1] // FP8_BLOCK)), 1 / 64, np.float32)
    return target.tensor(to_numpy(x).astype(np.float32) * 64, "float8_e4m3fn"), target.tensor(scales)


def _matrices(target: Target, experts: int, outputs: int, inputs: int, dtype: str, seed: int) -> Tensor:
    # Each expert is a different window on one matrix's worth of random numbers, which is far quicker to draw.
    size = outputs * inputs
    pool = np.random.default_rng(seed).standard_normal(size + experts, np.float32) * np.float32(inputs**-0.5)
    pool = pool.astype(dtype)
    values = np.stack([pool[expert : expert + size] for expert in range(experts)]).reshape(experts, outputs, inputs)
    # A clone, so that the memory is the framework's own, with its alignment and page size.
    return target.fw.clone(target.fw.from_numpy(values, target.device))


def random_layer(target: Target, shape: Shape, dtype: str, seed: int) -> ExpertWeights:
    experts, _, hidden, intermediate = shape
    return ExpertWeights(
        _matrices(target, experts, 2 * intermediate, hidden, dtype, 2 * seed),
        _matrices(target, experts, hidden, intermediate, dtype, 2 * seed + 1),
    )


def in_layout(target: Target, weights: ExpertWeights, layout: str) -> ExpertWeights:
    if layout != weights.layout:
        flipped = {name: target.fw.clone(target.fw.transpose(tensor)) for name, tensor in weights.tensors().items()}
        weights = dataclasses.replace(weights, layout=layout, **flipped)
    return weights


def batch_bytes(shape: Shape, tokens: int, layers: int) -> int:
    """About the most memory that the batches of one size take, with their permuted rows and the draws behind them."""
    experts, top_k, hidden, intermediate = shape
    return tokens * (2 * layers * hidden * (1 + top_k) + 8 * top_k * intermediate + 24 * experts)


def random_batches(target: Target, shape: Shape, dtype: str, tokens: int, layers: int) -> list[Batch]:
    """At least one per layer, and more if each touches only some of the experts."""
    count = max(layers, min(16, layers * shape.experts // (tokens * shape.top_k)))
    batches = []
    for seed in range(count):
        weights, ids = random_routing(tokens, shape.experts, shape.top_k, seed=seed)
        x = normal(target, (tokens, shape.hidden), dtype, seed)
        batches.append(Batch(seed % layers, x, target.tensor(weights), target.tensor(ids), len(np.unique(ids))))
    return batches
