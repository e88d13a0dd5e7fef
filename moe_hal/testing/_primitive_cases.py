"""Conformance cases for `permute`, `grouped_gemm`, `swiglu` and `unpermute`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from moe_hal._contract import Activation, stated_format
from moe_hal._formats import FORMATS, PARTS, Recipe, format_of
from moe_hal._frameworks import FLOATS, INDICES
from moe_hal._ops import grouped_gemm, permute, swiglu, unpermute
from moe_hal._reference.accuracy import assert_same_bits, gemm_tolerance, require, tolerance
from moe_hal._reference.inputs import fill_with_nan, normal, random_linear, random_routing, without_fp8_ties
from moe_hal.testing import reference
from moe_hal.testing._trial import BAD_INDICES, Case, Trial, recipe_words, with_bad_indices


def _normal(shape: tuple[int, ...], dtype: str, spread: float = 1.0) -> Any:
    return normal(np.random.default_rng(shape), shape, dtype, spread)


def _permute(trial: Trial, x: Any, ids: Any, num_experts: int, alignment: int = 1) -> None:
    actual = trial.run(permute, x=x, ids=ids, num_experts=num_experts, alignment=alignment)
    expected = reference.permute(x, ids, num_experts, alignment)
    assert_same_bits(actual.offsets, expected.offsets, "the offsets and the reference's")
    assert_same_bits(actual.row_of, expected.row_of, "row_of and the reference's")
    require(actual.rows.dtype == x.dtype, f"the rows are {actual.rows.dtype}; expected {x.dtype}")
    same = np.array_equal(actual.rows.astype(np.float64), expected.rows, equal_nan=True)
    require(same, "the rows are not exact copies, with zeros for padding")


def _check_permute(sizes: tuple[int, int, int, int], dtype: str, trial: Trial) -> None:
    experts, top_k, width, alignment = sizes
    for tokens, skew in ((0, 0), (1, 0), (13, 0), (1100, 2)):
        with trial.step(f"{tokens} tokens"):
            ids = random_routing(tokens, experts, top_k, skew=skew).ids
            _permute(trial, _normal((tokens, width), dtype), ids, experts, alignment)
    x, ids = _normal((21, width), dtype), random_routing(21, experts, top_k).ids
    x[1], x[4] = np.nan, np.inf
    with trial.step("every slot on the last expert"):
        _permute(trial, x, np.full_like(ids, experts - 1), experts, alignment)
    with trial.step("every slot skipped"):
        _permute(trial, x, np.full_like(ids, -1), experts, alignment)
    for index_dtype in INDICES:
        with trial.step(f"{index_dtype} ids out of range"):
            _permute(trial, x, with_bad_indices(ids, index_dtype, experts), experts, alignment)


def _check_permute_views(trial: Trial) -> None:
    x, ids = _normal((8, 128), "bfloat16"), random_routing(8, 8, 2).ids
    trial.on_views(lambda: _permute(trial, x, ids, 8), ("x",), ("ids",))


def _check_permute_far_apart(trial: Trial) -> None:
    with trial.step("x", far="x"):
        _permute(trial, _normal((8, 128), "bfloat16"), random_routing(8, 8, 2).ids, 8)


class Gemm(NamedTuple):
    outputs: int
    inputs: int
    dtype: str
    layout: str = "out_in"
    bias_dtype: str | None = None
    quantization: str | None = None
    power_of_two_scales: bool = False
    recipe: Recipe = Recipe()

    def __str__(self) -> str:
        extras = (self.quantization, self.bias_dtype and f"{self.bias_dtype} bias", "2^n" * self.power_of_two_scales)
        return " ".join(
            word
            for word in (f"{self.inputs}->{self.outputs}", self.dtype, self.layout, *extras, recipe_words(self.recipe))
            if word
        )

    def arguments(self, rows: int, offsets: Any) -> dict[str, Any]:
        drawn = copy.deepcopy(_drawn_arguments(self, rows, len(offsets) - 1))
        return drawn | {"offsets": np.asarray(offsets, getattr(offsets, "dtype", np.int32))}


@functools.cache
def _drawn_arguments(gemm: Gemm, rows: int, experts: int) -> dict[str, Any]:
    rng, format = np.random.default_rng(rows), FORMATS[gemm.quantization or "dense"]
    linear = random_linear(rng, format, (experts, gemm.outputs, gemm.inputs), gemm.dtype, gemm.layout, gemm.recipe)
    x = normal(rng, (rows, gemm.inputs), gemm.dtype)
    return {
        "rows": without_fp8_ties(x) if format.fp8_activations else x,
        "weights": linear.data,
        "layout": gemm.layout,
        "bias": None if gemm.bias_dtype is None else normal(rng, (experts, gemm.outputs), gemm.bias_dtype),
        "scale": linear.scale,
        "format": stated_format(linear),
        **{name: part for name, part in linear.tensors().items() if name != "data"},
        "power_of_two_scales": gemm.power_of_two_scales,
    }


PLAIN_GEMM = Gemm(256, 128, "bfloat16")
FP8_GEMM = Gemm(256, 256, "bfloat16", quantization="fp8_block")
IN_OUT_GEMM = Gemm(128, 64, "bfloat16", "in_out")
BIASED_GEMM = Gemm(72, 136, "float16", "in_out", "float16")
GEMMS = (
    PLAIN_GEMM,
    IN_OUT_GEMM,
    BIASED_GEMM,
    Gemm(200, 328, "bfloat16", "in_out", "float32"),
    Gemm(136, 72, "float16"),
    Gemm(64, 128, "float32", "in_out"),
    Gemm(19, 37, "float32", bias_dtype="float32"),
    Gemm(37, 19, "bfloat16", "in_out"),
    Gemm(256, 128, "bfloat16", quantization="int8"),
    Gemm(144, 208, "float16", "in_out", "float16", "int8"),
    Gemm(19, 37, "float32", quantization="int8"),
    FP8_GEMM,
    Gemm(128, 384, "float16", "out_in", "float16", "fp8_block", power_of_two_scales=True),
    Gemm(272, 208, "bfloat16", "in_out", quantization="fp8_block"),
    Gemm(131, 137, "float32", quantization="fp8_block"),
)
_OFFSETS = (0, 8, 8, 16, 17)


def compare_gemm(trial: Trial, arguments: dict[str, Any]) -> None:
    dtype = arguments["rows"].dtype
    limit = gemm_tolerance(dtype.name, format_of(arguments["format"], arguments["weights"], arguments["scale"]).name)
    trial.compare(trial.run(grouped_gemm, **arguments), reference.grouped_gemm(**arguments), dtype, limit)


def check_gemm(gemm: Gemm, trial: Trial) -> None:
    for name, rows, offsets in (
        ("no rows", 0, (0, 0, 0, 0, 0)),
        ("one row", 1, (0, 0, 0, 1, 1)),
        ("an idle expert, and rows past the last offset", 32, _OFFSETS),
        ("uneven groups", 470, (0, 1, 130, 406, 470)),
    ):
        with trial.step(name):
            compare_gemm(trial, gemm.arguments(rows, offsets))
    with trial.step("NaN in a row, in unowned rows and in an idle expert"):
        arguments = gemm.arguments(32, _OFFSETS)
        arguments["rows"][[7, 17, 31]] = np.nan
        fill_with_nan(arguments["scale" if gemm.quantization else "weights"], 1)
        compare_gemm(trial, arguments)


def _check_bad_offsets(gemm: Gemm, trial: Trial) -> None:
    common = [(3, 9, 9, 20, 30), (0, 20, 5, 12, 26), (-7, 4, 8, 33, 90), (0, 0, 0, 0, 0), (32, 24, 16, 8, 0)]
    for dtype in INDICES:
        for offsets in [*common, *((0, 6, bad, 20, 25) for bad in BAD_INDICES[dtype])]:
            with trial.step(f"{dtype} offsets {offsets}"):
                compare_gemm(trial, gemm.arguments(32, np.array(offsets, dtype)))


def _check_fp8_ranges(trial: Trial) -> None:
    with trial.step("rows that are zero, dormant or huge"):
        arguments = FP8_GEMM.arguments(32, _OFFSETS)
        rows = arguments["rows"]
        rows[:2], rows[1, 0], rows[2, :128] = 0, 6.3e-38, 0
        rows[3] *= rows.dtype.type(1024)
        rows[9, 128:] *= rows.dtype.type(2**20)
        compare_gemm(trial, arguments)


def check_gemm_views(gemm: Gemm, trial: Trial) -> None:
    arguments = gemm.arguments(20, _OFFSETS)
    trial.on_views(lambda: compare_gemm(trial, arguments), ("rows", "offsets"), ("weights",), (*PARTS[1:], "offsets"))


def _check_gemm_far_apart(trial: Trial) -> None:
    for name, rows, offsets in (("rows", 8, (0, 1, 1, 4, 8)), ("weights", 16, range(0, 17, 2))):
        with trial.step(name, far=name):
            compare_gemm(trial, PLAIN_GEMM.arguments(rows, offsets))


def _swiglu(trial: Trial, x: Any, row_scale: Any = None, **options: Any) -> Any:
    actual = trial.run(swiglu, x=x, row_scale=row_scale, **options)
    trial.compare(actual, reference.swiglu(x, row_scale, **options), x.dtype, tolerance(x.dtype.name))
    return actual


def _check_swiglu(activation: Activation, dtype: str, trial: Trial) -> None:
    interleaved = activation.kind in ("gelu_tanh", "clamped_silu", "capped_silu")
    options = {"activation": activation, "interleaved": interleaved}
    for rows, width in ((0, 64), (1, 64), (67, 136), (5, 19), (3, 2600)):
        shape = rows, 2 * width if activation.gated else width
        with trial.step(f"{list(shape)}"):
            _swiglu(trial, _normal(shape, dtype, 2), **options)
    if activation.gated:
        with trial.step("the other order of gate and up"):
            _swiglu(trial, _normal((9, 128), dtype, 2), activation=activation, interleaved=not interleaved)
    with trial.step("gates that overflow exp, and a NaN row"):
        x = _normal((9, 128), dtype, 40)
        x[4] = np.nan
        _swiglu(trial, x, **options)
    with trial.step("a scale per row"):
        _swiglu(trial, _normal((9, 128), dtype, 2), _normal((9,), "float32"), **options)


def _check_swiglu_options(trial: Trial) -> None:
    x = _normal((8, 128), "bfloat16", 2)
    for dtype in ("bfloat16", "float16", "float64"):
        with trial.step(f"a column of {dtype} scales"):
            _swiglu(trial, x, _normal((8, 1), dtype))
    for kind, expected in (("clamped_silu", -41.999718), ("silu", -89.995911)):
        with trial.step(f"{kind} of gate 10 and up -9"):
            actual = _swiglu(trial, np.array([[10] * 8 + [-9] * 8], np.float32), activation=kind)
            require(np.allclose(actual, expected, rtol=1e-5), f"the result is {actual[0, 0]}; expected {expected}")
    trial.on_views(lambda: _swiglu(trial, x), ("x",))
    trial.on_views(lambda: _swiglu(trial, x, _normal((8,), "float32")), ("row_scale",))


def _check_known_activations(trial: Trial) -> None:
    for activation, gate, up, expected in (
        (Activation("limited_silu", limit=10), 20, 0.5, 4.999773),
        (Activation("limited_silu", limit=1), 2, -3, -0.7310586),
        (Activation("capped_silu", limit=1), 2, -3, -1),
        (Activation("capped_silu", limit=1), -2, 3, -0.2384058),
        (Activation("relu2"), -2, 3, [0] * 8 + [9] * 8),
    ):
        with trial.step(f"{activation.kind} of {gate} and {up}"):
            actual = _swiglu(trial, np.array([[gate] * 8 + [up] * 8], np.float32), activation=activation)
            require(np.allclose(actual, expected, rtol=1e-5), f"the result is {actual[0]}; expected {expected}")


def _check_swiglu_far_apart(trial: Trial) -> None:
    with trial.step("x", far="x"):
        _swiglu(trial, _normal((8, 128), "bfloat16"))


def _unpermute(trial: Trial, rows: Any, row_of: Any, weights: Any) -> None:
    actual = trial.run(unpermute, rows=rows, row_of=row_of, weights=weights)
    trial.compare(actual, reference.unpermute(rows, row_of, weights), rows.dtype, tolerance(rows.dtype.name))


def _check_unpermute(top_k: int, width: int, dtype: str, trial: Trial) -> None:
    rows = _normal((50, width), dtype)
    for tokens in (0, 1, 300):
        weights, row_of = random_routing(tokens, 50, top_k)
        for factors in (weights, None):
            with trial.step(f"{tokens} tokens, {'plain' if factors is None else 'weighted'} sum"):
                _unpermute(trial, rows, row_of, factors)
    weights, row_of = random_routing(24, 48, top_k)
    with trial.step("no rows"):
        _unpermute(trial, rows[:0], row_of, weights)
    rows[[0, -1]] = np.nan  # where a clamped index lands
    for index_dtype in INDICES:
        with trial.step(f"{index_dtype} rows out of range, with NaN weights"):
            spoiled = with_bad_indices(row_of + 1, index_dtype, 50)
            _unpermute(trial, rows, spoiled, np.where(spoiled == row_of + 1, weights, np.float32("nan")))


def _check_unpermute_options(trial: Trial) -> None:
    rows, (weights, row_of) = _normal((8, 128), "bfloat16"), random_routing(6, 8, 2)
    for dtype in ("bfloat16", "float16", "float64"):
        with trial.step(f"{dtype} weights"):
            _unpermute(trial, rows, row_of, weights.astype(dtype))
    with trial.step("sums that cancel unless they are in fp32"):
        cancelling = np.repeat(np.array([[512], [1], [-512]], "bfloat16"), 128, axis=1)
        _unpermute(trial, cancelling, np.array([[0, 1, 2, 1]], np.int32), None)
        _unpermute(trial, cancelling, np.array([[0, 2]], np.int32), np.array([[1 + 2**-10, 1]], np.float32))
    trial.on_views(lambda: _unpermute(trial, rows, row_of, weights), ("rows",), ("row_of", "weights"))


def _check_unpermute_far_apart(trial: Trial) -> None:
    with trial.step("rows", far="rows"):
        _unpermute(trial, _normal((8, 128), "bfloat16"), np.array([[7, 0], [3, 7]], np.int32), None)


def primitive_cases() -> Iterator[Case]:
    partial = functools.partial
    for sizes, dtype in (
        ((8, 2, 128, 1), "bfloat16"),
        ((160, 8, 72, 16), "bfloat16"),
        ((5, 3, 37, 3), "float32"),
        ((4, 1, 19, 128), "float16"),
        ((1030, 4, 8, 1), "float32"),
    ):
        name = "E={} K={} H={} alignment={} {}".format(*sizes, dtype)
        yield Case("permute", name, partial(_check_permute, sizes, dtype))
    yield Case("permute", "views", _check_permute_views)
    yield Case("permute", "addresses past 2^31", _check_permute_far_apart, large=True)

    for gemm in GEMMS:
        yield Case("grouped_gemm", str(gemm), partial(check_gemm, gemm))
    for gemm in (IN_OUT_GEMM, BIASED_GEMM, FP8_GEMM):
        yield Case("grouped_gemm", f"bad offsets, {gemm}", partial(_check_bad_offsets, gemm))
        yield Case("grouped_gemm", f"views, {gemm}", partial(check_gemm_views, gemm))
    yield Case("grouped_gemm", "FP8 scales per row and block", _check_fp8_ranges)
    yield Case("grouped_gemm", "addresses past 2^31", _check_gemm_far_apart, large=True)

    limited = (Activation(kind, limit=1.5) for kind in ("limited_silu", "capped_silu"))
    plain = map(Activation, ("silu", "gelu", "gelu_tanh", "relu2"))
    for activation in (*plain, Activation("clamped_silu", 1.3, 1.5), *limited):
        for dtype in FLOATS:
            yield Case("swiglu", f"{activation.kind} {dtype}", partial(_check_swiglu, activation, dtype))
    yield Case("swiglu", "scales, known values and views", _check_swiglu_options)
    yield Case("swiglu", "limits with no +1, and no gate", _check_known_activations)
    yield Case("swiglu", "addresses past 2^31", _check_swiglu_far_apart, large=True)

    for top_k, width, dtype in ((2, 128, "bfloat16"), (8, 1032, "float16"), (1, 37, "float32"), (40, 19, "bfloat16")):
        yield Case("unpermute", f"K={top_k} H={width} {dtype}", partial(_check_unpermute, top_k, width, dtype))
    yield Case("unpermute", "weight dtypes, fp32 sums and views", _check_unpermute_options)
    yield Case("unpermute", "addresses past 2^31", _check_unpermute_far_apart, large=True)
