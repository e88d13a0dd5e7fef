"""Takes the first kernel with no objection to a call, and remembers the choice per call signature."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from moe_hal._base.errors import KernelFailedError, KernelUnavailable, UnsupportedError, describe, warn_once
from moe_hal._contract import (
    OP_OF_CALL,
    Call,
    ExpertsCall,
    check_call,
    empty_result,
    is_empty,
    lead_tensor,
)
from moe_hal._dispatch import first_use
from moe_hal._dispatch.backend import Backend, Kernel, Runner
from moe_hal._dispatch.out import filling_out
from moe_hal._dispatch.platform import platform_of
from moe_hal._dispatch.registry import backends, kernels_of, load_errors

# Signatures include the token count, so the cache is bounded.
_MAX_SIGNATURES = 1024
_runners: dict[Hashable, Runner] = {}
# Held while choosing, so backends see one first call at a time. A cache hit takes no lock.
_lock = threading.RLock()


def _unlock_after_fork() -> None:
    """The thread that holds the lock, perhaps for a long compile, does not exist in the child."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)

_WAITS_IN_CAPTURE = "it waits for the host, which cannot be done during graph capture"
_PASSING_REASONS = (_WAITS_IN_CAPTURE, first_use.CAPTURING, first_use.BEING_CHECKED)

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


# `os.environ.get` raises and catches two exceptions for a name that is not set, and that would be on every call.
_ENVIRON, _ENVIRON_STORE = os.environ, getattr(os.environ, "_data", None)
_BACKEND_KEY = None if _ENVIRON_STORE is None else os.environ.encodekey("MOE_HAL_BACKEND")


def forced_backend(backend: str | None) -> str:
    """The `backend=` argument or else MOE_HAL_BACKEND; "" leaves the choice to dispatch."""
    if backend is None:
        if os.environ is _ENVIRON and _ENVIRON_STORE is not None and _BACKEND_KEY not in _ENVIRON_STORE:
            return ""
        return os.environ.get("MOE_HAL_BACKEND", "")
    if not isinstance(backend, str):
        raise TypeError(f"backend is {backend!r}; expected a backend's name or None")
    return backend


def _candidates(call: Call, platform: str, forced: str, rejected: dict[str, str]) -> Iterator[tuple[Backend, Kernel]]:
    op, (backend_name, _, kernel_name) = OP_OF_CALL[type(call)].name, forced.partition(":")
    if forced and backend_name not in backends() and backend_name not in load_errors:
        raise ValueError(f"backend is {forced!r}; expected one of {', '.join(map(repr, backends()))}")
    for backend in backends().values():
        if backend_name not in ("", backend.name):
            continue
        if backend.detect is not None and backend.name != platform:
            if forced:
                rejected[backend.name] = f"the tensors are on {platform}"
            continue
        usable = [kernel for kernel in kernels_of(backend) if call.fw.name in kernel.frameworks]
        kernels = [kernel for kernel in usable if kernel.op == op and kernel_name in ("", kernel.name)]
        if not kernels and (usable or forced or backend.detect is not None):
            wanted = f"{op} kernel {kernel_name!r}" if kernel_name else f"{op} kernel"
            rejected[backend.name] = load_errors.get(backend.name, f"it has no {wanted} for {call.fw.name}")
        yield from ((backend, kernel) for kernel in kernels)
    if backend_name in load_errors:
        rejected[backend_name] = load_errors[backend_name]


def _objection(kernel: Kernel, call: Call, platform: str, forced: str) -> str | None:
    for field, name in OP_OF_CALL[type(call)].needs(call).items():
        if name not in getattr(kernel, field):
            return f"it takes {field} {', '.join(getattr(kernel, field))}, not {name}"
    if kernel.only_if_forced and not forced:
        return kernel.only_if_forced
    reason = kernel.objection(call)
    if reason is None and kernel.waits_for_host:
        if platform == "cuda" and not forced:
            return "it waits for the host, which no op does on CUDA unless it is forced"
        if call.fw.is_capturing(call.fw.device(lead_tensor(call))):
            return _WAITS_IN_CAPTURE
    return reason


