"""How a kernel is chosen, forced, remembered and explained."""

import functools
import gc
import json
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import moe_hal as mh
from moe_hal import _ops
from moe_hal._base.errors import KernelFailedError
from moe_hal._cli import main
from moe_hal._contract import OP_OF_CALL, OPS
from moe_hal._dispatch import choices, dispatcher, registry
from moe_hal._frameworks import framework_named
from moe_hal.plugin import Backend, ExpertsCall, Kernel, KernelUnavailable, any_count, hold_weights
from moe_hal.testing import random_routing, random_weights

pytestmark = pytest.mark.filterwarnings("error::moe_hal.FallbackWarning")

X = np.ones((3, 8), np.float32)


def answering(name, **fields):
    """A kernel whose result is its own name."""
    return Kernel("swiglu", name, **{"run": lambda call: name, **fields})


def backend(name, *kernels, priority=50, **fields):
    return Backend(name, lambda: kernels, priority=priority, trusted=True, **fields)


def test_first_kernel_without_an_objection_serves(add_backends):
    small = answering("small", objection=lambda call: "too many rows" if len(call.x) > 2 else None)
    add_backends(backend("low", answering("other"), priority=40), backend("high", small, answering("any")))
    assert (mh.swiglu(X[:2]), mh.swiglu(X)) == ("small", "any")
    explanation = mh.explain(mh.swiglu, X)
    assert explanation == mh.Explanation("swiglu", "cpu", "high", "any", {"high:small": "too many rows"})
    assert str(explanation) == "swiglu on cpu: high:any\n  not high:small: too many rows"


def test_argument_beats_the_variable_and_both_beat_priority(add_backends, monkeypatch):
    add_backends(backend("low", answering("first"), answering("second"), priority=40), backend("high", answering("a")))
    assert mh.swiglu(X, backend="low:second") == "second"
    monkeypatch.setenv("MOE_HAL_BACKEND", "low")
    assert (mh.swiglu(X), mh.swiglu(X, backend="high")) == ("first", "a")
    monkeypatch.delenv("MOE_HAL_BACKEND")
    assert mh.swiglu(X) == "a"


@pytest.mark.parametrize(
    ("forced", "error", "message"),
    [
        ("picky", mh.UnsupportedError, "not picky:kernel: no"),
        ("picky:absent", mh.UnsupportedError, "no swiglu kernel 'absent'"),
        ("torch_only", mh.UnsupportedError, "no swiglu kernel for numpy"),
        ("hpu", mh.UnsupportedError, "the tensors are on cpu"),
        ("absent", ValueError, "backend is 'absent'; expected one of .*'composite'"),
        (":kernel", ValueError, "backend is ':kernel'"),
        (3, TypeError, "backend is 3"),
    ],
)
def test_forced_backend_never_falls_back(add_backends, forced, error, message):
    picky = backend("picky", answering("kernel", objection=lambda call: "no"))
    add_backends(picky, backend("torch_only", answering("kernel", frameworks=("torch",))))
    with pytest.raises(error, match=message):
        mh.swiglu(X, backend=forced)


def test_forcing_reaches_the_primitives_inside_experts(add_backends):
    rows = []
    zeros = Kernel("swiglu", "zeros", lambda call: rows.append(len(call.x)) or np.zeros_like(call.x[:, ::2]))
    add_backends(backend("acme", zeros, detect=lambda fw, device: True))
    layer = X, random_routing(3, 4, 2), random_weights(4, 8, 8)
    assert mh.experts(*layer, backend="composite").any() and not rows
    assert not mh.experts(*layer).any() and rows


def asking(asked, name="kernel", answer=lambda call: None, **fields):
    """A kernel that notes the count of each call that it is asked about."""
    return answering(name, objection=lambda call: asked.append(len(call.x)) or answer(call), **fields)


def rows(count):
    return np.ones((count, 8), np.float32)


def test_kernel_without_a_token_range_is_asked_once_for_each_count(add_backends):
    asked = []
    add_backends(backend("acme", asking(asked)))
    for x in (X, X.copy(), X[:2], X):
        mh.swiglu(x)
    assert asked == [3, 2]


