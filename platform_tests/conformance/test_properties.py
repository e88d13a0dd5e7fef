"""Seeded property tests of every op. Accelerators compile per shape, so they draw from fewer choices."""

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import moe_hal as mh
from moe_hal._reference.inputs import normal
from moe_hal.testing import (
    assert_close,
    assert_routing,
    assert_same_bits,
    random_weights,
    reference,
    to_numpy,
    tolerance,
)
from moe_hal.testing._experts_cases import FP32, GPT_OSS, INT8, PLAIN, Layer
from moe_hal.testing._route_cases import DEEPSEEK_V3, QWEN3, Router

seeded = settings(max_examples=30, derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck])

DTYPES = st.sampled_from(["float32", "bfloat16", "float16"])
RNGS = st.integers(0, 2**16).map(np.random.default_rng)
LAYOUTS = st.sampled_from(["out_in", "in_out"])
ACTIVATIONS = st.sampled_from([*map(mh.Activation, ["silu", "gelu", "gelu_tanh"]), mh.Activation("clamped_silu", 2, 1)])


@st.composite
def any_router(draw):
    n_group, group_size = draw(st.integers(1, 6)), draw(st.integers(1, 9))
    topk_group = draw(st.integers(1, n_group))
    config = mh.RouterConfig(
        top_k=draw(st.integers(1, topk_group * group_size)),
        scoring=draw(st.sampled_from(["softmax", "sigmoid"])),
        n_group=n_group,
        topk_group=topk_group,
        group_score=draw(st.sampled_from(["top2", "max"])),
        renormalize=draw(st.booleans()),
        eps=draw(st.sampled_from([1e-20, 0.0, 0.5])),
        eps_mode=draw(st.sampled_from(["add", "clamp"])),
        scale=draw(st.sampled_from([1.0, 2.5, -1.0])),
        fused=draw(st.booleans()),
    )
    return Router(n_group * group_size, config, draw(DTYPES), draw(st.none() | DTYPES))


ANY_LAYER = st.builds(
    Layer,
    sizes=st.tuples(st.integers(1, 6), st.integers(16, 70), st.integers(8, 40), st.integers(1, 4)),
    dtype=DTYPES,
    layout=LAYOUTS,
    activation=ACTIVATIONS,
    weight_at=st.sampled_from(["output", "activation", "input"]),
    interleaved=st.booleans(),
    biases=st.booleans(),
    quantization=st.sampled_from([None, "int8"]),
)


def shapes(target, anything, *few):
    return anything if target.device.kind == "cpu" else st.sampled_from(few)


def layers(target):
    return shapes(target, ANY_LAYER, PLAIN, FP32, GPT_OSS, INT8)


def any_slots(rng, tokens, experts, top_k):
    """Weights and ids, with duplicates and with ids out of range on both sides."""
    return rng.uniform(-1, 1, (tokens, top_k)).astype("f"), rng.integers(-1, experts + 1, (tokens, top_k), np.int32)


@seeded
@given(data=st.data(), rng=RNGS, tokens=st.integers(0, 12), spread=st.sampled_from([1, 0, 30]), coarse=st.booleans())
def test_route_matches_the_reference(target, data, rng, tokens, spread, coarse):
    router = data.draw(shapes(target, any_router(), DEEPSEEK_V3, QWEN3))
    logits = normal(rng, (tokens, router.experts), "float32", spread)
    logits = np.rint(logits) if coarse else logits
    special = rng.random(logits.shape) < 0.05
    logits[special] = rng.choice([np.nan, np.inf, -np.inf, -0.0], special.sum())
    logits = target.tensor(logits, router.dtype)
    bias = router.bias_dtype and target.tensor(rng.integers(-4, 4, router.experts) / 8, router.bias_dtype)

    routing = mh.route(logits, router.config, bias=bias)
    assert_routing(routing, logits, router.config, bias=bias)
    replayed = mh.route(logits, router.config, bias=bias, replay_ids=routing.ids)
    assert_routing(replayed, logits, router.config, bias=bias, replay_ids=routing.ids)


