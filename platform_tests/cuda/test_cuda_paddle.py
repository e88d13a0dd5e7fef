"""The CUDA backend on Paddle's GPU tensors, streams and graphs.

PyPI's paddlepaddle-gpu has no code for Hopper, so nothing here may need a kernel of Paddle's own: every value is made
and compared on the host. Run it with --tb=short on such a card, because printing a bf16 tensor casts it.
"""

import contextlib
import functools
import gc

import numpy as np
import pytest

import moe_hal as mh
from moe_hal._layer.layer import moved_to
from moe_hal.testing import (
    assert_close,
    assert_routing,
    assert_same_bits,
    random_routing,
    random_weights,
    reference,
    targets,
    to_numpy,
    tolerance,
)

pytestmark = pytest.mark.cuda
CONFIG = mh.RouterConfig(3, "sigmoid", 4, 2, renormalize=True, scale=2.5)
EXPERTS, HIDDEN, INTER, TOKENS = 16, 640, 384, 40

# The dtype of the hidden states, and the options of `random_weights`.
FORMATS = {
    "bf16": ("bfloat16", {}),
    "bf16-in_out": ("bfloat16", {"layout": "in_out"}),
    "fp16": ("float16", {}),
    "fp32": ("float32", {}),
    "int8": ("bfloat16", {"quantization": "int8"}),
    "int8-g32": ("bfloat16", {"quantization": "int8", "group_size": 32}),
    "int4-g32": ("bfloat16", {"quantization": "int4", "group_size": 32}),
    "int4-g128-zeros": ("bfloat16", {"quantization": "int4", "zero_point": True}),
    "mxfp4": ("bfloat16", {"quantization": "mxfp4"}),
    "nvfp4": ("bfloat16", {"quantization": "nvfp4"}),
    "fp8_block": ("bfloat16", {"quantization": "fp8_block"}),
    "fp8_channel": ("bfloat16", {"quantization": "fp8_channel"}),
    "fp8_tensor": ("bfloat16", {"quantization": "fp8_tensor"}),
}


@pytest.fixture
def gpu():
    found = targets("cuda", "paddle")
    if not found:
        pytest.skip("needs Paddle on an NVIDIA GPU")
    if found[0].fw.is_capturing(found[0].device):
        pytest.skip("an earlier test's capture failed, and Paddle cannot end it")
    return found[0]


def draw(dtype, *shape, scale=1.0, seed=0):
    return (scale * np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)).astype(dtype)


def put(gpu, value):
    if isinstance(value, tuple):
        return tuple(put(gpu, part) for part in value)
    return moved_to(gpu.fw, gpu.device, value)


def put_all(gpu, arguments):
    return {name: put(gpu, value) for name, value in arguments.items()}


def assert_native(op, *args, **kwargs):
    explanation = mh.explain(op, *args, **kwargs)
    assert explanation.backend == "cuda", str(explanation)


@functools.cache
def host_parts(format):
    """The arguments of `layer` after `x`."""
    dtype, options = FORMATS[format]
    return {
        "router_weight": draw(dtype, EXPERTS, HIDDEN, scale=HIDDEN**-0.5),
        "config": CONFIG,
        "weights": random_weights(EXPERTS, HIDDEN, INTER, dtype, biases=True, **options),
        "selection_bias": draw("float32", EXPERTS, scale=0.1),
        "logit_bias": draw("float32", EXPERTS, scale=0.1, seed=1),
        "shared": random_weights(1, HIDDEN, INTER, dtype, biases=True, seed=1, **options),
        "shared_gate": draw(dtype, 1, HIDDEN, scale=HIDDEN**-0.5),
    }


def layer_for(gpu, format, tokens, **arguments):
    """A layer that the CUDA backend serves whole, at this token count and with these arguments."""
    if format.startswith("fp8") and not gpu.fw.has_dtype("float8_e4m3fn"):
        pytest.skip(f"Paddle {gpu.fw.version} has no FP8 tensors")
    parts = put_all(gpu, host_parts(format))
    assert_native(mh.layer, put(gpu, draw(FORMATS[format][0], tokens, HIDDEN)), **parts, **arguments)
    return mh.MoELayer(**parts)


