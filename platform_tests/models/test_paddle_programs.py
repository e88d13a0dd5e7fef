"""The ops and layers as ops of a static Paddle program."""

import collections
import dataclasses
import gc
import weakref

import numpy as np
import pytest
from made_layers import EXPERTS, HIDDEN, ROUTER, make_layer, tokens

import moe_hal as mh
from moe_hal.plugin import RouteCall, run_call
from moe_hal.testing import Target, assert_same_bits, random_weights

paddle = pytest.importorskip("paddle", "3.3", reason="earlier versions have no ops written in Python")
PADDLE = Target("paddle")
ANY_ROWS = [paddle.static.InputSpec([None, HIDDEN], "float32", stop_gradient=True)]


def states(*shape, seed=1):
    return tokens(PADDLE, *shape, dtype="float32", seed=seed)


def whole(function, spec=ANY_ROWS):
    return paddle.jit.to_static(function, full_graph=True, input_spec=spec)


def bytecode_translated(function):
    """As FastDeploy translates a model. Returns the function, and one that names the code of each graph."""
    from paddle.jit import sot

    cache = sot.opcode_translator.executor.executor_cache.OpcodeExecutorCache()

    def graphs():
        # After a break the translator goes on in the function that caused it, or in a new one for the rest.
        return [code.co_name for code, (translations, _) in cache.cache.items() for _ in translations]

    cache.clear()
    return sot.symbolic_translate(function, training=False, backend=paddle.jit.dy2static.utils.Backend.PHI), graphs


@pytest.fixture(autouse=True)
def small_graphs_too():
    from paddle.jit.sot.utils import min_graph_size_guard

    with min_graph_size_guard(0):
        yield


def fused(layer):
    def run(x):
        return mh.experts(x, mh.route(x[:, :EXPERTS], ROUTER, bias=layer.selection_bias), layer.weights) * 2

    return run


def primitives(layer):
    def run(x):
        routing = mh.route(x[:, :EXPERTS], ROUTER)
        rows, offsets, row_of = mh.permute(x, routing.ids, EXPERTS, 4)
        rows = mh.swiglu(mh.grouped_gemm(rows, layer.weights.gate_up, offsets))
        return mh.unpermute(mh.grouped_gemm(rows, layer.weights.down, offsets), row_of, routing.weights)

    return run


def made_inside(layer):
    gate_up, down = layer.weights.gate_up, layer.weights.down

    def run(x):
        routing = mh.route(x[:, :EXPERTS], mh.RouterConfig(3, scale=2))
        y = mh.experts(x, routing, mh.ExpertWeights(gate_up, down, activation=mh.Activation("clamped_silu", 1.3, 0.5)))
        return mh.experts(y, routing, mh.ExpertWeights(gate_up, down, activation="gelu_tanh"))

    return run


def reduced(layer):
    config = dataclasses.replace(ROUTER, topk_reduce_func=lambda w: w.sum(-1, keepdim=True) + 1)

    def run(x):
        return mh.experts(x, mh.route(x[:, :EXPERTS], config), layer.weights)

    return run


def masked(layer):
    counts = PADDLE.tensor(np.full(EXPERTS, 1000), "int32")

    def run(x):
        return mh.masked_experts(paddle.stack([x] * EXPERTS), counts, layer.weights)

    return run


def layer_op(layer):
    def run(x):
        y = mh.layer(x, layer.router_weight, ROUTER, layer.weights, shared=layer.shared, logit_bias=layer.logit_bias)
        return y + mh.router_logits(x, layer.shared_gate)

    return run


def plain_layer(layer):
    def run(x):
        return layer(x * 0.5) + layer.route(x).weights.sum(-1, keepdim=True)

    return run


def module(layer):
    block = dataclasses.replace(layer, batch_invariant=True).as_module()

    def run(x):
        return block(x.unsqueeze(0)) + 1

    return run


BUILDS = [primitives, made_inside, reduced, masked, layer_op, plain_layer, module]


@pytest.mark.parametrize("build", BUILDS, ids=lambda f: f.__name__)
def test_one_program_serves_every_token_count_and_follows_the_weights(build):
    layer = make_layer(PADDLE, "float32")
    function = build(layer)
    static = whole(function)
    for count in (5, 1, 70):
        assert_same_bits(static(states(count)), function(states(count)))
        PADDLE.fw.copy_into(layer.weights.down, layer.weights.down * 2)
    assert static.get_traced_count() == 1


@pytest.mark.parametrize("build", BUILDS, ids=lambda f: f.__name__)
def test_the_bytecode_translator_makes_one_graph_with_no_break(build):
    layer = make_layer(PADDLE, "float32")
    function = build(layer)
    static, graphs = bytecode_translated(function)
    for count in (5, 9, 70):
        x = states(count)
        paddle.jit.marker.dynamic_dims(x, 0)
        assert_same_bits(static(x), function(x))
        PADDLE.fw.copy_into(layer.weights.down, layer.weights.down * 2)
    assert graphs() == ["run"]


def test_a_translated_function_tells_layers_and_options_apart():
    def run(layer, config, x):
        return layer(x), mh.route(x, config).weights

    static, x = bytecode_translated(run)[0], states(5)
    layers = [make_layer(PADDLE, "float32", seed) for seed in range(2)]
    for layer in (*layers, *[layer.as_module() for layer in layers]):
        for config in (mh.RouterConfig(2, scale=-1.0), mh.RouterConfig(2, scale=-2.0)):  # hash(-1) == hash(-2)
            for result, expected in zip(static(layer, config, x), run(layer, config, x), strict=True):
                assert_same_bits(result, expected)
    layers[0].weights = layers[1].weights
    assert_same_bits(static(layers[0], config, x)[0], layers[0](x))


