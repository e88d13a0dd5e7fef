"""Conformance cases for what expert parallelism hands over: rows with counts, FP8 rows, and maps of experts."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from moe_hal._contract import Routing
from moe_hal._formats import Recipe
from moe_hal._frameworks import FLOATS, INDICES
from moe_hal._ops import experts, masked_experts
from moe_hal._reference.accuracy import assert_same_bits, require, to_numpy, tolerance
from moe_hal._reference.inputs import fill_with_nan, random_fp8_rows, random_routing
from moe_hal.testing import _experts_cases as layers
from moe_hal.testing import reference
from moe_hal.testing._experts_cases import FP8, GPT_OSS, INT8, PLAIN, Layer
from moe_hal.testing._memory import VIEWS, guarded_allocations, poison
from moe_hal.testing._trial import BAD_INDICES, Case, Trial, with_bad_indices

_COLUMN_MAJOR = VIEWS[-1]

# Sizes and options that other cases have too, so that a backend may reuse what it compiled for those.
_SIZES = (4, 256, 128, 2)
_INT4 = Layer(_SIZES, "bfloat16", quantization="int4", recipe=Recipe(128))
_MXFP4 = Layer(_SIZES, "bfloat16", quantization="mxfp4", recipe=Recipe(32, scale_dtype="uint8"))
_FP8_CHANNEL = Layer(_SIZES, "bfloat16", quantization="fp8_channel")
_FP8_BIASED = Layer((3, 640, 384, 2), "float16", biases=True, quantization="fp8_block", power_of_two_scales=True)
_FP8_RAGGED = Layer((3, 137, 131, 2), "float32", quantization="fp8_block")
_BIASED = Layer(layers.ALIGNED, "bfloat16", activation=layers.CLAMPED, interleaved=True, biases=True)
_ODD = Layer(layers.ODD, "float32", "in_out", layers.GELU, biases=True)


def _run(op: Any, layer: Layer, trial: Trial, x: Any, *, out: bool = False, **arguments: Any) -> Any:
    """With `out` if asked, and also where FP8 rows need it to get the layer's dtype."""
    is_pair = isinstance(x, tuple)
    if not (out or (is_pair and layer.dtype != "bfloat16")):
        return trial.run(op, x=x, repeat=False, **arguments)
    shape = (x[0] if is_pair else x).shape
    moved, placed = trial.upload({"x": x, **arguments, "out": poison(shape, layer.dtype)})
    with guarded_allocations(trial.target):
        require(op(**moved, backend=trial.backend) is moved["out"], "the result is not out")
    written = placed.pop("out")
    written.assert_surroundings_unchanged("out")
    for name, argument in placed.items():
        argument.assert_unchanged(name)
    return written.view.cut(to_numpy(written.buffer), shape).copy()


def _compare(layer: Layer, trial: Trial, actual: Any, expected: Any) -> None:
    trial.compare(actual, expected, np.dtype(layer.dtype), tolerance(layer.dtype, layer.quantization))


@functools.cache
def _drawn_fp8_rows(tokens: int, hidden: int) -> tuple[Any, Any]:
    return random_fp8_rows(np.random.default_rng(tokens), tokens, hidden)


def _hidden_states(layer: Layer, tokens: int, fp8: bool) -> Any:
    return tuple(part.copy() for part in _drawn_fp8_rows(tokens, layer.sizes[1])) if fp8 else layer.inputs(tokens)[0]


def _masked_inputs(layer: Layer, fp8: bool, capacity: int, counts: Sequence[int], dtype: str) -> tuple[Any, Any]:
    """`counts` are repeated to one for each expert. Dead rows, and their scales, are NaN."""
    count = layer.sizes[0]
    x, all_counts = _hidden_states(layer, count * capacity, fp8), np.resize(np.array(counts, dtype), count)
    parts = [part.reshape(count, capacity, part.shape[1]) for part in (x if fp8 else (x,))]
    for part in parts:
        part[np.arange(capacity) >= all_counts[:, None]] = np.nan
    return tuple(parts) if fp8 else parts[0], all_counts


def _check_masked_call(layer: Layer, trial: Trial, x: Any, counts: Any, weights: Any, out: bool = False) -> Any:
    """Returns the live rows."""
    actual = _run(masked_experts, layer, trial, x, counts=counts, weights=weights, out=out)
    expected = reference.masked_experts(x, counts, weights)
    require(actual.shape == expected.shape, f"the shape is {list(actual.shape)}; expected {list(expected.shape)}")
    is_live = np.arange(actual.shape[1]) < counts[:, None]
    _compare(layer, trial, actual[is_live], expected[is_live])
    return actual[is_live]


