"""What `layer` and `router_logits` promise beyond the conformance suite."""

import dataclasses
import functools
import re

import numpy as np
import pytest
from made_layers import EXPERTS, HIDDEN, ROUTER, in_float64, make_layer, tokens

import moe_hal as mh
from moe_hal.plugin import hold_weights
from moe_hal.testing import (
    Target,
    _layer_cases,
    assert_close,
    assert_same_bits,
    conformance,
    random_weights,
    reference,
    to_numpy,
)

NUMPY = Target("numpy")
X, WEIGHT = tokens(NUMPY, 4), tokens(NUMPY, EXPERTS)
PARTS = {"x": X, "router_weight": WEIGHT, "config": ROUTER, "weights": random_weights(EXPERTS, HIDDEN, 8, "bfloat16")}
SHARED = random_weights(1, HIDDEN, 8, "bfloat16")


@pytest.fixture
def native(target):
    if target.platform not in ("cpu", "cuda"):
        pytest.skip("needs native kernels")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[None]}, "x has shape [1, 4, 128]; expected [T, 128]"),
        ({"router_weight": WEIGHT[0]}, "router_weight has shape [128]; expected [E, H]"),
        ({"router_weight": WEIGHT.astype("int8")}, "router_weight has dtype int8"),
        ({"router_weight": WEIGHT[:6]}, "n_group is 4; expected a divisor of the 6 experts"),
        ({"router_weight": WEIGHT[:4]}, "weights has 8 expert(s) of hidden size 128; expected 4 of 128"),
        ({"config": None}, "config is a NoneType"),
        ({"weights": None}, "weights is a NoneType"),
        ({"shared": PARTS["weights"]}, "shared has 8 expert(s) of hidden size 128; expected 1 of 128"),
        ({"shared": X}, "shared is a ndarray"),
        ({"shared": random_weights(1, HIDDEN, 8)}, "shared.gate_up has dtype float32; expected bfloat16"),
        ({"shared_gate": X[:1]}, "shared_gate is given, but shared is None"),
        ({"shared": SHARED, "shared_gate": X[0]}, "shared_gate has shape [128]; expected [1, 128]"),
        ({"selection_bias": X[0]}, "selection_bias has shape [128]; expected [8]"),
        ({"logit_bias": X[0]}, "logit_bias has shape [128]; expected [8]"),
        ({"replay_ids": np.zeros((3, 2), "int32")}, "replay_ids has shape [3, 2]; expected [4, 2]"),
        ({"weight_at": "both"}, "weight_at is 'both'"),
        ({"batch_invariant": 1}, "batch_invariant is 1"),
        ({"out": X.astype("float32")}, "out has dtype float32"),
        ({"out": X}, "out overlaps x"),
        ({"shared": SHARED, "out": SHARED.gate_up[0, :4]}, "out overlaps shared.gate_up"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arguments_that_do_not_fit(changes, message):
    mh.layer(**PARTS)
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        mh.layer(**PARTS | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[:, :64]}, "x has shape [4, 64]; expected [T, 128]"),
        ({"weight": WEIGHT[:0]}, "weight has 0 rows"),
        ({"weight": WEIGHT.astype("float64")}, "weight has dtype float64"),
        ({"bias": X[0]}, "bias has shape [128]; expected [8]"),
    ],
)
def test_logits_of_arguments_that_do_not_fit(changes, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        mh.router_logits(**{"x": X, "weight": WEIGHT} | changes)


def test_unchecked_holders_may_name_their_activation(target):
    layer, x = make_layer(target), tokens(target, 5)
    weights, shared = (hold_weights(w.gate_up, w.down, activation="silu") for w in (layer.weights, layer.shared))
    assert_same_bits(dataclasses.replace(layer, weights=weights, shared=shared)(x), layer(x))
    assert_same_bits(mh.experts(x, layer.route(x), weights), mh.experts(x, layer.route(x), layer.weights))


def test_an_unfused_layer_has_the_trainers_bits(target):
    if target.framework == "numpy":
        pytest.skip("no trainer uses it")
    fw, x = target.fw, tokens(target, 37, dtype="float32")
    config = dataclasses.replace(ROUTER, fused=False, topk_reduce_func=lambda w: fw.sum(w) + 1e-20)
    layer = make_layer(target, "float32", config=config, shared=None, shared_gate=None)
    recorded = []
    y = layer(x, record=recorded.append)
    scores = fw.sigmoid(fw.matmul(x, layer.router_weight, transpose_b=True) + layer.logit_bias)
    chosen = target.tensor(np.take_along_axis(to_numpy(scores), to_numpy(recorded[0]), 1))
    weights = chosen / (fw.sum(chosen) + 1e-20) * 2.5
    assert_same_bits(layer.route(x).weights, weights)
    assert_same_bits(y, mh.experts(x, (weights, recorded[0]), layer.weights))


@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
def test_a_trainers_batch_invariant_layer_needs_no_tiles(target, native, monkeypatch, scoring):
    for module in ("_logits", "_route"):
        monkeypatch.setattr(
            f"moe_hal.backends.composite.{module}.in_equal_tiles", lambda *_: pytest.fail("it has tiles")
        )
    config = mh.RouterConfig(7, scoring, renormalize=True, fused=False, topk_reduce_func=target.fw.sum)
    layer, x = make_layer(target, config=config, batch_invariant=True), tokens(target, 4201)
    whole = to_numpy(layer.route(x).weights)
    for part in (slice(0, 1), slice(4090, 4099), slice(4200, None), slice(3, 2000)):
        assert_same_bits(layer.route(x[part]).weights, whole[part])
    assert_same_bits(layer(x[4:5]), layer(x[:9])[4:5])


def test_the_shared_expert_is_added_before_the_one_rounding(target, native):
    def constant(value):
        zeros = np.zeros((1, 256, HIDDEN), "bfloat16")
        return target.weights(
            mh.ExpertWeights(zeros, zeros[:, :128], down_bias=np.full((1, HIDDEN), value, "bfloat16"))
        )

    # The routed term is 257, which bf16 would round to 256.
    parts = target.tensor(np.zeros((1, HIDDEN)), "bfloat16"), mh.RouterConfig(1, scale=257 / 256), constant(256)
    assert (to_numpy(mh.layer(tokens(target, 3), *parts, shared=constant(-256))) == 1).all()


@pytest.mark.parametrize("quantization", [None, "fp8_block", "int4"])
def test_a_native_layer_calls_none_of_paddles_kernels(target, native, quantization):
    if target.framework != "paddle" or (quantization == "fp8_block" and not target.fw.has_dtype("float8_e4m3fn")):
        pytest.skip("needs Paddle, with such weights")
    import paddle

    def kernels_in(run):
        run()
        paddle.amp.debugging.enable_operator_stats_collection()
        try:
            run()
            return set(paddle.base.core.get_low_precision_op_list())
        finally:
            paddle.amp.debugging.disable_operator_stats_collection()

    # noaux_tc is fused on CUDA alone.
    config = ROUTER if target.platform == "cuda" else dataclasses.replace(ROUTER, scoring="softmax")
    layer, x = make_layer(target, quantization=quantization, config=config), tokens(target, 2, 3)
    ids, module = layer.route(x).ids, layer.as_module()
    views = {"reshape", "reshape2", "view_dtype"}
    assert kernels_in(lambda: (layer(x, record=len), module(x, replay_ids=ids))) - views == {"empty"}
    layer.config = dataclasses.replace(ROUTER, fused=False)
    assert "sigmoid" in kernels_in(lambda: layer(x))


def test_paddle_records_ids_by_a_copy_of_bytes(target, native, monkeypatch):
    if target.framework != "paddle":
        pytest.skip("needs Paddle")
    layer = make_layer(target, config=dataclasses.replace(ROUTER, scoring="softmax"))
    x, record = tokens(target, 5), target.tensor(np.full((5, ROUTER.top_k), -1), "int32")
    with monkeypatch.context() as patches:  # Paddle's count of its kernels leaves out those of item assignment
        patches.setattr(target.fw.tensor_type, "__setitem__", lambda *_: pytest.fail("it needs a kernel"))
        layer(x, record=record)
    assert_same_bits(record, layer.route(x).ids)


@pytest.mark.parametrize("change", ["dtype", "shape", "freed"])
@pytest.mark.parametrize("name", ["x", "down"])
def test_paddle_tensors_that_change_in_place_after_many_calls_are_refused(target, name, change):
    if target.framework != "paddle":
        pytest.skip("needs Paddle")
    layer, x = make_layer(target), tokens(target, 5)
    for _ in range(40):
        layer(x)
    tensor = x if name == "x" else layer.weights.down
    if change == "dtype":
        target.tensor(to_numpy(tensor), "float16")._share_underline_tensor_to(tensor)
    elif change == "shape":
        tensor.get_tensor()._set_dims([*tensor.shape[:-1], tensor.shape[-1] // 2])
    else:
        tensor._clear_data()
    with pytest.raises((TypeError, ValueError), match="expected"):
        layer(x)


def test_a_module_finds_tensors_wherever_torch_has_put_them():
    torch = pytest.importorskip("torch")
    from torch.nn.utils import parametrize, prune

    target = Target("torch")
    module, x = make_layer(target).as_module(), tokens(target, 9)
    module(x)
    module.down_bias = torch.ones(EXPERTS, HIDDEN, dtype=torch.bfloat16)
    prune.l1_unstructured(module, "shared_down", 0.5)
    assert_close(module(x), in_float64(module, x))
    parametrize.register_parametrization(module, "gate_up", torch.nn.Tanhshrink())
    assert_close(module(x), in_float64(module, x))


@pytest.mark.parametrize("name", ["replayed ids", "ties, and logits that are not finite", "batch invariance", "views"])
def test_the_cpus_own_scores_in_the_cases_that_have_noaux_tc(name):
    check, block = _layer_cases._BEHAVIOURS[name]
    block = dataclasses.replace(block, config=dataclasses.replace(block.config, scoring="softmax"))
    result = conformance.run(conformance.Case("layer", name, functools.partial(check, block)), NUMPY, "cpu:fused")
    assert result.status == "pass", result


def test_a_batch_of_several_chunks_on_the_cpu():
    """So many experts that the logits of 200 tokens outgrow a chunk."""
    rng, count = np.random.default_rng(0), 1 << 16
    x, router, gate = (rng.standard_normal((rows, 4), np.float32) for rows in (200, count, 1))
    parts = router, mh.RouterConfig(2, renormalize=True), random_weights(count, 4, 2)
    options = {"shared": random_weights(1, 4, 3), "shared_gate": gate}
    ids = np.zeros((200, 2), "int32")
    y = mh.layer(x, *parts, **options, record=ids, backend="cpu:fused")
    assert_same_bits(y[190:], mh.layer(x[190:], *parts, **options, backend="cpu:fused"))
    assert_same_bits(y, mh.layer(x, *parts, **options, replay_ids=ids, backend="cpu:fused"))
    assert_close(mh.layer(x, *parts, **options, backend="cpu:select")[190:], y[190:])
    assert_close(y[90:110], reference.layer(x[90:110], *parts, **options, replay_ids=ids[90:110]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_cpus_bits_depend_on_neither_threads_nor_batch(monkeypatch, dtype):
    weight = tokens(NUMPY, 96, dtype=dtype) / np.array(8, dtype)
    layer, x = make_layer(NUMPY), tokens(NUMPY, 300)
    results = []
    for threads in ("1", "3"):
        monkeypatch.setenv("MOE_HAL_NUM_THREADS", threads)
        results.append((mh.router_logits(x, weight), layer(x)))
    for first, second, alone in zip(*results, (mh.router_logits(x[77:78], weight), layer(x[77:78])), strict=True):
        assert_same_bits(first, second)
        assert_same_bits(alone, first[77:78])
