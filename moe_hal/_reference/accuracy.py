"""The contract's tolerances for activations, and comparisons that apply them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from moe_hal._contract import ExpertWeights
from moe_hal._formats import FORMATS, WeightFormat
from moe_hal._frameworks import Tensor, framework_of

_RELATIVE_L2 = {"float32": 1e-5, "float16": 1.5e-3, "bfloat16": 6e-3}

# Hopper's FP8 tensor cores truncate each of a block's 128 products to about 14 bits. At random signs that
# adds up to about sqrt(128) * 2^-14, and this is the next power of two.
FP8_ACCUMULATION = 2.0**-10
# The distance between neighbouring e4m3 numbers relative to their size, averaged over a binade: 2^-3 / (2 ln 2).
_E4M3_STEP = 0.09
# With groups, a kernel may round a scale, and then the scaled weight, to the activations' dtype. A rounding is off by
# 0.43 units on average, each of three matrices has two, and an activation can double the first matrix's.
_WEIGHT_ROUNDING = 1.5
_UNIT_ROUNDOFF = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def _format(quantization: str | None) -> WeightFormat:
    return FORMATS.get(quantization or "dense", FORMATS["dense"])


def gemm_tolerance(dtype: str, quantization: str | None) -> float:
    """`tolerance` for `grouped_gemm`. Its rows are given, so their rounding to FP8 must be the reference's own."""
    format, error = _format(quantization), _RELATIVE_L2[dtype]
    if format.group_sizes:
        return math.hypot(error, _WEIGHT_ROUNDING * _UNIT_ROUNDOFF[dtype])
    return error + FP8_ACCUMULATION * format.fp8_activations


def tolerance(dtype: str, quantization: str | None = None, weight_at: str = "output") -> float:
    """The largest relative L2 error of `experts` against `reference.experts`, for `x` of this dtype.

    `quantization` is a format's name, and "int8_grouped" for INT8 in groups. The reference reads the same stored
    weights, so the formats with groups add only a kernel's rounding of them. FP8 rounds a computed value, the
    activation, to e4m3. If that value is off by a fraction d, it lands one step s away from the reference's
    with probability d / s, which is an error of sqrt(d * s) on top of d. With `weight_at="input"` the first
    GEMM's input is computed too, so it happens twice. These are averages: they need a few dozen tokens.
    """
    error = gemm_tolerance(dtype, quantization)
    if _format(quantization).fp8_activations:
        for _ in range(2 if weight_at == "input" else 1):
            error = math.hypot(error, math.sqrt(error * _E4M3_STEP))
    return error


def layer_tolerance(dtype: str, weights: ExpertWeights, shared: ExpertWeights | None, weight_at: str) -> float:
    """`tolerance` for `layer`, whose sum is no further off than the worse of its two terms."""
    routed = tolerance(dtype, weights.linears[0].format.name, weight_at)
    return routed if shared is None else max(routed, tolerance(dtype, shared.linears[0].format.name))


def to_numpy(tensor: Tensor) -> Any:
    """A tensor of any framework as a NumPy array of the same dtype. It may share the tensor's memory."""
    return framework_of(tensor).to_numpy(tensor)


def require(condition: Any, message: str) -> None:
    """An assertion that `python -O` cannot remove."""
    if not condition:
        raise AssertionError(message)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The L2 norm of the difference over that of `expected`. It is infinite if either holds a NaN or an infinity."""
    got, want = to_numpy(actual).astype(np.float64), to_numpy(expected).astype(np.float64)
    require(got.shape == want.shape, f"the shape is {list(got.shape)}; expected {list(want.shape)}")
    if not (np.isfinite(got).all() and np.isfinite(want).all()):
        return math.inf
    difference, size = float(np.linalg.norm(got - want)), float(np.linalg.norm(want))
    return difference / size if size else math.inf if difference else 0.0


def assert_close(actual: Tensor, expected: Tensor, limit: float | None = None) -> float:
    """Check the relative L2 error, and return it. `limit` defaults to the tolerance of `actual`'s dtype."""
    limit = tolerance(framework_of(actual).dtype(actual)) if limit is None else limit
    error = relative_error(actual, expected)
    require(error <= limit, f"the relative error is {error:.3g}; expected at most {limit:.3g}")
    return error


def assert_same_bits(actual: Tensor, expected: Tensor, what: str = "the results") -> None:
    """Check that two tensors have one dtype, one shape and the same bits, NaNs and signed zeros included."""
    got, want = to_numpy(actual), to_numpy(expected)
    require(
        (got.dtype, got.shape) == (want.dtype, want.shape),
        f"{what} are {got.dtype}{list(got.shape)} and {want.dtype}{list(want.shape)}; expected the same",
    )
    different = np.count_nonzero(got.view(f"u{got.itemsize}") != want.view(f"u{got.itemsize}"))
    require(not different, f"{what} differ in {different} of {got.size} values; expected the same bits")
