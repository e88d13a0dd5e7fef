"""The CPU's kernels take what expected_support/ says. The tests of CUDA and of the vendors check their own."""

import dataclasses

import pytest
from support_survey import survey

from moe_hal._dispatch import registry
from moe_hal.testing import Target


@pytest.mark.parametrize("framework", ["numpy", "paddle", "torch"])
def test_expected_support(expected_support, framework):
    pytest.importorskip(framework)
    expected_support(f"cpu-{framework}", Target(framework), "cpu", "composite")


def test_one_refused_step_shows_in_the_survey(monkeypatch):
    kernels = registry.kernels_of(registry.backends()["cpu"])
    (kernel,) = [kernel for kernel in kernels if kernel.op == "swiglu"]

    def surveyed(objection):
        monkeypatch.setattr(registry, "kernels_of", lambda backend: [dataclasses.replace(kernel, objection=objection)])
        return survey(Target("numpy"), ["cpu"])

    assert "declines" not in surveyed(lambda call: None)
    assert "declines everything" in surveyed(lambda call: "no")
    assert "(1 of " in surveyed(lambda call: "misaligned" if call.x.ctypes.data % 4 else None)
