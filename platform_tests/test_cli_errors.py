"""A bad option or variable ends a command with a message that names it, and never with a traceback."""

import os
import subprocess
import sys

import pytest

from moe_hal._cli import main
from moe_hal._dispatch.dispatcher import forget_choices

BENCH = ["bench", "--framework", "numpy", "--rounds", "1", "--op", "swiglu", "--tokens", "2", "--shape", "4,2,8,8"]
DEMO = ["demo", "--framework", "numpy", "--tokens", "2"]
VERIFY = ["verify", "--framework", "numpy", "--op", "swiglu", "--backend"]


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr("moe_hal._dispatch.platform.installed_frameworks", lambda: ["numpy"])
    monkeypatch.setattr("moe_hal._cli.info.installed_frameworks", lambda: ["numpy"])

    def run(arguments):
        forget_choices()
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([*BENCH, "70000,1,8,8"], 2, "E = 70000; expected 1 to 65536"),
        ([*BENCH, "2000,1025,8,8"], 2, "K = 1025"),
        ([*BENCH, "2,1,1048577,8"], 2, "H = 1048577"),
        ([*BENCH, "2,1,8,524289"], 2, "I = 524289"),
        ([*BENCH, "--tokens", "9" * 30], 2, "--tokens is 999"),
        ([*BENCH[:-1], "65536,1,8,8", "--tokens", "1000000000"], 1, "is skipped: it needs"),
        ([*BENCH, "--rounds", "0"], 2, "'0' is not a positive"),
        ([*DEMO, "--tokens", "-1"], 2, "--tokens is -1"),
        ([*DEMO, "--device", "abacus:x"], 2, "device is 'abacus:x'"),
        ([*VERIFY, "cpu:nonsense"], 1, "--backend is 'cpu:nonsense'; expected one of composite, "),
        (["verify", "--platform", "abacus"], 1, "found no abacus device"),
    ],
)
def test_a_bad_option_is_named(run, arguments, status, message):
    found, printed = run(arguments)
    assert found == status and message in printed, printed


@pytest.mark.parametrize("command", [DEMO, BENCH], ids=["demo", "bench"])
@pytest.mark.parametrize(
    ("name", "value", "status", "message"),
    [
        ("MOE_HAL_BACKEND", "nonsense", 2, "MOE_HAL_BACKEND: backend is 'nonsense'; expected one of"),
        ("MOE_HAL_BACKEND", "hpu", 1, "MOE_HAL_BACKEND: backend 'hpu' cannot serve"),
        ("MOE_HAL_BACKEND", "cpu:nonsense", 1, "kernel 'nonsense'"),
        ("MOE_HAL_NUM_THREADS", "many", 2, "MOE_HAL_NUM_THREADS is 'many'; expected 1 to"),
        ("MOE_HAL_NUM_THREADS", "0", 2, "MOE_HAL_NUM_THREADS is '0'"),
    ],
)
def test_a_bad_variable_is_named(run, monkeypatch, command, name, value, status, message):
    monkeypatch.setenv(name, value)
    found, printed = run(command)
    assert found == status and message in printed, printed


def test_the_commands_that_diagnose_report_a_bad_variable(run, monkeypatch):
    monkeypatch.setenv("MOE_HAL_NUM_THREADS", "many")
    status, printed = run([*VERIFY, "cpu"])
    assert status == 1 and "MOE_HAL_NUM_THREADS is 'many'" in printed
    monkeypatch.setenv("MOE_HAL_BACKEND", "nonsense")
    status, printed = run(["info"])
    assert status == 0 and "backend is 'nonsense'" in printed


def test_a_framework_that_does_not_import_is_named(run, monkeypatch):
    def broken(name):
        raise OSError("libcudnn.so.9: cannot open shared object file")

    monkeypatch.setattr("moe_hal._cli.demo.framework_named", broken)
    assert run(DEMO) == (1, "demo: libcudnn.so.9: cannot open shared object file\n")


def test_a_closed_pipe_is_no_error():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([sys.executable, "-m", "moe_hal", *BENCH], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (1, b"")