def _check_masked(layer: Layer, fp8: bool, trial: Trial) -> None:
    weights = layer.weights()
    for capacity, counts in ((16, (16, 0, 9, 1)), (37, (3, 37, 20)), (256, (129, 0, 256, 5, 64, 0, 1, 17))):
        with trial.step(f"capacity {capacity}, counts {counts}"):
            inputs = _masked_inputs(layer, fp8, capacity, counts, "int32")
            first = _check_masked_call(layer, trial, *inputs, weights)
            if capacity == 37:
                again = _check_masked_call(layer, trial, *inputs, weights)
                assert_same_bits(again, first, "the live rows of two equal calls")


def _check_counts(layer: Layer, fp8: bool, trial: Trial) -> None:
    weights = layer.weights()
    for dtype in INDICES:
        for capacity in (16, 130):
            with trial.step(f"capacity {capacity}, {dtype} counts out of range"):
                counts = (capacity + 1, *BAD_INDICES[dtype], 7)
                _check_masked_call(layer, trial, *_masked_inputs(layer, fp8, capacity, counts, dtype), weights)
    for capacity, count in ((0, 3), (16, 0), (130, 0), (130, 130), (1, 1)):
        with trial.step(f"capacity {capacity}, every count {count}"):
            _check_masked_call(layer, trial, *_masked_inputs(layer, fp8, capacity, (count,), "int32"), weights)


def _check_masked_isolation(layer: Layer, fp8: bool, trial: Trial) -> None:
    weights = layer.weights()
    for array in weights.tensors().values():
        fill_with_nan(array, [0, 3, 6])
    for capacity in (16, 130):
        with trial.step(f"capacity {capacity}, a live row of NaN, beside idle NaN experts"):
            x, counts = _masked_inputs(layer, fp8, capacity, (0, capacity, 11), "int32")
            (x[0] if fp8 else x)[1, 2] = np.nan
            _check_masked_call(layer, trial, x, counts, weights)


def _check_masked_views(layer: Layer, fp8: bool, trial: Trial) -> None:
    weights, (x, counts) = layer.weights(), _masked_inputs(layer, fp8, 20, (20, 0, 7, 1), "int64")
    groups = [("x",), ("counts", "x_scale")]
    trial.on_views(lambda: _check_masked_call(layer, trial, x, counts, weights), *groups)
    trial.on_views(lambda: _check_masked_call(layer, trial, x, counts, weights, out=True), ("out",))
    if fp8:
        with trial.step("capacity 132, column-major scales", _COLUMN_MAJOR, only=("x_scale",)):
            _check_masked_call(layer, trial, *_masked_inputs(layer, fp8, 132, (132, 0, 70), "int32"), weights)


def _check_experts_call(layer: Layer, trial: Trial, x: Any, routing: Routing, weights: Any, **options: Any) -> Any:
    actual = _run(experts, layer, trial, x, routing=routing, weights=weights, weight_at=layer.weight_at, **options)
    expert_map = options.get("expert_map")
    expected = reference.experts(x, routing, weights, weight_at=layer.weight_at, expert_map=expert_map)
    _compare(layer, trial, actual, expected)
    return actual


def _fp8_inputs(layer: Layer, tokens: int) -> tuple[Any, Routing]:
    """Token 1 is padding: NaN, with every slot skipped."""
    (rows, scales), routing = _hidden_states(layer, tokens, True), layer.inputs(tokens)[1]
    rows[1:2], scales[1:2], routing.ids[1:2] = np.nan, np.nan, -1
    return (rows, scales), routing


def _check_fp8_rows(layer: Layer, trial: Trial) -> None:
    weights = layer.weights()
    for tokens in (0, 12, 40, 200):
        with trial.step(f"{tokens} tokens"):
            _check_experts_call(layer, trial, *_fp8_inputs(layer, tokens), weights)
    with trial.step("200 tokens, column-major scales", _COLUMN_MAJOR, only=("x_scale",)):
        _check_experts_call(layer, trial, *_fp8_inputs(layer, 200), weights)


def _check_fp8_views(layer: Layer, trial: Trial) -> None:
    weights, (x, routing) = layer.weights(), _fp8_inputs(layer, 32)
    trial.on_views(lambda: _check_experts_call(layer, trial, x, routing, weights), ("x",), ("x_scale",))
    for dtype in FLOATS:
        with trial.step(f"out in {dtype}", VIEWS[2], only=("out",)):
            _check_experts_call(dataclasses.replace(layer, dtype=dtype), trial, x, routing, weights, out=True)


def _check_fp8_invariance(layer: Layer, trial: Trial) -> None:
    count = trial.invariance_batch(70)
    weights, ((rows, scales), (factors, ids)) = layer.weights(), _fp8_inputs(layer, count)
    with trial.step("a token's bits in different batches"):
        whole = _check_experts_call(layer, trial, (rows, scales), Routing(factors, ids), weights, batch_invariant=True)
        for part in ([count - 1], [5, 0, 33]):
            x, routing = (rows[part], scales[part]), Routing(factors[part], ids[part])
            alone = trial.run(experts, x=x, routing=routing, weights=weights, batch_invariant=True)
            assert_same_bits(alone, whole[part], f"{len(part)} tokens' results alone and among {count}")


