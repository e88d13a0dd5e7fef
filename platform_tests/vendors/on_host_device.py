"""Tests for a process in which Paddle has loaded the host-memory intel_hpu. test_host_device.py starts it."""

import functools
import json
import re

import numpy as np
import pytest
from vendor_stand_ins import install_ops
from vendor_stand_ins.hpu import key_operands_by_address, paddlenlp_ops

import moe_hal as mh
from moe_hal._cli import main
from moe_hal._frameworks import Device
from moe_hal.testing import Target, assert_close, conformance, random_routing, random_weights, reference
from moe_hal.testing._trial import Trial

HPU = Target("paddle", Device("intel_hpu", 0))


def is_run_here(case):
    """Each op costs 40 times what it does on the CPU, because Paddle starts a thread for every copy there and back."""
    if case.large or re.search("batch invariance, (?!float16)", case.name):  # the large ones need strided views
        return False
    # The composites read a format in grouped_gemm alone, so its variations need not be repeated in whole layers.
    return not case.extra or case.op == "grouped_gemm" or case.name.startswith("updates in place")


CASES = [
    pytest.param(case, marks=[pytest.mark.full] if index % 8 else [])
    for index, case in enumerate(filter(is_run_here, conformance.cases()))
]


def layer(target):
    x = target.tensor(np.random.default_rng(0).standard_normal((9, 32)), "bfloat16")
    routing = tuple(map(target.tensor, random_routing(9, 4, 2)))
    return x, routing, target.weights(random_weights(4, 32, 16, "bfloat16"))


def test_detection(capsys):
    assert mh.current_platform().is_hpu() and mh.platform_of(HPU.tensor([1.0])).is_hpu()
    assert mh.platform_of(Target("paddle").tensor([1.0])).is_cpu()
    with pytest.warns(mh.FallbackWarning, match="paddlenlp_ops cannot be imported"):
        assert main(["info", "--json", "--platform", "hpu"]) == 0
    (report,) = json.loads(capsys.readouterr().out)["targets"]
    assert {"clip", "floor_divide"} <= set(report["left_to_the_host"])
    assert report["devices"] == ["intel_hpu:0", "intel_hpu:1"]
    chosen = {(choice["backend"], choice["kernel"]) for choice in report["ops"].values()}
    assert chosen == {("composite", "static"), ("composite", "parts")}


def test_kernels_that_the_device_lacks_are_not_left_to_the_cpu():
    rejected = mh.explain(mh.swiglu, HPU.tensor(np.ones((2, 8)), "float32")).rejected
    assert "has no swiglu kernel for float32 on intel_hpu" in rejected["paddle_native:swiglu"]


def test_vendor_op_runs_on_the_tensors_device_with_the_callers_weights(monkeypatch):
    import paddle

    second, seen = Target("paddle", Device("intel_hpu", 1)), []
    (real,) = paddlenlp_ops(None)["paddlenlp_ops"]

    def mixture_of_experts(*args):
        seen.append((paddle.device.get_device(), [view.data_ptr() for view in args[4]]))
        return real(*args)

    install_ops(monkeypatch, {"paddlenlp_ops": [mixture_of_experts]})
    x, routing, weights = layer(second)
    y = mh.experts(x, routing, weights, backend="hpu")
    assert_close(y, reference.experts(x, routing, weights))
    assert seen[-1] == ("intel_hpu:1", [weights.down.data_ptr() + expert * 32 * 16 * 2 for expert in range(4)])
    assert (second.fw.device(y), paddle.device.get_device()) == (second.device, "intel_hpu:0")


@pytest.fixture
def second_device(monkeypatch):
    """intel_hpu:1, under the rule of Paddle's GPUs and XPUs: an op runs on the current device, whatever its inputs'."""
    import paddle

    def on_the_current_device(op):
        def run(*args, **kwargs):
            places = {str(tensor.place) for tensor in args if isinstance(tensor, paddle.Tensor)} - {"Place(cpu)"}
            assert places <= {f"Place({paddle.get_device()})"}, f"{op.__name__} ran on another device than {places}"
            return op(*args, **kwargs)

        return run

    for name in ("assign", "cumsum", "index_select", "matmul", "max", "sum", "where"):
        monkeypatch.setattr(paddle, name, on_the_current_device(getattr(paddle, name)))
    for name in ("astype", "__setitem__", "__add__", "__mul__", "__ge__"):
        monkeypatch.setattr(paddle.Tensor, name, on_the_current_device(getattr(paddle.Tensor, name)))
    yield Target("paddle", Device("intel_hpu", 1))
    assert paddle.get_device() == "intel_hpu:0"


def test_ops_and_layers_run_on_their_tensors_device(second_device):
    x, _, weights = layer(second_device)
    router, config = second_device.tensor(np.eye(4, 32), "bfloat16"), mh.RouterConfig(2, renormalize=True)
    routing = mh.route(x[:, :4], config, backend="composite")
    expected = reference.experts(x, routing, weights)
    assert_close(mh.experts(x, routing, weights, backend="composite"), expected)
    assert_close(mh.MoELayer(router, config, weights, backend="composite")(x), expected)
    assert_close(weights.quantize("int8").dequantize("float32").down, weights.down, 0.01)


def test_weights_and_records_are_written_on_their_own_device(second_device):
    (_, (_, ids), weights), new = layer(second_device), random_weights(4, 32, 16, seed=1)
    mh.rl.update_weights(weights, second_device.weights(new))
    assert_close(weights.down, new.down)
    assert_close(mh.parallel.shard_intermediate(weights, 1, 2).down, new.down[:, :, 8:])
    record = mh.rl.RoutingRecord(second_device.tensor(np.zeros((9, 1, 2)), "int32"), 4)
    positions = second_device.tensor(np.arange(9))
    record.write(0, positions, ids)
    assert_close(record.read(0, positions), ids, 0)


def test_fp8_tensors_with_no_rows_stay_on_the_device():
    rows = HPU.tensor(np.zeros((0, 128)), "float8_e4m3fn")
    assert {HPU.fw.device(tensor) for tensor in (rows, HPU.fw.clone(rows))} == {HPU.device}


def test_wrong_vendor_op_is_demoted_and_fails_the_suite(monkeypatch):
    install_ops(monkeypatch, paddlenlp_ops("exclusive range"))
    with pytest.warns(mh.FallbackWarning, match="failed its first-use check"):
        assert_close(mh.experts(*layer(HPU)), reference.experts(*layer(HPU)))
    assert conformance.run(conformance.cases("experts")[0], HPU, "hpu:paddlenlp_ops").status == "fail"


@pytest.mark.parametrize("case", CASES, ids=str)
def test_conformance(monkeypatch, case):
    """The vendor's op serves what it can, and the composites the rest."""
    install_ops(monkeypatch, paddlenlp_ops(None))
    key_operands_by_address(monkeypatch)
    # The arithmetic is the CPU's, where the same cases show that a second call repeats the bits.
    monkeypatch.setattr(Trial, "run", functools.partialmethod(Trial.run, repeat=False))
    result = conformance.run(case, HPU, "composite" if "batch invariance" in case.name else conformance.DEFAULT)
    assert result.status == "pass", str(result)
