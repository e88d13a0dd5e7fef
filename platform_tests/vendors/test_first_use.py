"""The check that stands between an untrusted kernel and its first real call."""

import dataclasses
import itertools

import numpy as np
import pytest

import moe_hal as mh
from moe_hal._base.errors import KernelFailedError
from moe_hal._dispatch.dispatcher import runner_for
from moe_hal._frameworks import framework_named
from moe_hal.plugin import Backend, Kernel
from moe_hal.testing import assert_close, random_routing, random_weights, reference

pytestmark = pytest.mark.filterwarnings("error::moe_hal.FallbackWarning")

X = np.random.default_rng(0).standard_normal((5, 32)).astype(np.float32)
WEIGHTS = random_weights(8, 32, 16)
ROUTING = random_routing(5, 8, 2)
NOAUX = mh.RouterConfig(2, "sigmoid", n_group=4, topk_group=2, renormalize=True, scale=2.5)
BIAS = np.zeros(32, np.float32)


def right(call):
    return runner_for(call, "composite")(call)


@pytest.fixture
def vendor(add_backends):
    def add(op, run, **fields):
        add_backends(Backend("vendor", lambda: [Kernel(op, "kernel", run, **fields)], priority=50))

    return add


def calls(target):
    """Calls that between them use every option of every op."""
    tensor, routing = target.tensor, tuple(map(target.tensor, ROUTING))
    x, half = tensor(X), tensor(X, "bfloat16")
    yield mh.route, (half, NOAUX), {"bias": tensor(BIAS[None])}
    yield mh.route, (x, mh.RouterConfig(3)), {}
    yield mh.route, (x, mh.RouterConfig(2, renormalize=True)), {"replay_ids": routing[1]}
    yield mh.permute, (half[:, :16], tensor(ROUTING.ids, "int64"), 8, 4), {}
    yield mh.swiglu, (x[:, ::2], routing[0][:, 0]), {"activation": "clamped_silu", "interleaved": True}
    yield mh.unpermute, (half, routing[1], routing[0]), {}
    yield mh.unpermute, (x, routing[1]), {}
    for quantization in (None, "int8", "fp8_block"):
        if quantization != "fp8_block" or target.fw.has_dtype("float8_e4m3fn"):
            options = {"quantization": quantization, "biases": True, "layout": "in_out"}
            w = target.weights(random_weights(8, 32, 16, "bfloat16", **options))
            extras = {"layout": "in_out", "bias": w.gate_up_bias, "scale": w.gate_up_scale}
            yield mh.grouped_gemm, (half, w.gate_up, tensor(np.arange(9), "int32")), extras
            yield mh.experts, (half, routing, w), {"weight_at": "activation", "out": tensor(X, "bfloat16")}


def test_right_kernels_pass_for_every_option(add_backends, target):
    ops = ("route", "permute", "grouped_gemm", "swiglu", "unpermute", "experts")
    add_backends(Backend("vendor", lambda: [Kernel(op, "kernel", right) for op in ops], priority=50))
    for op, args, kwargs in calls(target):
        assert mh.explain(op, *args, **kwargs).backend == "vendor"


def highest_index_wins_ties(call):
    flipped = call._replace(logits=call.logits[:, ::-1], bias=call.bias[::-1])
    weights, ids = right(flipped)
    return mh.Routing(weights, call.logits.shape[1] - 1 - ids)


def rounds_the_bias(call):
    return right(call._replace(bias=call.bias.astype("bfloat16")))


def wraps_skipped_ids(call):
    return right(call._replace(ids=call.ids % 8, routing_weights=np.nan_to_num(call.routing_weights, nan=0.5)))


def multiplies_skipped_slots_by_zero(call):
    skipped = (call.ids < 0) | (call.ids >= 8)
    weights = np.where(skipped, 0, call.routing_weights)
    return right(call._replace(ids=np.where(skipped, 0, call.ids), routing_weights=weights))


def counts_duplicates_once(call):
    ids = call.ids.copy()
    ids[ids[:, 0] == ids[:, 1], 1] = -1
    return right(call._replace(ids=ids))


def overwrites_its_input(call):
    y = right(call)
    call.x[1] = 0
    return y


def varies_from_call_to_call(call, counter=itertools.count()):  # noqa: B008
    return right(call) * np.float32(1 + next(counter) % 2 * 2e-7)


@pytest.mark.parametrize(
    ("op", "run", "reason"),
    [
        ("route", highest_index_wins_ties, "has ids"),
        ("route", rounds_the_bias, "has ids"),
        ("experts", wraps_skipped_ids, "relative error"),
        ("experts", multiplies_skipped_slots_by_zero, "relative error is inf"),
        ("experts", counts_duplicates_once, "relative error"),
        ("experts", overwrites_its_input, "x before the call and after it differ"),
        ("experts", varies_from_call_to_call, "two equal calls differ"),
        ("experts", lambda call: right(call).astype(np.float64), "dtype is float64"),
        ("experts", lambda call: right(call)[:-1], "shape"),
        ("experts", lambda call: None, "returned a NoneType"),
        ("experts", lambda call: 1 / 0, "raised in its first-use check: ZeroDivisionError"),
    ],
)
def test_wrong_kernel_is_demoted(vendor, op, run, reason):
    vendor(op, run)
    args, kwargs = ((X, NOAUX), {"bias": BIAS}) if op == "route" else ((X, ROUTING, WEIGHTS), {})
    with pytest.warns(mh.FallbackWarning, match=reason):
        explanation = mh.explain(getattr(mh, op), *args, **kwargs)
    assert explanation.backend != "vendor" and reason in explanation.rejected["vendor:kernel"]


