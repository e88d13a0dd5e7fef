"""No public entry allocates for input that it refuses, and batch invariance does not multiply the memory."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import moe_hal as mh
from moe_hal.integrations import fastdeploy
from moe_hal.parallel import ExpertParallel, Placement, TensorParallel, rebalance
from moe_hal.rl import RoutingRecord
from moe_hal.testing import random_weights

# With K slots each, these tokens are twice the limit. Anything made for each of them takes 2 MB or more.
T, K, E, H = 1 << 21, 1 << 10, 1 << 10, 4
CONFIG, WEIGHTS = mh.RouterConfig(K), random_weights(E, H, 4)


def vast(*shape, dtype="float32"):
    return np.broadcast_to(np.zeros((), dtype), shape)


def layer(**options):
    return mh.MoELayer(np.zeros((E, H), "float32"), CONFIG, WEIGHTS, **options)


X, LOGITS, BIAS, (ROUTING_WEIGHTS, IDS) = vast(T, H), vast(T, E), vast(E), (vast(T, K), vast(T, K, dtype="int32"))
ROUTING = ROUTING_WEIGHTS, IDS
CALLS = {
    "route": lambda: mh.route(LOGITS, CONFIG),
    "route with a reducer": lambda: mh.route(LOGITS, mh.RouterConfig(K, renormalize=True, topk_reduce_func=np.sum)),
    "permute": lambda: mh.permute(X, IDS, E),
    "grouped_gemm": lambda: mh.grouped_gemm(vast(1 << 31, H), WEIGHTS.gate_up, vast(E + 1, dtype="int32")),
    "swiglu": lambda: mh.swiglu(vast(1 << 31, H)),
    "unpermute": lambda: mh.unpermute(X, IDS),
    "experts": lambda: mh.experts(X, ROUTING, WEIGHTS),
    "warmup": lambda: mh.warmup(WEIGHTS, CONFIG, max_tokens=T),
    "layer": lambda: layer()(X),
    "layer on three axes": lambda: layer()(np.broadcast_to(np.zeros((2, 1, H), "float32"), (2, T // 2, H))),
    "invariant layer": lambda: layer(batch_invariant=True)(X),
    "layer.route": lambda: layer().route(X),
    "layer.warmup": lambda: layer().warmup(T),
    "replay_ids": lambda: layer()(X[:2], replay_ids=np.broadcast_to(np.zeros((2, 1, 2), "int32"), (2, T, 2))),
    "dispatch": lambda: ExpertParallel(E).dispatch(X, ROUTING),
    "capacity": lambda: ExpertParallel(E).experts(X[:1], (ROUTING_WEIGHTS[:1], IDS[:1]), WEIGHTS, capacity=T),
    "tensor parallel": lambda: TensorParallel().experts(X, ROUTING, WEIGHTS),
    "placement": lambda: Placement(range(T), 1),
    "rebalance": lambda: rebalance(range(T), 1, 1),
    "read": lambda: RoutingRecord(np.zeros((1, 1, K), "int32"), E).read(0, IDS[:, 0]),
    "write": lambda: RoutingRecord(np.zeros((1, 1, K), "int32"), E).write(0, IDS[:, 0], IDS),
    "noaux_tc": lambda: fastdeploy.noaux_tc(LOGITS, LOGITS, 1, 1, K, True, 1.0),
    "get_moe_scores": lambda: fastdeploy.get_moe_scores(LOGITS, 1, 1, K, 1.0, BIAS),
    "moe_ffn": lambda: fastdeploy.moe_ffn(X, IDS, ROUTING_WEIGHTS, WEIGHTS),
    "ep_prefill_ffn": lambda: fastdeploy.ep_prefill_ffn(
        (vast(T, 128, dtype="float8_e4m3fn"), vast(T, 1)), IDS, ROUTING_WEIGHTS, [], random_weights(1, 128, 4)
    ),
}


@pytest.mark.parametrize("entry", CALLS)
def test_input_beyond_the_limits_is_refused_before_anything_is_allocated(entry):
    mh.explain(mh.swiglu, X[:1])  # or the backends' imports would count
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="expected"):
            CALLS[entry]()
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("framework", ["torch", pytest.param("paddle", marks=pytest.mark.full)])
def test_a_batch_invariant_router_needs_little_memory(framework):
    """A copy of the weight for each token once took 1 MB that the allocator could not reuse."""
    pytest.importorskip(framework)
    program = f"""
import resource, numpy as np, moe_hal as mh
from moe_hal.testing import Target, random_weights

target = Target({framework!r})
router, x = (target.tensor(np.ones((rows, 2048), "bfloat16")) for rows in (128, 2048))
weights = target.weights(random_weights(128, 2048, 1, "bfloat16"))
layer = mh.MoELayer(router, mh.RouterConfig(8), weights, batch_invariant=True)
layer.route(x[:2])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
layer.route(x)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert int(done.stdout) < 100_000  # kB
