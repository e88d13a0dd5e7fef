"""What a backend folder declares."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moe_hal._base.validate import check_choice
from moe_hal._contract import OPS
from moe_hal._frameworks import FRAMEWORKS, Device, Framework

Runner = Callable[[Any], Any]


def _no_objection(call: Any) -> str | None:
    return None


@dataclass(frozen=True)
class Kernel:
    """One implementation of one op. Give either `run` or `prepare`.

    Attributes:
        op: "route", "permute", "grouped_gemm", "swiglu", "unpermute" or "experts".
        name: Unique among the backend's kernels for this op. `backend="<backend>:<name>"` forces it.
        run: Takes the op's call (`RouteCall` and so on) and returns the op's result.
        objection: Says why the kernel cannot serve a call, or returns None. The answer is cached, so it
            may depend only on options and on shapes, strides, dtypes, devices and 16-byte alignment.
        prepare: Takes the first call of a signature and returns the `run` for all of them, which must keep
            none of that call's tensors. It may compile, and raises `KernelUnavailable` if it cannot.
        frameworks: The frameworks whose tensors it takes.
        waits_for_host: Whether it reads values back from the device. Such a kernel is passed over while a
            graph is being captured, and on CUDA it runs only when forced.
    """

    op: str
    name: str
    run: Runner | None = None
    objection: Callable[[Any], str | None] = _no_objection
    prepare: Callable[[Any], Runner] | None = None
    frameworks: tuple[str, ...] = FRAMEWORKS
    waits_for_host: bool = False

    def __post_init__(self) -> None:
        check_choice("op", self.op, OPS)
        for framework in self.frameworks:
            check_choice("each of frameworks", framework, FRAMEWORKS)
        if (self.run is None) == (self.prepare is None):
            raise ValueError(f"kernel {self.name!r} needs exactly one of run and prepare")


@dataclass(frozen=True)
class Evidence:
    """What a backend has run on, for the support table.

    Attributes:
        level: "hardware", "stand-in" (imitations of the vendor's ops or device) or "not run".
        note: Which hardware, for example.
    """

    level: str
    note: str = ""

    def __post_init__(self) -> None:
        check_choice("level", self.level, ("hardware", "stand-in", "not run"))


@dataclass(frozen=True, eq=False)
class Backend:
    """A platform and its kernels.

    Attributes:
        name: The backend's name, and its platform's.
        kernels: Returns the kernels, best first. It must work on any machine: a vendor's package is
            imported in the kernel's `prepare`.
        detect: Whether a framework's device belongs to this platform. None serves every platform.
        priority: Higher goes first, in detection and in dispatch. A platform that poses as another needs
            a higher one than that other.
        trusted: Whether to skip checking each kernel against the reference on first use.
        evidence: By framework name, for each framework that reaches this platform. A backend that serves
            every platform uses keys such as "torch@cuda".
    """

    name: str
    kernels: Callable[[], Sequence[Kernel]]
    detect: Callable[[Framework, Device], bool] | None = None
    priority: int = 0
    trusted: bool = False
    evidence: Mapping[str, Evidence] = field(default_factory=dict)