def test_choice_holds_for_the_counts_that_every_kernel_asked_allows(add_backends):
    asked = []
    small = answering(
        "small",
        objection=lambda call: "too many rows" if len(call.x) > 16 else None,
        token_range=lambda call: range(17) if len(call.x) <= 16 else range(17, 1 << 40),
    )
    tiled = asking(asked, "tiled", token_range=lambda call: range(64) if len(call.x) < 64 else range(64, 1 << 40))
    add_backends(backend("acme", answering("unlisted", activations=("gelu",)), small, tiled))
    counts = [20, 63, 17, 16, 2, 64, 999, 1, 40]
    assert [mh.swiglu(rows(count)) for count in counts] == ["small" if count <= 16 else "tiled" for count in counts]
    assert asked == [20, 64]


def test_no_token_and_one_token_are_planned_apart(add_backends):
    asked = []
    add_backends(backend("acme", asking(asked, token_range=any_count)))
    results = [mh.swiglu(rows(count)) for count in (5, 0, 1, 2, 1, 900)]
    assert asked == [5, 0, 1] and results[1].shape == (0, 4)


def test_kernel_is_not_asked_about_what_it_does_not_list(add_backends):
    def never(call):
        pytest.fail("the kernel was asked")

    fields = {"run": never, "objection": never, "formats": ("dense",), "scorings": ("softmax",)}
    add_backends(backend("acme", Kernel("experts", "a", **fields), Kernel("route", "b", **fields)))
    explanation = mh.explain(mh.experts, X, random_routing(3, 4, 2), random_weights(4, 8, 8, quantization="int8"))
    assert explanation.rejected["acme:a"] == "it takes formats dense, not int8"
    assert "not sigmoid" in mh.explain(mh.route, X, mh.RouterConfig(2, "sigmoid")).rejected["acme:b"]
    with pytest.raises(TypeError, match="expected a tuple of names"):
        answering("loose", formats="int8_grouped")


def test_kernel_may_ask_to_run_only_when_forced(add_backends):
    add_backends(backend("acme", answering("leaky", only_if_forced="it leaks"), answering("plain")))
    assert (mh.swiglu(X), mh.swiglu(X, backend="acme")) == ("plain", "leaky")


def _counted_calls(target):
    """For each op, a function of its tensors' first sizes, and how many of those must agree."""
    weights, config = target.weights(random_weights(4, 8, 8)), mh.RouterConfig(2)

    def floats(count, width=8):
        return target.tensor(np.ones((count, width), np.float32))

    def ids(count):
        return target.tensor(np.zeros((count, 2), np.int32))

    return [
        (lambda a, b: mh.route(floats(a), config, replay_ids=ids(b), backend="composite"), 2),
        (lambda a, b: _ops.select(floats(a), floats(b), config, backend="composite"), 2),
        (lambda a, b: mh.permute(floats(a), ids(b), 4, backend="composite"), 2),
        (lambda a, b: mh.swiglu(floats(a), floats(b, 1), backend="composite"), 2),
        (lambda a, b: mh.unpermute(floats(2 * a), ids(a), floats(b, 2), backend="composite"), 2),
        (
            lambda a, b, c, d: mh.experts(
                floats(a), (floats(b, 2), ids(c)), weights, out=floats(d), backend="composite"
            ),
            4,
        ),
    ]


def test_counts_that_disagree_are_caught_once_a_range_is_planned(target, monkeypatch):
    for run, tensors in _counted_calls(target):
        run(*[5] * tensors)
        with monkeypatch.context() as patch:
            patch.setattr(dispatcher, "choose", lambda call, forced: pytest.fail("a new count was planned"))
            run(*[7] * tensors)
        for odd in range(tensors):
            with pytest.raises(ValueError, match="has shape"):
                run(*[6 if index == odd else 5 for index in range(tensors)])


