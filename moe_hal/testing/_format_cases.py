"""Conformance cases for `experts` and `grouped_gemm` in each weight format, made from what the format declares."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from moe_hal._contract import Activation
from moe_hal._formats import FORMATS, Recipe, WeightFormat
from moe_hal._ops import grouped_gemm
from moe_hal._reference.accuracy import require
from moe_hal._reference.inputs import fill_with_nan
from moe_hal.testing import _experts_cases as layers
from moe_hal.testing import _primitive_cases as gemms
from moe_hal.testing._trial import Case, Trial

# The other cases are written for these.
_COVERED = ("dense", "fp8_block", "int8")


class _Form(NamedTuple):
    """A layer to try each format in.

    Attributes:
        groups: The format gets the first of these group sizes that it has.
        scales: Which of the format's dtypes the scales have, counted round.
        options: Whether the format's optional parts and settings are used.
    """

    layer: layers.Layer
    groups: tuple[int | None, ...]
    scales: int
    options: bool


def _layer(hidden: int, intermediate: int, dtype: str, activation: Activation, **options: object) -> layers.Layer:
    return layers.Layer((4, hidden, intermediate, 2), dtype, activation=activation, **options)  # type: ignore[arg-type]


_SILU = Activation()
# Fast kernels want sizes that 128, or at least 32, divides. The last form's sizes are in the format's smallest steps.
_FORMS = (
    _Form(_layer(256, 128, "bfloat16", _SILU), (128, 32, 16), 0, False),
    _Form(_layer(160, 96, "float16", layers.CLAMPED, interleaved=True, biases=True), (32, 16), 1, True),
    _Form(_layer(384, 256, "float16", layers.GELU, weight_at="activation", biases=True), (128, 32, 16), 2, True),
    _Form(_layer(96, 160, "bfloat16", layers.CLAMPED, interleaved=True, biases=True), (32, 16), 2, False),
    _Form(_layer(192, 64, "bfloat16", layers.RELU2, layout="in_out", weight_at="input"), (64, 32, 16), 1, True),
    _Form(_layer(288, 128, "bfloat16", layers.LIMITED), (None, 32, 16), 0, True),
    _Form(_layer(5, 3, "float32", _SILU, layout="in_out", biases=True), (None, 32, 16), 2, True),
)


def _stored_as(format: WeightFormat, form: _Form) -> layers.Layer:
    parts, layer = format._parts(Recipe()), form.layer
    group = next((size for size in form.groups if size in format.group_sizes), None)
    recipe = Recipe(
        group,
        zero_point=form.options and "zero" in parts,
        scale_dtype=parts["scale"].dtypes[form.scales % len(parts["scale"].dtypes)],
        global_per_output=form.options and "global_scale" in parts,
    )
    experts, hidden, intermediate, top_k = layer.sizes
    step = 1 if form is not _FORMS[-1] else group or 27 * (parts["data"].inputs or 1)
    return dataclasses.replace(
        layer,
        sizes=(experts, hidden * step, intermediate * step, top_k),
        layout=layer.layout if layer.layout in format.layouts else format.layouts[0],
        quantization=format.name,
        power_of_two_scales=format.fp8_activations and form is _FORMS[2],
        recipe=recipe,
    )


def _gemm_like(layer: layers.Layer) -> gemms.Gemm:
    """With biases it gets a ragged number of outputs."""
    _, hidden, intermediate, _ = layer.sizes
    outputs, bias = (intermediate + 8, layer.dtype) if layer.biases else (2 * intermediate, None)
    options = layer.quantization, layer.power_of_two_scales, layer.recipe
    return gemms.Gemm(outputs + (layer.dtype == "float32"), hidden, layer.dtype, layer.layout, bias, *options)


def _check_extreme_scales(gemm: gemms.Gemm, trial: Trial) -> None:
    for power in (-24, 40):
        with trial.step(f"weights times 2^{power}"):
            arguments = gemm.arguments(32, (0, 8, 8, 16, 32))
            scale = arguments.get("global_scale", arguments["scale"])
            # Bytes that are not under a global scale are exponents.
            scale[...] = scale.astype(int) + power if scale.dtype == np.uint8 else scale.astype(float) * 2.0**power
            gemms.compare_gemm(trial, arguments)
    with trial.step("an expert whose scales are NaN"):
        arguments = gemm.arguments(32, (0, 8, 8, 16, 32))
        fill_with_nan(arguments["scale"], 2)
        is_finite = np.isfinite(trial.run(grouped_gemm, **arguments).astype(np.float32))
        require(not is_finite[8:16].any(), "its rows hold finite values; expected none")
        require(is_finite[:8].all() and is_finite[16:].all(), "other experts' rows are not finite")


def format_cases() -> Iterator[Case]:
    partial = functools.partial
    for format in (format for name, format in FORMATS.items() if name not in _COVERED):
        stored = [_stored_as(format, form) for form in _FORMS]
        for number, layer in enumerate(stored):
            gemm = _gemm_like(layer)
            yield Case("experts", str(layer), partial(layers.check_layer, layer), extra=number != 1)
            yield Case(
                "grouped_gemm", str(gemm), partial(gemms.check_gemm, gemm), extra=number not in (0, len(stored) - 1)
            )
        for name, layer in (
            ("batch invariance", stored[0]),
            ("NaN stays put", stored[0]),
            ("updates in place", stored[1]),
            ("views", stored[1]),
        ):
            yield Case("experts", f"{name}, {format.name}", partial(layers.BEHAVIOURS[name][0], layer), extra=True)
        views = partial(gemms.check_gemm_views, _gemm_like(stored[1]))
        yield Case("grouped_gemm", f"views, {format.name}", views, extra=True)
        yield Case(
            "grouped_gemm", f"extreme scales, {format.name}", partial(_check_extreme_scales, _gemm_like(stored[0]))
        )
