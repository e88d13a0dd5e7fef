"""How a kernel is chosen, forced, remembered and explained."""

import gc
import json
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import moe_hal as mh
from moe_hal._base.errors import KernelFailedError
from moe_hal._cli import main
from moe_hal._dispatch import dispatcher, registry
from moe_hal._frameworks import framework_named
from moe_hal.plugin import Backend, Kernel, KernelUnavailable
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


def test_choice_is_made_once_per_signature_and_the_cache_is_bounded(add_backends, monkeypatch):
    asked = []
    add_backends(backend("acme", answering("kernel", objection=lambda call: asked.append(call.x.shape))))
    for x in (X, X.copy(), X[:2], X):
        mh.swiglu(x)
    assert asked == [(3, 8), (2, 8)]
    monkeypatch.setattr(dispatcher, "_MAX_SIGNATURES", 4)
    for rows in range(1, 20):
        mh.swiglu(np.ones((rows, 8), np.float32))
        assert len(dispatcher._runners) <= 4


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
    assert list(mine["ops"]) == ["route", "permute", "grouped_gemm", "swiglu", "unpermute", "experts"]
    assert all(choice["backend"] in report["backends"] for choice in mine["ops"].values())


def test_info_fails_for_an_absent_platform(capsys):
    assert main(["info", "--platform", "acme"]) == 3
    assert "found no acme device" in capsys.readouterr().err


def test_support_table_is_current(capsys):
    assert main(["info", "--support-table"]) == 0
    page = (Path(__file__).parents[2] / "docs" / "support.md").read_text()
    assert page == capsys.readouterr().out, "run: python -m moe_hal info --support-table > docs/support.md"
