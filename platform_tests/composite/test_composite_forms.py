"""What is particular to the composites: chunking, the forms of each op, and the caller's global settings."""

import contextlib
import functools
import itertools
import tracemalloc

import numpy as np
import pytest

import moe_hal as mh
from moe_hal._contract import GroupedGemmCall
from moe_hal._frameworks import chunking
from moe_hal.backends.composite import _gemm, _indexing
from moe_hal.testing import (
    Target,
    assert_close,
    assert_routing,
    assert_same_bits,
    random_routing,
    random_weights,
    reference,
    to_numpy,
    tolerance,
)

both_forms = pytest.mark.parametrize("backend", ["composite", "composite:static"])
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def layer_on(target, tokens, dtype="float32", experts=6, hidden=40, intermediate=24, **options):
    if options.get("quantization") == "fp8_block" and not target.fw.has_dtype("float8_e4m3fn"):
        pytest.skip(f"this {target.framework} has no fp8")
    routing = [target.tensor(array) for array in random_routing(tokens, experts, 3, skew=1.0)]
    weights = target.weights(random_weights(experts, hidden, intermediate, dtype, **options))
    return target.tensor(normal(tokens, hidden, dtype=dtype)), routing, weights


@pytest.fixture
def tiny_scratch(monkeypatch):
    monkeypatch.setattr(chunking, "CPU_VALUES", 400)
    monkeypatch.setattr(chunking, "ACCELERATOR_VALUES", 400)


@pytest.mark.parametrize(("count", "bound"), [(1, 1), (1, 9), (7, 3), (12, 30), (100, 257)])
def test_radix_order_is_the_stable_order(target, tiny_scratch, count, bound):
    keys = np.random.default_rng(count).integers(0, bound, count, np.int32)
    order, position = _indexing.radix_order(target.fw, target.tensor(keys), bound)
    expected = np.argsort(keys, kind="stable")
    assert to_numpy(order).tolist() == expected.tolist()
    assert to_numpy(position).tolist() == np.argsort(expected).tolist()


@both_forms
@pytest.mark.parametrize(
    ("quantization", "weight_at"), [(None, "input"), ("int8", "activation"), ("fp8_block", "output")]
)
def test_experts_in_many_chunks(target, tiny_scratch, backend, quantization, weight_at):
    layer = layer_on(target, 37, quantization=quantization, biases=True)
    y = mh.experts(*layer, weight_at=weight_at, backend=backend)
    assert_close(y, reference.experts(*layer, weight_at=weight_at), tolerance("float32", quantization))


@both_forms
def test_route_and_permute_in_many_chunks(target, tiny_scratch, backend):
    logits, bias = target.tensor(normal(45, 24, dtype="bfloat16")), target.tensor(normal(24) / 10)
    config = mh.RouterConfig(3, "sigmoid", n_group=4, topk_group=2, renormalize=True)
    routing = mh.route(logits, config, bias=bias, backend=backend)
    assert_routing(routing, logits, config, bias=bias)
    replayed = mh.route(logits, config, replay_ids=routing.ids, backend=backend)
    assert_same_bits(replayed.weights, routing.weights)
    permuted = mh.permute(logits, routing.ids, 20, alignment=4, backend=backend)
    for got, expected in zip(permuted, reference.permute(logits, routing.ids, 20, alignment=4), strict=True):
        np.testing.assert_array_equal(to_numpy(got).astype(np.float64), expected)


def by_framework(call):
    if call.fw.name != "torch" or not hasattr(pytest.importorskip("torch"), "_grouped_mm"):
        pytest.skip("needs torch._grouped_mm")
    if call.scale is not None or (call.rows.is_cuda and not call.fw.can_grouped_matmul(call.weights)):
        pytest.skip("torch._grouped_mm does not take these weights")
    return _gemm.by_framework(call)