def assert_layer(format, x, y, ids):
    """For arrays on the host. In fp32 a token may take the other side of a near tie, so its ids are replayed."""
    parts = host_parts(format)
    logits = reference.router_logits(x, parts["router_weight"], bias=parts["logit_bias"])
    differing = int((ids != reference.route(logits, CONFIG, bias=parts["selection_bias"]).ids).any(axis=1).sum())
    assert differing <= len(x) // 100
    assert (y.dtype, ids.dtype) == (x.dtype, np.int32)
    limit = tolerance(x.dtype.name, parts["weights"].linears[0].format.name)
    assert_close(y, reference.layer(x, **parts, replay_ids=ids), limit)


# Each of these three takes a function from a tensor to several, and gives its results for each batch, on the host.


def eagerly(gpu, function, batches):
    return [list(map(to_numpy, function(put(gpu, batch)))) for batch in batches]


def on_a_side_stream(gpu, function, batches):
    import paddle

    inputs, stream = [put(gpu, batch) for batch in batches], paddle.device.Stream()
    usual = gpu.fw.stream(gpu.device)
    gpu.fw.synchronize(gpu.device)
    with paddle.device.stream_guard(stream):
        used = gpu.fw.stream(gpu.device)
        results = [function(x) for x in inputs]
        stream.synchronize()
    assert used == stream.stream_base.cuda_stream != usual
    return [list(map(to_numpy, result)) for result in results]


@contextlib.contextmanager
def capturing(graph):
    # Paddle aborts if an earlier graph's memory is freed during a capture, as a collection could do.
    gc.disable()
    try:
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()
    finally:
        gc.enable()


def in_a_graph(gpu, function, batches):
    from paddle.device.cuda.graphs import CUDAGraph

    x, graph, replayed = put(gpu, np.zeros_like(batches[0])), CUDAGraph(), []
    gpu.fw.synchronize(gpu.device)
    with capturing(graph):
        results = function(x)
    for batch in batches:
        x.copy_(put(gpu, batch), True)
        gpu.fw.synchronize(gpu.device)
        graph.replay()
        gpu.fw.synchronize(gpu.device)
        replayed.append(list(map(to_numpy, results)))
    del results  # before the graph that owns their memory
    return replayed


in_each_way = pytest.mark.parametrize("way", [eagerly, on_a_side_stream, in_a_graph], ids=lambda way: way.__name__)


def run_on_gpu(gpu, op, *args, **kwargs):
    args, kwargs = put(gpu, args), put_all(gpu, kwargs)
    assert_native(op, *args, **kwargs)
    return op(*args, **kwargs)


def test_router_logits(gpu):
    x, weight = draw("bfloat16", TOKENS, HIDDEN), draw("bfloat16", EXPERTS, HIDDEN, scale=HIDDEN**-0.5)
    bias = draw("float32", EXPERTS)
    logits = run_on_gpu(gpu, mh.router_logits, x, weight, bias=bias)
    assert_close(logits, reference.router_logits(x, weight, bias=bias), tolerance("float32"))


def test_route(gpu):
    logits, bias = draw("float32", TOKENS, EXPERTS), draw("float32", EXPERTS, scale=0.1)
    assert_routing(run_on_gpu(gpu, mh.route, logits, CONFIG, bias=bias), logits, CONFIG, bias=bias)


def test_permute(gpu):
    arguments = draw("bfloat16", TOKENS, HIDDEN), random_routing(TOKENS, EXPERTS, 3).ids, EXPERTS, 4
    rows, offsets, row_of = map(to_numpy, run_on_gpu(gpu, mh.permute, *arguments))
    expected = reference.permute(*arguments)
    assert_same_bits(offsets, expected.offsets)
    assert_same_bits(row_of, expected.row_of)
    assert_close(rows, expected.rows, 0)


def test_grouped_gemm(gpu):
    weights, offsets = host_parts("bf16")["weights"], np.arange(EXPERTS + 1, dtype=np.int32) * 7
    arguments = draw("bfloat16", 3 * TOKENS, HIDDEN), weights.gate_up, offsets
    y = run_on_gpu(gpu, mh.grouped_gemm, *arguments, bias=weights.gate_up_bias)
    assert_close(y, reference.grouped_gemm(*arguments, bias=weights.gate_up_bias))


