"""Seeded NumPy inputs, scaled so that every activation is about 1."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes  # noqa: F401  (registers "bfloat16" and "float8_e4m3fn" with NumPy)
import numpy as np

from moe_hal._contract import ExpertWeights, Routing, as_activation, fields_of
from moe_hal._formats import FORMATS, FP8_BLOCK, Linear, WeightFormat, parts_of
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


def random_linear(
    rng: np.random.Generator, format: WeightFormat, sizes: tuple[int, int, int], dtype: str, layout: str
) -> Linear:
    """A stack of `sizes` (E, out, in), with no bias. Its scales differ widely, so that reading the wrong one shows."""
    spread, linear = 1 / math.sqrt(sizes[2]), Linear(format, layout, None)
    shapes = {name: part.shape(*sizes, layout) for name, part in parts_of(linear).items()}
    if format.bits is None:
        return linear._replace(data=normal(rng, shapes["data"], dtype, spread))
    if format.fp8_activations:
        data = normal(rng, shapes["data"], "float32", 74).clip(-448, 448).astype("float8_e4m3fn")
    else:
        data = rng.integers(-128, 128, shapes["data"], np.int8)
    scale = spread / 74 * np.exp2(rng.uniform(-1, 1, shapes["scale"]))
    return linear._replace(data=data, scale=scale.astype(np.float32))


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
    halves, linears = 2 if as_activation(options.get("activation", "silu")).gated else 1, []
    for outputs, inputs in ((halves * intermediate, hidden), (hidden, intermediate)):
        linear = random_linear(rng, FORMATS[quantization or "dense"], (experts, outputs, inputs), dtype, layout)
        linears.append(linear._replace(bias=normal(rng, (experts, outputs), dtype, 0.5) if biases else None))
    return ExpertWeights(**(options | fields_of(*linears)))


def random_routing(tokens: int, experts: int, top_k: int, *, skew: float = 0.0, seed: int = 0) -> Routing:
    """A routing on NumPy, with distinct ids per token. Expert e is chosen in proportion to (e + 1) ** -skew."""
    rng = np.random.default_rng(seed)
    appeal = rng.gumbel(size=(tokens, experts)) - skew * np.log(np.arange(1, experts + 1))
    ids = np.argsort(-appeal, axis=1)[:, :top_k].astype(np.int32, order="C")
    return Routing(rng.uniform(0.1, 1.0, ids.shape).astype(np.float32), ids)