@pytest.mark.parametrize("options", [{"layout": "out_in"}, {"layout": "in_out"}, {"quantization": "int8"}], ids=str)
@pytest.mark.parametrize(
    "form",
    [_gemm.by_slices, _gemm.by_tiles, functools.partial(_gemm.by_padding, height=40), by_framework],
    ids=["slices", "tiles", "padding", "framework"],
)
def test_each_gemm_form_on_hostile_offsets(target, form, options):
    """Called directly, because no one device is given every form."""
    w = target.weights(random_weights(4, 32, 8, "bfloat16", biases=True, **options))
    for offsets in ([0, 10, 20, 30, 40], [3, 3, 35, 35, 36], [-5, 2**40, 7, -(2**40), 9], [2, 30, 5, 33, 1]):
        rows = normal(40, 32, dtype="bfloat16")
        owned = np.maximum.accumulate(np.clip(offsets, 0, 40))
        rows[: owned[0]] = rows[owned[-1] :] = np.nan
        arguments = target.tensor(rows), w.gate_up, target.tensor(offsets, "int64")
        result = form(GroupedGemmCall(target.fw, *arguments, w.layout, w.gate_up_bias, w.gate_up_scale))
        expected = reference.grouped_gemm(*arguments, layout=w.layout, bias=w.gate_up_bias, scale=w.gate_up_scale)
        assert_close(result, expected)


@both_forms
@pytest.mark.parametrize("tokens", [1, 3, 2600])
def test_equal_logits_tie_wherever_they_lie(target, backend, tokens):
    """A CPU's sigmoid rounds the last few values of a tensor differently, for about one value in twenty."""
    config, bias = mh.RouterConfig(13, "sigmoid"), target.tensor(np.zeros(13, np.float32))
    for value in normal(60 if tokens < 100 else 10) * 3:
        logits = target.tensor(np.full((tokens, 13), value))
        assert (to_numpy(mh.route(logits, config, bias=bias, backend=backend).ids) == np.arange(13)).all()


@both_forms
def test_reduce_func_gives_a_trainers_bits(target, backend):
    logits, bias = target.tensor(normal(37, 24) * 3), target.tensor(normal(24) / 10)
    if target.framework == "numpy":
        scores, gather = 1 / (1 + np.exp(-logits)), functools.partial(np.take_along_axis, axis=1)
    elif target.framework == "torch":
        scores, gather = logits.sigmoid(), lambda values, ids: values.gather(1, ids.long())
    else:
        paddle = pytest.importorskip("paddle")
        scores, gather = paddle.nn.functional.sigmoid(logits), paddle.index_sample

    def divisor(weights):
        return weights.sum(-1).reshape([-1, 1]) + 1e-20

    options = {"renormalize": True, "scale": 2.827, "topk_reduce_func": divisor, "fused": False}
    routing = mh.route(logits, mh.RouterConfig(6, "sigmoid", 4, 2, **options), bias=bias, backend=backend)
    chosen = gather(scores, routing.ids)
    assert_same_bits(routing.weights, chosen / divisor(chosen) * 2.827)


def test_reduce_func_must_return_a_column(target):
    config = mh.RouterConfig(2, renormalize=True, topk_reduce_func=lambda weights: weights.sum(-1))
    with pytest.raises(ValueError, match=r"topk_reduce_func has shape \[2\]; expected \[2, 1\]"):
        mh.route(target.tensor(normal(2, 4)), config, backend="composite")


@both_forms
@pytest.mark.parametrize("quantization", [None, "fp8_block"])
def test_batch_invariance(target, backend, quantization):
    x, routing, weights = layer_on(target, 7, hidden=200, intermediate=67, quantization=quantization)
    run = functools.partial(mh.experts, weights=weights, batch_invariant=True, backend=backend)
    whole = run(x, routing)
    for part in (slice(0, 1), slice(2, 5), slice(6, 7)):
        assert_same_bits(run(x[part], [tensor[part] for tensor in routing]), whole[part])


@contextlib.contextmanager
def reduced_precision(target):
    if target.framework == "paddle":
        with pytest.importorskip("paddle").amp.auto_cast(level="O2", dtype="bfloat16"):
            yield
        return
    torch = pytest.importorskip("torch")
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(target.device.kind, torch.bfloat16):
            yield
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision(before)


@both_forms
def test_autocast_and_tf32_do_not_reach_fp32(target, backend):
    if target.framework != "torch" and target.platform == "cpu":
        pytest.skip(f"{target.framework} has no such settings on a CPU")
    layer = layer_on(target, 64, hidden=128, intermediate=64)
    with reduced_precision(target):
        y = mh.experts(*layer, backend=backend)
    assert target.fw.dtype(y) == "float32"
    assert_close(y, reference.experts(*layer))


