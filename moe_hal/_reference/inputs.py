"""Seeded NumPy inputs, scaled so that every activation is about 1."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes  # noqa: F401  (registers "bfloat16" and "float8_e4m3fn" with NumPy)
import numpy as np

from moe_hal._contract import ExpertWeights, Routing
from moe_hal._formats import FP8_BLOCK
from moe_hal._reference import ops as reference


def normal(rng: np.random.Generator, shape: tuple[int, ...], dtype: str, spread: float = 1.0) -> Any:
    return (rng.standard_normal(shape, np.float32) * np.float32(spread)).astype(dtype)


def without_fp8_ties(x: Any) -> Any:
    """`x` with 0 for each value that lies halfway between two FP8 numbers, where an ulp in the scale would decide."""
    magnitudes = np.abs(x.astype(np.float64))
    largest = np.maximum.reduceat(magnitudes, np.arange(0, x.shape[1], FP8_BLOCK), axis=1)
    scaled = 448 * magnitudes / largest[:, np.arange(x.shape[1]) // FP8_BLOCK]
    below, above = (reference._round_to_e4m3(scaled * nudge) for nudge in (1 - 1e-5, 1 + 1e-5))
    return np.where(below == above, x, x.dtype.type(0))


def random_projection(
    rng: np.random.Generator, experts: int, outputs: int, inputs: int, dtype: str, layout: str, quantization: str | None
) -> tuple[Any, Any]:
    """A stack of matrices, and its scales or None. The scales differ widely, so that reading the wrong one shows."""
    shape = (experts, outputs, inputs) if layout == "out_in" else (experts, inputs, outputs)
    spread = 1 / math.sqrt(inputs)
    if quantization is None:
        return normal(rng, shape, dtype, spread), None
    scale_shape: tuple[int, ...]
    if quantization == "int8":
        stored, scale_shape = rng.integers(-128, 128, shape, np.int8), (experts, outputs)
    else:
        stored = normal(rng, shape, "float32", 74).clip(-448, 448).astype("float8_e4m3fn")
        scale_shape = (experts, math.ceil(shape[1] / FP8_BLOCK), math.ceil(shape[2] / FP8_BLOCK))
    return stored, (spread / 74 * np.exp2(rng.uniform(-1, 1, scale_shape))).astype(np.float32)


def random_weights(
    experts: int,
    hidden: int,
    intermediate: int,
    dtype: str = "float32",
    *,
    quantization: str | None = None,
    biases: bool = False,
    seed: int = 0,
    **options: Any,
) -> ExpertWeights:
    """Weights on NumPy. `options` go to `ExpertWeights`, and `dtype` is that of the `x` to go with them."""
    rng, layout = np.random.default_rng(seed), options.get("layout", "out_in")
    for name, outputs, inputs in (("gate_up", 2 * intermediate, hidden), ("down", hidden, intermediate)):
        projection = random_projection(rng, experts, outputs, inputs, dtype, layout, quantization)
        options[name], options[f"{name}_scale"] = projection
        options[f"{name}_bias"] = normal(rng, (experts, outputs), dtype, 0.5) if biases else None
    return ExpertWeights(**options)


def random_routing(tokens: int, experts: int, top_k: int, *, skew: float = 0.0, seed: int = 0) -> Routing:
    """A routing on NumPy, with distinct ids per token. Expert e is chosen in proportion to (e + 1) ** -skew."""
    rng = np.random.default_rng(seed)
    appeal = rng.gumbel(size=(tokens, experts)) - skew * np.log(np.arange(1, experts + 1))
    ids = np.argsort(-appeal, axis=1)[:, :top_k].astype(np.int32, order="C")
    return Routing(rng.uniform(0.1, 1.0, ids.shape).astype(np.float32), ids)
