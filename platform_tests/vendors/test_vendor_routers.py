"""When a vendor's router serves. test_vendor_adapters.py runs the conformance suite on each."""

import dataclasses

import numpy as np
import pytest
from vendor_stand_ins import install

import moe_hal as mh
from moe_hal._base.errors import KernelFailedError
from moe_hal.testing import assert_routing, assert_same_bits

pytestmark = pytest.mark.filterwarnings("error::moe_hal.FallbackWarning")

ERNIE = mh.RouterConfig(6, renormalize=True)
DEEPSEEK = mh.RouterConfig(8, "sigmoid", 8, 4, renormalize=True, scale=2.5)
VENDORS = ["xpu-paddle", "xpu-torch", "dcu-torch"]


def inputs(target):
    rng = np.random.default_rng(0)
    return target.tensor(rng.standard_normal((9, 256)), "float32"), target.tensor(rng.random(256) / 50, "float32")


def test_paddle_xpu_routes_softmax_with_a_bias_and_keeps_the_composite_s_weights(monkeypatch):
    logits, bias = inputs(install(monkeypatch, "xpu-paddle"))
    assert mh.explain(mh.route, logits, ERNIE, bias=bias).kernel == "topk_select"
    expected = mh.route(logits, ERNIE, bias=bias, backend="composite")
    for got, wanted in zip(mh.route(logits, ERNIE, bias=bias), expected, strict=True):
        assert_same_bits(got, wanted)
    assert mh.explain(mh.route, logits, ERNIE).backend == "composite"
    assert mh.explain(mh.route, logits, dataclasses.replace(ERNIE, fused=False), bias=bias).backend == "composite"


@pytest.mark.parametrize("vendor", VENDORS)
def test_noaux_tc_is_fused_only_when_forced(monkeypatch, vendor):
    logits, bias = inputs(install(monkeypatch, vendor))
    assert mh.explain(mh.route, logits, DEEPSEEK, bias=bias).backend == "composite"
    assert_routing(mh.route(logits, DEEPSEEK, bias=bias, backend=vendor[:3]), logits, DEEPSEEK, bias=bias)


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("fault", ["masks with zero", "ids by index"])
def test_wrong_noaux_tc_fails_its_check(monkeypatch, vendor, fault):
    logits, bias = inputs(install(monkeypatch, vendor, fault))
    with pytest.raises(KernelFailedError, match="has ids"):
        mh.route(logits, DEEPSEEK, bias=bias, backend=vendor[:3])


def test_paddle_xpu_falls_back_from_a_wrong_router(monkeypatch):
    logits, bias = inputs(install(monkeypatch, "xpu-paddle", "ids by index"))
    with pytest.warns(mh.FallbackWarning, match="has ids"):
        assert_routing(mh.route(logits, ERNIE, bias=bias), logits, ERNIE, bias=bias)