def test_swiglu(gpu):
    arguments = draw("bfloat16", TOKENS, 2 * INTER), draw("float32", TOKENS)
    assert_close(run_on_gpu(gpu, mh.swiglu, *arguments), reference.swiglu(*arguments))


def test_unpermute(gpu):
    row_of = np.random.default_rng(0).permutation(3 * TOKENS).astype(np.int32).reshape(TOKENS, 3)
    arguments = draw("bfloat16", 3 * TOKENS, HIDDEN), row_of, draw("float32", TOKENS, 3)
    assert_close(run_on_gpu(gpu, mh.unpermute, *arguments), reference.unpermute(*arguments))


def test_experts(gpu):
    arguments = draw("bfloat16", TOKENS, HIDDEN), random_routing(TOKENS, EXPERTS, 3), host_parts("bf16")["weights"]
    assert_close(run_on_gpu(gpu, mh.experts, *arguments), reference.experts(*arguments))


def test_masked_experts(gpu):
    counts = np.arange(EXPERTS, dtype=np.int32)
    arguments = draw("bfloat16", EXPERTS, EXPERTS, HIDDEN), counts, host_parts("bf16")["weights"]
    y, live = to_numpy(run_on_gpu(gpu, mh.masked_experts, *arguments)), counts < counts[:, None]
    assert_close(y[live], reference.masked_experts(*arguments)[live])


@pytest.mark.parametrize("as_module", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (5, 8)], ids=str)
def test_sequences_have_the_bits_of_their_rows(gpu, shape, as_module):
    x = draw("bfloat16", *shape, HIDDEN)
    rows = x.reshape(-1, HIDDEN)
    layer, ids = layer_for(gpu, "bf16", len(rows)), []
    y = to_numpy(layer(put(gpu, rows), record=ids.append))
    assert_layer("bf16", rows, y, to_numpy(ids[0]))
    assert_same_bits((layer.as_module() if as_module else layer)(put(gpu, x)), y.reshape(x.shape))


@pytest.mark.parametrize(("shape", "dtype"), [((TOKENS,), "int32"), ((5, 8), "int64"), ((3, 1), "int32")], ids=str)
@in_each_way
def test_replayed_ids(gpu, way, shape, dtype):
    x = draw("bfloat16", *shape, HIDDEN)
    rows = x.reshape(-1, HIDDEN)
    ids = random_routing(len(rows), EXPERTS, CONFIG.top_k).ids.astype(dtype)
    layer, replayed = layer_for(gpu, "bf16", len(rows), replay_ids=put(gpu, ids)), put(gpu, ids.reshape(*shape, -1))
    ((y,),) = way(gpu, lambda x: [layer(x, replay_ids=replayed)], [x])
    assert_close(y, reference.layer(rows, **host_parts("bf16"), replay_ids=ids).reshape(x.shape))


@in_each_way
def test_ids_recorded_in_a_tensor(gpu, way):
    x, record = draw("bfloat16", TOKENS, HIDDEN), put(gpu, np.full((TOKENS, CONFIG.top_k), -1, np.int32))
    layer, address = layer_for(gpu, "bf16", TOKENS, record=record), gpu.fw.pointer(record)
    ((y,),) = way(gpu, lambda x: [layer(x, record=record)], [x])
    assert_layer("bf16", x, y, to_numpy(record))
    moved = gpu.fw.pointer(record) - address
    assert not moved


@in_each_way
@pytest.mark.parametrize("tokens", [1, 3, 40, 600])
@pytest.mark.parametrize("format", FORMATS)
def test_a_layer(gpu, format, tokens, way):
    layer = layer_for(gpu, format, tokens, record=len)

    def with_ids(x):
        ids = []
        return layer(x, record=ids.append), *ids

    # Small batches are compared together, since a tolerance is an average that one token can exceed by chance.
    batches = [draw(FORMATS[format][0], tokens, HIDDEN, seed=seed) for seed in range(-(-8 // tokens))]
    y, ids = map(np.concatenate, zip(*way(gpu, with_ids, batches), strict=True))
    assert_layer(format, np.concatenate(batches), y, ids)
