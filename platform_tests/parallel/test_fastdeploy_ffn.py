import itertools

import numpy as np
import pytest

import moe_hal as mh
from moe_hal._dispatch import tracing
from moe_hal.integrations import fastdeploy as fd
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

E, H, WIDTH, K = 4, 256, 128, 2
X = np.random.default_rng(0).standard_normal((48, H)).astype("bfloat16")
WEIGHTS = random_weights(E, H, WIDTH, "bfloat16", layout="in_out")


def received_routing():
    """As DeepEP hands it over: local ids, -1 elsewhere. Expert 3 gets nothing, and nor do some rows."""
    weights, ids = random_routing(len(X), 6, K)
    return np.where(ids < 3, weights, np.nan), np.where(ids < 3, ids, -1).astype(np.int64)


ROUTING = received_routing()
COUNTS = np.bincount(ROUTING[1][ROUTING[1] >= 0], minlength=E).tolist()


def prefill(target, weights=WEIGHTS, counts=COUNTS, x=None):
    x = target.tensor(X) if x is None else x
    return fd.ep_prefill_ffn(x, target.tensor(ROUTING[1]), target.tensor(ROUTING[0]), counts, target.weights(weights))


def set_switches(monkeypatch, permute, in_advance):
    monkeypatch.setenv("FD_USE_PHI_MOE_PERMUTE", str(permute))
    monkeypatch.setenv("FD_MOE_PROB_IN_ADVANCE", str(in_advance))


@pytest.fixture(params=itertools.product((0, 1), (0, 1)), ids="permute={0[0]}-in_advance={0[1]}".format)
def weight_at(request, monkeypatch):
    """Sets the switches to each combination, and says where the routing weight then multiplies."""
    set_switches(monkeypatch, *request.param)
    return "activation" if request.param[1] else "output"


def test_every_path_applies_the_weight_exactly_once(target, weight_at, quantization):
    weights = WEIGHTS.quantize(quantization) if quantization else WEIGHTS
    y = prefill(target, weights)
    assert_close(y, reference.experts(X, ROUTING, weights, weight_at=weight_at), tolerance("bfloat16", quantization))
    assert not to_numpy(y)[(ROUTING[1] < 0).all(1)].any()


def test_a_down_bias_is_weighted_too(weight_at):
    weights = random_weights(E, H, WIDTH, "bfloat16", layout="in_out", biases=True)
    assert_close(prefill(Target("numpy"), weights), reference.experts(X, ROUTING, weights))


def test_an_idle_rank_gets_zeros(target, weight_at):
    for rows in 0, 4:
        ids, ones = target.tensor(np.full((rows, K), -1)), target.tensor(np.ones((rows, K)), "float32")
        y = fd.ep_prefill_ffn(target.tensor(X[:rows]), ids, ones, [0] * E, target.weights(WEIGHTS))
        assert_same_bits(y, np.zeros((rows, H), "bfloat16"))


def test_every_path_can_be_captured(target, weight_at, capture, assign):
    x, weights = target.tensor(X[::-1]), target.weights(WEIGHTS)
    routing_weights, ids = map(target.tensor, ROUTING)
    step = capture(lambda: fd.moe_ffn(x, ids, routing_weights, weights))
    assign(x, X)
    assert_close(step(), reference.experts(X, ROUTING, WEIGHTS))


@pytest.mark.parametrize("in_advance", [0, 1])
def test_the_permute_switch_takes_the_five_steps(in_advance, monkeypatch):
    set_switches(monkeypatch, 1, in_advance)
    calls, runner_for = [], tracing.runner_for
    monkeypatch.setattr(tracing, "runner_for", lambda call, backend: calls.append(call) or runner_for(call, backend))
    prefill(Target("numpy"))
    permute, *_, first, swiglu, second, unpermute = calls
    assert (permute.alignment, first.layout, second.layout) == (128, "in_out", "in_out")
    assert (swiglu.row_scale is not None, unpermute.weights is None) == (in_advance, in_advance)


@pytest.mark.parametrize("permute", [0, 1])
def test_fp8_rows_are_taken_with_their_scales(target, permute, monkeypatch):
    set_switches(monkeypatch, permute, 0)
    if not target.fw.has_dtype("float8_e4m3fn"):
        pytest.skip("needs FP8 tensors")
    values, scales = X.astype("float32").astype("float8_e4m3fn"), np.tile(np.float32([0.5, 2]), (len(X), 1))
    y = prefill(target, x=(target.tensor(values), target.tensor(scales)))
    assert_close(y, reference.experts(values.astype("float32") * scales.repeat(128, 1), ROUTING, WEIGHTS))


def test_autograd_is_ignored(target, weight_at, track_gradients):
    x, routing_weights, weights = target.tensor(X), target.tensor(ROUTING[0]), target.weights(WEIGHTS)
    track_gradients(x, routing_weights, weights.gate_up, weights.down)
    y = fd.moe_ffn(x, target.tensor(ROUTING[1]), routing_weights, weights)
    assert not target.fw.needs_grad(y)
    assert_close(y, reference.experts(X, ROUTING, WEIGHTS))


@pytest.mark.parametrize("counts", [[1, 2], [1, 2, 3, -1], [1.0] * 4])
def test_bad_counts_are_named(counts):
    with pytest.raises(ValueError, match="recv_num_tokens_per_expert_list is"):
        prefill(Target("numpy"), counts=counts)


@pytest.mark.parametrize(("renormalize", "grouped"), [(False, False), (True, False), (False, True), (True, True)])
def test_fused_expert_moe_routes_and_runs_the_experts(target, renormalize, grouped):
    weights = random_weights(E, H, WIDTH, "bfloat16", layout="in_out", biases=True)
    gate = np.random.default_rng(1).standard_normal((H, E), np.float32) / 16
    logits = X.astype(np.float64) @ gate
    routing = reference.route(logits, mh.RouterConfig(K, renormalize=renormalize))
    if grouped:
        exps = np.exp(logits).reshape(len(X), K, -1)
        best = exps.max(2) / exps.sum(2)
        routing = best / best.sum(1, keepdims=True) if renormalize else best, exps.argmax(2) + np.array([0, E // K])
    tensors = X.reshape(4, -1, H), gate, weights.gate_up, weights.down
    first_bias, down_bias = (target.tensor(bias[:, None]) for bias in (weights.gate_up_bias, weights.down_bias))
    y = fd.fused_expert_moe(
        *map(target.tensor, tensors), first_bias, None, down_bias, None, "None", K, renormalize, grouped
    )
    assert_close(y, reference.experts(X, routing, weights).reshape(4, -1, H))


def test_fused_expert_moe_refuses_fastdeploys_permuted_weights():
    w, gate = WEIGHTS.quantize("int8"), np.zeros((H, E), np.float32)
    with pytest.raises(mh.UnsupportedError, match="FastDeploy permutes quantised weights"):
        fd.fused_expert_moe(
            X, gate, w.gate_up, w.down, None, w.gate_up_scale, None, w.down_scale, "weight_only_int8", K, True, False
        )
