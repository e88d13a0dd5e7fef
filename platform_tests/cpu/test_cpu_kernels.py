"""The edges of the CPU kernels' own tiles, blocks, waves and chunks, on each instruction set."""

import dataclasses
import itertools

import builds
import numpy as np
import pytest

import moe_hal as mh
from moe_hal.testing import (
    Target,
    assert_close,
    assert_same_bits,
    conformance,
    random_routing,
    random_weights,
    reference,
)

pytestmark = pytest.mark.usefixtures("instruction_set")

LAYOUTS = pytest.mark.parametrize("layout", ["out_in", "in_out"])
FORMATS = pytest.mark.parametrize(
    ("dtype", "quantization"),
    [("bfloat16", None), ("float16", None), ("float32", None), ("float32", "int8"), ("bfloat16", "int8")],
)


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setenv("MOE_HAL_NUM_THREADS", "3")


def normal(shape, dtype):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)


def check_experts(x, routing, weights, **options):
    y = mh.experts(x, routing, weights, backend="cpu", **options)
    assert_close(y, reference.experts(x, routing, weights, **options))
    return y


@pytest.mark.parametrize("op", ["route", "permute", "grouped_gemm", "swiglu", "unpermute", "experts"])
def test_conformance(op, instruction_set):
    if op in ("grouped_gemm", "experts") and builds.is_imitated(instruction_set):
        pytest.skip("it takes minutes on an imitation")
    cases = [case for case in conformance.cases(op) if not (case.large or case.extra)]
    results = [conformance.run(case, Target("numpy"), "cpu") for case in cases]
    assert results
    assert [str(result) for result in results if result.status in ("fail", "unsupported")] == []


def test_conformance_of_a_layer(instruction_set):
    """Its arithmetic is that of the ops above, so one case is enough for a build other than the host's."""
    cases = [*conformance.cases("router_logits"), *conformance.cases("layer")]
    chosen = [case for case in cases if instruction_set == "native" or case.name == "odd sizes in fp32"]
    results = [conformance.run(case, Target("numpy"), "cpu") for case in chosen]
    assert results
    assert [str(result) for result in results if result.status != "pass"] == []


@LAYOUTS
@FORMATS
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (15, 65), (1024, 64), (2069, 35), (33, 2115)])
def test_every_tile_height_and_ragged_edge(layout, dtype, quantization, inputs, outputs, instruction_set):
    counts = [1, 2, 3, 0, 4, 5, 6, 17] + ([] if builds.is_imitated(instruction_set) and inputs > 15 else [7, 32, 97])
    w = random_weights(len(counts), outputs, inputs, dtype, quantization=quantization, biases=True, layout=layout)
    rows, offsets = normal((sum(counts), inputs), dtype), np.cumsum([0, *counts])
    options = {"layout": layout, "bias": w.down_bias, "scale": w.down_scale}
    y = mh.grouped_gemm(rows, w.down, offsets, backend="cpu", **options)
    expected = reference.grouped_gemm(rows, w.down, offsets, **options)
    for begin, end in itertools.pairwise(offsets):
        if (end - begin) * outputs > 30:  # fewer values could cancel to nearly nothing
            assert_close(y[begin:end], expected[begin:end])
    assert_close(y, expected)


@LAYOUTS
@FORMATS
def test_bits_depend_on_neither_batch_nor_threads(layout, dtype, quantization, instruction_set, monkeypatch):
    hidden, intermediate = (37, 9) if builds.is_imitated(instruction_set) else (1061, 75)
    weights = random_weights(12, hidden, intermediate, dtype, quantization=quantization, biases=True, layout=layout)
    # Skewed, so that one expert spans several blocks while others have a few rows.
    x, (factors, ids) = normal((250, hidden), dtype), random_routing(250, 12, 4, skew=2)
    whole = check_experts(x, (factors, ids), weights)
    for threads, part in [
        (1, slice(None)),
        (7, slice(None)),
        (2, slice(0, 1)),
        (5, slice(3, 10)),
        (2, slice(100, 131)),
    ]:
        monkeypatch.setenv("MOE_HAL_NUM_THREADS", str(threads))
        assert_same_bits(mh.experts(x[part], (factors[part], ids[part]), weights, backend="cpu"), whole[part])


@builds.on(builds.THE_REST)
@pytest.mark.parametrize(
    ("quantization", "layout"),
    [*itertools.product([None, "int8", "fp8_block"], ["out_in", "in_out"]), ("mxfp4", "out_in")],
)
def test_the_arithmetic_of_the_remaining_builds(quantization, layout):
    counts, inputs = [1, 2, 3, 4, 5, 6, 13, 29], 2080 if quantization == "mxfp4" else 2069
    w = random_weights(len(counts), inputs, 32, "bfloat16", quantization=quantization, layout=layout)
    ids = np.repeat(np.arange(len(counts)), counts)[:, None]
    check_experts(normal((len(ids), inputs), "bfloat16"), (np.ones(ids.shape, np.float32), ids), w)


