"""The conformance suite on the emulator. Dispatch chooses among the card's own kernels, and nothing falls back.

Compiling is most of the cost, so the cards share out the cases. The other pairs are marked `exhaustive`.
"""

import gc

import pytest
from emulated_cards import backend_of

from moe_hal.backends import hip
from moe_hal.backends.hip._targets import WITH_MATRIX_STEP
from moe_hal.testing import conformance

WARP_SIZES = ("sm_80", "gfx906")  # 32 lanes and 64. Both multiply on the SIMT GEMM
LAYOUTS = ("gfx942", "gfx936")  # MFMA and MMAC
PRODUCTS = ("grouped_gemm", "experts", "masked_experts")
PORTABLE_OPS = dict.fromkeys(kernel.op for kernel in hip.BACKEND.kernels())
# These take seconds each, and other cases reach the same code.
LONG = ("H=1088", "H=640", "extreme batches")


def share_of(case, turn):
    """The cards that always run a case."""
    if case.large or case.extra or any(words in case.name for words in LONG):
        return ()
    by_lanes, by_layout = WARP_SIZES[turn // 2 % 2], LAYOUTS[turn // 2 % 2]
    if case.op == "grouped_gemm":
        return WARP_SIZES[turn % 2], by_layout
    if case.op in PRODUCTS:
        return (by_lanes if turn % 2 else by_layout,)
    return (WARP_SIZES[turn % 2],) if case.op == "swiglu" else WARP_SIZES  # its lanes never meet


def _runs():
    for op in PORTABLE_OPS:
        for turn, case in enumerate(sorted(conformance.cases(op), key=lambda case: case.extra)):
            for card in WARP_SIZES + LAYOUTS * (op in PRODUCTS):
                marks = [] if card in share_of(case, turn) else [pytest.mark.exhaustive]
                yield pytest.param(card, case, id=f"{card}-{case}", marks=marks)


@pytest.mark.parametrize(("card", "case"), list(_runs()))
def test_case(emulate, card, case):
    if case.large:
        gc.collect()  # the last such case's gigabytes may still be reserved
    result = conformance.run(case, emulate(card), backend_of(card))
    if result.status == "unsupported":  # expected_support/ holds what may be
        pytest.skip(result.detail)
    assert result.status == "pass", result.detail


@pytest.mark.parametrize("card", [target for target in WITH_MATRIX_STEP if target not in LAYOUTS])
@pytest.mark.parametrize("name", ["64->128 bfloat16 in_out", "72->136 float16 out_in"])
def test_every_other_target_has_both_matrix_steps(emulate, card, name):
    (case,) = [case for case in conformance.cases("grouped_gemm") if case.name == name]
    result = conformance.run(case, emulate(card), "hip:matrix")
    assert result.status == "pass", result.detail
