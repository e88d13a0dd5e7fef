"""One list of cases that every kernel of every backend must pass. `python -m moe_hal verify` runs it.

A backend inherits the suite by being installed. Kernels get memory that is full of NaN, and must repeat their
bits, leave their inputs alone and stay inside what they allocate. Run the suite from one thread at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from moe_hal._base.errors import describe
from moe_hal._base.validate import check_choice
from moe_hal._contract import OPS
from moe_hal._dispatch.backend import serves
from moe_hal._dispatch.registry import backends, kernels_of
from moe_hal.testing._experts_cases import experts_cases
from moe_hal.testing._format_cases import format_cases
from moe_hal.testing._layer_cases import layer_cases
from moe_hal.testing._parallel_cases import parallel_cases
from moe_hal.testing._primitive_cases import primitive_cases
from moe_hal.testing._route_cases import route_cases
from moe_hal.testing._target import Target
from moe_hal.testing._trial import Case, Trial

__all__ = ["DEFAULT", "Case", "Result", "cases", "kernels", "run", "verify"]

DEFAULT = "default"
"""Stands for whatever dispatch chooses, which may be composites built on native primitives."""


@dataclass(frozen=True)
class Result:
    """How one kernel did on one case.

    Attributes:
        kernel: "backend:kernel", or `DEFAULT`.
        status: "pass", "fail", or "unsupported" if the kernel objected to every call.
        error: The largest relative error among the comparisons that passed.
        detail: What failed, or the kernel's objection.
    """

    target: Target
    op: str
    kernel: str
    case: str
    status: str
    error: float = 0.0
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.status}: {self.op} by {self.kernel} on {self.target}, {self.case}. {self.detail}".rstrip()


@functools.cache
def cases(op: str | None = None) -> tuple[Case, ...]:
    """The cases of one op, or of all."""
    if op is not None:
        check_choice("op", op, OPS)
    return tuple(
        case
        for case in (
            *route_cases(),
            *primitive_cases(),
            *experts_cases(),
            *format_cases(),
            *parallel_cases(),
            *layer_cases(),
        )
        if op in (None, case.op)
    )


def kernels(target: Target, op: str) -> list[str]:
    """Each kernel of `op` that is meant for the target, as "backend:kernel", and then `DEFAULT`."""
    names = [
        f"{backend.name}:{kernel.name}"
        for backend in backends().values()
        if serves(backend, target.platform)
        for kernel in kernels_of(backend)
        if kernel.op == op and target.framework in kernel.frameworks
    ]
    return [*names, DEFAULT]


def run(case: Case, target: Target, kernel: str = DEFAULT) -> Result:
    """Run one case. Whatever the kernel raises becomes a failure."""
    trial = Trial(target, "" if kernel == DEFAULT else kernel)
    status, detail = "pass", ""
    try:
        with np.errstate(all="ignore"):  # the cases feed NaN and infinities on purpose
            case.check(trial)
    except Exception as error:
        status, detail = "fail", f"{trial.current_step}: {error if type(error) is AssertionError else describe(error)}"
    else:
        if not trial.kernel_ran:
            status, detail = "unsupported", trial.objection
    return Result(target, case.op, kernel, case.name, status, trial.error, detail)


def verify(targets: Iterable[Target], ops: Iterable[str] | None = None, backend: str | None = None) -> Iterator[Result]:
    """Run every case on every kernel of the targets, or of one `backend` ("name" or "name:kernel")."""
    ops = tuple(ops or OPS)
    for target in targets:
        for op in ops:
            for kernel in kernels(target, op):
                if backend in (None, kernel, kernel.partition(":")[0]):
                    yield from (run(case, target, kernel) for case in cases(op))