def test_limits_are_caught_once_a_range_is_planned(add_backends):
    add_backends(backend("acme", *(Kernel(op, "k", lambda call: "ran", token_range=any_count) for op in OPS)))
    weights = random_weights(4, 8, 8)

    def repeated(count, width, dtype="float32"):
        return np.broadcast_to(np.zeros((1, width), dtype), (count, width))

    for run, most in (
        (lambda n: mh.route(repeated(n, 8), mh.RouterConfig(4)), 2**28),
        (lambda n: mh.permute(repeated(n, 8), repeated(n, 2, "int32"), 4, 128), 2**29 - 191),
        (lambda n: mh.grouped_gemm(repeated(n, 8), weights.down, np.zeros(5, np.int32)), 2**30),
        (lambda n: mh.swiglu(repeated(n, 8)), 2**30),
        (lambda n: mh.unpermute(X, repeated(n, 2, "int32")), 2**29),
        (lambda n: mh.unpermute(repeated(2 * n, 8), repeated(n, 2, "int32")), 2**29),
        (lambda n: mh.experts(repeated(n, 8), (repeated(n, 2), repeated(n, 2, "int32")), weights), 2**29),
    ):
        assert run(5) == run(most) == "ran"
        with pytest.raises(ValueError, match="expected 0 to 1073741824"):
            run(most + 1)


def test_overlaps_of_out_follow_the_count():
    weights, memory = random_weights(4, 8, 8), np.ones((40, 8), np.float32)

    def run(count, out):
        return mh.experts(memory[:count], random_routing(count, 4, 2), weights, out=out, backend="composite")

    run(4, memory[10:14])
    run(10, memory[10:20])
    with pytest.raises(ValueError, match="out overlaps x"):
        run(11, memory[10:21])
    columns = np.ones(64, np.float32)
    run(3, np.lib.stride_tricks.as_strided(columns, (3, 8), (4, 16)))
    run(4, np.lib.stride_tricks.as_strided(columns, (4, 8), (4, 16)))
    with pytest.raises(ValueError, match="overlaps itself"):
        run(5, np.lib.stride_tricks.as_strided(columns, (5, 8), (4, 16)))


def test_the_least_recently_used_choice_is_evicted(add_backends, monkeypatch):
    asked = []
    add_backends(backend("acme", asking(asked)))
    monkeypatch.setattr(choices, "MAX_CHOICES", 4)
    for count in range(2, 20):
        mh.swiglu(rows(1))
        mh.swiglu(rows(count))
        assert len(dispatcher.DISPATCHER.choices) <= 4
    for count in (19, 18, 17, 16):
        mh.swiglu(rows(count))
    assert asked == [*range(1, 20), 16]


@pytest.mark.parametrize("thread_safe", [True, False])
def test_a_compile_holds_up_only_its_own_backend_and_only_if_that_is_not_thread_safe(add_backends, thread_safe):
    compiling, finish = threading.Event(), threading.Event()

    def prepare(call):
        if len(call.x) == 9:
            compiling.set()
            assert finish.wait(60)
        return lambda call: "ready"

    add_backends(backend("acme", Kernel("swiglu", "slow", prepare=prepare), thread_safe=thread_safe))
    mh.swiglu(X)
    with ThreadPoolExecutor(2) as pool:
        slow = pool.submit(mh.swiglu, rows(9))
        try:
            assert compiling.wait(60)
            assert pool.submit(mh.swiglu, X).result(30) == "ready"
            assert pool.submit(mh.swiglu, rows(4), backend="composite").result(30).shape == (4, 4)
            unplanned = pool.submit(mh.swiglu, rows(4))
            assert bool(wait([unplanned], 30 if thread_safe else 0.1).done) is thread_safe
        finally:
            finish.set()
    assert slow.result() == unplanned.result() == "ready"


@pytest.mark.parametrize("passing", [True, False])
def test_kernel_whose_trouble_may_pass_is_asked_again(add_backends, monkeypatch, passing):
    errors, now = [KernelUnavailable("busy", passing=passing)] * 2, [0.0]

    def prepare(call):
        if errors:
            raise errors.pop()
        return lambda call: "built"

    add_backends(backend("acme", Kernel("swiglu", "built", prepare=prepare), answering("plain")))
    monkeypatch.setattr(dispatcher, "time", SimpleNamespace(monotonic=lambda: now[0]))
    seen = []
    with pytest.warns(mh.FallbackWarning, match="busy"):
        for now[0] in (0, 1, 6, 7, 12, 13):
            seen.append(mh.swiglu(X))
    assert seen == ["plain"] * 4 + ["built" if passing else "plain"] * 2


