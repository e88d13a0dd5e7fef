"""All of expert parallelism but the transport, in this process, where a GPU can capture it in a graph."""

import numpy as np
import pytest

import moe_hal as mh
from moe_hal.parallel import ExpertParallel, TensorParallel
from moe_hal.testing import (
    Target,
    assert_close,
    assert_same_bits,
    random_routing,
    random_weights,
    reference,
    to_numpy,
    tolerance,
)

E, H, WIDTH, K = 8, 256, 128, 2
X = np.random.default_rng(0).standard_normal((32, H)).astype("bfloat16")


def one_expert_a_token():
    """A placement can change the order of a token's sum, and so its last bit. A sum of one term has no order."""
    routing = random_routing(len(X), E, 1)
    assert set(routing.ids.ravel()) == set(range(E))
    return routing


def test_a_captured_decode_step_follows_new_routing_and_placements(target, capture, assign, quantization):
    weights = random_weights(E, H, WIDTH, "bfloat16", quantization=quantization)
    ep = ExpertParallel(E, placement=[*range(E), 0, 0, 1, 2], count_loads=True)
    local, x = ep.shard(target.weights(weights)), target.tensor(X)
    routing = [target.tensor(part) for part in random_routing(len(X), E, K)]
    step = capture(lambda: ep.experts(x, routing, local, capacity=40))
    ep.loads(reset=True)
    rng, expected_loads = np.random.default_rng(1), 0
    for seed in 1, 2, 3:
        ep.apply_placement(rng.permutation([*range(E), *rng.integers(E, size=4)]), local)
        host = random_routing(len(X), E, K, seed=seed)
        assign(routing[0], host.weights)
        assign(routing[1], host.ids)
        assert_close(step(), reference.experts(X, host, weights), tolerance("bfloat16", quantization))
        expected_loads += np.bincount(host.ids.ravel(), minlength=E)
    assert ep.loads().tolist() == expected_loads.tolist()


def test_a_fixed_capacity_reads_nothing_back_after_the_first_call(target, monkeypatch):
    ep = ExpertParallel(E, placement=[*range(E), 0, 1], count_loads=True)
    x, routing = target.tensor(X), [target.tensor(part) for part in random_routing(len(X), E, K)]
    first = ep.dispatch(x, routing, capacity=40)
    with monkeypatch.context() as patch:
        patch.setattr(target.fw, "to_numpy", None)
        patch.setattr(target.fw, "from_numpy", None)
        again = ep.dispatch(x, routing, capacity=40)
        y = ep.combine(again.x, again)
    assert_same_bits(again.routing.ids, first.routing.ids)
    assert_same_bits(y, X)


def test_calls_that_must_wait_refuse_to_be_captured(monkeypatch):
    ep, routing = ExpertParallel(E), random_routing(len(X), E, K)
    monkeypatch.setattr(Target("numpy").fw, "is_capturing", lambda device: True)
    for capacity in None, 32:
        with pytest.raises(RuntimeError, match="once before capturing"):
            ep.dispatch(X, routing, capacity=capacity)


def test_swapping_slots_three_times_leaves_no_scale_behind(target):
    scales = np.float32([[1], [100]])
    ones = np.ones((2, 2, 1), np.int8)
    stored = mh.ExpertWeights(ones, ones[:, :1], gate_up_scale=scales.repeat(2, 1), down_scale=scales)
    ep, local = ExpertParallel(2), target.weights(stored)
    x, routing = target.tensor([[1], [1]], "float32"), (target.tensor([[1], [1]], "float32"), target.tensor([[0], [1]]))
    for order in [1, 0], [0, 1], [1, 0]:
        ep.apply_placement(order, local)
        assert to_numpy(local.down_scale).tolist() == scales[order].tolist()
        np.testing.assert_allclose(to_numpy(ep.experts(x, routing, local)), [[0.7310586], [1e6]], rtol=1e-6)


def test_layers_that_share_a_placement_move_together():
    ep, routing = ExpertParallel(E), one_expert_a_token()
    first = random_weights(E, H, WIDTH, "bfloat16", biases=True)
    layers = [first, first.quantize("int8")]  # they share their biases
    before = [ep.experts(X, routing, weights) for weights in layers]
    with pytest.raises(ValueError, match="the weights of every layer"):
        ep.apply_placement(range(E)[::-1], first)
    ep.apply_placement(np.roll(range(E), 1), layers)
    for weights, y in zip(layers, before, strict=True):
        assert_same_bits(ep.experts(X, routing, weights), y)


def test_a_placement_can_change_outside_pytorch_s_inference_mode():
    torch = pytest.importorskip("torch")
    target, ep = Target("torch"), ExpertParallel(E, count_loads=True)
    local = target.weights(random_weights(E, H, WIDTH, "bfloat16"))
    arguments = target.tensor(X), [target.tensor(part) for part in one_expert_a_token()], local
    with torch.inference_mode():
        before = ep.experts(*arguments)
    assert ep.loads(reset=True).sum() == len(X)
    ep.apply_placement(range(E)[::-1], local)
    assert_same_bits(ep.experts(*arguments), before)
    with pytest.raises(RuntimeError, match="needs a gradient"):
        ep.dispatch(arguments[0], (arguments[1][0].requires_grad_(), arguments[1][1]))


def test_bad_input_is_named():
    ep, routing, weights = ExpertParallel(E), random_routing(len(X), E, K), random_weights(E, H, 8, "bfloat16")
    received = ep.dispatch(X, routing)
    for call, message in [
        (lambda: ExpertParallel(E, group="world"), "group is 'world'"),
        (lambda: ExpertParallel(E, framework="jax"), "framework is 'jax'"),
        (lambda: ExpertParallel(E, framework="torch"), "has no default group"),
        (lambda: ExpertParallel(E, placement=range(7)), "placement is for 7 experts"),
        (lambda: ep.dispatch([1.0], routing), "x is a list"),
        (lambda: ep.dispatch(X, routing.ids), "routing is a ndarray"),
        (lambda: ep.dispatch(X[:3], routing), r"ids has shape \[32, 2\]"),
        (lambda: ep.dispatch(X, routing, capacity=0), "capacity is 0"),
        (lambda: ep.dispatch(X, routing, capacity=31), "x has 32 tokens"),
        (lambda: ep.combine(X[:3], received), r"y has shape \[3, 256\]"),
        (lambda: ep.combine(X, received.handle), "dispatched is a Handle"),
        (lambda: ep.experts(X, routing, None), "local_weights is a NoneType"),
        (lambda: ep.experts(X, routing, weights, weight_at="end"), "weight_at is 'end'"),
        (lambda: ep.apply_placement([*range(E), 0], weights), "placement has 9 slots"),
        (lambda: ep.apply_placement(range(E), []), "local_weights is a list"),
        (lambda: ep.loads(), "count_loads=True"),
        (lambda: TensorParallel().experts(X, routing, None), "weights is a NoneType"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            call()