@pytest.mark.parametrize(("quantization", "fp8_x"), [(None, False), (None, True), ("fp8_block", True)])
def test_masked_rows_get_the_bits_of_experts_and_dead_ones_are_left_alone(quantization, fp8_x):
    counts, hidden = np.array([100, 0, 1, 7]), 160  # the first expert spans two blocks
    weights = random_weights(4, hidden, 32, "bfloat16", biases=True, quantization=quantization)
    parts = [normal((4, 101, hidden), "float8_e4m3fn" if fp8_x else "bfloat16")]
    parts += [abs(normal((4, 101, 2), "float32"))] * fp8_x
    is_live, out = np.arange(101) < counts[:, None], np.full((4, 101, hidden), 7, "bfloat16")
    mh.masked_experts(tuple(parts) if fp8_x else parts[0], counts, weights, out=out, backend="cpu:fused")
    assert (out[~is_live] == 7).all()

    live, ids = tuple(part[is_live] for part in parts), 3 - np.nonzero(is_live)[0][:, None]
    routing, expert_map = (np.ones(ids.shape), ids), np.arange(4)[::-1]
    y = mh.experts(live if fp8_x else live[0], routing, weights, expert_map=expert_map, backend="cpu:fused")
    assert_same_bits(out[is_live], y)


@builds.on(builds.REAL)
def test_a_batch_longer_than_one_chunk():
    hidden, tokens = 1 << 16, 200  # a chunk holds 190 such tokens
    weights, routing = random_weights(3, hidden, 1, "bfloat16"), random_routing(tokens, 3, 1)
    x = np.lib.stride_tricks.sliding_window_view(normal(hidden + tokens - 1, "bfloat16"), hidden)
    y = mh.experts(x, routing, weights, backend="cpu")
    for part in slice(0, 2), slice(98, 102), slice(198, 200):
        assert_same_bits(y[part], check_experts(x[part], (routing.weights[part], routing.ids[part]), weights))


@LAYOUTS
@pytest.mark.parametrize(
    "view",
    [
        lambda w: np.ascontiguousarray(w.swapaxes(1, 2)).swapaxes(1, 2),
        lambda w: w[::-1, ::-1, ::-1],
        lambda w: w.repeat(2, axis=2)[:, :, ::2],
        lambda w: np.broadcast_to(w[:, :1], w.shape),
        lambda w: np.frombuffer(b"\0" + w.tobytes(), w.dtype, offset=1).reshape(w.shape),
    ],
    ids=["transposed", "reversed", "every other", "broadcast", "misaligned"],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_are_read_through_any_view(layout, view, dtype):
    weights = random_weights(3, 83, 64, dtype, layout=layout)
    weights = dataclasses.replace(weights, gate_up=view(weights.gate_up), down=view(weights.down))
    check_experts(normal((11, 83), dtype), random_routing(11, 3, 2), weights)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("factor", [1, 1 + 2**-8, 1 + 2**-11, 1.5, 0.3, 2**-12, 1000])
def test_every_16_bit_value_widens_and_rounds_as_numpy_does(dtype, factor):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)[None]
    y = mh.unpermute(values, np.zeros((1, 1), np.int32), np.float32([[factor]]), backend="cpu")
    with np.errstate(all="ignore"):
        expected = (values.astype(np.float32) * np.float32(factor)).astype(dtype)
        np.testing.assert_array_equal(y.astype(np.float32), expected.astype(np.float32))


def test_squared_relu_is_exact_and_keeps_nan():
    x = np.float32([[np.nan, -np.inf, np.inf, *np.linspace(-4, 4, 1001)]])
    np.testing.assert_array_equal(mh.swiglu(x, activation="relu2", backend="cpu"), np.maximum(x, 0) ** 2)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "clamped_silu", "limited_silu", "capped_silu"])
def test_activations_are_accurate_value_by_value(activation):
    far = np.geomspace(4, 1e38, 500)
    gate = np.concatenate([np.linspace(-4, 4, 4001), far, -far]).astype(np.float32)
    x = np.concatenate([gate, np.ones_like(gate)])[None]
    with np.errstate(all="ignore"):
        expected = reference.swiglu(x, activation=activation)
    np.testing.assert_allclose(mh.swiglu(x, activation=activation, backend="cpu"), expected, rtol=3e-6, atol=1e-9)
    assert np.isnan(mh.swiglu(np.float32([[np.nan, 1], [1, np.nan]]), activation=activation, backend="cpu")).all()
