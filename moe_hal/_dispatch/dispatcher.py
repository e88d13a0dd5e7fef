"""Takes the first kernel with no objection to a call, and keeps the choice for a range of token counts."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from moe_hal._base.errors import (
    KernelFailedError,
    KernelUnavailable,
    UnsupportedError,
    describe,
    forget_warnings,
    warn_once,
)
from moe_hal._contract import (
    OP_OF_CALL,
    Call,
    ExpertsCall,
    LayerCall,
    MaskedExpertsCall,
    check_call,
    empty_result,
    extras_of,
    is_empty,
    lead_tensor,
)
from moe_hal._contract.ops import map_tensors, tensors_of
from moe_hal._dispatch import first_use
from moe_hal._dispatch.backend import Backend, Kernel, Runner, serves
from moe_hal._dispatch.choices import Choice, Choices
from moe_hal._dispatch.out import filling_out
from moe_hal._dispatch.platform import platform_of
from moe_hal._dispatch.registry import REGISTRY, backends, kernels_of, load_errors
from moe_hal._dispatch.turns import Turns

# How long a fallback serves before a kernel whose trouble may pass is asked again.
RETRY_SECONDS = 5.0
COMPOSITE = "composite"
_PARTS_OF_A_LAYER = ("router_logits", "route", "experts")

_WAITS_ON_CUDA = "it waits for the host, which no op does on CUDA unless it is forced"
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
        if not serves(backend, platform):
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


def _stand_ins(call: Call, platform: str, forced: str) -> Iterator[tuple[Backend, Kernel]]:
    """The composites, where they may serve for a forced backend. A kernel that is forced by name has no stand-in."""
    op, (backend_name, _, kernel_name) = OP_OF_CALL[type(call)], forced.partition(":")
    backend = backends().get(backend_name)
    if backend is None or backend_name in load_errors or not op.is_optional(call):
        return
    # The tiles of a batch-invariant `route` go to the named kernel.
    is_named = op.name != "route" and any((k.op, k.name) == (op.name, kernel_name) for k in kernels_of(backend))
    if not is_named and serves(backend, platform):
        yield from _candidates(call, platform, COMPOSITE, {})


def _unlisted(kernel: Kernel, call: Call, forced: str) -> str | None:
    """Why the kernel's declarations keep it from being asked about `call`, at any token count."""
    for field, name in OP_OF_CALL[type(call)].needs(call):
        if name not in getattr(kernel, field):
            return f"it takes {field} {', '.join(getattr(kernel, field))}, not {name}"
    if unlisted := [extra for extra in extras_of(call) if extra not in kernel.extras]:
        return f"it does not take {' or '.join(unlisted)}"
    return None if forced else kernel.only_if_forced


def _outranked(backend: Backend, call: Call, platform: str) -> str | None:
    """A whole layer must not take its parts away from a backend that comes first, which may be older than `layer`."""
    if not isinstance(call, LayerCall) or backend.name == COMPOSITE:
        return None
    for other in itertools.takewhile(lambda other: other is not backend, backends().values()):
        for kernel in kernels_of(other) if serves(other, platform) else ():
            if kernel.op in _PARTS_OF_A_LAYER and call.fw.name in kernel.frameworks and not kernel.only_if_forced:
                return f"{other.name} comes first, and has a kernel for {kernel.op}"
    return None


def _objection(kernel: Kernel, call: Call, platform: str, forced: str) -> str | None:
    reason = _unlisted(kernel, call, forced) or kernel.objection(call)
    if reason is None and kernel.waits_for_host:
        if platform == "cuda" and not forced:
            return _WAITS_ON_CUDA
        if call.fw.is_capturing(call.fw.device(lead_tensor(call))):
            return _WAITS_IN_CAPTURE
    return reason


def _narrowed(counts: range, count: int, kernel: Kernel, call: Call, platform: str, forced: str) -> range:
    """Those of `counts` for which the kernel's answer to `call` holds."""
    never_serves = kernel.waits_for_host and platform == "cuda" and not forced
    if len(counts) == 1 or never_serves or _unlisted(kernel, call, forced):
        return counts
    own = range(0) if kernel.token_range is None else kernel.token_range(call)
    if count not in own or own.step != 1:
        return range(count, count + 1)
    return range(max(counts.start, own.start), min(counts.stop, own.stop))


class Plan(NamedTuple):
    """A kernel's runner, the counts that it serves, and whether a better kernel may be back soon."""

    explanation: Explanation
    runner: Runner
    counts: range
    is_stopgap: bool


