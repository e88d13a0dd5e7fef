"""`router_logits` and `layer` on a GPU, in every tile and with the shared expert in every form."""

import dataclasses

import numpy as np
import pytest
from weight_kinds import KINDS

import moe_hal as mh
from moe_hal._dispatch import dispatcher
from moe_hal.backends._gpu import pipeline
from moe_hal.testing import assert_close, assert_same_bits, random_weights, reference, to_numpy, tolerance

pytestmark = pytest.mark.cuda
CONFIG = mh.RouterConfig(3, "sigmoid", 4, 2, renormalize=True, scale=2.5)
EXPERTS, HIDDEN, INTER = 16, 640, 384


def draw(gpu, dtype, *shape, scale=1.0):
    return gpu.tensor(scale * np.random.default_rng(shape).standard_normal(shape, np.float32), dtype)


@pytest.mark.parametrize(
    ("experts", "hidden", "dtype", "weight_dtype"),
    [
        (256, 7168, "bfloat16", "bfloat16"),
        (160, 1096, "bfloat16", "float32"),
        (128, 2048, "float16", "float16"),
        (60, 2880, "float16", "float32"),
        (1, 72, "float16", "bfloat16"),
        (1024, 520, "float32", "float32"),
    ],
)
def test_logits_have_the_same_bits_in_every_tile(gpu, experts, hidden, dtype, weight_dtype):
    x, weight = draw(gpu, dtype, 4200, hidden), draw(gpu, weight_dtype, experts, hidden, scale=hidden**-0.5)
    bias = draw(gpu, "float32", experts)
    whole = mh.router_logits(x, weight, bias=bias, backend="cuda")
    assert_close(whole[-300:], reference.router_logits(x[-300:], weight, bias=bias), tolerance("float32"))
    for tokens in (1, 16, 17, 256, 257, 4096):
        assert_same_bits(mh.router_logits(x[-tokens:], weight, bias=bias, backend="cuda"), whole[-tokens:])


def block(gpu, kind, width=INTER, shared_kind=None, **options):
    """The arguments of `layer` after `x`."""
    shared = random_weights(1, HIDDEN, width, "bfloat16", seed=1, **KINDS[shared_kind or kind][0], **options)
    return {
        "router_weight": draw(gpu, "bfloat16", EXPERTS, HIDDEN, scale=HIDDEN**-0.5),
        "config": CONFIG,
        "weights": gpu.weights(random_weights(EXPERTS, HIDDEN, INTER, "bfloat16", **KINDS[kind][0], **options)),
        "selection_bias": draw(gpu, "float32", EXPERTS, scale=0.1),
        "shared": gpu.weights(shared),
        "shared_gate": draw(gpu, "bfloat16", 1, HIDDEN, scale=HIDDEN**-0.5),
    }


def check_layer(gpu, tokens, parts, backend="cuda"):
    """Single tokens are compared together, since a tolerance is an average that one can exceed by chance."""
    x, ids = draw(gpu, "bfloat16", max(tokens, 8), HIDDEN), []
    batches = [x[first : first + tokens] for first in range(0, x.shape[0], tokens)]
    y = gpu.fw.concat([mh.layer(batch, **parts, record=ids.append, backend=backend) for batch in batches])
    logits = mh.router_logits(x, parts["router_weight"])
    assert_same_bits(gpu.fw.concat(ids), mh.route(logits, CONFIG, bias=parts["selection_bias"]).ids)
    limit = max(tolerance("bfloat16", parts[name].linears[0].format.name) for name in ("weights", "shared"))
    assert_close(y, reference.layer(x, **parts, replay_ids=gpu.fw.concat(ids)), limit)


def pieces_of(kind):
    return 1 if "int4" in kind or "fp4" in kind or "g32" in kind else 3


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("int4-g32", "int4-channel", "int8-g32")])
@pytest.mark.parametrize("tokens", [1, 40, 700])
def test_a_shared_expert_as_more_jobs(gpu, tokens, kind):
    check_layer(gpu, tokens, block(gpu, kind, pieces_of(kind) * INTER, biases=True))


@pytest.mark.parametrize(("kernel", "tokens"), [("gemv", 2), ("wgmma", 4), ("mma", 70), ("simt", 70)])
@pytest.mark.parametrize("options", [{}, {"interleaved": True}, {"activation": "relu2"}], ids=str)
def test_pieces_in_each_kernel_and_order_of_outputs(gpu, options, kernel, tokens):
    check_layer(gpu, tokens, block(gpu, "dense", 2 * INTER, biases=True, **options), f"cuda:{kernel}")


@pytest.mark.parametrize(
    ("kind", "shared_kind", "width"),
    [("int4-g32", "dense", 384), ("dense", "fp8_block", 128), ("fp8_channel", "fp8_block", 384)],
)
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_shared_expert_of_another_format(gpu, tokens, kind, shared_kind, width):
    check_layer(gpu, tokens, block(gpu, kind, width, shared_kind))


@pytest.mark.parametrize("shared_kind", ["dense", "int8"])
def test_a_token_has_the_same_bits_in_every_batch_and_chunk(gpu, monkeypatch, fresh_dispatch, shared_kind):
    x, parts, ids = draw(gpu, "bfloat16", 8192, HIDDEN), block(gpu, "dense", 2 * INTER, shared_kind), []
    whole = mh.layer(x, **parts, batch_invariant=True, record=ids.append, backend="cuda")
    for tokens in (1, 2, 4, 5, 16, 17, 64, 65, 256, 257, 1000, 4096, 4097):
        assert_same_bits(mh.layer(x[-tokens:], **parts, batch_invariant=True, backend="cuda"), whole[-tokens:])
    monkeypatch.setattr(pipeline, "MAX_SCRATCH_BYTES", 10 << 20)
    dispatcher.DISPATCHER.reset()
    assert_same_bits(mh.layer(x, **parts, record=ids.append, backend="cuda"), whole)
    assert_same_bits(*ids)
    assert_same_bits(mh.layer(x, **parts, replay_ids=ids[0], backend="cuda"), whole)


@pytest.mark.parametrize("tokens", [1, 3, 33, 1500])
def test_a_graph_of_layers_gives_the_bits_of_serial_ones(gpu, tokens):
    # Each layer reads the last one's result and reuses its scratch, flags and all, while their launches overlap.
    torch = pytest.importorskip("torch")
    if gpu.framework != "torch":
        pytest.skip("it uses PyTorch's graphs")
    parts = block(gpu, "dense", 2 * INTER, biases=True) | {"config": dataclasses.replace(CONFIG, scale=1.0)}

    def chain(x, pause):
        for _ in range(30):
            x = mh.layer(x, **parts, backend="cuda")
            pause()
        return x

    x, graph = draw(gpu, "bfloat16", tokens, HIDDEN), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = chain(x, lambda: None)
    for _ in range(5):
        x.normal_()
        parts["router_weight"].normal_(std=HIDDEN**-0.5)
        graph.replay()
        assert np.isfinite(to_numpy(y).astype(np.float32)).all()
        assert_same_bits(y, chain(x, torch.cuda.synchronize))
