"""`MoELayer` built from tensors."""

import dataclasses
import re

import numpy as np
import pytest
from made_layers import EXPERTS, HIDDEN, ROUTER, in_float64, make_layer, tokens

import moe_hal as mh
from moe_hal._cli import main
from moe_hal._dispatch import dispatcher
from moe_hal.testing import Target, assert_close, assert_same_bits, random_weights, to_numpy

NUMPY = Target("numpy")


@pytest.mark.parametrize("shape", [(33,), (3, 11), (), (0,), (2, 0)])
def test_any_leading_shape_matches_float64(target, shape):
    layer, x = make_layer(target), tokens(target, *shape)
    y = layer(x)
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    if 0 not in shape:
        assert_close(y, in_float64(layer, x))


def test_a_strided_input(target):
    layer, wide = make_layer(target), tokens(target, 3, 8)
    assert_close(layer(wide[:, 1::2]), in_float64(layer, to_numpy(wide)[:, 1::2]))


def test_the_scale_applies_once_and_not_to_the_shared_expert():
    def constant(count, value):
        zeros = np.zeros((count, 2, 1), "float32")
        return mh.ExpertWeights(zeros, zeros[:, :1], down_bias=np.full((count, 1), value, "float32"))

    config = mh.RouterConfig(2, "sigmoid", renormalize=True, scale=2.5)
    layer = mh.MoELayer(np.zeros((4, 1), "float32"), config, constant(4, 1), shared=constant(1, 10))
    assert layer(np.ones((1, 1), "float32")).item() == 12.5


def test_logits_are_not_rounded_to_half(target):
    weight = np.zeros((EXPERTS, HIDDEN))
    weight[:, 0], weight[:, 1] = 1, np.arange(EXPERTS) / 4096  # all eight logits are 1 in bf16
    layer = make_layer(target, router_weight=target.tensor(weight, "bfloat16"), selection_bias=None, logit_bias=None)
    assert to_numpy(layer.route(target.tensor(np.ones((1, HIDDEN)), "bfloat16")).ids).tolist() == [[7, 6]]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64"])
def test_recorded_ids_replay_on_another_router(target, dtype):
    layer, other, x = make_layer(target), make_layer(target, seed=5), tokens(target, 3, 4)
    record, seen = target.tensor(np.zeros((12, 2)), dtype), []
    y = layer(x, record=record)
    layer(x, record=seen.append)
    ids = to_numpy(record).astype("int32")
    assert_same_bits(seen[0], ids)
    assert_same_bits(layer.route(x).ids, ids)
    assert_close(layer(x, replay_ids=target.tensor(ids)), y)
    assert (to_numpy(other.route(x).ids) != ids).any()
    assert_close(other(x, replay_ids=target.tensor(ids.reshape(3, 4, 2))), in_float64(other, x, ids))


def test_batch_invariance_covers_the_router_and_the_gate(target):
    layer, x = make_layer(target, batch_invariant=True), tokens(target, 70)
    whole, routing = to_numpy(layer(x)), layer.route(x)
    assert_close(whole, in_float64(layer, x))
    for part in (slice(0, 1), slice(5, 8), slice(61, 70)):
        assert_same_bits(layer.route(x[part]).weights, to_numpy(routing.weights)[part])
        assert_same_bits(layer(x[part]), whole[part])
    assert_close(layer(x, replay_ids=routing.ids), whole)


def test_padded_tiles_change_no_routing(monkeypatch):
    """The way that CUDA keeps the router batch-invariant."""
    layer, x = make_layer(NUMPY), tokens(NUMPY, 70)
    monkeypatch.setattr("moe_hal.backends.composite._tiles.platform_of", lambda tensor: mh.Platform("cuda"))
    tiled = dataclasses.replace(layer, batch_invariant=True, backend="composite")
    assert_close(tiled(x), in_float64(layer, x))
    assert_close(tiled(x, replay_ids=layer.route(x).ids), in_float64(layer, x))


def test_an_update_in_place_takes_effect(target):
    layer, newer, x = make_layer(target), make_layer(target, seed=5), tokens(target, 9)
    layer(x)
    target.fw.copy_into(layer.router_weight, newer.router_weight)
    target.fw.copy_into(layer.weights.down, newer.weights.down)
    assert_close(layer(x), in_float64(layer, x))


@pytest.mark.parametrize("changes", [{}, {"backend": "composite"}, {"batch_invariant": True}], ids=str)
@pytest.mark.parametrize("fused", [True, False])
def test_warmup_prepares_every_call_that_the_layer_makes(target, monkeypatch, changes, fused):
    layer, x = make_layer(target, config=dataclasses.replace(ROUTER, fused=fused), **changes), tokens(target, 32)
    dispatcher.forget_choices()
    layer.warmup(max_tokens=32)
    monkeypatch.setattr(dispatcher, "choose", lambda call, forced: pytest.fail(f"{type(call).__name__} was not ready"))
    assert_close(layer(x), in_float64(layer, x))
    layer(x, record=len)
    layer.route(x)


