"""The shipped conformance suite, one test per case so that workers share the compiles."""

import gc

import pytest

from moe_hal._frameworks import FRAMEWORKS
from moe_hal.testing import conformance

CASES = [case for case in conformance.cases() if not case.large]


def kernels_to_run(case, target):
    """An accelerator runs every kernel. On the CPU the frameworks take turns, to keep the tests short.

    Each case still meets every kernel and every framework there. `python -m moe_hal verify` runs all pairs.
    """
    kernels = conformance.kernels(target, case.op)
    if target.device.kind != "cpu" or case.op == "route":
        return kernels
    turn = (conformance.cases().index(case) + FRAMEWORKS.index(target.framework)) % len(FRAMEWORKS)
    return kernels[turn :: len(FRAMEWORKS)]


def check(cases, target):
    results = [conformance.run(case, target, kernel) for case in cases for kernel in kernels_to_run(case, target)]
    if all(result.status == "unsupported" for result in results):
        results = [conformance.run(case, target) for case in cases]
    failures = [str(result) for result in results if result.status == "fail"]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    if not any(result.status == "pass" for result in results):
        pytest.skip("; ".join(result.detail for result in results))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(case, target):
    check([case], target)


def test_addresses_past_2_to_the_31(target):
    # One test for all ops, so that parallel workers do not each reserve gigabytes.
    try:
        check([case for case in conformance.cases() if case.large], target)
    finally:
        if (target.framework, target.device.kind) == ("torch", "cuda"):
            gc.collect()
            pytest.importorskip("torch").cuda.empty_cache()
