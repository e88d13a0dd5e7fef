"""Where a vendor's op does something that its name and signature do not suggest."""

import os
import sys

import numpy as np
import pytest
from test_vendor_adapters import arguments, assert_right
from vendor_stand_ins import install
from vendor_stand_ins.hpu import lazy_mode

import moe_hal as mh
from moe_hal.plugin import Device
from moe_hal.testing import assert_close, assert_same_bits, conformance, reference

pytestmark = pytest.mark.filterwarnings("error::moe_hal.FallbackWarning", "ignore:invalid value encountered")


def with_live_slots(target, op, top_k):
    """Arguments in which token t has t % (top_k + 1) live slots, as under expert parallelism."""
    args = arguments(target, op, experts=16, top_k=top_k)
    ids = args[1][1] if op == "experts" else args[1]
    live = np.arange(top_k)[::-1] < np.arange(ids.shape[0])[:, None] % (top_k + 1)
    ids = target.tensor(np.where(live, target.fw.to_numpy(ids), -1))
    return args[0], (args[1][0], ids) if op == "experts" else ids, args[2]


@pytest.mark.parametrize("build", [None, "weights an only row"])
@pytest.mark.parametrize("top_k", [1, 2, 4, 8])
@pytest.mark.parametrize("op", ["unpermute", "experts"])
def test_paddle_weights_a_token_that_has_one_row(monkeypatch, op, top_k, build):
    target = install(monkeypatch, "paddle_native-paddle", build)
    assert_right(op, with_live_slots(target, op, top_k), backend="paddle_native")


def test_paddle_unpermute_rounds_an_only_row_once(monkeypatch):
    target = install(monkeypatch, "paddle_native-paddle")
    args = arguments(target, "unpermute", top_k=1)
    assert_same_bits(mh.unpermute(*args, backend="paddle_native"), mh.unpermute(*args, backend="composite"))


@pytest.mark.parametrize(
    ("op", "experts", "reason"),
    [
        ("permute", 80, None),
        ("permute", 81, "at most 80 experts"),
        ("unpermute", 6, "applies no weights"),
        ("experts", 6, "applies no weights"),
    ],
)
def test_paddle_ops_keep_to_their_limits_on_xpu(monkeypatch, op, experts, reason):
    args = arguments(install(monkeypatch, "paddle_native-paddle-xpu"), op, experts=experts)
    assert_right(op, args)
    explanation = mh.explain(getattr(mh, op), *args)
    assert reason in str(explanation) if reason else explanation.backend == "paddle_native"


def test_paddle_ops_serve_on_xpu_where_no_weight_is_summed(monkeypatch):
    target = install(monkeypatch, "paddle_native-paddle-xpu")
    assert_right("unpermute", arguments(target, "unpermute")[:2], backend="paddle_native")
    args = arguments(target, "experts", experts=64)
    assert_close(mh.experts(*args, weight_at="activation", backend="paddle_native"), reference.experts(*args))
    args = arguments(target, "experts", experts=65)
    assert "at most 64 experts" in str(mh.explain(mh.experts, *args, weight_at="activation"))


def test_paddle_permute_copies_32_aligned_bytes_at_a_time(monkeypatch):
    target = install(monkeypatch, "paddle_native-paddle")
    x, ids, experts = arguments(target, "permute", tokens=5, top_k=3)
    shifted = x.reshape([-1])[8:88].reshape([5, 16])
    for rows in shifted, x[:, :24]:
        assert_right("permute", (rows, ids, experts), backend="paddle_native")


def test_paddle_says_to_install_fastdeploy_if_its_library_is_missing(monkeypatch):
    args = arguments(install(monkeypatch, "xpu-paddle", "not compiled"), "experts")
    with pytest.warns(mh.FallbackWarning, match="has no ep_moe_expert_dispatch.*install the vendor's build"):
        assert_right("experts", args)


