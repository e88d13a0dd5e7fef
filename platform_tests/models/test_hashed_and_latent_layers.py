"""Layers that choose experts from token ids, and whose experts work between two latent projections."""

import dataclasses
import sys

import numpy as np
import pytest
from made_layers import EXPERTS, HIDDEN, make_layer, tokens

import moe_hal as mh
from moe_hal._dispatch import dispatcher
from moe_hal.testing import assert_close, assert_same_bits, random_routing, random_weights, reference, to_numpy

LATENT, VOCABULARY = 64, 50
CONFIG = mh.RouterConfig(2, "sigmoid", renormalize=True, scale=2.5)
EXTRAS = {"token_experts", "to_latent", "from_latent", "to_latent_bias", "from_latent_bias"}


def make(target, dtype="bfloat16", seed=0, **options):
    rng = np.random.default_rng(seed + 7)
    shapes = {"to_latent": (LATENT, HIDDEN), "from_latent": (HIDDEN, LATENT)}
    shapes |= {"to_latent_bias": (LATENT,), "from_latent_bias": (HIDDEN,)}
    parts = {name: target.tensor(rng.normal(0, 0.1, shape), dtype) for name, shape in shapes.items()}
    parts["weights"] = target.weights(random_weights(EXPERTS, LATENT, 128, dtype, seed=seed))
    parts["token_experts"] = target.tensor(random_routing(VOCABULARY, EXPERTS, 2, seed=seed).ids)
    return make_layer(target, dtype, seed, **{"config": CONFIG, "selection_bias": None, **parts, **options})


def ids_of(target, *shape, dtype="int64"):
    return target.tensor(np.random.default_rng(3).integers(0, VOCABULARY, shape), dtype)


def in_float64(layer, x, token_ids):
    def linear(rows, weight, bias=None):
        return rows @ to_numpy(weight).astype(np.float64).T + (0 if bias is None else to_numpy(bias).astype(np.float64))

    rows, ids = to_numpy(x).astype(np.float64).reshape(-1, HIDDEN), to_numpy(layer.token_experts)[to_numpy(token_ids)]
    ids = ids.reshape(len(rows), -1)
    scores = np.take_along_axis(1 / (1 + np.exp(-linear(rows, layer.router_weight, layer.logit_bias))), ids, 1)
    routing = 2.5 * scores / scores.sum(1, keepdims=True), ids
    routed = reference.experts(linear(rows, layer.to_latent, layer.to_latent_bias), routing, layer.weights)
    shared = reference.experts(rows, (np.ones((len(rows), 1)), np.zeros((len(rows), 1), np.int32)), layer.shared)
    gate = 1 / (1 + np.exp(-linear(rows, layer.shared_gate)))
    return (linear(routed, layer.from_latent, layer.from_latent_bias) + gate * shared).reshape(x.shape)


@pytest.mark.parametrize(("dtype", "index"), [("float32", "int32"), ("bfloat16", "int64")])
def test_against_float64(target, dtype, index):
    layer, x, ids = make(target, dtype), tokens(target, 3, 7, dtype=dtype), ids_of(target, 3, 7, dtype=index)
    y = layer(x, token_ids=ids)
    assert_close(y, in_float64(layer, x, ids))
    assert_same_bits(layer(x, token_ids=ids.reshape([21])), y)
    assert_same_bits(layer(x, replay_ids=layer.route(x, token_ids=ids).ids), y)
    assert tuple(layer(tokens(target, 0, dtype=dtype), token_ids=ids_of(target, 0)).shape) == (0, HIDDEN)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_projections_in_another_dtype_than_x(target, batch_invariant):
    """Even on the CPU these take the framework's product, as they do on any other device."""
    wide = make(target, "float32")
    layer = make(target, to_latent=wide.to_latent, from_latent=wide.from_latent, batch_invariant=batch_invariant)
    x, ids = tokens(target, 9), ids_of(target, 9)
    assert_close(layer(x, token_ids=ids), in_float64(layer, x, ids))


def test_an_id_outside_the_vocabulary_gets_no_expert(target):
    layer, ids = make(target), target.tensor([-1, VOCABULARY, 2**32 + 1, VOCABULARY - 1], "int64")
    routing = layer.route(tokens(target, 4), token_ids=ids)
    assert to_numpy(routing.ids).tolist() == [[-1, -1]] * 3 + [to_numpy(layer.token_experts)[-1].tolist()]
    assert not to_numpy(routing.weights)[:3].any()