@both_forms
@pytest.mark.parametrize("quantization", [None, "fp8_block", "int8"])
def test_numpy_does_not_warn_about_padding_rows(backend, quantization):
    x, routing, weights = layer_on(Target("numpy"), 6, "float16", quantization=quantization)
    x[:4] = np.float16([[np.nan], [np.inf], [-np.inf], [65504]])
    with np.errstate(all="raise"):
        assert np.isfinite(mh.experts(x, routing, weights, backend=backend)[4:]).all()
        for scoring in ("softmax", "sigmoid"):
            config = mh.RouterConfig(2, scoring, 4, 2, renormalize=True, eps=0.0)
            assert np.isfinite(mh.route(x, config, backend=backend).weights).all()


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@both_forms
@pytest.mark.parametrize("quantization", [None, "fp8_block", "int8"])
def test_weights_are_never_upcast_whole(monkeypatch, backend, quantization):
    monkeypatch.setattr(chunking, "CPU_VALUES", 1 << 15)
    layer = layer_on(Target("numpy"), 20, "bfloat16", 64, 128, 128, quantization=quantization)
    mh.experts(*layer, backend=backend)  # imports and caches are not scratch
    assert peak_bytes(lambda: mh.experts(*layer, backend=backend)) < layer[2].gate_up.size * 4 / 5


@both_forms
def test_scratch_does_not_grow_with_the_batch(monkeypatch, backend):
    monkeypatch.setattr(chunking, "CPU_VALUES", 1 << 14)
    layer = layer_on(Target("numpy"), 8000, hidden=16, intermediate=64)
    mh.experts(*layer, backend=backend)
    gate_up_results = 8000 * 3 * 128 * 4
    assert peak_bytes(lambda: mh.experts(*layer, backend=backend)) < gate_up_results / 4


@pytest.mark.parametrize("quantization", [None, "fp8_block"])
def test_static_form_runs_the_same_ops_for_any_routing(quantization):
    """Which is what a graph's replay, or a device that compiles per shape, relies on."""
    pytest.importorskip("torch")
    from torch.utils._python_dispatch import TorchDispatchMode

    class Trace(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            traces[-1].append((func.overloadpacket.__name__, getattr(result, "shape", None)))
            return result

    target, traces = Target("torch"), []
    x, _, weights = layer_on(target, 20, experts=8, quantization=quantization)
    config = mh.RouterConfig(3, "sigmoid", 4, 2, renormalize=True)
    for logits in (target.tensor(normal(20, 8)), target.tensor(np.zeros((20, 8), np.float32))):
        traces.append([])
        with Trace():
            routing = mh.route(logits, config, backend="composite:static")
            mh.permute(x, routing.ids, 8, alignment=4, backend="composite:static")
            mh.experts(x, routing, weights, weight_at="activation", backend="composite:static")
    assert traces[0] == traces[1]
    names = {name for name, _ in traces[0]}
    assert {"index_select", "bmm"} <= names
    missing = ("sort", "topk", "scatter", "index_put", "index_add", "bincount", "nonzero", "local_scalar")
    assert not [name for name, word in itertools.product(names, missing) if word in name]


@pytest.mark.parametrize("backend", [None, "composite:static", "composite:primitives"])
@pytest.mark.parametrize(("bias", "expected"), [(None, 12288), (256, 12320)])
def test_fp16_output_that_fits_only_once_it_is_weighted(target, backend, bias, expected):
    if backend != "composite:static" and target.platform != "cpu":
        pytest.skip("native kernels may round an expert's output first")

    def half(shape, value):
        return target.tensor(np.full(shape, value, np.float16))

    weights = mh.ExpertWeights(half((1, 16, 8), 1), half((1, 8, 8), 12), down_bias=bias and half((1, 8), bias))
    routing = target.tensor([[0.125]], "float32"), target.tensor([[0]], "int32")
    assert_same_bits(mh.experts(half((1, 8), 4), routing, weights, backend=backend), half((1, 8), expected))