def test_cache_keeps_no_tensor_alive():
    x, weights = X.copy(), random_weights(4, 8, 8)
    for name in (None, "composite"):
        mh.experts(x, random_routing(3, 4, 2), weights, backend=name)
    references = [weakref.ref(x), weakref.ref(weights.down)]
    del x, weights
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_threads_prepare_a_kernel_once(add_backends):
    prepared, start = [], threading.Barrier(8)

    def prepare(call):
        prepared.append(1)
        time.sleep(0.05)
        return lambda call: "ready"

    def work(_):
        start.wait()
        return mh.swiglu(X)

    add_backends(backend("acme", Kernel("swiglu", "slow", prepare=prepare)))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == ["ready"] * 8
    assert len(prepared) == 1


def test_kernel_that_will_not_build_warns_once(add_backends):
    def prepare(call):
        raise KernelUnavailable("install a compiler")

    add_backends(backend("acme", Kernel("swiglu", "built", prepare=prepare), answering("plain")))
    with pytest.raises(KernelFailedError, match="install a compiler"):
        mh.swiglu(X, backend="acme:built")
    with pytest.warns(mh.FallbackWarning, match="install a compiler") as caught:
        assert (mh.swiglu(X), mh.swiglu(X[:1])) == ("plain", "plain")
    assert len(caught) == 1


def test_kernel_that_waits_steps_aside_during_capture(add_backends, monkeypatch):
    add_backends(backend("acme", answering("waits", waits_for_host=True), answering("static")))
    seen = []
    for capturing in (True, False, True, False):
        monkeypatch.setattr(framework_named("numpy"), "is_capturing", lambda device, answer=capturing: answer)
        seen.append(mh.swiglu(X))
    assert seen == ["static", "waits", "static", "waits"]


