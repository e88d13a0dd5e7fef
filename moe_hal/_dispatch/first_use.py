"""Checks a kernel of an untrusted backend before it serves a call, and remembers the verdict.

Each variant of a call is judged alone, so a kernel that is wrong for int8 still serves bf16.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from contextlib import AbstractContextManager
from contextvars import ContextVar

from moe_hal._base.errors import KernelUnavailable, describe, warn_once
from moe_hal._contract import Call, ExpertWeights, lead_tensor
from moe_hal._dispatch.backend import Backend, Kernel, Runner
from moe_hal._frameworks import Tensor
from moe_hal._reference.probe import disagreement, probes_like, single_tokens

# These reasons hold only for now, so a choice that rests on one must not be cached.
CAPTURING = "it has not had its first-use check, which cannot run during graph capture; make this call once before"
BEING_CHECKED = "its first-use check is under way"

# The variants whose check this thread is in, for a kernel that calls its own op.
_being_checked: ContextVar[tuple[Hashable, ...]] = ContextVar("moe_hal_being_checked", default=())


def variant_of(backend: Backend, kernel: Kernel, call: Call) -> Hashable:
    """A kernel and everything about a call except its token count."""
    fw = call.fw

    def sketch(value: object) -> Hashable:
        if isinstance(value, ExpertWeights):
            return tuple(sketch(getattr(value, field.name)) for field in dataclasses.fields(value))
        if not isinstance(value, fw.tensor_type):
            return value
        tensor: Tensor = value
        shape = tuple(tensor.shape)
        return fw.dtype(tensor), fw.is_contiguous(tensor), shape if len(shape) == 3 else (len(shape), *shape[1:])

    return backend.name, kernel.op, kernel.name, fw.device(lead_tensor(call)), tuple(map(sketch, call))


def runner_of(kernel: Kernel, call: Call) -> Runner:
    runner = kernel.prepare(call) if kernel.prepare else kernel.run
    assert runner is not None
    return runner


def _token_by_token(kernel: Kernel, probe: Call) -> Runner | None:
    """A runner for `probe` alone, if the kernel takes each of its tokens."""
    parts = single_tokens(probe)
    if not parts or any(map(kernel.objection, parts)):
        return None
    runners = [runner_of(kernel, part) for part in parts]
    return lambda _: probe.fw.concat([run(part) for run, part in zip(runners, parts, strict=True)])


def _try_probe(kernel: Kernel, call: Call, turn: AbstractContextManager[object]) -> str | None:
    objection = None
    for probe in probes_like(call):
        with turn:
            objection = kernel.objection(probe)
            runner = runner_of(kernel, probe) if objection is None else _token_by_token(kernel, probe)
        if runner is not None:
            difference = disagreement(runner, probe)
            return None if difference is None else f"it failed its first-use check: {difference}"
    return f"it cannot have its first-use check, because it objects to a small input: {objection}"


class Verdicts:
    """Why each variant is demoted, or None if it passed."""

    def __init__(self) -> None:
        self._of_variant: dict[Hashable, str | None] = {}

    def check(self, backend: Backend, kernel: Kernel, call: Call, turn: AbstractContextManager[object]) -> str | None:
        """Why `kernel` may not serve `call`, or None. Raises `KernelUnavailable` if the kernel is missing.

        `turn` is held while the kernel is asked or prepared, but not while it runs, when it may call other backends.
        """
        variant = variant_of(backend, kernel, call)
        if variant in self._of_variant:
            return self._of_variant[variant]
        if variant in _being_checked.get():
            return BEING_CHECKED
        token = _being_checked.set((*_being_checked.get(), variant))
        try:
            with turn:
                runner_of(kernel, call)  # a missing kernel shows here, before any probe is built
            if call.fw.is_capturing(call.fw.device(lead_tensor(call))):
                return CAPTURING
            reason = _try_probe(kernel, call, turn)
        except Exception as error:
            if isinstance(error, KernelUnavailable) or is_out_of_memory(error):
                raise
            reason = f"it raised in its first-use check: {describe(error)}"
        finally:
            _being_checked.reset(token)
        return self._of_variant.setdefault(variant, reason)

    def demote(self, backend: Backend, kernel: Kernel, call: Call, reason: str) -> None:
        self._of_variant[variant_of(backend, kernel, call)] = reason


def warn_of_demotion(backend: Backend, kernel: Kernel, reason: str) -> None:
    name = f"{kernel.op} kernel {backend.name}:{kernel.name}"
    # A passing reason must not use up the warning that a real fault would need later.
    warn_once(f"{name} {reason == CAPTURING}", f"moe_hal is falling back from its {name}, because {reason}")


def is_out_of_memory(error: Exception) -> bool:
    """That is no fault of the kernel's, and engines provoke it on purpose when they size their batches."""
    return isinstance(error, MemoryError) or "out of memory" in str(error).lower()
