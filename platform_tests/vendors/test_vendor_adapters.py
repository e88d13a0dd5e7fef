"""Each vendor adapter against stand-ins for the vendor's ops: faithful ones, subtly wrong ones, and none."""

import dataclasses
import gc
import sys
import warnings
import weakref

import numpy as np
import pytest
import support_survey
from vendor_stand_ins import VENDORS, install, install_ops, pose_as
from vendor_stand_ins.hpu import paddlenlp_ops

import moe_hal as mh
from moe_hal._base.errors import KernelFailedError
from moe_hal._cli import main
from moe_hal.testing import Target, assert_close, conformance, random_routing, random_weights, reference

pytestmark = pytest.mark.filterwarnings("error::moe_hal.FallbackWarning", "ignore:invalid value encountered")

SERVED = [
    ("xpu-paddle", "experts"),
    ("xpu-torch", "experts"),
    ("xpu-torch", "swiglu"),
    ("hpu-paddle", "experts"),
    ("hpu-torch", "experts"),
    *(("dcu-torch", op) for op in ("swiglu", "unpermute")),
    *(("paddle_native-paddle", op) for op in ("permute", "grouped_gemm", "swiglu", "unpermute", "experts")),
]
FUSED = ["xpu-paddle", "xpu-torch", "hpu-paddle", "hpu-torch"]


def backend_of(vendor):
    return vendor.partition("-")[0]


def arguments(target, op, dtype="bfloat16", tokens=24, experts=6, top_k=2, **options):
    rng = np.random.default_rng(1)
    weights = target.weights(random_weights(experts, 32, 16, dtype, **options))
    factors, ids = map(target.tensor, random_routing(tokens, experts, top_k))
    x = target.tensor(rng.standard_normal((tokens, 32)), dtype)
    return {
        "permute": (x, ids, experts),
        "grouped_gemm": (x, weights.gate_up, target.tensor([0, 3, 3, 9, 10, 20, 22], "int32")),
        "swiglu": (x,),
        "unpermute": (x, ids, factors),
        "experts": (x, (factors, ids), weights),
    }[op]


def assert_right(op, args, **kwargs):
    result, expected = getattr(mh, op)(*args, **kwargs), getattr(reference, op)(*args)
    assert_close(*((result.rows, expected.rows) if op == "permute" else (result, expected)))


@pytest.mark.parametrize(("vendor", "op"), SERVED)
def test_adapter_is_chosen(monkeypatch, vendor, op):
    args = arguments(install(monkeypatch, vendor), op)
    assert mh.explain(getattr(mh, op), *args).backend == backend_of(vendor)


@pytest.mark.parametrize(
    ("vendor", "op"),
    [
        *SERVED,
        ("dcu-torch", "grouped_gemm"),
        *((vendor, "route") for vendor in ("xpu-paddle", "xpu-torch", "dcu-torch")),
    ],
)
def test_adapter_passes_the_conformance_suite(monkeypatch, vendor, op):
    target, small = install(monkeypatch, vendor), [case for case in conformance.cases(op) if not case.large]
    for kernel in [name for name in conformance.kernels(target, op) if name.startswith(f"{backend_of(vendor)}:")]:
        # The extra cases are for the newer formats, of which the vendors take only MXFP4.
        is_mxfp4 = kernel in ("hpu:habana_mxfp4", "hpu:habana_gpt_oss")
        cases = [case for case in small if ("mxfp4" in case.name if is_mxfp4 else not case.extra)]
        results = [conformance.run(case, target, kernel) for case in cases]
        assert [str(result) for result in results if result.status == "fail"] == []
        assert any(result.status == "pass" for result in results), kernel
        declined = [case for case, result in zip(cases, results, strict=True) if result.status == "unsupported"]
        assert not [case for case in declined if support_survey.takes_all_of(case, target, kernel)]


@pytest.mark.parametrize("vendor", ["dcu-torch", "paddle_native-paddle"])
@pytest.mark.parametrize("offsets", [[-5, 4, 2, 9, 9, 2**40, 3], [7] * 7, [0, 0, 0, 0, 0, 0, 24]])
def test_native_gemm_reads_offsets_as_the_contract_does(monkeypatch, vendor, offsets):
    target = install(monkeypatch, vendor)
    rows, weights, _ = arguments(target, "grouped_gemm")
    assert_right("grouped_gemm", (rows, weights, target.tensor(offsets, "int64")), backend=backend_of(vendor))


