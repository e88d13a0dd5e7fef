"""The reference and the comparisons, against values worked out by other means."""

import numpy as np
import pytest

import moe_hal as mh
from moe_hal._reference.ops import _round_to_e4m3
from moe_hal.testing import assert_close, assert_routing, random_routing, random_weights, reference, tolerance


def test_route_follows_each_step():
    # Scores are 0.5, so the bias decides: groups score 1.9, 1.95 and 2.0, and the best expert's group is dropped.
    config = mh.RouterConfig(3, "sigmoid", n_group=3, topk_group=2, renormalize=True, scale=3)
    routing = reference.route(np.zeros((1, 6)), config, bias=np.array([0.9, 0.0, 0.6, 0.35, 0.5, 0.5]))
    assert routing.ids.tolist() == [[2, 4, 5]]
    np.testing.assert_allclose(routing.weights, [[1, 1, 1]])


def test_replayed_weights_come_from_all_the_scores():
    config = mh.RouterConfig(3, renormalize=True)
    routing = reference.route(np.array([[0.0, 1, 2, 3]]), config, replay_ids=np.array([[0, -1, 3]]))
    assert routing.ids.tolist() == [[0, -1, 3]]
    np.testing.assert_allclose(routing.weights, [[0.047426, 0, 0.952574]], atol=1e-6)


def test_permute_orders_by_expert_then_token_then_slot():
    rows, offsets, row_of = reference.permute(np.array([[10.0], [20], [30]]), np.array([[2, 2], [0, 2], [-1, 3]]), 3, 2)
    assert rows[:, 0].tolist() == [20, 0, 10, 10, 20, 0, 0, 0]
    assert offsets.tolist() == [0, 2, 2, 6]
    assert row_of.tolist() == [[2, 3], [0, 4], [-1, -1]]


@pytest.mark.parametrize(
    ("weight_at", "expected"), [("input", 1.231059), ("activation", 2.261594), ("output", 2.011594)]
)
def test_where_the_routing_weight_applies(weight_at, expected):
    one = np.ones((1, 1, 1), np.float32)
    weights = mh.ExpertWeights(np.ones((1, 2, 1), np.float32), one, down_bias=one[0] / 2)
    y = reference.experts(2 * one[0], (one[0] / 2, np.array([[0]])), weights, weight_at=weight_at)
    assert y.item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("kind", "approximate"), [("silu", None), ("gelu", "none"), ("gelu_tanh", "tanh")])
def test_experts_against_torch_in_float64(kind, approximate):
    torch = pytest.importorskip("torch")
    weights = random_weights(4, 12, 7, biases=True, activation=kind)
    x, routing = np.random.default_rng(0).normal(size=(9, 12)), random_routing(9, 4, 2)
    mine = {name: torch.from_numpy(array[routing.ids]).double() for name, array in weights.tensors().items()}
    gate, up = (torch.einsum("tkoh,th->tko", mine["gate_up"], torch.from_numpy(x)) + mine["gate_up_bias"]).chunk(2, -1)
    gate = torch.nn.functional.gelu(gate, approximate=approximate) if approximate else torch.nn.functional.silu(gate)
    outputs = torch.einsum("tkhi,tki->tkh", mine["down"], gate * up) + mine["down_bias"]
    expected = (outputs * torch.from_numpy(routing.weights)[..., None]).sum(1)
    assert_close(reference.experts(x, routing, weights), expected, 1e-13)


def test_e4m3_rounding_agrees_with_ml_dtypes():
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = every_half[np.abs(every_half) <= 448].astype(np.float64)
    np.testing.assert_array_equal(_round_to_e4m3(values), values.astype("float8_e4m3fn").astype(np.float64))


@pytest.mark.parametrize(("power_of_two_scales", "expected"), [(False, [1, 0.285714]), (True, [1, 0.3125])])
def test_fp8_rows_are_scaled_one_by_one(power_of_two_scales, expected):
    identity, scale = np.eye(2)[None].astype("float8_e4m3fn"), np.ones((1, 1, 1), np.float32)
    rows = np.array([[1, 0.3], [1000, 0], [0, 0], [6.3e-38, 0]], np.float32)
    y = reference.grouped_gemm(rows, identity, np.array([0, 4]), scale=scale, power_of_two_scales=power_of_two_scales)
    np.testing.assert_allclose(y[[0, 2, 3]], [expected, [0, 0], [0, 0]], rtol=2e-6)


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
def test_fp8_scales_cover_128_rows_each(target, layout):
    weights, scale = np.ones((1, 320, 16), "float8_e4m3fn"), np.float32([[[1], [2], [3]]])
    if layout == "in_out":
        weights, scale = weights.swapaxes(1, 2), scale.swapaxes(1, 2)
    if not target.fw.has_dtype("float8_e4m3fn"):
        pytest.skip("this release has no FP8 tensors")
    arguments = [target.tensor(array) for array in (np.eye(1, 16, dtype="f"), weights, np.int32([0, 1]))]
    for grouped_gemm in (reference.grouped_gemm, mh.grouped_gemm):
        y = grouped_gemm(*arguments, layout=layout, scale=target.tensor(scale))
        assert_close(y, np.repeat([1.0, 2, 3], [128, 128, 64])[None], 1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_fp8_tolerance_admits_a_kernel_that_rounds_between_its_gemms(dtype):
    weights, rng = random_weights(1, 256, 128, dtype, quantization="fp8_block"), np.random.default_rng(0)
    x, offsets = rng.normal(size=(64, 256)).astype(dtype), np.array([0, 64])

    def gemm(rows, stack, scale):
        exact = reference.grouped_gemm(rows, stack, offsets, scale=scale)
        return (exact + rng.normal(size=exact.shape) * exact.std() * 128**0.5 * 2**-14).astype(dtype)

    hidden = reference.swiglu(gemm(x, weights.gate_up, weights.gate_up_scale)).astype(dtype)
    expected = reference.experts(x, (np.ones((64, 1)), np.zeros((64, 1), int)), weights)
    limit = tolerance(dtype, "fp8_block")
    assert assert_close(gemm(hidden, weights.down, weights.down_scale), expected, limit) > limit / 3


@pytest.mark.parametrize("n_group", [1, 4])
@pytest.mark.parametrize(("gap", "is_allowed"), [(0, False), (1e-7, True), (1e-4, False)])
def test_only_near_ties_may_go_either_way(n_group, gap, is_allowed):
    config = mh.RouterConfig(1, "sigmoid", n_group=n_group)
    logits, bias = np.float32([[gap, -1, 0, -1, -2, -2, -2, -2]]), np.zeros(8, np.float32)
    runner_up = np.float32([[0.5]]), np.int32([[2]])
    if is_allowed:
        assert assert_routing(runner_up, logits, config, bias=bias) < 1e-12
    else:
        with pytest.raises(AssertionError, match=r"has ids \[2\]; expected \[0\]"):
            assert_routing(runner_up, logits, config, bias=bias)


@pytest.mark.parametrize("actual", [[np.nan, 1], [np.inf, 1], [1.001, 1], [[1, 1]]])
def test_assert_close_can_fail(actual):
    with pytest.raises(AssertionError):
        assert_close(np.float32(actual), np.ones(2))