def _mapped_inputs(layer: Layer, fp8: bool, tokens: int, ids_dtype: str, map_dtype: str) -> tuple[Any, Routing, Any]:
    """Of every three global experts, one is here, one is at -1, and one is at some other index out of range."""
    count, _, _, top_k = layer.sizes
    rng, elsewhere = np.random.default_rng(0), np.resize(np.array([count, *BAD_INDICES[map_dtype]], map_dtype), count)
    expert_map = rng.permutation(np.concatenate([np.arange(count), np.full(count, -1), elsewhere]).astype(map_dtype))
    factors, ids = random_routing(tokens, len(expert_map), top_k, seed=tokens)
    ids[:, 0] = rng.choice(np.flatnonzero((expert_map >= 0) & (expert_map < count)), tokens)
    spoiled = with_bad_indices(ids, ids_dtype, len(expert_map))
    factors[(spoiled != ids) | (expert_map[ids] < 0) | (expert_map[ids] >= count)] = np.nan
    return _hidden_states(layer, tokens, fp8), Routing(factors, spoiled), expert_map


def _check_expert_map(layer: Layer, fp8: bool, trial: Trial) -> None:
    weights = layer.weights()
    for tokens, dtypes in ((16, INDICES), (40, INDICES[::-1]), (300, INDICES[:1] * 2), (300, INDICES[1:] * 2)):
        with trial.step("{} tokens, {} ids, {} map".format(tokens, *dtypes)):
            x, routing, expert_map = _mapped_inputs(layer, fp8, tokens, *dtypes)
            _check_experts_call(layer, trial, x, routing, weights, expert_map=expert_map)


def _check_other_maps(layer: Layer, trial: Trial) -> None:
    weights, (x, routing, expert_map) = layer.weights(), _mapped_inputs(layer, False, 32, "int32", "int32")
    check = functools.partial(_check_experts_call, layer, trial, x, weights=weights)
    trial.on_views(lambda: check(routing, expert_map=expert_map), ("expert_map",))
    for name, entries in (("shorter than E", [5, 2, 7]), ("many to one", [1] * 8), ("with nothing here", [-1] * 8)):
        with trial.step(f"a map {name}"):
            check(layer.inputs(32)[1], expert_map=np.array(entries, np.int32))
    with trial.step("a map that is overwritten in place"):
        routing = layer.inputs(32)[1]
        arguments, _ = trial.upload({"x": x, "routing": routing, "weights": weights, "expert_map": expert_map})
        for shift in range(2):
            rolled = np.roll(np.arange(len(expert_map), dtype=np.int32), shift)
            trial.target.fw.copy_into(arguments["expert_map"], trial.target.tensor(rolled))
            actual = to_numpy(experts(**arguments, backend=trial.backend))
            _compare(layer, trial, actual, reference.experts(x, routing, weights, expert_map=rolled))


def parallel_cases() -> Iterator[Case]:
    partial, replace = functools.partial, dataclasses.replace
    usual = (PLAIN, FP8, _FP8_BIASED, _FP8_RAGGED, _ODD)
    others = (_BIASED, GPT_OSS, INT8, _INT4, _MXFP4, _FP8_CHANNEL, layers.NO_GATE)
    for fp8, rows in ((False, ""), (True, "FP8 rows, ")):
        for layer in (*usual, *others):
            yield Case("masked_experts", f"{rows}{layer}", partial(_check_masked, layer, fp8), extra=layer in others)
        for name, check in (
            ("counts", _check_counts),
            ("NaN stays put", _check_masked_isolation),
            ("views and out", _check_masked_views),
        ):
            for layer in (PLAIN, FP8):
                title, extra = f"{rows}{name}, {layer.quantization or layer.dtype}", fp8 != (layer is FP8)
                yield Case("masked_experts", title, partial(check, layer, fp8), extra=extra)

    weighted = [replace(layer, weight_at=at) for layer in (_FP8_BIASED, _ODD) for at in ("input", "activation")]
    for layer in (*usual, *weighted, *others):
        yield Case("experts", f"FP8 rows, {layer}", partial(_check_fp8_rows, layer), extra=layer in others)
    for layer in (FP8, INT8):
        name, extra = str(layer.quantization), layer is INT8
        yield Case("experts", f"FP8 rows, views and out, {name}", partial(_check_fp8_views, layer), extra=extra)
        yield Case("experts", f"FP8 rows, batch invariance, {name}", partial(_check_fp8_invariance, layer), extra=extra)
    for layer, fp8 in ((PLAIN, False), (GPT_OSS, False), (FP8, True), (_INT4, False)):
        name = f"expert map, {'FP8 rows, ' * fp8}{layer.quantization or layer.dtype}"
        yield Case("experts", name, partial(_check_expert_map, layer, fp8), extra=layer is _INT4)
    yield Case("experts", "expert map, views and unusual maps", partial(_check_other_maps, PLAIN))