@pytest.mark.parametrize("ids", [[[0, 5], [5, 2]], [[3, 3], [2**32 + 1, 3]], [[-1, 6], [-7, -1]]])
def test_paddle_permute_with_alignment(monkeypatch, ids):
    target = install(monkeypatch, "paddle_native-paddle")
    args = target.tensor(np.arange(16).reshape(2, 8), "bfloat16"), target.tensor(ids, "int64"), 6, 4
    for got, expected in zip(mh.permute(*args, backend="paddle_native"), reference.permute(*args), strict=True):
        assert_close(got, expected, 0)


@pytest.mark.parametrize(
    ("vendor", "package", "name", "count"),
    [
        ("dcu-torch", "lightop.moe", "ep_gather", 1),
        ("paddle_native-paddle", "paddle.incubate.nn.functional", "batched_gemm", 2),
    ],
)
def test_composite_experts_is_built_on_the_native_primitives(monkeypatch, vendor, package, name, count):
    target, module = install(monkeypatch, vendor), sys.modules[package]
    args, calls, op = arguments(target, "experts", activation="gelu"), [], getattr(module, name)
    assert_right("experts", args)
    monkeypatch.setattr(module, name, lambda *args: calls.append(1) or op(*args))
    assert_right("experts", args)
    assert len(calls) == count


