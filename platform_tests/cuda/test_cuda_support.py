"""On each generation of card, the CUDA kernels take what expected_support/ says."""

import pytest
from stand_in_driver import StandInDriver

from moe_hal.testing import Target


@pytest.mark.parametrize("capability", [80, 90])
def test_expected_support(expected_support, monkeypatch, capability):
    pytest.importorskip("torch")
    target = Target("torch")
    StandInDriver(capability).install(monkeypatch, target.fw).defer_compiling(monkeypatch)
    expected_support(f"cuda-sm{capability}", target, "cuda")
