"""The ops under torch.compile, torch.export, torch.jit.trace and paddle.jit.to_static."""

import dataclasses
import shutil
import subprocess
import sys

import numpy as np
import pytest
from made_layers import EXPERTS, ROUTER, make_layer, tokens

import moe_hal as mh
from moe_hal.testing import Target, assert_close, assert_same_bits, random_weights, to_numpy

PADDLE = Target("paddle")


@pytest.fixture
def torch(target):
    if target.framework != "torch":
        pytest.skip("PyTorch only")
    import torch._dynamo.testing

    torch._dynamo.reset()
    return torch


@pytest.fixture
def paddle():
    return pytest.importorskip("paddle", "3.0", reason="Paddle 2's translator fails on closures and keyword arguments")


def fused(layer, config=ROUTER):
    def run(x):
        routing = mh.route(x[:, :EXPERTS], config, bias=layer.selection_bias)
        return mh.experts(x, routing, layer.weights) * 2

    return run


def primitives(layer):
    def run(x):
        routing = mh.route(x[:, :EXPERTS], ROUTER, bias=layer.selection_bias)
        rows, offsets, row_of = mh.permute(x, routing.ids, EXPERTS, 4)
        rows = mh.swiglu(mh.grouped_gemm(rows, layer.weights.gate_up, offsets))
        return mh.unpermute(mh.grouped_gemm(rows, layer.weights.down, offsets), row_of, routing.weights)

    return run


def reduced(layer):
    return fused(layer, dataclasses.replace(ROUTER, topk_reduce_func=lambda w: w.sum(-1, keepdim=True) + 1))


@pytest.mark.parametrize("build", [fused, primitives, reduced, mh.MoELayer.as_module], ids=lambda f: f.__name__)
def test_one_full_graph_serves_every_token_count(target, torch, build):
    function = build(make_layer(target))
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    compiled(tokens(target, 21))
    graphs = counter.frame_count
    for count in (21, 37, 70):
        x = tokens(target, count, seed=count)
        assert_same_bits(compiled(x), function(x))
    assert counter.frame_count == graphs


def test_inductor_sees_weight_updates_and_fills_out(target, torch):
    if not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler")
    layer, x, out = make_layer(target), tokens(target, 21), tokens(target, 21, seed=2)

    def run(x, out):
        routing = mh.route(x[:, :EXPERTS], ROUTER, bias=layer.selection_bias)
        return mh.experts(x, routing, layer.weights, out=out), routing.ids

    compiled = torch.compile(run, fullgraph=True)
    assert_same_bits(compiled(x, None)[0], run(x, None)[0])
    layer.weights.down.mul_(2)
    assert_same_bits(compiled(x, None)[0], run(x, None)[0])
    torch.compile(run, fullgraph=True, backend="aot_eager")(x, out)
    assert_same_bits(out, run(x, None)[0])


def test_every_weight_option_reaches_the_kernel(target, torch):
    if target.platform != "cpu":
        pytest.skip("the same on every device")
    options = {"layout": "in_out", "interleaved": True, "activation": mh.Activation("clamped_silu", 1.3, 0.5)}
    weights = random_weights(EXPERTS, 128, 128, quantization="fp8_block", biases=True, **options)
    weights = target.weights(dataclasses.replace(weights, power_of_two_scales=True))
    config = mh.RouterConfig(2, "softmax", 4, 2, "max", True, 0.9, "clamp", 3.0, fused=False)

    def run(x):
        return mh.experts(x, mh.route(x[:, :EXPERTS], config), weights, weight_at="input")

    x = tokens(target, 21)
    assert_same_bits(torch.compile(run, fullgraph=True, backend="eager")(x), run(x))


