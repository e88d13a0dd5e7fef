"""The shipped conformance suite, one test per case so that workers share the compiles."""

import functools
import gc
import importlib.util
import itertools

import pytest

from moe_hal._frameworks import FRAMEWORKS
from moe_hal.testing import Target, conformance, targets

CASES = [case for case in conformance.cases() if not case.large]
INSTALLED = tuple(filter(importlib.util.find_spec, FRAMEWORKS))


@functools.cache
def frameworks_by_kernel(op, frameworks):
    """For each kernel of `op` on the CPU, those of `frameworks` that it takes."""
    found = {}
    for framework in frameworks:
        for kernel in conformance.kernels(Target(framework), op):
            found[kernel] = (*found.get(kernel, ()), framework)
    return found


def share_of(framework, case, frameworks):
    """The kernels that `framework` runs `case` on. For each kernel, the frameworks that it takes go in turn."""
    takers, turn = frameworks_by_kernel(case.op, frameworks), conformance.cases().index(case)
    alike = sorted(takers, key=lambda kernel: (takers[kernel], kernel))  # so that neighbours get different frameworks
    return [kernel for n, kernel in enumerate(alike, turn) if takers[kernel][n % len(takers[kernel])] == framework]


def kernels_to_run(case, target):
    """An accelerator runs every kernel. On the CPU the installed frameworks share them, to keep the tests short.

    `python -m moe_hal verify` runs all pairs.
    """
    if target.device.kind != "cpu" or case.op == "route":
        return conformance.kernels(target, case.op)
    return share_of(target.framework, case, INSTALLED)


@pytest.mark.parametrize("frameworks", [INSTALLED, INSTALLED[:2], INSTALLED[:1]], ids=["all", "two", "one"])
def test_on_the_cpu_each_case_meets_every_kernel_and_every_framework(frameworks):
    pairs = set()
    for case in conformance.cases():
        shares = {framework: share_of(framework, case, frameworks) for framework in frameworks}
        offered = {kernel for framework in frameworks for kernel in conformance.kernels(Target(framework), case.op)}
        assert sorted(kernel for share in shares.values() for kernel in share) == sorted(offered), case
        assert all(shares.values()), case
        pairs |= {(framework, case.op, kernel) for framework, share in shares.items() for kernel in share}
    for framework, op in itertools.product(frameworks, {case.op for case in CASES}):
        assert {(framework, op, kernel) for kernel in conformance.kernels(Target(framework), op)} <= pairs


def test_no_installed_framework_is_left_out():
    # One that fails to import gives no target, and all of its tests would vanish without a word.
    assert {target.framework for target in targets()} == set(INSTALLED)


def check(cases, target):
    results = [conformance.run(case, target, kernel) for case in cases for kernel in kernels_to_run(case, target)]
    # What a kernel may decline is held in expected_support/. The framework must still serve the case somehow.
    if all(result.status == "unsupported" for result in results):
        results = [conformance.run(case, target) for case in cases]
    failures = [str(result) for result in results if result.status == "fail"]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    if not any(result.status == "pass" for result in results):
        pytest.skip("; ".join(result.detail for result in results))


@pytest.mark.parametrize("case", [pytest.param(c, marks=[pytest.mark.full] * c.extra) for c in CASES], ids=str)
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