def _runner(backend: Backend, kernel: Kernel, call: Call, forced: str) -> Runner:
    """Raises `KernelUnavailable`, or `KernelFailedError` with the reason for a demotion."""
    if is_empty(call):
        return empty_result
    if backend.trusted:
        runner = first_use.runner_of(kernel, call)
    else:
        reason = first_use.check(backend, kernel, call)
        if reason is not None:
            raise KernelFailedError(reason)
        try:
            runner = _demoting_on_error(first_use.runner_of(kernel, call), backend, kernel, forced)
        except Exception as error:
            if isinstance(error, KernelUnavailable) or first_use.is_out_of_memory(error):
                raise
            raise KernelFailedError(f"it raised while being prepared: {describe(error)}") from error
    return _stepping_aside_in_capture(runner, call, forced) if kernel.waits_for_host else runner


def choose(call: Call, forced: str) -> tuple[Explanation, Runner]:
    """Check `call` and find its kernel, compiling that and giving it its first-use check if need be."""
    check_call(call)
    with _lock:
        op, platform = OP_OF_CALL[type(call)].name, platform_of(lead_tensor(call)).name
        rejected: dict[str, str] = {}
        refusal = UnsupportedError
        for backend, kernel in _candidates(call, platform, forced, rejected):
            reason = _objection(kernel, call, platform, forced)
            if reason is None:
                try:
                    runner = _runner(backend, kernel, call, forced)
                except KernelUnavailable as error:
                    reason = str(error)
                    if backend.trusted:  # its kernels are our own, so one that will not build is a failure
                        refusal = KernelFailedError
                    if not forced:
                        warn_once(backend.name, f"moe_hal is falling back from its {backend.name} kernels: {reason}")
                except KernelFailedError as error:
                    reason = str(error)
                    if reason not in _PASSING_REASONS:
                        refusal = KernelFailedError
                    if reason != first_use.BEING_CHECKED and not forced:
                        first_use.warn_of_demotion(backend, kernel, reason)
                else:
                    return Explanation(op, platform, backend.name, kernel.name, rejected), runner
            rejected[f"{backend.name}:{kernel.name}"] = reason
    who = f"backend {forced!r} cannot" if forced else "no kernel can"
    raise refusal(f"{who} serve this {op} call on {platform}{_list_reasons(rejected)}")


def runner_for(call: Call, forced: str) -> Runner:
    """The function that serves `call`. `forced` comes from `forced_backend`."""
    try:
        key = OP_OF_CALL[type(call)].signature(call), forced
        runner = _runners.get(key)
    except (
        TypeError,
        AttributeError,
        RuntimeError,
        ValueError,
        IndexError,
    ):  # an invalid argument, which the checks will name
        check_call(call)
        raise
    return runner or _choose_and_remember(key, call, forced)


def _choose_and_remember(key: Hashable, call: Call, forced: str) -> Runner:
    with _lock:
        if key in _runners:  # another thread was first
            return _runners[key]
        explanation, runner = choose(call, forced)
        if forced:
            runner = _forcing_primitives(runner, forced.partition(":")[0])
        if isinstance(call, ExpertsCall) and call.out is not None:
            runner = filling_out(runner, call)
        if not any(reason in _PASSING_REASONS for reason in explanation.rejected.values()):
            if len(_runners) >= _MAX_SIGNATURES:
                _runners.clear()
            _runners[key] = runner
        return runner


def _demoting_on_error(runner: Runner, backend: Backend, kernel: Kernel, forced: str) -> Runner:
    def run(call: Call) -> Any:
        try:
            return runner(call)
        except Exception as error:
            if first_use.is_out_of_memory(error):
                raise
            with _lock:
                first_use.demote(backend, kernel, call, f"it raised while serving a call: {describe(error)}")
                _runners.clear()
            # Kernels leave their inputs alone, so the next one can start again.
            return runner_for(call, forced)(call)

    return run


def _stepping_aside_in_capture(runner: Runner, first_call: Call, forced: str) -> Runner:
    fw, device = first_call.fw, first_call.fw.device(lead_tensor(first_call))
    return lambda call: (choose(call, forced)[1] if fw.is_capturing(device) else runner)(call)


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
    with _lock:
        _runners.clear()
