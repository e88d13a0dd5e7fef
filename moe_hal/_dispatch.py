"""Takes the first kernel with no objection to a call, and remembers the choice per call signature."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from moe_hal._backend import Backend, Kernel, Runner
from moe_hal._calls import OP_OF_CALL, Call, lead_tensor, signature_of
from moe_hal._checks import check_call
from moe_hal._empty import empty_result, is_empty
from moe_hal._errors import KernelUnavailable, UnsupportedError, warn_once
from moe_hal._platform import platform_of
from moe_hal._registry import backends, kernels_of, load_errors

# Signatures include the token count, so the cache is bounded.
_MAX_SIGNATURES = 1024
_runners: dict[Hashable, Runner] = {}

# The forced backend of the op in progress, for the primitives that it calls.
_enclosing_backend: ContextVar[str] = ContextVar("moe_hal_backend", default="")


@dataclass(frozen=True)
class Explanation:
    """The kernel that serves a call, and in `rejected` why each better one ("backend:kernel") does not."""

    op: str
    platform: str
    backend: str
    kernel: str
    rejected: dict[str, str]

    def __str__(self) -> str:
        return f"{self.op} on {self.platform}: {self.backend}:{self.kernel}{_list_reasons(self.rejected)}"


def _list_reasons(rejected: dict[str, str]) -> str:
    return "".join(f"\n  not {name}: {reason}" for name, reason in rejected.items())


def forced_backend(backend: str | None) -> str:
    """The `backend=` argument or else MOE_HAL_BACKEND; "" leaves the choice to dispatch."""
    if backend is None:
        return os.environ.get("MOE_HAL_BACKEND", "")
    if not isinstance(backend, str):
        raise TypeError(f"backend is {backend!r}; expected a backend's name or None")
    return backend


def _candidates(op: str, platform: str, forced: str, rejected: dict[str, str]) -> Iterator[tuple[Backend, Kernel]]:
    backend_name, _, kernel_name = forced.partition(":")
    if backend_name and backend_name not in backends() and backend_name not in load_errors:
        raise ValueError(f"backend is {forced!r}; expected one of {', '.join(map(repr, backends()))}")
    for backend in backends().values():
        if backend_name not in ("", backend.name):
            continue
        if backend.detect is not None and backend.name != platform:
            if forced:
                rejected[backend.name] = f"the tensors are on {platform}"
            continue
        kernels = [k for k in kernels_of(backend) if k.op == op and kernel_name in ("", k.name)]
        if not kernels:
            rejected[backend.name] = load_errors.get(backend.name, f"it has no {op} kernel {kernel_name}".strip())
        yield from ((backend, kernel) for kernel in kernels)
    if backend_name in load_errors:
        rejected[backend_name] = load_errors[backend_name]


def choose(call: Call, forced: str) -> tuple[Explanation, Runner]:
    """Check `call` and find its kernel, compiling that if need be."""
    check_call(call)
    op, platform = OP_OF_CALL[type(call)], platform_of(lead_tensor(call)).name
    rejected: dict[str, str] = {}
    for backend, kernel in _candidates(op, platform, forced, rejected):
        reason = kernel.objection(call)
        if reason is None:
            try:
                runner = empty_result if is_empty(call) else kernel.prepare(call) if kernel.prepare else kernel.run
            except KernelUnavailable as error:
                reason = str(error)
                if not forced:
                    warn_once(backend.name, f"moe_hal is falling back from its {backend.name} kernels: {reason}")
            else:
                assert runner is not None
                return Explanation(op, platform, backend.name, kernel.name, rejected), runner
        rejected[f"{backend.name}:{kernel.name}"] = reason
    who = f"backend {forced!r} cannot" if forced else "no kernel can"
    raise UnsupportedError(f"{who} serve this {op} call on {platform}{_list_reasons(rejected)}")


def runner_for(call: Call, forced: str) -> Runner:
    """The function that serves `call`. `forced` comes from `forced_backend`."""
    try:
        key = signature_of(call), forced
        runner = _runners.get(key)
    except TypeError:  # an unhashable argument, which the checks will name
        check_call(call)
        raise
    if runner is None:
        runner = choose(call, forced)[1]
        if forced:
            runner = _forcing_primitives(runner, forced.partition(":")[0])
        if len(_runners) >= _MAX_SIGNATURES:
            _runners.clear()
        _runners[key] = runner
    return runner


def _forcing_primitives(runner: Runner, backend: str) -> Runner:
    def run(call: Call) -> Any:
        token = _enclosing_backend.set(backend)
        try:
            return runner(call)
        finally:
            _enclosing_backend.reset(token)

    return run


def run_primitive(call: Call) -> Any:
    """Dispatch `call` from inside a kernel. If that kernel's backend was forced, so is this call's."""
    return runner_for(call, _enclosing_backend.get())(call)


def forget_choices() -> None:
    _runners.clear()