class Dispatcher:
    """Holds all that dispatch remembers."""

    def __init__(self) -> None:
        self.registry, self.choices, self.verdicts, self._turns = REGISTRY, Choices(), first_use.Verdicts(), Turns()

    def reset(self) -> None:
        """Forget everything, as if the process were new."""
        self.registry.reset()
        self.choices.clear()
        self.verdicts = first_use.Verdicts()
        forget_warnings()

    def unlock(self) -> None:
        """For a forked child, which lacks the threads that held locks, perhaps for a long compile."""
        self._turns, self.choices.lock = Turns(), threading.RLock()

    def runner_for(self, call: Call, forced: str) -> Runner:
        """The function that serves `call`. `forced` comes from `forced_backend`."""
        op, choices = OP_OF_CALL[type(call)], self.choices
        try:
            if choice := choices.find_repeat(op, call, forced):
                return choice.runner
            signature, count = op.signature(call)
            key = signature, forced
            choice = choices.find_and_learn(op, call, forced, key, count)
        except (TypeError, AttributeError, RuntimeError, ValueError, IndexError):
            check_call(call)  # which names the invalid argument
            raise
        if choice is not None:
            return choice.runner
        with self._turns.for_call((key, count)):
            choice = choices.find(op, key, count)  # another thread may have been first
            return choice.runner if choice else self._choose_and_remember(key, call, forced)

    def plan(self, call: Call, forced: str) -> Plan:
        """Check `call` and find its kernel, compiling that and giving it its first-use check if need be."""
        check_call(call)
        op, platform = OP_OF_CALL[type(call)], platform_of(lead_tensor(call)).name
        count, most = op.signature(call)[1], op.most_tokens(call)
        # An empty call reaches no kernel, and a single row is contiguous whatever its stride.
        counts = range(2, most + 1) if 2 <= count <= most else range(count, count + 1)
        rejected: dict[str, str] = {}
        refusal, is_stopgap = UnsupportedError, False

        def candidates() -> Iterator[tuple[Backend, Kernel]]:
            yield from _candidates(call, platform, forced, rejected)
            if refusal is UnsupportedError:  # a forced kernel's failure must show
                yield from _stand_ins(call, platform, forced)

        for backend, kernel in candidates():
            if not forced and (reason := _outranked(backend, call, platform)):
                rejected[f"{backend.name}:{kernel.name}"] = reason
                continue
            with self._turns.in_backend(backend):
                reason = _objection(kernel, call, platform, forced)
                counts = _narrowed(counts, count, kernel, call, platform, forced)
            if reason is None:
                try:
                    runner = self._runner(backend, kernel, call, forced)
                except KernelUnavailable as error:
                    reason, is_stopgap = str(error), is_stopgap or error.passing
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
                    explanation = Explanation(op.name, platform, backend.name, kernel.name, rejected)
                    return Plan(explanation, runner, counts, is_stopgap)
            rejected[f"{backend.name}:{kernel.name}"] = reason
        who = f"backend {forced!r} cannot" if forced else "no kernel can"
        raise refusal(f"{who} serve this {op.name} call on {platform}{_list_reasons(rejected)}")

    def _runner(self, backend: Backend, kernel: Kernel, call: Call, forced: str) -> Runner:
        """Raises `KernelUnavailable`, or `KernelFailedError` with the reason for a demotion."""
        if is_empty(call):
            return empty_result
        turn = self._turns.in_backend(backend)
        if not backend.trusted and (reason := self.verdicts.check(backend, kernel, call, turn)) is not None:
            raise KernelFailedError(reason)
        try:
            with turn:
                runner = first_use.runner_of(kernel, call)
        except Exception as error:
            if backend.trusted or isinstance(error, KernelUnavailable) or first_use.is_out_of_memory(error):
                raise
            raise KernelFailedError(f"it raised while being prepared: {describe(error)}") from error
        if not backend.trusted:
            runner = self._demoting_on_error(runner, backend, kernel, forced)
        return _stepping_aside_in_capture(runner, call, forced) if kernel.waits_for_host else runner

    def _choose_and_remember(self, key: object, call: Call, forced: str) -> Runner:
        explanation, runner, counts, is_stopgap = choose(call, forced)
        if any(map(call.fw.is_negated, tensors_of(call).values())):
            runner = _resolving_negation(forced)
        if forced:
            is_named = forced == f"{explanation.backend}:{explanation.kernel}"
            runner = _forcing_primitives(runner, explanation.backend if is_named else forced)
        if isinstance(call, (ExpertsCall, MaskedExpertsCall, LayerCall)) and call.out is not None:
            runner = filling_out(runner, call)
        if not any(reason in _PASSING_REASONS for reason in explanation.rejected.values()):
            choice = Choice(key, counts, runner)
            if is_stopgap:
                choice.runner = self._for_a_while(choice, forced)
            self.choices.add(choice)
        return runner

    def _for_a_while(self, choice: Choice, forced: str) -> Runner:
        runner, deadline = choice.runner, time.monotonic() + RETRY_SECONDS

        def run(call: Call) -> Any:
            nonlocal deadline
            if time.monotonic() < deadline or call.fw.is_capturing(call.fw.device(lead_tensor(call))):
                return runner(call)
            deadline = time.monotonic() + RETRY_SECONDS  # the other threads carry on meanwhile
            better = self._choose_and_remember(choice.key, call, forced)
            self.choices.discard(choice)
            return better(call)

        return run

    def _demoting_on_error(self, runner: Runner, backend: Backend, kernel: Kernel, forced: str) -> Runner:
        def run(call: Call) -> Any:
            try:
                return runner(call)
            except Exception as error:
                if first_use.is_out_of_memory(error):
                    raise
                self.verdicts.demote(backend, kernel, call, f"it raised while serving a call: {describe(error)}")
                self.choices.clear()
                # Kernels leave their inputs alone, so the next one can start again.
                return self.runner_for(call, forced)(call)

        return run


DISPATCHER = Dispatcher()
choose, runner_for, forget_choices = DISPATCHER.plan, DISPATCHER.runner_for, DISPATCHER.choices.clear
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=DISPATCHER.unlock)


def _stepping_aside_in_capture(runner: Runner, first_call: Call, forced: str) -> Runner:
    fw, device = first_call.fw, first_call.fw.device(lead_tensor(first_call))
    return lambda call: (choose(call, forced).runner if fw.is_capturing(device) else runner)(call)


def _resolving_negation(forced: str) -> Runner:
    """A kernel reads memory, so it gets copies of the tensors that are lazily negated. `filling_out` fills `out`."""

    def run(call: Call) -> Any:
        fw = call.fw
        plain = map_tensors(call, lambda tensor: fw.clone(tensor) if fw.is_negated(tensor) else tensor)
        return runner_for(plain, forced)(plain)

    return run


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
