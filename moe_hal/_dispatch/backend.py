"""What a backend folder declares."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moe_hal._base.validate import check_choice
from moe_hal._contract import OPS
from moe_hal._frameworks import FRAMEWORKS, Device, Framework

Runner = Callable[[Any], Any]


def any_count(call: Any) -> range:
    """The `token_range` of a kernel whose answers do not depend on the count."""
    return range(sys.maxsize)


def _no_objection(call: Any) -> str | None:
    return None


@dataclass(frozen=True)
class Kernel:
    """One implementation of one op. Give either `run` or `prepare`.

    Attributes:
        op: "route", "permute", "grouped_gemm", "swiglu", "unpermute", "experts", "masked_experts", "router_logits"
            or "layer".
        name: Unique among the backend's kernels for this op. `backend="<backend>:<name>"` forces it.
        run: Takes the op's call (`RouteCall` and so on) and returns the op's result.
        objection: Says why the kernel cannot serve a call, or returns None. The answer is cached, so it
            may depend only on options and on shapes, strides, dtypes, devices and 16-byte alignment.
        prepare: Takes the first call of a signature and returns the `run` for all of them, which must keep
            none of that call's tensors. It may compile, and raises `KernelUnavailable` if it cannot.
        frameworks: The frameworks whose tensors it takes.
        waits_for_host: Whether it reads values back from the device. Such a kernel is passed over while a
            graph is being captured, and on CUDA it runs only when forced.
        formats, activations, scorings: The names of those that it takes. Dispatch declines the others before it
            asks `objection`. The defaults never grow, so a kernel cannot misread what is added later.
        token_range: Takes a call, and returns the counts of tokens (or rows), the call's own among them, for which
            its objection or its runner holds when nothing else in the signature differs. The runner then reads the
            count from each call. None means that count alone. Counts of 0 and 1 are always planned apart.
        only_if_forced: Why dispatch passes it over unless `backend=` or MOE_HAL_BACKEND names it, if it does.
        extras: Which of "fp8_x" (a call's `x_scale`), "expert_map" and "invariant_routing" (a `route` call's
            `batch_invariant`) it takes. Dispatch declines the others, and the composite then resolves them with
            framework ops and dispatches the plain call.
    """

    op: str
    name: str
    run: Runner | None = None
    objection: Callable[[Any], str | None] = _no_objection
    prepare: Callable[[Any], Runner] | None = None
    frameworks: tuple[str, ...] = FRAMEWORKS
    waits_for_host: bool = False
    formats: tuple[str, ...] = ("dense", "fp8_block", "int8")
    activations: tuple[str, ...] = ("silu", "gelu", "gelu_tanh", "clamped_silu")
    scorings: tuple[str, ...] = ("softmax", "sigmoid")
    token_range: Callable[[Any], range] | None = None
    only_if_forced: str | None = None
    extras: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_choice("op", self.op, OPS)
        for framework in self.frameworks:
            check_choice("each of frameworks", framework, FRAMEWORKS)
        for name in ("formats", "activations", "scorings", "extras"):
            if isinstance(getattr(self, name), str):
                raise TypeError(f"{name} is {getattr(self, name)!r}; expected a tuple of names")
        if (self.run is None) == (self.prepare is None):
            raise ValueError(f"kernel {self.name!r} needs exactly one of run and prepare")


@dataclass(frozen=True)
class Evidence:
    """What a backend has run on, for the support table.

    Attributes:
        level: "hardware", "emulated" (its own kernels' source, on an emulator), "stand-in" (imitations of the
            vendor's ops or device), "compiled only" or "not run".
        note: Which hardware, for example.
    """

    level: str
    note: str = ""

    def __post_init__(self) -> None:
        check_choice("level", self.level, ("hardware", "emulated", "stand-in", "compiled only", "not run"))


@dataclass(frozen=True, eq=False)
class Backend:
    """A platform and its kernels.

    Attributes:
        name: The backend's name, and its platform's.
        kernels: Returns the kernels, best first. It must work on any machine: a vendor's package is
            imported in the kernel's `prepare`.
        detect: Whether a framework's device belongs to this platform. None serves every platform, or those
            in `platforms`.
        priority: Higher goes first, in detection and in dispatch. A platform that poses as another needs
            a higher one than that other.
        trusted: Whether to skip checking each kernel against the reference on first use.
        evidence: By framework name, for each framework that reaches this platform. A backend without
            `detect` uses keys such as "torch@cuda".
        thread_safe: Whether several threads may be in its kernels' `objection` and `prepare` at once. If not,
            they take turns.
        platforms: For a backend without `detect`, the names of the only platforms that it serves.
    """

    name: str
    kernels: Callable[[], Sequence[Kernel]]
    detect: Callable[[Framework, Device], bool] | None = None
    priority: int = 0
    trusted: bool = False
    evidence: Mapping[str, Evidence] = field(default_factory=dict)
    thread_safe: bool = False
    platforms: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.platforms, str):
            raise TypeError(f"platforms is {self.platforms!r}; expected a tuple of names")
        if self.platforms and self.detect is not None:
            raise ValueError(f"backend {self.name!r} has both detect and platforms; expected at most one")


def serves(backend: Backend, platform: str) -> bool:
    if backend.detect is not None:
        return backend.name == platform
    return not backend.platforms or platform in backend.platforms
