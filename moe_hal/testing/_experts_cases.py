"""Conformance cases for `experts`. Each distinct layer may cost a backend a compile, so cases share them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from moe_hal._contract import SILU, Activation, ExpertWeights, Routing
from moe_hal._formats import FORMATS, Recipe
from moe_hal._frameworks import INDICES
from moe_hal._ops import experts
from moe_hal._reference.accuracy import assert_same_bits, require, to_numpy, tolerance
from moe_hal._reference.inputs import (
    fill_with_nan,
    normal,
    random_routing,
    weights_by_recipe,
    without_fp8_ties,
)
from moe_hal.testing import reference
from moe_hal.testing._memory import poison, views_on
from moe_hal.testing._trial import Case, Trial, recipe_words, with_bad_indices

# (E, H, I, K)
ALIGNED = (8, 256, 128, 2)
BY_EIGHT = (5, 136, 72, 3)
BY_SIXTEEN = (6, 208, 144, 2)  # FP8 blocks are ragged, and the up half starts inside one
ODD = (3, 37, 19, 2)
MANY = (160, 64, 32, 8)
DEEP = (2, 1088, 576, 1)

# The default limit would never be reached by these activations.
CLAMPED = Activation("clamped_silu", alpha=1.3, limit=1.5)
GELU, GELU_TANH = Activation("gelu"), Activation("gelu_tanh")
LIMITED, CAPPED, RELU2 = (
    Activation("limited_silu", limit=1.5),
    Activation("capped_silu", limit=0.75),
    Activation("relu2"),
)


_USUAL = Recipe()


@dataclass(frozen=True)
class Layer:
    sizes: tuple[int, int, int, int]
    dtype: str
    layout: str = "out_in"
    activation: Activation = SILU
    weight_at: str = "output"
    interleaved: bool = False
    biases: bool = False
    quantization: str | None = None
    power_of_two_scales: bool = False
    recipe: Recipe = _USUAL

    def __str__(self) -> str:
        flags = [name for name in ("interleaved", "biases", "power_of_two_scales") if getattr(self, name)]
        words = (self.dtype, self.quantization, self.layout, self.activation.kind, f"at {self.weight_at}", *flags)
        return "E={} H={} I={} K={} ".format(*self.sizes) + " ".join(filter(None, (*words, recipe_words(self.recipe))))

    def weights(self, seed: int = 0) -> ExpertWeights:
        drawn = _drawn_weights(self, seed)
        return dataclasses.replace(drawn, **{name: array.copy() for name, array in drawn.tensors().items()})

    def inputs(self, tokens: int, skew: float = 0.0) -> tuple[Any, Routing]:
        count, hidden, _, top_k = self.sizes
        to_fp8 = FORMATS[self.quantization or "dense"].fp8_activations
        factors, ids = random_routing(tokens, count, top_k, skew=skew, seed=tokens)
        if to_fp8 and self.weight_at == "input":
            factors = np.exp2(np.rint(np.log2(factors)))  # exact products, so that the usual tolerance holds
        return _drawn_tokens(tokens, hidden, self.dtype, to_fp8).copy(), Routing(factors, ids)

    def run(self, trial: Trial, x: Any, routing: Routing, weights: ExpertWeights, **options: Any) -> Any:
        return trial.run(experts, x=x, routing=routing, weights=weights, weight_at=self.weight_at, **options)

    def compare(self, trial: Trial, actual: Any, x: Any, routing: Routing, weights: ExpertWeights) -> None:
        expected = reference.experts(x, routing, weights, weight_at=self.weight_at)
        trial.compare(actual, expected, x.dtype, tolerance(self.dtype, self.quantization))

    def check(self, trial: Trial, x: Any, routing: Routing, weights: ExpertWeights) -> None:
        self.compare(trial, self.run(trial, x, routing, weights), x, routing, weights)


# Drawing inputs takes longer than most kernels do, so they are kept. Cases get copies, which they may spoil.
@functools.cache
def _drawn_weights(layer: Layer, seed: int) -> ExpertWeights:
    options = {name: getattr(layer, name) for name in ("layout", "activation", "interleaved", "power_of_two_scales")}
    format = FORMATS[layer.quantization or "dense"]
    return weights_by_recipe(layer.sizes[:3], layer.dtype, format, layer.recipe, layer.biases, seed, **options)


@functools.cache
def _drawn_tokens(tokens: int, hidden: int, dtype: str, to_fp8: bool) -> Any:
    x = normal(np.random.default_rng(tokens), (tokens, hidden), dtype)
    return without_fp8_ties(x) if to_fp8 else x


PLAIN = Layer(ALIGNED, "bfloat16")
FP32 = Layer(ALIGNED, "float32")
GPT_OSS = Layer(ALIGNED, "float16", "in_out", CLAMPED, interleaved=True, biases=True)
INT8 = Layer(ALIGNED, "bfloat16", quantization="int8")
FP8 = Layer(ALIGNED, "bfloat16", quantization="fp8_block")
NO_GATE = Layer(ALIGNED, "bfloat16", activation=RELU2)

LAYERS = (
    PLAIN,
    FP32,
    GPT_OSS,
    Layer(ALIGNED, "float16"),
    Layer(ALIGNED, "bfloat16", "in_out"),
    Layer(BY_EIGHT, "bfloat16", activation=GELU),
    Layer((8, 256, 128, 1), "bfloat16", "in_out", weight_at="input"),
    Layer(BY_EIGHT, "bfloat16", "out_in", GELU, "activation", biases=True),
    Layer(BY_EIGHT, "float16", "out_in", GELU_TANH, "input", interleaved=True, biases=True),
    Layer(BY_EIGHT, "float16", "in_out"),
    Layer(BY_EIGHT, "bfloat16", "in_out", CLAMPED, "activation", interleaved=True, biases=True),
    Layer(BY_EIGHT, "float32", "in_out", CLAMPED, "input", interleaved=True, biases=True),
    Layer(ODD, "float32", "out_in", GELU, "activation", biases=True),
    Layer(ODD, "float32", "in_out", GELU_TANH),
    Layer(ODD, "bfloat16", "in_out"),
    Layer(ODD, "float16", interleaved=True),
    Layer(MANY, "bfloat16"),
    Layer(DEEP, "bfloat16"),
    INT8,
    dataclasses.replace(GPT_OSS, weight_at="activation", quantization="int8"),
    Layer(BY_SIXTEEN, "bfloat16", "in_out", GELU, "input", quantization="int8"),
    Layer(BY_SIXTEEN, "float16", biases=True, quantization="int8"),
    Layer(ODD, "float32", interleaved=True, quantization="int8"),
    FP8,
    Layer(ALIGNED, "float16", "in_out", quantization="fp8_block"),
    Layer(ALIGNED, "float16", "out_in", GELU_TANH, "input", interleaved=True, biases=True, quantization="fp8_block"),
    Layer(
        (3, 640, 384, 2),
        "float16",
        weight_at="activation",
        biases=True,
        quantization="fp8_block",
        power_of_two_scales=True,
    ),
    Layer(BY_SIXTEEN, "float16", quantization="fp8_block"),
    Layer(BY_SIXTEEN, "bfloat16", "in_out", CLAMPED, interleaved=True, biases=True, quantization="fp8_block"),
    Layer((3, 137, 131, 2), "float32", quantization="fp8_block"),
    Layer(ALIGNED, "bfloat16", activation=LIMITED),
    Layer(ALIGNED, "float16", "in_out", CAPPED, "activation", interleaved=True, biases=True),
    Layer(ALIGNED, "bfloat16", activation=LIMITED, quantization="fp8_block"),
    Layer(ODD, "float32", "in_out", LIMITED, interleaved=True, biases=True),
    Layer(ODD, "float32", activation=CAPPED),
    NO_GATE,
    Layer(BY_EIGHT, "float16", "in_out", RELU2, "activation", biases=True),
    Layer(BY_SIXTEEN, "float16", activation=RELU2, quantization="int8"),
    Layer((3, 256, 384, 2), "bfloat16", activation=RELU2, biases=True, quantization="fp8_block"),
    Layer(ODD, "float32", "out_in", RELU2, "input", biases=True),
)


def _part(x: Any, routing: Routing, tokens: Any) -> tuple[Any, Routing]:
    return x[tokens], Routing(routing.weights[tokens], routing.ids[tokens])


def check_layer(layer: Layer, trial: Trial) -> None:
    weights = layer.weights()
    with trial.step("batches of 1, 3, 12 and 16 tokens"):
        # Compared together, since a tolerance is an average that one token can exceed by chance.
        x, routing = layer.inputs(32)
        batches = itertools.pairwise((0, 1, 4, 16, 32))
        parts = [
            layer.run(trial, *_part(x, routing, slice(*batch)), weights, repeat=batch[1] == 16) for batch in batches
        ]
        layer.compare(trial, np.concatenate(parts), x, routing, weights)
    with trial.step("75 tokens, some slots skipped"):
        x, routing = layer.inputs(75)
        routing.ids[::5, -1] = -1
        layer.check(trial, x, routing, weights)
    with trial.step("330 tokens, skewed"):
        layer.check(trial, *layer.inputs(330, skew=2), weights)


def _check_extreme_batches(layer: Layer, trial: Trial) -> None:
    weights = layer.weights()
    with trial.step("no tokens"):
        layer.check(trial, *layer.inputs(0), weights)
    with trial.step("1500 tokens, skewed"):
        layer.check(trial, *layer.inputs(1500, skew=1), weights)
    for tokens in (32, 128):
        with trial.step(f"{tokens} tokens, every slot on the last expert"):
            x, routing = layer.inputs(tokens)
            routing.ids[:] = weights.num_experts - 1
            layer.check(trial, x, routing, weights)


def _check_skipped_slots(layer: Layer, trial: Trial) -> None:
    weights = layer.weights()
    for tokens, dtype in zip((32, 150, 150, 32), INDICES * 2, strict=True):
        with trial.step(f"{tokens} tokens, {dtype} ids out of range with NaN weights"):
            x, (factors, ids) = layer.inputs(tokens)
            spoiled = with_bad_indices(ids, dtype, weights.num_experts)
            factors[spoiled != ids], x[1] = np.nan, np.nan
            layer.check(trial, x, Routing(factors, spoiled), weights)
    for tokens in (1, 150):
        with trial.step(f"{tokens} tokens, every slot skipped"):
            x, routing = layer.inputs(tokens)
            routing.ids[:] = -1
            layer.check(trial, x, routing, weights)


def _check_isolation(layer: Layer, trial: Trial) -> None:
    weights, last = layer.weights(), layer.sizes[0] - 1
    for array in weights.tensors().values():
        fill_with_nan(array, [0, last])
    for tokens in (40, 150):
        with trial.step(f"{tokens} tokens, some NaN, infinite, zero or dormant, beside idle NaN experts"):
            x, routing = layer.inputs(tokens)
            routing.ids[routing.ids == 0], routing.ids[routing.ids == last] = 1, -1
            x[2], x[5], x[7:9], x[8, 0] = np.nan, np.inf, 0, 6.3e-38
            layer.check(trial, x, routing, weights)


def _check_routing_weights(layer: Layer, trial: Trial) -> None:
    weights, (x, (factors, ids)) = layer.weights(), layer.inputs(32)
    factors[0], factors[1], factors[2] = 0, -0.5, 1.5
    for dtype in ("float32", "bfloat16", "float16", "float64"):
        with trial.step(dtype):
            layer.check(trial, x, Routing(factors.astype(dtype), ids), weights)


def _check_other_biases(layer: Layer, trial: Trial) -> None:
    weights = layer.weights()
    biases = {name: array.astype(np.float32) for name, array in weights.tensors().items() if name.endswith("bias")}
    for changes in (biases, {"gate_up_bias": None}, {"down_bias": None}):
        with trial.step(", ".join(f"{name} {getattr(bias, 'dtype', None)}" for name, bias in changes.items())):
            layer.check(trial, *layer.inputs(32), dataclasses.replace(weights, **changes))


def _check_batch_invariance(layer: Layer, trial: Trial) -> None:
    count = trial.invariance_batch(260)
    weights, (x, routing) = layer.weights(), layer.inputs(count, skew=1)

    def run(tokens: Any) -> Any:
        return layer.run(trial, *_part(x, routing, tokens), weights, batch_invariant=True, repeat=False)

    with trial.step("a token's bits in different batches"):
        whole = run(slice(None))
        layer.compare(trial, whole, x, routing, weights)
        for tokens in ([count - 1], [5, 0, count * 2 // 3], np.arange(16), np.arange(count * 10 // 13, count // 2, -1)):
            assert_same_bits(run(tokens), whole[tokens], f"{len(tokens)} tokens' results alone and among {count}")
        x[1::2] = 1000
        assert_same_bits(run(slice(8))[::2], whole[:8:2], "results beside outliers and beside ordinary tokens")


def _check_updates(layer: Layer, trial: Trial) -> None:
    fw, (x, routing) = trial.target.fw, layer.inputs(32)
    with trial.step("every tensor overwritten in place, three times"):
        arguments, placed = trial.upload({"x": x, "routing": routing, "weights": layer.weights()})
        for seed in range(4):
            weights = layer.weights(seed)
            for name, array in weights.tensors().items():
                fw.copy_into(placed[name].tensor, trial.target.tensor(array))
            actual = experts(**arguments, weight_at=layer.weight_at, backend=trial.backend)
            layer.compare(trial, to_numpy(actual), x, routing, weights)
    with trial.step("another layer of the same shape"):
        layer.check(trial, x, routing, layer.weights(4))


def _check_out(layer: Layer, trial: Trial) -> None:
    weights, views = layer.weights(), views_on(trial.target)
    for view, tokens in zip(views * 2, (33,) * len(views) + (131,) * 3, strict=False):
        with trial.step(f"{tokens} tokens, out: {view.name}", view, only=("out",)):
            x, routing = layer.inputs(tokens)
            routing.ids[-1] = -1
            inputs = {"x": x, "routing": routing, "weights": weights, "out": poison(x.shape, x.dtype)}
            arguments, placed = trial.upload(inputs)
            result = experts(**arguments, weight_at=layer.weight_at, backend=trial.backend)
            require(result is arguments["out"], "the result is not out")
            out = placed["out"]
            out.assert_surroundings_unchanged("out")
            layer.compare(trial, out.view.cut(to_numpy(out.buffer), x.shape), x, routing, weights)


def _check_views(layer: Layer, trial: Trial) -> None:
    weights, (x, routing) = layer.weights(), layer.inputs(32)
    small = ("routing weights", "ids", *(name for name in weights.tensors() if name not in ("gate_up", "down")))
    trial.on_views(lambda: layer.check(trial, x, routing, weights), ("x",), ("gate_up", "down"), small)


def _check_far_apart(layer: Layer, trial: Trial) -> None:
    x, routing = layer.inputs(8)
    routing.ids[-1, 0] = layer.sizes[0] - 1
    for name in ("x", "gate_up", "down"):
        with trial.step(name, far=name):
            layer.check(trial, x, routing, layer.weights())


BEHAVIOURS: dict[str, tuple[Callable[[Layer, Trial], None], tuple[Layer, ...]]] = {
    "extreme batches": (_check_extreme_batches, (PLAIN, INT8, FP8)),
    "skipped slots": (_check_skipped_slots, (PLAIN, FP32, GPT_OSS, FP8)),
    "NaN stays put": (_check_isolation, (PLAIN, GPT_OSS, INT8, FP8)),
    "routing weight dtypes": (_check_routing_weights, (PLAIN,)),
    "other biases": (_check_other_biases, (GPT_OSS,)),
    "batch invariance": (_check_batch_invariance, (PLAIN, FP32, GPT_OSS, INT8, FP8)),
    "updates in place": (_check_updates, (PLAIN, GPT_OSS, INT8, FP8)),
    "out": (_check_out, (PLAIN, FP32)),
    "views": (_check_views, (PLAIN, GPT_OSS, INT8, FP8)),
}


def experts_cases() -> Iterator[Case]:
    for layer in LAYERS:
        yield Case("experts", str(layer), functools.partial(check_layer, layer))
    for name, (check, layers) in BEHAVIOURS.items():
        for layer in layers:
            yield Case("experts", f"{name}, {layer.quantization or layer.dtype}", functools.partial(check, layer))
    yield Case("experts", "NaN stays put, relu2", functools.partial(_check_isolation, NO_GATE))
    yield Case("experts", "addresses past 2^31", functools.partial(_check_far_apart, PLAIN), large=True)
