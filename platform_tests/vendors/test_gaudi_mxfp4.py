"""Gaudi's two MXFP4 ops, against stand-ins."""

import dataclasses

import numpy as np
import pytest
from test_vendor_adapters import assert_right
from vendor_stand_ins import install

import moe_hal as mh
from moe_hal.testing import random_routing, random_weights

pytestmark = pytest.mark.filterwarnings("error::moe_hal.FallbackWarning", "ignore:invalid value encountered")

GPT_OSS = {"activation": mh.Activation("clamped_silu", alpha=1.5, limit=2.0), "interleaved": True, "biases": True}
KERNELS = {"habana_mxfp4": {}, "habana_gpt_oss": GPT_OSS}


def layer(target, **options):
    weights = target.weights(random_weights(6, 64, 96, "bfloat16", quantization="mxfp4", **options))
    factors, ids = random_routing(24, 6, 3)
    ids[0], ids[1, 1], ids[2, 1:] = -1, ids[1, 0], 6
    x = target.tensor(np.random.default_rng(0).standard_normal((24, 64)) * 2, "bfloat16")
    return x, (target.tensor(factors), target.tensor(ids)), weights


@pytest.mark.parametrize("mode", [None, "lazy mode"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_mxfp4_is_served_and_follows_updates_in_place(monkeypatch, kernel, mode):
    args = layer(install(monkeypatch, "hpu-torch", mode), **KERNELS[kernel])
    assert mh.explain(mh.experts, *args).kernel == kernel
    assert_right("experts", args)
    args[2].down_scale.add_(1)
    assert_right("experts", args)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("fault", "reason"), [("high nibble first", "failed its first-use check"), ("before MXFP4", "a newer release")]
)
def test_mxfp4_falls_back_from_an_op_that_is_wrong_or_missing(monkeypatch, kernel, fault, reason):
    args = layer(install(monkeypatch, "hpu-torch", fault), **KERNELS[kernel])
    with pytest.warns(mh.FallbackWarning, match=reason):
        assert_right("experts", args)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda weights: {"interleaved": False}, "needs the gate interleaved"),
        (lambda weights: {"down_bias": None}, "needs both biases"),
        (lambda weights: {"down_bias": weights.down_bias.float()}, "needs bfloat16 biases"),
        (lambda weights: {"down_scale": weights.down_scale.mT.contiguous().mT}, "scales or biases are strided"),
    ],
)
def test_gpt_oss_op_takes_only_gpt_oss_s_form(monkeypatch, change, reason):
    x, routing, weights = layer(install(monkeypatch, "hpu-torch"), **GPT_OSS)
    with pytest.raises(mh.UnsupportedError, match=reason):
        mh.experts(x, routing, dataclasses.replace(weights, **change(weights)), backend="hpu")