@pytest.mark.parametrize("name", ["int4", "nvfp4", "int8_grouped"])
def test_a_format_s_parts_reach_the_compiled_ops(target, torch, name):
    weights = random_weights(EXPERTS, 128, 128, quantization=name, zero_point=name == "int4", activation="relu2")
    config = mh.RouterConfig(2, "sqrtsoftplus")
    module = make_layer(target, weights=target.weights(weights), config=config).as_module()
    parts, format = module.weights.linears[0].tensors(), module.weights.format
    data, offsets = parts.pop("data"), target.tensor(np.arange(EXPERTS + 1) * 2, "int32")

    def run(x):
        return module(x), mh.swiglu(mh.grouped_gemm(x, data, offsets, format=format, **parts), activation="relu2")

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (tokens(target, 21), tokens(target, 37)):
        for result, expected in zip(compiled(x), run(x), strict=True):
            assert_same_bits(result, expected)


def test_fake_kernels_describe_the_real_results(target, torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    layer, x = make_layer(target), tokens(target, 21)
    graph = make_fx(lambda x: (primitives(layer)(x), fused(layer)(x), layer.route(x), layer(x, record=len)))(x)
    checked = set()

    class Checker(torch.fx.Interpreter):
        def call_function(self, op, args, kwargs):
            if getattr(op, "namespace", "") == "moe_hal":
                torch.library.opcheck(op, args, kwargs, test_utils=("test_schema", "test_faketensor"))
                checked.add(op)
            return op(*args, **kwargs)

    Checker(graph).run(x)
    assert len(checked) == 8


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Converting a tensor", "ignore::FutureWarning")
def test_other_tracers_bake_nothing_in(target, torch):
    module, x, other = make_layer(target).as_module(), tokens(target, 21), tokens(target, 37, seed=2)
    exported = torch.export.export(module, (x,), dynamic_shapes=({0: torch.export.Dim("T")},))
    assert_same_bits(exported.module()(other), module(other))
    for function in (fused(make_layer(target)), module):
        assert_same_bits(torch.jit.trace(function, x, check_trace=False)(other), function(other))


@pytest.mark.parametrize("divisor", [None, lambda w: w.sum(-1, keepdim=True) + 1], ids=["sum", "topk_reduce_func"])
def test_the_layer_op_fills_out_and_a_record(target, torch, divisor):
    layer, x = make_layer(target), tokens(target, 21)
    config = dataclasses.replace(ROUTER, topk_reduce_func=divisor)

    def run(x, out, record):
        mh.layer(x, layer.router_weight, config, layer.weights, shared=layer.shared, record=record, out=out)

    compiled, eager = ([torch.zeros_like(x), x.new_zeros((21, 2), dtype=torch.int16)] for _ in range(2))
    torch.compile(run, fullgraph=True, backend="aot_eager")(x, *compiled)
    run(x, *eager)
    for result, expected in zip(compiled, eager, strict=True):
        assert expected.any()
        assert_same_bits(result, expected)


def test_bad_input_and_gradients_are_refused_when_compiled(target, torch):
    compiled = torch.compile(fused(make_layer(target)), backend="aot_eager")
    with pytest.raises(ValueError, match=r"x has shape \[5, 64\]; expected \[T, 128\]"):
        compiled(tokens(target, 5)[:, :64])
    with pytest.raises(RuntimeError, match="needs a gradient"):
        compiled(tokens(target, 5).requires_grad_())


@pytest.mark.parametrize("fullgraph", [False, pytest.param(True, marks=pytest.mark.full)])
def test_an_error_does_not_spoil_later_compiles_of_the_function(target, torch, fullgraph):
    layer, x = make_layer(target), tokens(target, 5)
    module, ids = layer.as_module(), target.tensor(np.zeros((5, 2)), "int32")

    def whole(x, ids):
        return module(x, replay_ids=ids) * 2

    def into(x, out):
        mh.experts(x, mh.route(x[:, :EXPERTS], ROUTER), layer.weights, out=out)
        return out * 2

    for function, good, bad, error, message in [
        (fused(layer), [x], [x.clone().requires_grad_()], RuntimeError, "needs a gradient"),
        (whole, [x, ids], [x.clone().requires_grad_(), ids], RuntimeError, "needs a gradient"),
        (whole, [x, ids], [x, ids[:4]], ValueError, r"replay_ids has shape \[4, 2\]"),
        (into, [x, x.clone()], [x, x.float()], ValueError, "out does not fit x"),
    ]:
        torch._dynamo.reset()
        with pytest.raises(error, match=message):
            torch.compile(function, backend="aot_eager", fullgraph=fullgraph)(*bad)
        counter = torch._dynamo.testing.CompileCounterWithBackend("eager")
        assert_same_bits(torch.compile(function, backend=counter, fullgraph=True)(*good), function(*good))
        assert counter.frame_count == 1


def test_a_graph_is_not_exported_with_an_error_in_it(target, torch):
    with pytest.raises(RuntimeError, match="needs a gradient"):
        torch.export.export(make_layer(target).as_module(), (tokens(target, 5).requires_grad_(),))


@pytest.mark.parametrize("kind", ["whole", "trainer's", "latent"])
def test_a_batch_invariant_layer_compiles_once(target, torch, kind):
    config = dataclasses.replace(ROUTER, fused=False, topk_reduce_func=lambda w: w.sum(-1, keepdim=True))
    square = target.tensor(np.random.default_rng(0).normal(0, 0.1, (128, 128)), "bfloat16")
    changes = {"trainer's": {"config": config}, "latent": {"to_latent": square, "from_latent": square}}.get(kind, {})
    module = make_layer(target, batch_invariant=True, **changes).as_module()
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled, x = torch.compile(module, fullgraph=True, dynamic=True, backend=counter), tokens(target, 70)
    whole = module(x)
    compiled(x[:9].clone())
    graphs = counter.frame_count  # PyTorch starts that first compile again, to make constants of the floats
    for count in (21, 5, 70):
        assert_same_bits(compiled(x[:count].clone()), whole[:count])
    assert counter.frame_count == graphs


def test_the_very_first_call_can_be_a_compiled_one():
    pytest.importorskip("torch")
    program = """
import torch, moe_hal as mh

def run(x, logits, gate_up, down):
    weights = mh.ExpertWeights(gate_up, down)
    config = mh.RouterConfig(2, renormalize=True, topk_reduce_func=lambda w: w.sum(-1, keepdim=True))
    return mh.experts(x, mh.route(logits, config), weights)

args = torch.randn(5, 16), torch.randn(5, 4), torch.randn(4, 16, 16), torch.randn(4, 16, 8)
assert torch.equal(torch.compile(run, fullgraph=True, backend="eager")(*args), run(*args))
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=mh.__path__[0] + "/..")


@pytest.mark.parametrize("build", [fused, primitives, mh.MoELayer.as_module], ids=lambda f: f.__name__)
def test_paddle_to_static_follows_new_inputs_and_weights(paddle, build):
    layer = make_layer(PADDLE, "float32")
    function = build(layer)
    static = paddle.jit.to_static(lambda x: function(x * 0.5) + 1, full_graph=False)
    for seed, count in enumerate((5, 5, 9)):
        x = tokens(PADDLE, count, dtype="float32", seed=seed)
        assert_close(static(x), function(x * 0.5) + 1)
        PADDLE.fw.copy_into(layer.weights.down, layer.weights.down * 2)


def test_paddle_to_static_keeps_writes_to_a_record(paddle):
    layer, record = make_layer(PADDLE, "float32"), PADDLE.tensor(np.zeros((5, 2)), "int32")
    static = paddle.jit.to_static(lambda x: layer(x * 0.5, record=record), full_graph=False)
    for seed in range(2):
        x = tokens(PADDLE, 5, dtype="float32", seed=seed)
        static(x)
        assert_same_bits(to_numpy(record), layer.route(x * 0.5).ids)