@seeded
@given(data=st.data(), rng=RNGS, tokens=st.integers(0, 40))
def test_unpermute_undoes_permute(target, data, rng, tokens):
    anything = st.tuples(st.integers(1, 12), st.integers(1, 4), st.integers(1, 40), st.integers(1, 9), DTYPES)
    experts, top_k, width, alignment, dtype = data.draw(shapes(target, anything, (160, 8, 72, 16, "bfloat16")))
    x, (_, ids) = normal(rng, (tokens, width), dtype), any_slots(rng, tokens, experts, top_k)

    permuted = mh.permute(target.tensor(x), target.tensor(ids), experts, alignment)
    for actual, expected in zip(permuted, reference.permute(x, ids, experts, alignment), strict=True):
        np.testing.assert_array_equal(to_numpy(actual).astype(np.float64), expected)
    copies = ((ids >= 0) & (ids < experts)).sum(axis=1, keepdims=True)
    assert_close(mh.unpermute(permuted.rows, permuted.row_of), x.astype(np.float64) * copies)


@seeded
@given(data=st.data(), rng=RNGS, offsets=st.lists(st.integers(-3, 45), min_size=5, max_size=5))
def test_grouped_gemm_takes_any_offsets(target, data, rng, offsets):
    anything = st.tuples(st.integers(16, 40), st.integers(1, 40), DTYPES, LAYOUTS)
    half_outputs, inputs, dtype, layout = data.draw(shapes(target, anything, (36, 136, "float16", "in_out")))
    weights = target.weights(random_weights(4, inputs, half_outputs, dtype, layout=layout, biases=True))
    arguments = target.tensor(normal(rng, (40, inputs), dtype)), weights.gate_up, target.tensor(offsets, "int32")
    options = {"layout": layout, "bias": weights.gate_up_bias}
    assert_close(mh.grouped_gemm(*arguments, **options), reference.grouped_gemm(*arguments, **options))


@seeded
@given(data=st.data(), rng=RNGS, rows=st.integers(0, 9))
def test_swiglu_matches_the_reference_in_both_orders(target, data, rng, rows):
    anything = st.tuples(st.integers(8, 70), DTYPES, ACTIVATIONS)
    width, dtype, activation = data.draw(shapes(target, anything, (64, "bfloat16", "silu")))
    x, scale = normal(rng, (rows, 2, width), dtype, 2), target.tensor(rng.uniform(0.5, 2, rows), "float32")
    expected = reference.swiglu(x.reshape(rows, 2 * width), scale, activation=activation)
    for interleaved, ordered in ((False, x), (True, x.swapaxes(1, 2))):
        flat = target.tensor(ordered.reshape(rows, 2 * width))
        assert_close(mh.swiglu(flat, scale, activation=activation, interleaved=interleaved), expected)


@seeded
@given(data=st.data(), rng=RNGS, tokens=st.integers(16, 48))
def test_experts_matches_the_reference(target, data, rng, tokens):
    layer = data.draw(layers(target))
    experts, hidden, _, top_k = layer.sizes
    weights, x = layer.weights(), normal(rng, (tokens, hidden), layer.dtype)
    routing = any_slots(rng, tokens, experts, top_k)
    y = mh.experts(target.tensor(x), [*map(target.tensor, routing)], target.weights(weights), weight_at=layer.weight_at)
    expected = reference.experts(x, routing, weights, weight_at=layer.weight_at)
    assert_close(y, expected, tolerance(layer.dtype, layer.quantization))


@settings(seeded, max_examples=10)
@given(data=st.data(), rng=RNGS, tokens=st.lists(st.integers(0, 23), min_size=1, max_size=30))
def test_batch_invariant_bits_follow_their_tokens(target, data, rng, tokens):
    layer = data.draw(layers(target))
    experts, hidden, _, top_k = layer.sizes
    weights, x = target.weights(layer.weights()), normal(rng, (24, hidden), layer.dtype)
    routing = any_slots(rng, 24, experts, top_k)

    def run(part):
        chosen = [target.tensor(array[part]) for array in routing]
        return mh.experts(target.tensor(x[part]), chosen, weights, weight_at=layer.weight_at, batch_invariant=True)

    assert_same_bits(run(tokens), to_numpy(run(slice(None)))[tokens])