def test_kernel_that_waits_runs_on_cuda_only_when_forced(add_backends, monkeypatch):
    add_backends(backend("acme", answering("waits", waits_for_host=True), answering("static")))
    monkeypatch.setattr(dispatcher, "platform_of", lambda tensor: mh.Platform("cuda"))
    assert (mh.swiglu(X), mh.swiglu(X, backend="acme")) == ("static", "waits")


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (lambda: __import__("a_missing_driver"), "No module named 'a_missing_driver'"),
        (lambda: Backend("acme", lambda: 1 / 0), "ZeroDivisionError"),
        (lambda: backend("acme", answering("a"), answering("a")), "the same op and name"),
        (lambda: backend("composite"), "already called 'composite'"),
    ],
)
def test_backend_that_fails_to_load_is_reported(monkeypatch, capsys, load, reason):
    loaders = registry._loaders()
    monkeypatch.setattr(registry, "_loaders", lambda: [*loaders, ("acme", load)])
    monkeypatch.setattr("moe_hal._dispatch.platform.installed_frameworks", lambda: ["numpy"])
    monkeypatch.setattr("moe_hal._cli.info.installed_frameworks", lambda: ["numpy"])
    with pytest.warns(mh.FallbackWarning, match=reason):
        assert main(["info", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert reason in report["backend_errors"]["acme"] and "acme" not in report["backends"]
    assert main(["info"]) == 0 and "acme failed to load" in capsys.readouterr().out
    with pytest.raises(mh.UnsupportedError, match=reason):
        mh.swiglu(X, backend="acme")


@pytest.mark.filterwarnings("default::moe_hal.FallbackWarning")
def test_info_names_a_kernel_for_every_op(target, capsys):
    assert main(["info", "--json", "--platform", target.platform]) == 0
    report = json.loads(capsys.readouterr().out)
    (mine,) = [entry for entry in report["targets"] if entry["framework"] == target.framework]
    assert report["frameworks"][target.framework] == target.fw.version and str(target.device) in mine["devices"]
    assert list(mine["ops"]) == [op for op in OPS if op != "masked_experts"]
    assert all(choice["backend"] in report["backends"] for choice in mine["ops"].values())


def test_info_fails_for_an_absent_platform(capsys):
    assert main(["info", "--platform", "acme"]) == 3
    assert "found no acme device" in capsys.readouterr().err


def test_support_table_is_current(capsys):
    assert main(["info", "--support-table"]) == 0
    page = (Path(__file__).parents[2] / "docs" / "support.md").read_text()
    assert page == capsys.readouterr().out, "run: python -m moe_hal info --support-table > docs/support.md"


def test_a_call_that_only_looks_like_a_repeat_is_not_served_as_one(add_backends, target):
    if target.framework != "torch":
        pytest.skip("only PyTorch's repeats are recognised without their signatures")
    import torch

    def prepare(first):
        (key, _), counts = OP_OF_CALL[type(first)].signature(first), token_range(first)
        return lambda call: OP_OF_CALL[type(call)].signature(call)[0] == key and len(call.x) in counts

    def token_range(call):
        return range(20) if len(call.x) < 20 else range(20, 100)

    checking = Kernel("experts", "checking", prepare=prepare, token_range=token_range)
    add_backends(backend("acme", checking, Kernel("experts", "other", lambda call: "other")))
    zeros = functools.partial(torch.zeros, device=str(target.device))
    usual = {
        "x": zeros(8, 8),
        "ids": zeros(8, 2, dtype=torch.int32),
        "gate_up": zeros(4, 16, 8),
        "down": zeros(4, 8, 8),
    }

    def rows(count, **changes):
        return {"x": zeros(count, 8), "gates": zeros(count, 2), "ids": zeros(count, 2, dtype=torch.int32)} | changes

    def run(weight_at="output", backend=None, **changes):
        fields = usual | changes
        x, routing = fields.pop("x"), (fields.pop("gates", zeros(8, 2)), fields.pop("ids"))
        return mh.experts(x, routing, hold_weights(**fields), weight_at=weight_at, backend=backend)

    def after_repeats(**changes):
        assert all(run() is True for _ in range(40))
        return run(**changes)

    after_repeats()
    for count, is_planned in ((8, True), (13, True), (20, False), (1, False), (0, False)):
        alike = ExpertsCall(target.fw, *rows(count).values(), hold_weights(zeros(4, 16, 8), zeros(4, 8, 8)))
        assert bool(dispatcher.DISPATCHER.choices.find_repeat(OP_OF_CALL[ExpertsCall], alike, "")) == is_planned
    for changes in (
        rows(19),
        rows(20),
        rows(1),
        {"x": zeros(8, 8).T},
        {"x": zeros(65)[1:].view(8, 8)},
        {"x": torch._neg_view(zeros(8, 8))},
        {"ids": usual["ids"].long()},
        {"down": torch.nn.Parameter(zeros(4, 8, 8), requires_grad=False)},
        {"down_bias": zeros(4, 8)},
        {"interleaved": True},
        {"activation": "gelu"},
        {"weight_at": "input"},
    ):
        assert after_repeats(**changes) is True, changes
    assert after_repeats(backend="acme:other") == "other"

    freed, shrunk = zeros(4, 8, 8), zeros(512)[256:].view(4, 8, 8)
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(1024)
    short = zeros(13, 8)
    short.untyped_storage().resize_(short.nbytes - 4)
    for changes in (
        rows(13, x=short),
        rows(13, gates=zeros(12, 2)),
        rows(13, ids=usual["ids"]),
        rows(13, x=zeros(13, 8)[:0]),
        rows(13, x=zeros(13, 8)[:, :4]),
        {"down": freed},
        {"down": shrunk},
        {"down": zeros(4, 8, 8, device="meta")},
        {"x": zeros(7, 8)},
        {"x": zeros(8, 8).half()},
        {"x": zeros(8, 8, requires_grad=True)},
        {"ids": None},
    ):
        with pytest.raises((ValueError, TypeError, RuntimeError), match=r"expected|gradient"):
            after_repeats(**changes)
    with torch.no_grad():
        usual["x"] = zeros(8, 8, requires_grad=True)
        after_repeats()
    with pytest.raises(RuntimeError, match="needs a gradient"):
        run()


@pytest.mark.parametrize("fields", [{}, {"activation": "gelu"}])
def test_held_weights_take_an_activations_name(fields):
    rng = np.random.default_rng(0)
    x, gate_up, down = (rng.standard_normal(shape, np.float32) for shape in ((3, 8), (2, 16, 8), (2, 8, 8)))
    routing = np.ones((3, 1), np.float32), np.zeros((3, 1), np.int32)
    held, made = (mh.experts(x, routing, make(gate_up, down, **fields)) for make in (hold_weights, mh.ExpertWeights))
    assert np.array_equal(held, made)