def test_other_layers_ignore_token_ids(target):
    layer, x = make_layer(target), tokens(target, 5)
    assert_same_bits(layer(x, token_ids=ids_of(target, 5)), layer(x))


def test_batch_invariance(target):
    layer, x, ids = (
        make(target, "float32", batch_invariant=True),
        tokens(target, 70, dtype="float32"),
        ids_of(target, 70),
    )
    y = layer(x, token_ids=ids)
    assert_close(y, in_float64(layer, x, ids))
    assert_same_bits(layer(x[66:69], token_ids=ids[66:69]), y[66:69])


def test_warmup_prepares_every_call(target, monkeypatch):
    layer, x, ids = make(target), tokens(target, 32), ids_of(target, 32)
    dispatcher.forget_choices()
    layer.warmup(max_tokens=32)
    monkeypatch.setattr(dispatcher, "choose", lambda call, forced: pytest.fail(f"{type(call).__name__} was not ready"))
    assert_close(layer(x, token_ids=ids), in_float64(layer, x, ids))


def test_bad_input(target):
    layer, x = make(target), tokens(target, 2, 3)
    for ids, error, message in (
        (None, ValueError, "token_ids is None"),
        (ids_of(target, 3, 2), ValueError, r"token_ids has shape \[3, 2\]; expected \[2, 3\]"),
        (ids_of(target, 5), ValueError, r"token_ids has shape \[5\]"),
        (ids_of(target, 6, dtype="float32"), TypeError, "int32 or int64"),
        ([0] * 6, TypeError, "token_ids is a list"),
    ):
        with pytest.raises(error, match=message):
            layer(x, token_ids=ids)
    for changes, message in (
        ({"from_latent": None}, "expected both to_latent and from_latent"),
        ({"from_latent": layer.to_latent}, r"from_latent has shape \[64, 128\]; expected \[128, 64\]"),
        ({"to_latent_bias": layer.from_latent_bias}, r"to_latent_bias has shape \[128\]"),
        ({"weights": make_layer(target).weights}, "hidden size 128; expected 8 of 64"),
        ({"token_experts": ids_of(target, VOCABULARY, 3)}, r"token_experts has shape \[50, 3\]; expected \[V, 2\]"),
    ):
        with pytest.raises(ValueError, match=message):
            dataclasses.replace(layer, **changes)


def test_a_modules_state_dict_holds_them(target, tmp_path):
    if target.framework == "numpy":
        pytest.skip("NumPy has no modules")
    framework, source, module = sys.modules[target.framework], make(target), make(target, seed=5).as_module()
    assert set(module.state_dict()) >= EXTRAS
    framework.save(source.as_module().state_dict(), str(tmp_path / "state"))
    load = module.load_state_dict if target.framework == "torch" else module.set_state_dict
    load(framework.load(str(tmp_path / "state")))
    x, ids = tokens(target, 9), ids_of(target, 9)
    assert_same_bits(module(x, token_ids=ids), source(x, token_ids=ids))
    module.to(dtype=framework.float32)
    assert (module.to_latent.dtype, module.token_experts.dtype) == (framework.float32, framework.int32)


def test_one_full_graph_serves_every_token_count(target):
    if target.framework != "torch":
        pytest.skip("PyTorch only")
    import torch._dynamo.testing

    torch._dynamo.reset()
    module, counter = make(target).as_module(), torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=counter)
    graphs = set()
    for count in (21, 37):
        x, ids = tokens(target, count, seed=count), ids_of(target, count)
        assert_same_bits(compiled(x, token_ids=ids), module(x, token_ids=ids))
        graphs.add(counter.frame_count)
    assert len(graphs) == 1


@pytest.mark.cuda
def test_a_captured_layer_follows_new_token_ids():
    torch = pytest.importorskip("torch")
    (target,) = mh.testing.targets("cuda", "torch")
    layer, x, ids = make(target), tokens(target, 33), ids_of(target, 33)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        layer(x, token_ids=ids)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x, token_ids=ids)
    ids.copy_(ids.flip(0))
    graph.replay()
    assert_close(y, in_float64(layer, x, ids))
