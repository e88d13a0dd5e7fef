"""The conformance suite on the emulator."""

import pytest
from emulated_cards import CARDS

from moe_hal._dispatch import registry
from moe_hal.testing import conformance


def _is_portable(kernel):
    return kernel.name not in ("wgmma", "mma") and kernel.op != "layer"  # whose router uses NVIDIA's tensor cores


def _runs():
    for card, (backend, _) in CARDS.items():
        for kernel in registry.backends()[backend].kernels():
            for case in conformance.cases(kernel.op) if _is_portable(kernel) else ():
                if not case.large:
                    yield pytest.param(card, f"{backend}:{kernel.name}", case, id=f"{card}-{kernel.name}-{case}")


@pytest.mark.parametrize(("card", "kernel", "case"), list(_runs()))
def test_case(emulate, card, kernel, case):
    result = conformance.run(case, emulate(card), kernel)
    if result.status == "unsupported":
        pytest.skip(result.detail)
    assert result.status == "pass", result.detail