def test_paddle_falls_back_from_the_fastdeploy_revision_that_combines_in_fp32(monkeypatch):
    args = arguments(install(monkeypatch, "xpu-paddle", "combines with fp32 weights"), "experts")
    with pytest.warns(mh.FallbackWarning, match="raised in its first-use check"):
        assert_right("experts", args)


@pytest.mark.parametrize("vendor", ["hpu-paddle", "hpu-torch"])
def test_gaudi_gelu_is_the_tanh_form(monkeypatch, vendor):
    target, dtype = install(monkeypatch, vendor), "float32" if vendor == "hpu-torch" else "bfloat16"
    assert_right("experts", arguments(target, "experts", dtype, activation="gelu_tanh"), backend="hpu")
    exact = mh.explain(mh.experts, *arguments(target, "experts", dtype, activation="gelu"))
    assert exact.backend == ("composite" if dtype == "float32" else "hpu")


def test_gaudi_takes_lazy_tensors_and_never_keeps_views_of_them(monkeypatch):
    target = install(monkeypatch, "hpu-torch")
    x, routing, weights = arguments(target, "experts")
    with lazy_mode():
        assert_right("experts", (x, routing, weights), backend="hpu")
        weights.down.data = weights.down * 2
        assert_right("experts", (x, routing, weights), backend="hpu")
        out = x.clone()
        assert mh.experts(x, routing, weights, out=out) is out
        assert_close(out, reference.experts(x, routing, weights))
        assert conformance.run(conformance.cases("swiglu")[0], target).status == "pass"


@pytest.mark.parametrize("top_k", range(1, 10))
def test_lightop_gathers_any_number_of_slots_up_to_eight(monkeypatch, top_k):
    args = with_live_slots(install(monkeypatch, "dcu-torch"), "unpermute", top_k)
    assert_right("unpermute", args)
    assert mh.explain(mh.unpermute, *args).backend == ("dcu" if top_k <= 8 else "composite")


def test_lightop_gathers_more_tokens_than_a_grid_has_rows(monkeypatch):
    target = install(monkeypatch, "dcu-torch")
    rows, row_of = np.arange(56).reshape(7, 8), np.arange(2 * 65538).reshape(-1, 2) % 7
    assert_right("unpermute", (target.tensor(rows, "bfloat16"), target.tensor(row_of, "int32")), backend="dcu")


@pytest.mark.parametrize("op", ["grouped_gemm", "swiglu", "unpermute"])
def test_lightop_in_its_older_layout(monkeypatch, op):
    assert_right(op, arguments(install(monkeypatch, "dcu-torch", "older layout"), op), backend="dcu")


def test_lightop_gemm_is_not_called_without_its_assembly(monkeypatch):
    args = arguments(install(monkeypatch, "dcu-torch", "no code objects"), "grouped_gemm")
    with pytest.raises(mh.UnsupportedError, match=r"gfx928/groupgemm/groupgemm_bf16_MT256X256X64_TN\.co"):
        mh.grouped_gemm(*args, backend="dcu")


def test_lightop_gemm_keeps_to_the_device_that_it_was_loaded_for(monkeypatch):
    args = arguments(install(monkeypatch, "dcu-torch"), "grouped_gemm")
    path = f"{os.environ['LIGHTOP_ASM_DIR']}groupgemm/groupgemm_bf16_MT256X256X64_TN.co"
    monkeypatch.setattr("moe_hal.backends.dcu._lightop._loaded_for", {path: Device("cuda", 1)})
    with pytest.raises(mh.UnsupportedError, match="for one device in a process, and that is cuda:1"):
        mh.grouped_gemm(*args, backend="dcu")


def test_lightop_gemm_leaks_only_for_who_asks_for_it(monkeypatch):
    target = install(monkeypatch, "dcu-torch")
    assert_right("experts", arguments(target, "experts"))
    assert "leaks" in mh.explain(mh.grouped_gemm, *arguments(target, "grouped_gemm")).rejected["dcu:lightop"]
    assert sys.modules["lightop.gemm_ops"].grougemm_bf16_fp16.leaked_tables == 0