def with_a_break(x, gate_up, down):
    config, weights = mh.RouterConfig(2), mh.ExpertWeights(gate_up, down, activation="gelu")
    routing = mh.route(x[:, :EXPERTS], config)
    paddle.jit.sot.psdb.breakgraph()
    return mh.experts(x, (routing.weights, routing.ids), weights), mh.route(x, config), weights


def test_results_and_holders_outlive_a_break_in_the_graph():
    held = make_layer(PADDLE, "float32").weights
    args = states(5), held.gate_up, held.down

    def in_a_closure(x):  # which the translator leaves whole if it breaks, and follows only into its calls
        paddle.jit.sot.psdb.breakgraph()
        return mh.ExpertWeights(held.gate_up, held.down, activation="gelu")

    static, graphs = bytecode_translated(with_a_break)
    (y, routing, weights), expected = static(*args), with_a_break(*args)
    assert len(graphs()) > 1
    assert_same_bits(y, expected[0])
    assert_same_bits(routing.ids, expected[1].ids)
    assert weights.activation == bytecode_translated(in_a_closure)[0](args[0]).activation == mh.Activation("gelu")


@pytest.mark.parametrize("name", ["fp8_block", "nvfp4"])
def test_quantised_weights_fp8_rows_and_a_map_reach_the_op(name):
    weights = PADDLE.weights(random_weights(EXPERTS, HIDDEN, 128, quantization=name))
    expert_map = PADDLE.tensor(np.arange(EXPERTS)[::-1] - 2, "int32")

    def run(x, rows):
        pair = rows, paddle.abs(x[:, :1])
        return mh.experts(pair, mh.route(x[:, :EXPERTS], ROUTER), weights, expert_map=expert_map)

    x, rows = states(5), tokens(PADDLE, 5, dtype="float8_e4m3fn")
    for static in (whole(run, None), bytecode_translated(run)[0]):
        assert_same_bits(static(x, rows), run(x, rows))


def test_a_module_converts_by_itself_and_takes_no_tokens_too():
    layer = make_layer(PADDLE, "float32", quantization="fp8_block")
    static = whole(layer.as_module())
    for count in (5, 0):
        assert_same_bits(static(states(count)), layer(states(count)))


def test_a_ready_made_call_is_recorded():
    def run(x):
        return run_call(RouteCall(PADDLE.fw, x, ROUTER, choice=-x)).ids

    assert_same_bits(whole(run)(states(5)), run(states(5)))


@pytest.mark.full
def test_a_call_that_writes_is_refused_or_runs_between_the_graphs():
    layer, x = make_layer(PADDLE, "float32"), states(5)
    out, record = states(5, seed=2), PADDLE.tensor(np.zeros((5, 2)), "int32")

    def into(x):
        mh.experts(x, mh.route(x[:, :EXPERTS], ROUTER), layer.weights, out=out)
        return x + 1

    def recording(x):
        return layer(x, record=record)

    for name, function in (("out", into), ("record", recording)):
        with pytest.raises(mh.UnsupportedError, match=f"a call with {name} cannot"):
            whole(function)(x)
        bytecode_translated(function)[0](x)
    assert_same_bits(out, mh.experts(x, mh.route(x[:, :EXPERTS], ROUTER), layer.weights))
    assert_same_bits(record, layer.route(x).ids)
    record = (seen := collections.UserList()).append  # a bound method, which the translator cannot guard
    bytecode_translated(recording)[0](x)
    assert_same_bits(seen[0], layer.route(x).ids)


@pytest.mark.parametrize("build", [fused, plain_layer], ids=lambda f: f.__name__)
def test_bad_input_and_gradients_raise_as_in_an_eager_call(build):
    function, tracked = build(make_layer(PADDLE, "float32")), states(5)
    tracked.stop_gradient = False
    for static in (whole(function, None), bytecode_translated(function)[0]):
        with pytest.raises(ValueError, match=r"x has shape \[5, 64\]; expected"):
            static(states(5)[:, :64].contiguous())
        with pytest.raises(RuntimeError, match="needs a gradient"):
            static(tracked)
        with paddle.no_grad():
            assert_same_bits(static(tracked), function(tracked))


def test_an_op_does_not_keep_its_layer_alive():
    layer = make_layer(PADDLE, "float32")
    is_alive, held = weakref.ref(layer), [layer]
    program = paddle.static.Program()
    with paddle.base.framework._dygraph_guard(None), paddle.static.program_guard(program):
        held.pop()(paddle.static.data("x", [None, HIDDEN], "float32"))
    del layer
    gc.collect()
    assert is_alive() is None


def test_a_paddle_without_python_ops_refuses_a_whole_program(monkeypatch):
    monkeypatch.delattr(paddle.static, "register_op")
    with pytest.raises(mh.UnsupportedError, match="use full_graph=False"):
        whole(fused(make_layer(PADDLE, "float32")))(states(5))


def test_the_value_types_stay_frozen():
    for value, field in ((ROUTER, "top_k"), (mh.Activation(), "kind"), (mh.Activation(), "other")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, field, 1)