@pytest.mark.parametrize(
    ("change", "variant"),
    [
        (lambda call: call._replace(weight_at="output"), {"weight_at": "input"}),
        (lambda call: call._replace(weights=dataclasses.replace(call.weights, down_bias=None)), {"biases": True}),
        (lambda call: call._replace(weights=dataclasses.replace(call.weights, layout="out_in")), {"layout": "in_out"}),
        (lambda call: call._replace(x=np.lib.stride_tricks.as_strided(call.x, strides=(128, 4))), {"strided": True}),
        (lambda call: call._replace(ids=np.where(call.ids < 64, call.ids, -1)), {"experts": 96}),
    ],
)
def test_each_variant_has_its_own_check(vendor, change, variant):
    def explain(weight_at="output", strided=False, experts=8, **options):
        x, weights = np.hstack([X, X])[:, :32] if strided else X, random_weights(experts, 32, 16, **options)
        return mh.explain(mh.experts, x, ROUTING, weights, weight_at=weight_at).backend

    vendor("experts", lambda call: right(change(call)))
    assert explain() == "vendor"
    with pytest.warns(mh.FallbackWarning):
        assert explain(**variant) != "vendor"
    assert explain() == "vendor"


def test_check_runs_once_whatever_the_token_count_and_on_small_weights(vendor):
    seen = []
    vendor("experts", lambda call: seen.append(call.weights.hidden_size) or right(call))
    weights = random_weights(8, 1032, 16)
    for tokens in (1, 2, 3):
        mh.experts(np.ones((tokens, 1032), np.float32), random_routing(tokens, 8, 2), weights)
    assert seen == [72, 72, 1032, 1032, 1032]


def test_kernel_that_takes_only_the_smallest_batches_is_checked_token_by_token(vendor):
    def chosen(run):
        vendor("experts", run, objection=lambda call: "too many" if call.x.shape[0] > 4 else None)
        return mh.explain(mh.experts, X[:3], (ROUTING.weights[:3], ROUTING.ids[:3]), WEIGHTS).backend

    assert chosen(right) == "vendor"
    with pytest.warns(mh.FallbackWarning, match="failed its first-use check"):
        assert chosen(wraps_skipped_ids) != "vendor"


def test_kernel_that_takes_only_large_weights_gets_a_larger_probe_or_is_not_used(vendor):
    def chosen(least):
        vendor("experts", right, objection=lambda call: "too small" if call.weights.hidden_size < least else None)
        return mh.explain(mh.experts, np.ones((5, 2048), np.float32), ROUTING, random_weights(8, 2048, 8)).backend

    assert chosen(256) == "vendor"
    with pytest.warns(mh.FallbackWarning, match="objects to a small input: too small"):
        assert chosen(2048) != "vendor"


def test_check_waits_until_capture_is_over(vendor, monkeypatch):
    ran = []
    vendor("swiglu", lambda call: ran.append(1) or right(call))
    with monkeypatch.context() as patch:
        patch.setattr(framework_named("numpy"), "is_capturing", lambda device: True)
        with pytest.warns(mh.FallbackWarning, match="during graph capture"):
            assert_close(mh.swiglu(X), reference.swiglu(X))
        with pytest.raises(mh.UnsupportedError, match="during graph capture"):
            mh.swiglu(X, backend="vendor")
    assert not ran
    mh.swiglu(X)
    assert len(ran) == 3
    monkeypatch.setattr(framework_named("numpy"), "is_capturing", lambda device: True)
    mh.swiglu(X[:2])
    assert len(ran) == 4


@pytest.mark.cuda
def test_check_stays_out_of_a_real_graph(vendor):
    torch, ran = pytest.importorskip("torch"), []
    vendor("swiglu", lambda call: ran.append(1) or right(call))
    x, graph = torch.from_numpy(X).cuda(), torch.cuda.CUDAGraph()
    mh.swiglu(x, backend="cuda")
    with pytest.warns(mh.FallbackWarning, match="during graph capture"), torch.cuda.graph(graph):
        y = mh.swiglu(x)
    graph.replay()
    assert_close(y, reference.swiglu(X))
    assert not ran and mh.explain(mh.swiglu, x).backend == "vendor"


def test_kernel_may_call_its_own_op(vendor):
    vendor("swiglu", lambda call: right(call) if len(call.x) == 1 else np.vstack([mh.swiglu(r[None]) for r in call.x]))
    assert_close(mh.swiglu(X), reference.swiglu(X))
    assert mh.explain(mh.swiglu, X[:1]).backend == "vendor"


@pytest.mark.parametrize("forced", [None, "vendor"])
def test_kernel_that_raises_later_is_demoted(vendor, forced):
    vendor("swiglu", lambda call: right(call) if len(call.x) != 5 else 1 / 0)
    mh.swiglu(X[:2], backend=forced)
    reason = "raised while serving a call: ZeroDivisionError"
    with pytest.raises(KernelFailedError, match=reason) if forced else pytest.warns(mh.FallbackWarning, match=reason):
        assert_close(mh.swiglu(X, backend=forced), reference.swiglu(X))
    if not forced:
        assert reason in mh.explain(mh.swiglu, X[:2]).rejected["vendor:kernel"]


def test_running_out_of_memory_is_no_fault_of_the_kernel(vendor):
    full = [True]

    def run(call):
        if full[0]:
            raise RuntimeError("HIP out of memory. Tried to allocate 2 GiB")
        return right(call)

    vendor("swiglu", run)
    for _ in range(2):  # in the check, and then in a real call
        with pytest.raises(RuntimeError, match="out of memory"):
            mh.swiglu(X)
        full[0] = False
        assert mh.explain(mh.swiglu, X).backend == "vendor"
        full[0] = True