@pytest.mark.parametrize(
    ("vendor", "op", "fault", "options"),
    [
        ("xpu-paddle", "experts", "swapped halves", {}),
        ("xpu-paddle", "experts", "int8 range", {"quantization": "int8"}),
        ("xpu-torch", "experts", "rough sigmoid", {}),
        ("xpu-torch", "swiglu", "rough sigmoid", {"dtype": "float16"}),
        ("hpu-paddle", "experts", "exclusive range", {}),
        ("hpu-torch", "experts", "exclusive range", {"layout": "in_out"}),
        ("dcu-torch", "swiglu", "swapped halves", {}),
        ("dcu-torch", "unpermute", "no skipping", {}),
        ("paddle_native-paddle", "permute", "unstable order", {}),
        ("paddle_native-paddle", "grouped_gemm", "tf32", {"dtype": "float32"}),
        ("paddle_native-paddle", "swiglu", "rough sigmoid", {"dtype": "float32"}),
        ("paddle_native-paddle", "unpermute", "ignored weights", {}),
        ("paddle_native-paddle", "experts", "ignored weights", {"layout": "in_out"}),
    ],
)
def test_subtly_wrong_op_is_demoted_with_one_warning(monkeypatch, vendor, op, fault, options):
    target = install(monkeypatch, vendor, fault)
    args = arguments(target, op, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_right(op, args)
        assert_right(op, arguments(target, op, tokens=25, **options))
    assert sum(f"its {op} kernel" in str(warning.message) for warning in caught) == 1
    explanation = mh.explain(getattr(mh, op), *args)
    assert explanation.backend == "composite"
    assert "failed its first-use check" in str(explanation)
    with pytest.raises(KernelFailedError, match="failed its first-use check"):
        getattr(mh, op)(*args, backend=backend_of(vendor))


def test_wrong_op_that_is_forced_raises(monkeypatch):
    args = arguments(install(monkeypatch, "dcu-torch", "whole tiles only"), "grouped_gemm")
    with pytest.raises(KernelFailedError, match="failed its first-use check"):
        mh.grouped_gemm(*args, backend="dcu")


def test_paddle_fault_in_int8_leaves_bf16_in_use(monkeypatch):
    target = install(monkeypatch, "xpu-paddle", "int8 range")
    assert mh.explain(mh.experts, *arguments(target, "experts")).backend == "xpu"
    with pytest.warns(mh.FallbackWarning):
        assert mh.explain(mh.experts, *arguments(target, "experts", quantization="int8")).backend == "composite"
    assert mh.explain(mh.experts, *arguments(target, "experts", tokens=3)).backend == "xpu"


def test_paddle_xpu_serves_int8(monkeypatch):
    args = arguments(install(monkeypatch, "xpu-paddle"), "experts", quantization="int8")
    assert_right("experts", args, backend="xpu")
    scale = args[2].down_scale
    scale[1] = scale[1] * 8
    assert_right("experts", args, backend="xpu")


@pytest.mark.parametrize("vendor", [*FUSED, "dcu-torch"])
def test_missing_package_warns_once_and_shows_in_info(monkeypatch, capsys, vendor):
    framework, hardware, ops = VENDORS[vendor]
    target = pose_as(monkeypatch, framework, hardware)
    for package in ops(None).keys() - {framework}:
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.warns(mh.FallbackWarning, match="cannot be imported") as caught:
        assert_right("experts", arguments(target, "experts"))
        assert_right("experts", arguments(target, "experts", tokens=5))
        assert main(["info", "--platform", backend_of(vendor)]) == 0
    assert sum(warning.category is mh.FallbackWarning for warning in caught) == 1
    assert "cannot be imported" in capsys.readouterr().out


@pytest.mark.parametrize("vendor", FUSED)
@pytest.mark.parametrize(
    ("options", "kwargs", "reason"),
    [
        ({"biases": True}, {}, "no biases"),
        ({"interleaved": True}, {}, "not interleaved"),
        ({"activation": "clamped_silu"}, {}, "not clamped_silu"),
        ({}, {"weight_at": "input"}, "not input"),
        ({}, {"weight_at": "activation"}, "not activation"),
        ({}, {"batch_invariant": True}, "batch invariance"),
    ],
)
def test_fused_op_objects_to_what_it_cannot_honour(monkeypatch, vendor, options, kwargs, reason):
    args = arguments(install(monkeypatch, vendor), "experts", **options)
    with pytest.raises(mh.UnsupportedError, match=reason):
        mh.experts(*args, **kwargs, backend=backend_of(vendor))


@pytest.mark.parametrize("vendor", FUSED)
def test_weights_are_never_repacked(monkeypatch, vendor):
    target = install(monkeypatch, vendor)
    x, routing, weights = arguments(target, "experts")
    strided = dataclasses.replace(weights, down=target.tensor(np.ones((6, 32, 20)), "bfloat16")[:, :, :16])
    if not target.fw.is_contiguous(strided.down):
        with pytest.raises(mh.UnsupportedError, match="strided"):
            mh.experts(x, routing, strided, backend=backend_of(vendor))

    assert_right("experts", (x, routing, weights), backend=backend_of(vendor))
    target.fw.copy_into(weights.down, target.tensor(random_weights(6, 32, 16, "bfloat16", seed=9).down))
    assert_right("experts", (x, routing, weights), backend=backend_of(vendor))


def test_gaudi_views_follow_new_storage_and_die_with_their_holder(monkeypatch):
    target = install(monkeypatch, "hpu-torch")
    x, routing, weights = arguments(target, "experts")
    assert_right("experts", (x, routing, weights), backend="hpu")
    weights.down.data = weights.down * 2
    assert_right("experts", (x, routing, weights), backend="hpu")
    holder = weakref.ref(weights)
    del weights
    gc.collect()
    assert holder() is None


def test_paddle_gaudi_op_with_a_chunk_size(monkeypatch):
    target = pose_as(monkeypatch, "paddle", "gaudi")
    (older,) = paddlenlp_ops(None)["paddlenlp_ops"]

    def mixture_of_experts(x, ids, weights, gate_ups, downs, permuted, activation, first, last, measure, chunk_size):
        assert chunk_size == 0
        return older(x, ids, weights, gate_ups, downs, permuted, activation, first, last, measure)

    install_ops(monkeypatch, {"paddlenlp_ops": [mixture_of_experts]})
    assert_right("experts", arguments(target, "experts"), backend="hpu")


def test_kunlun_ops_objects_beyond_its_experts(monkeypatch):
    target = install(monkeypatch, "xpu-torch")
    x, routing, _ = arguments(target, "experts")
    with pytest.raises(mh.UnsupportedError, match="at most 512 experts, not 513"):
        mh.experts(x, routing, target.weights(random_weights(513, 32, 8, "bfloat16")), backend="xpu")


def test_paddle_wrapper_without_a_kernel_is_not_called():
    paddle = pytest.importorskip("paddle")
    target = Target("paddle")
    for op, kernel in [("permute", "moe_permute"), ("grouped_gemm", "batched_gemm"), ("swiglu", "swiglu")]:
        with pytest.raises(mh.UnsupportedError, match=f"has no {kernel} kernel for bfloat16 on cpu"):
            getattr(mh, op)(*arguments(target, op), backend="paddle_native")
    if not paddle.__version__.startswith("2."):
        assert_right("swiglu", arguments(target, "swiglu", "float32"), backend="paddle_native")
