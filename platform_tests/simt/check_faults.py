"""The emulator can fail: each fault is written into a real source, and a case that passed no longer does."""

import functools

import emulator
import numpy as np
import pytest
from emulated_cards import backend_of

import moe_hal as mh
from moe_hal.backends._gpu import params, program
from moe_hal.testing import assert_close, conformance, random_routing, random_weights, reference

SORTING = next(case for case in conformance.cases("permute") if case.name.startswith("E=160"))  # more than a warp has
ROUTING, PRODUCT = conformance.cases("route")[0], conformance.cases("grouped_gemm")[0]

# The card, the case, the file, and what is replaced there by what.
FAULTS = {
    "no barrier in the sort": ("sm_80", SORTING, "sort.cu", "value;\n  __syncthreads();", "value;"),
    "no barrier before a stage is read": (
        "gfx942",
        PRODUCT,
        "gemm_matrix.cu",
        "stage);\n    __syncthreads();",
        "stage);",
    ),
    "no barrier before it is overwritten": ("gfx942", PRODUCT, "gemm_matrix.cu", "__syncthreads();\n    next", "next"),
    "no barrier within a warp": ("gfx906", ROUTING, "route.cuh", "  __syncwarp();\n  int better", "  int better"),
    "the wrong lane": ("sm_80", SORTING, "sort.cu", "lane == WARP_SIZE - 1", "lane == WARP_SIZE - 2"),
    "the last of 32 lanes, out of 64": ("gfx906", SORTING, "sort.cu", "lane == WARP_SIZE - 1", "lane == 31"),
    "a mask of 32 lanes, out of 64": ("gfx906", ROUTING, "route.cuh", "const LaneMask leaders", "const u32 leaders"),
    "MFMA's layout on MMAC": ("gfx936", PRODUCT, "matrix_step.cuh", "lane % 4 * 4 + lane % 16 / 4", "lane % 16"),
}


@pytest.fixture
def spoil(monkeypatch):
    def replace(card, file, old, new):
        files = program.sources(backend_of(card))
        assert files[file].count(old) == 1
        monkeypatch.setitem(files, file, files[file].replace(old, new))
        monkeypatch.setattr(emulator, "library_of", functools.cache(emulator.library_of.__wrapped__))

    return replace


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_kernel_fails_a_case(emulate, spoil, fault):
    card, case, *change = FAULTS[fault]
    target = emulate(card)
    assert conformance.run(case, target, backend_of(card)).status == "pass"
    spoil(card, *change)
    result = conformance.run(case, target, backend_of(card))
    assert result.status == "fail" and "does not compile" not in result.detail


@pytest.mark.parametrize("card", ["sm_80", "gfx906"])
def test_two_swapped_pointers_fail_a_case(emulate, monkeypatch, card):
    pack = params.ROUTE.pack
    swapped = params.ROUTE._replace(pack=lambda weights=0, ids=0, **rest: pack(weights=ids, ids=weights, **rest))
    monkeypatch.setattr(params, "ROUTE", swapped)
    result = conformance.run(ROUTING, emulate(card), backend_of(card))
    assert result.status == "fail" and "ids" in result.detail


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("if (lane == 0) before = 0;", "if (lane == 0) before = __shfl_xor_sync(ALL_LANES, 0, 1);", "deadlock"),
        ("if (lane >= step) value =", "if (lane < step) __syncwarp(); else value =", "different cross-lane"),
    ],
)
def test_lanes_that_part_ways_are_reported(emulate, spoil, old, new, complaint):
    spoil("sm_80", "sort.cu", old, new)
    assert complaint in conformance.run(SORTING, emulate("sm_80"), "cuda").detail


def test_the_first_use_check_demotes_a_gemm_with_the_wrong_layout(emulate, spoil):
    card, _, *change = FAULTS["MFMA's layout on MMAC"]
    spoil(card, *change)
    target, weights = emulate(card, trusted=False), random_weights(4, 64, 64, "bfloat16")
    x, routing = np.random.default_rng(0).standard_normal((20, 64)).astype("bfloat16"), random_routing(20, 4, 2)
    arguments = target.tensor(x), tuple(map(target.tensor, routing)), target.weights(weights)
    with pytest.warns(mh.FallbackWarning, match="hip:matrix, because it failed its first-use check"):
        assert mh.explain(mh.experts, *arguments).kernel == "simt"
    assert_close(mh.experts(*arguments), reference.experts(x, routing, weights))
