"""The composites on CUDA: no wait for the host, and replays that give the eager call's bits."""

import numpy as np
import pytest

import moe_hal as mh
from moe_hal._frameworks import Device
from moe_hal.testing import Target, assert_close, assert_same_bits, random_weights, reference, tolerance

pytestmark = pytest.mark.cuda

EXPERTS, HIDDEN, INTERMEDIATE = 16, 256, 128
CONFIG = mh.RouterConfig(4, "sigmoid", n_group=4, topk_group=2, renormalize=True, scale=2.5)
FORMATS = [("bfloat16", None), ("float16", None), ("float32", None), ("bfloat16", "fp8_block"), ("bfloat16", "int8")]


@pytest.mark.parametrize("backend", ["composite", "composite:static"])
@pytest.mark.parametrize("tokens", [3, 200])
@pytest.mark.parametrize(("dtype", "quantization"), FORMATS)
def test_replay_follows_new_inputs(backend, tokens, dtype, quantization):
    torch = pytest.importorskip("torch")
    target, rng = Target("torch", Device("cuda", 0)), np.random.default_rng(0)
    weights = target.weights(random_weights(EXPERTS, HIDDEN, INTERMEDIATE, dtype, quantization=quantization))
    x = target.tensor(rng.standard_normal((tokens, HIDDEN), np.float32), dtype)
    logits = target.tensor(rng.standard_normal((tokens, EXPERTS), np.float32))
    bias = target.tensor(np.zeros(EXPERTS, np.float32))

    def layer():
        routing = mh.route(logits, CONFIG, bias=bias, backend=backend)
        permuted = mh.permute(x, routing.ids, EXPERTS, alignment=8, backend=backend)
        return (*routing, *permuted, mh.experts(x, routing, weights, backend=backend))

    layer()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = layer()
    # The second round sends every token to the same four experts.
    for crowding in (0.0, 10.0):
        x.copy_(target.tensor(rng.standard_normal((tokens, HIDDEN), np.float32), dtype))
        logits.copy_(target.tensor(rng.standard_normal((tokens, EXPERTS), np.float32)))
        bias[-4:] = crowding
        graph.replay()
        for got, eager in zip(replayed, layer(), strict=True):
            assert_same_bits(got, eager)
        assert_close(replayed[-1], reference.experts(x, replayed[:2], weights), tolerance(dtype, quantization))