def test_warmup_takes_the_dtype_of_the_experts_that_are_not_quantised(monkeypatch):
    layer, x = make_layer(NUMPY, "float16", quantization="int8"), tokens(NUMPY, 4, dtype="float16")
    layer.warmup(max_tokens=4)
    monkeypatch.setattr(dispatcher, "choose", lambda call, forced: pytest.fail("the call was not ready"))
    layer(x)


@pytest.mark.cuda
def test_a_captured_layer_follows_new_inputs():
    torch = pytest.importorskip("torch")
    (target,) = mh.testing.targets("cuda", "torch")
    layer, x, record = make_layer(target), tokens(target, 33), target.tensor(np.zeros((33, 2)), "int16")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        layer(x, record=record)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x, record=record)
    x.copy_(tokens(target, 33, seed=9))
    graph.replay()
    assert_close(y, in_float64(layer, x))
    assert_same_bits(record.int(), layer.route(x).ids)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": 2}, "config is a int"),
        ({"config": dataclasses.replace(ROUTER, n_group=3)}, "n_group is 3"),
        ({"weights": None}, "weights is a NoneType"),
        ({"weights": random_weights(4, HIDDEN, 8)}, "weights has 4 expert(s) of hidden size 128; expected 8 of 128"),
        ({"shared": random_weights(1, 64, 8)}, "shared has 1 expert(s) of hidden size 64; expected 1 of 128"),
        ({"shared": None}, "shared_gate is given, but shared is None"),
        ({"selection_bias": np.zeros(EXPERTS, "bfloat16")}, "selection_bias has dtype bfloat16; expected float32"),
        ({"logit_bias": np.zeros(1, "float32")}, "logit_bias has shape [1]; expected [8]"),
        ({"weight_at": "both"}, "weight_at is 'both'"),
    ],
)
def test_parts_that_do_not_fit(changes, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        make_layer(NUMPY, **changes)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.zeros((2, 64), "bfloat16"), {}, "x has shape [2, 64]; expected [..., 128]"),
        (np.zeros((2, HIDDEN), "float64"), {}, "x has dtype float64"),
        (np.zeros((2, HIDDEN), "float32"), {}, "gate_up has dtype bfloat16; expected float32"),
        ([0.0] * HIDDEN, {}, "x is a list"),
        (tokens(NUMPY, 2), {"replay_ids": np.zeros((3, 2), "int32")}, "replay_ids has shape [3, 2]; expected [2, 2]"),
        (tokens(NUMPY, 2), {"record": np.zeros((1, 2), "int32")}, "record has shape [1, 2]"),
        (tokens(NUMPY, 2), {"record": np.zeros((2, 2), "float32")}, "record has dtype float32"),
        (tokens(NUMPY, 2), {"record": []}, "record is a list"),
        (tokens(NUMPY, 2), {"capacity": 4}, "capacity is 4, but the layer is not expert-parallel"),
    ],
)
def test_calls_that_do_not_fit(x, options, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        make_layer(NUMPY)(x, **options)


def test_a_record_too_narrow_for_the_ids():
    layer = mh.MoELayer(np.zeros((257, 4), "float32"), mh.RouterConfig(1), random_weights(257, 4, 4))
    with pytest.raises(TypeError, match="record has dtype uint8; expected an integer type that holds 256"):
        layer(np.zeros((1, 4), "float32"), record=np.zeros((1, 1), "uint8"))


def test_another_frameworks_input_and_gradients_are_refused(target):
    if target.framework == "numpy":
        pytest.skip("needs a second framework")
    layer, x = make_layer(target), tokens(target, 2)
    with pytest.raises(TypeError, match=f"x is a numpy tensor; expected {target.framework}, like the layer"):
        layer(tokens(NUMPY, 2))
    setattr(x, *(("requires_grad", True) if target.framework == "torch" else ("stop_gradient", False)))
    with pytest.raises(RuntimeError, match="x needs a gradient"):
        layer(x)


def test_the_demo(target, capsys):
    assert main(["demo", "--tokens", "16", "--framework", target.framework, "--device", str(target.device)]) == 0
    printed = capsys.readouterr().out
    assert f"Platform: {target.platform}" in printed
    assert len(re.findall(r"^  \w+ +\w+:\w+$", printed, re.MULTILINE)) == 8


def test_the_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setenv("MOE_HAL_BACKEND", "composite")
    monkeypatch.setattr("moe_hal._dispatch.parts.add", lambda fw, routed, shared: routed)
    assert main(["demo", "--tokens", "4", "--framework", "numpy"]) == 1
    assert "OVER" in capsys.readouterr().out
