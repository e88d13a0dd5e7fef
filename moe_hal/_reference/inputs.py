"""Seeded NumPy inputs, scaled so that every activation is about 1."""

from __future__ import annotations

import math
from types import EllipsisType
from typing import Any

import ml_dtypes  # noqa: F401  (registers "bfloat16" and "float8_e4m3fn" with NumPy)
import numpy as np

from moe_hal._contract import ExpertWeights, Routing, as_activation, fields_of
from moe_hal._formats import FORMATS, FP8_BLOCK, Linear, Recipe, WeightFormat, chosen_recipe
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


def random_fp8_rows(rng: np.random.Generator, count: int, width: int) -> tuple[Any, Any]:
    """Rows and their scales. The scales differ widely and leave part of the range unused, so quantising again shows."""
    rows = normal(rng, (count, width), "float32", 74).clip(-448, 448).astype("float8_e4m3fn")
    return rows, (np.exp2(rng.uniform(-1, 1, (count, -(-width // FP8_BLOCK)))) / 74).astype(np.float32)


def fill_with_nan(array: Any, experts: Any) -> None:
    """Put NaN in those experts' entries, or in bytes the code that scales have for it. int8 is left alone."""
    if array.dtype != np.int8:
        array[experts] = 255 if array.dtype == np.uint8 else np.nan


def random_linear(
    rng: np.random.Generator, format: WeightFormat, sizes: tuple[int, int, int], dtype: str, layout: str, recipe: Recipe
) -> Linear:
    """A stack of `sizes` (E, out, in), with no bias. Its scales differ widely, so that reading the wrong one shows."""
    parts = format._parts(recipe._replace(group_size=recipe.group_size or sizes[2]))
    shapes, spread = {name: part.shape(*sizes, layout) for name, part in parts.items()}, 1 / math.sqrt(sizes[2])
    if format.bits is None:
        return Linear(format, layout, normal(rng, shapes["data"], dtype, spread))

    def about(size: float, name: str) -> Any:
        return size * np.exp2(rng.uniform(-1, 1, shapes[name]))

    if format.fp8_activations:
        data = normal(rng, shapes["data"], "float32", 74).clip(-448, 448).astype("float8_e4m3fn")
    else:
        data = rng.integers(-128, 128, shapes["data"], np.int8).view(parts["data"].dtypes[0])
    zero = rng.integers(0, 17, shapes["zero"], np.uint8) if recipe.zero_point else None
    size, global_scale = spread / (74 if format.bits == 8 else 6 if recipe.zero_point else 4), None
    if "global_scale" in parts:  # under which the scales are e4m3
        global_scale = about(size / 64, "global_scale").astype(np.float32)
        scale = about(64, "scale").astype("float8_e4m3fn").view(recipe.scale_dtype)
    elif recipe.scale_dtype == "uint8":
        scale = np.rint(127 + np.log2(about(size, "scale"))).astype(np.uint8)
    else:  # some quantisers give a group the sign of its largest weight
        signs = rng.choice([-1, 1], shapes["scale"]) if format.group_sizes else 1
        scale = (signs * about(size, "scale")).astype(recipe.scale_dtype)
    return Linear(format, layout, data, scale, zero, global_scale)


def random_weights(
    experts: int,
    hidden: int,
    intermediate: int,
    dtype: str = "float32",
    *,
    quantization: str | None = None,
    biases: bool = False,
    seed: int = 0,
    group_size: int | EllipsisType | None = ...,
    zero_point: bool = False,
    **options: Any,
) -> ExpertWeights:
    """Weights on NumPy. `options` go to `ExpertWeights`, and `dtype` is that of the `x` to go with them.

    `quantization`, `group_size` and `zero_point` are as for `ExpertWeights.quantize`.
    """
    format, recipe = FORMATS["dense"], Recipe()
    if quantization is not None:
        source = Linear(format, "out_in", np.empty((), dtype))
        format, recipe = chosen_recipe(quantization, source, group_size, zero_point, False)
    return weights_by_recipe((experts, hidden, intermediate), dtype, format, recipe, biases, seed, **options)


def weights_by_recipe(
    sizes: tuple[int, int, int],
    dtype: str,
    format: WeightFormat,
    recipe: Recipe,
    biases: bool,
    seed: int,
    /,
    **options: Any,
) -> ExpertWeights:
    """`sizes` are (E, H, I)."""
    rng, layout, (experts, hidden, intermediate) = np.random.default_rng(seed), options.get("layout", "out_in"), sizes
    halves, linears = 2 if as_activation(options.get("activation", "silu")).gated else 1, []
    for outputs, inputs in ((halves * intermediate, hidden), (hidden, intermediate)):
        linear = random_linear(rng, format, (experts, outputs, inputs), dtype, layout, recipe)
        linears.append(linear._replace(bias=normal(rng, (experts, outputs), dtype, 0.5) if biases else None))
    return ExpertWeights(**(options | fields_of(*linears)))


def random_routing(tokens: int, experts: int, top_k: int, *, skew: float = 0.0, seed: int = 0) -> Routing:
    """A routing on NumPy, with distinct ids per token. Expert e is chosen in proportion to (e + 1) ** -skew."""
    rng = np.random.default_rng(seed)
    appeal = rng.gumbel(size=(tokens, experts)) - skew * np.log(np.arange(1, experts + 1))
    ids = np.argsort(-appeal, axis=1)[:, :top_k].astype(np.int32, order="C")
    return Routing(rng.uniform(0.1, 1.0, ids.shape).astype(np.float32), ids)
