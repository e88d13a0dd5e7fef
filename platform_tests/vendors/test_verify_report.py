"""`verify --report`, and what `info` says of kernels that Paddle lacks."""

import json

import numpy as np
import pytest

import moe_hal as mh
from moe_hal._cli import main
from moe_hal._frameworks import CPU, framework_named
from moe_hal.plugin import Backend, Kernel, run_call
from moe_hal.testing import Target, conformance


@pytest.fixture
def verify(add_backends, tmp_path, monkeypatch):
    """Verifies one `unpermute` kernel, and returns the exit status and the report."""
    monkeypatch.setattr("moe_hal._cli._evidence._TOKENS", (2,))
    monkeypatch.setattr("moe_hal._cli._evidence._ROUNDS", 1)
    monkeypatch.setattr("moe_hal._dispatch.platform.installed_frameworks", lambda: ["numpy"])
    monkeypatch.setenv("MOE_HAL_BACKEND", "composite")  # so that nothing is compiled
    path = tmp_path / "report.json"

    def run(*kernels):
        add_backends(
            Backend(
                "acme",
                lambda: [Kernel("unpermute", run.__name__, run) for run in kernels],
                trusted=True,
                priority=-2000,
            )
        )
        try:
            status = main(["verify", "--framework=numpy", "--op=unpermute", "--backend=acme", f"--report={path}"])
        except SystemExit as stop:
            status = stop.code
        return status, json.loads(path.read_text())

    return run


def right(call):
    return run_call(call, "composite")


def unweighted(call):
    return right(call._replace(weights=None))


@pytest.mark.parametrize(("kernel", "passed"), [(right, True), (unweighted, False)])
def test_report_has_the_versions_the_device_every_case_and_a_benchmark(verify, kernel, passed):
    status, report = verify(kernel)
    assert (status == 0, report["passed"], not report["problems"], report["finished"]) == (passed,) * 3 + (True,)
    assert (report["info"]["version"], report["packages"]["numpy"]) == (mh.__version__, np.__version__)
    assert [device["platform"] for device in report["devices"]] == [Target("numpy").platform]
    assert report["variables"]["MOE_HAL_BACKEND"] == "composite"
    assert [case["name"] for case in report["kernels"][0]["cases"]] == [c.name for c in conformance.cases("unpermute")]
    (result,) = report["benchmark"][0]["results"]
    assert (result["op"], result["tokens"]) == ("unpermute", 2) and result["seconds"]["moe_hal"] > 0


def test_report_outlives_a_kernel_that_ends_the_process(verify):
    def exits(call):
        raise SystemExit(0)

    _, report = verify(right, exits)
    assert not report["finished"] and "passed" not in report
    assert [(row["kernel"], row["status"]) for row in report["kernels"]] == [("acme:right", "pass")]


def test_report_that_cannot_be_written_fails_before_any_case_runs(tmp_path, capsys):
    assert main(["verify", "--report", str(tmp_path / "missing" / "report.json")]) == 1
    assert capsys.readouterr().err.startswith("verify: [Errno 2]")


def test_info_asks_for_paddle_s_kernels_by_their_real_names():
    pytest.importorskip("paddle")
    assert framework_named("paddle")._missing_kernels(CPU) == []
