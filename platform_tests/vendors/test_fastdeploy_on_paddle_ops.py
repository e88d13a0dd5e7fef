"""FD_USE_PHI_MOE_PERMUTE=1, against stand-ins for the ops that Paddle has only on accelerators."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from vendor_stand_ins import install

import moe_hal as mh
from moe_hal.integrations import fastdeploy as fd
from moe_hal.testing import assert_close, random_routing, random_weights, reference

pytestmark = pytest.mark.filterwarnings("error::moe_hal.FallbackWarning", "ignore:invalid value encountered")

E = 4
X = np.random.default_rng(0).standard_normal((48, 32)).astype("bfloat16")
WEIGHTS = random_weights(E, 32, 16, "bfloat16", layout="in_out")


@pytest.fixture
def on_cuda(monkeypatch):
    """Installs the ops where only the switch can reach them, and returns what `moe_unpermute` is asked."""

    def set_up(fault=None, in_advance=0):
        monkeypatch.setenv("FD_USE_PHI_MOE_PERMUTE", "1")
        monkeypatch.setenv("FD_MOE_PROB_IN_ADVANCE", str(in_advance))
        target, calls = install(monkeypatch, "paddle_native-paddle", fault), []
        monkeypatch.setattr(sys.modules["moe_hal._dispatch.platform"], "hardware_of", lambda fw, device: "cuda")
        monkeypatch.delitem(sys.modules["moe_hal._dispatch.registry"].backends(), "cuda")
        monkeypatch.setitem(sys.modules, "paddlefleet_ops", None)
        functional = sys.modules["paddle"].nn.functional
        unpermute = functional.moe_unpermute

        def recorded(rows, *args, **kwargs):
            if args[0].shape[0] == len(X):  # and not the first-use check
                calls.append((rows.shape[0] % 128, kwargs.get("using_weighted_combine", False)))
            return unpermute(rows, *args, **kwargs)

        monkeypatch.setattr(functional, "moe_unpermute", recorded)
        return target, calls

    return set_up


def check_prefill(target, all_experts=E, counts=None):
    """The more experts there are on other ranks, the more tokens have one row here, or none."""
    weights, ids = random_routing(len(X), all_experts, 4)
    weights, ids = np.where(ids < E, weights, np.nan), np.where(ids < E, ids, -1).astype(np.int64)
    counts = np.bincount(ids[ids >= 0], minlength=E).tolist() if counts is None else counts
    y = fd.ep_prefill_ffn(*map(target.tensor, (X, ids, weights)), counts, target.weights(WEIGHTS))
    assert_close(y, reference.experts(X, (weights, ids), WEIGHTS))


@pytest.mark.parametrize("in_advance", [0, 1])
def test_paddle_s_ops_stay_right_after_a_dense_first_call(on_cuda, in_advance):
    target, calls = on_cuda(in_advance=in_advance)
    for all_experts in E, 8, 32:
        check_prefill(target, all_experts)
    assert calls == [(0, not in_advance)] * 3


@pytest.mark.parametrize(("counts", "is_used"), [([128] * E, True), ([1, 0, 0, 0], True), ([], False)])
def test_paddle_s_ops_need_counts_but_do_not_rely_on_them(on_cuda, counts, is_used):
    target, calls = on_cuda()
    check_prefill(target, 8, counts)
    assert len(calls) == is_used


@pytest.mark.parametrize("in_advance", [0, 1])
def test_paddlefleet_weights_the_swiglu_if_it_is_loaded(on_cuda, monkeypatch, in_advance):
    (target, _), heights = on_cuda(in_advance=in_advance), []

    def fused_swiglu_scale(x, scale):
        heights.append(x.shape[0])
        return mh.swiglu(x, scale, backend="composite")

    monkeypatch.setitem(sys.modules, "paddlefleet_ops", SimpleNamespace(fused_swiglu_scale=fused_swiglu_scale))
    check_prefill(target)
    assert heights[-1:] == [E * 128] * in_advance


def test_paddle_s_ops_are_dropped_with_a_warning_if_they_fail_their_check(on_cuda):
    target, calls = on_cuda("ignored weights")
    with pytest.warns(mh.FallbackWarning, match="(?s)in place of Paddle's.*failed its first-use check") as caught:
        check_prefill(target)
        check_prefill(target, 8)
    assert not calls and sum(warning.category is mh.FallbackWarning for warning in caught) == 1
