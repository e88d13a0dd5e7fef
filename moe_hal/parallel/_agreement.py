"""Keeps the ranks in step: no rank gets a result out of an exchange in which another made a different call.

Every call opens with an all-gather of headers. A rank that may wait for its device reads them, and all raise
together if they differ. One that may not has its device compare them: the result turns to NaN, and a later call
raises.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np

from moe_hal._base.errors import describe
from moe_hal._contract import ExpertsCall
from moe_hal._frameworks import CPU, Device, Tensor, framework_named, framework_of
from moe_hal._frameworks.writes import writable
from moe_hal.parallel import _header
from moe_hal.parallel._group import Group, Mirror, framework_or_none
from moe_hal.parallel._header import Facts, Plan
from moe_hal.parallel._layers import Layers, Use, difference


class Step(NamedTuple):
    """One collective call, as this rank means to make it.

    Attributes:
        facts: What every rank must have alike.
        like: A tensor on the call's device, if it has one.
        plan: What follows, for a call that must not wait for the device once the ranks have agreed on its facts.
        weights: Facts that only a rank with weights has.
        may_confer: False if some rank cannot tell a new layer from a known one.
        tokens, checksum: Of inputs that every rank must have alike, though they change from call to call.
        counts: int32 [ranks], to share with every rank.
    """

    facts: Facts
    like: Any = None
    plan: Plan | None = None
    weights: Facts | None = None
    layers: Sequence[Use] = ()
    may_confer: bool = True
    tokens: int | None = None
    checksum: Tensor | None = None
    counts: Tensor | None = None


class Agreed(NamedTuple):
    """Every rank's `counts`, from a call that waited. From one that did not, the mask [1,1] for `poisoned`."""

    counts: Sequence[Sequence[int]] = ()
    is_sound: Tensor | None = None


def facts_of_tokens(x: Tensor, ids: Tensor) -> Facts:
    return {"the hidden size": x.shape[1], "x's dtype": framework_of(x).dtype(x), "top_k": ids.shape[1]}


def facts_of_experts(call: ExpertsCall) -> Facts:
    weights = call.weights
    return {
        "the quantization": weights.quantization,
        "the activation": call.activation,
        "power_of_two_scales": weights.power_of_two_scales,
        "the presence of (gate_up_bias, down_bias)": (weights.gate_up_bias is not None, weights.down_bias is not None),
    }


def poisoned(result: Tensor, is_sound: Tensor | None) -> Tensor:
    """`result` [N,H], or NaN in its place."""
    if is_sound is None or result.shape[0] == 0:
        return result
    return framework_of(result).where(is_sound, result, math.nan)


class _OutOfStep(Exception):
    """What every rank that read the headers has found."""


class _Missed(NamedTuple):
    """An error that this rank raised alone. If it had sent nothing, its next call may be the same one again."""

    message: str
    may_retry: bool


class _Tally(NamedTuple):
    """The spreads that a device has added up since its host last looked."""

    spreads: Tensor
    mirror: Mirror


@dataclass(eq=False)
class _Standing:
    """How this rank stands with the others of a process group, whichever parallel object it last used.

    Attributes:
        wary: Some rank has yet to learn of a fault, so this one reads every header until all do at once.
    """

    missed: _Missed | None = None
    wary: bool = False
    tallies: dict[Device, _Tally] = field(default_factory=dict)


def _in_words(problem: Exception) -> str:
    if isinstance(problem, TypeError | ValueError):
        return f"has invalid arguments: {problem}"
    return f"failed: {describe(problem)}"


class Lockstep:
    """One parallel object's calls."""

    _standings: ClassVar[weakref.WeakValueDictionary[int, _Standing]] = weakref.WeakValueDictionary()
    _next_serial: ClassVar[int] = 0

    def __init__(self, group: Group) -> None:
        self._group, self.layers = group, Layers()
        self._standing = self._standings.setdefault(group.key, _Standing())
        self._serial: int | None = None  # tells this object from the others on its group
        self._agreed: dict[tuple[Any, ...], tuple[tuple[int, int], int | None]] = {}
        # Never dropped, since a captured graph may read them.
        self._constants: dict[tuple[Any, ...], Tensor] = {}

    def reads_for_free(self, like: Any) -> bool:
        """Whether the headers travel in host memory, so that there is no device to wait for."""
        return self._group.device_for(like) == CPU

    def check_capturable(self, step: Step) -> None:
        if _is_capturing(step.like) and (step.plan is None or _key(step) not in self._agreed):
            raise RuntimeError(
                "this call has to wait for the device, which a graph cannot capture; for expert parallelism give "
                "capacity, and in any case make the same call once before capturing"
            )

    def join(self, step: Step) -> Agreed:
        """Open a call. If this returns, the caller must go on to make all of its collectives."""
        key, capturing = () if step.plan is None else _key(step), _is_capturing(step.like)
        if capturing:
            self.check_capturable(step)
        if self._group.framework is None:
            if step.plan is not None:
                self._agreed[key] = (0, 0), None
            return Agreed([] if step.counts is None else [framework_of(step.counts).to_numpy(step.counts).tolist()])
        if key in self._agreed and (capturing or not self._must_read(step)):
            return Agreed(is_sound=self._compare_on_device(step, key, capturing))
        agreed = self._read(step, None)
        if step.plan is not None:
            self._agreed[key] = self._digests(step)
            if not self.reads_for_free(step.like):
                self._get_ready(step, key)
        return agreed

    def refuse(self, problem: Exception, like: Any, *, alone: bool = False) -> NoReturn:
        """Raise `problem` in place of a call, on every rank.

        With `alone`, nothing is sent. If this rank's next call is not the one that the others wait in, they raise then.
        """
        if self._group.framework is not None and not _is_capturing(like):
            if alone:
                self._standing.missed = self._standing.missed or _Missed(_in_words(problem), may_retry=True)
            else:
                self._read(Step({}, like), problem)
        raise problem

    def confirm(self, problem: Exception | None, like: Tensor) -> None:
        """In the middle of a call, raise on every rank if one has a `problem`, where that takes no wait.

        Elsewhere it returns, and the caller sends NaN before it raises. The others raise in their next call.
        """
        if self._group.framework is None:
            return
        if self.reads_for_free(like):
            self._read(Step({"the call": "the return of the experts' results"}, like), problem)
        elif problem is not None:
            self._standing.missed = _Missed(_in_words(problem), may_retry=False)

    def _must_read(self, step: Step) -> bool:
        standing = self._standing
        return (
            self.reads_for_free(step.like)
            or standing.wary
            or standing.missed is not None
            or self._has_news(step)
            or any(tally.mirror.is_raised() for tally in standing.tallies.values())
        )

    def _has_news(self, step: Step) -> bool:
        if self._serial is None or len(step.layers) > 1:
            return True
        return step.may_confer and any(use.layer.number is None for use in step.layers)

    def _facts(self, step: Step) -> Facts:
        return {**step.facts, "the parallel object": "a new one" if self._serial is None else f"number {self._serial}"}

    def _digests(self, step: Step) -> tuple[tuple[int, int], int | None]:
        return _header.digest(self._facts(step)), None if step.weights is None else _header.digest(step.weights)[0]

    def _layer_number(self, step: Step) -> int | None:
        return self.layers.expected_number(step.layers[0].layer) if step.layers else None

    # Without waiting

    def _get_ready(self, step: Step, key: tuple[Any, ...]) -> None:
        """Make what `_compare_on_device` needs, while that may still wait for the device."""
        fw = framework_of(step.like)
        device = fw.device(step.like)
        if device not in self._standing.tallies:
            spreads = writable(fw, np.zeros((1, _header.COMPARED), np.float32), device)
            self._standing.tallies[device] = _Tally(spreads, self._group.mirror(spreads))
        self._header_on_device(step, key, keep=True)

    def _header_on_device(self, step: Step, key: tuple[Any, ...], keep: bool) -> Tensor:
        fw, like = framework_of(step.like), step.like
        assert step.plan is not None
        inputs, plan = step.checksum, step.plan.words()
        if step.tokens is not None:  # these change too often to keep
            plan[1] = fw.full((1, 1), step.tokens, "float32", like)
            inputs = plan[1] if inputs is None else inputs + plan[1]
        words = _header.compared_words(inputs, *self._agreed[key], self._layer_number(step), stop=False)
        words += [0, *plan, *[0] * self._group.size]
        pieces: list[Tensor] = []
        for is_number, group in itertools.groupby(words, lambda word: isinstance(word, (int, float))):
            run = tuple(group)
            pieces += [self._constant(run, like, keep)] if is_number else run
        return pieces[0] if len(pieces) == 1 else fw.concat(pieces, 1)

    def _constant(self, words: tuple[float, ...], like: Tensor, keep: bool) -> Tensor:
        fw = framework_of(like)
        key = words, fw.device(like)
        if key in self._constants:
            return self._constants[key]
        # Filled in on the device, because a copy from the host would wait for it.
        runs = [fw.full((1, len(list(run))), word, "float32", like) for word, run in itertools.groupby(words)]
        constant = fw.concat(runs, 1)
        if keep:
            self._constants[key] = constant
        return constant

    def _compare_on_device(self, step: Step, key: tuple[Any, ...], capturing: bool) -> Tensor:
        fw = framework_of(step.like)
        # What a capture makes has no values until the graph runs.
        headers = self._group.all_gather(self._header_on_device(step, key, keep=not capturing))
        for use in step.layers:
            self.layers.number_unasked(use.layer)
        # A fault poisons every call until it is raised, since collectives that did not match may leave data behind.
        tally = self._standing.tallies[fw.device(step.like)]
        total = tally.spreads + _header.spreads(fw, headers)
        fw.copy_into(tally.spreads, total)
        tally.mirror.refresh()
        return fw.sum(total) <= 0

    # Waiting

    def _read(self, step: Step, problem: Exception | None) -> Agreed:
        standing = self._standing
        missed, standing.missed = standing.missed, None
        fault = self._take_fault()
        if missed is not None and fault is None:
            # If the others are still at the call that this rank gave up, they raise and move on, and it tries again.
            with contextlib.suppress(_OutOfStep):
                return self._round(step, missed.message, stop=problem is not None or not missed.may_retry)
        complaint = fault if problem is None else _in_words(problem)
        try:
            return self._round(step, complaint, stop=complaint is not None)
        except _OutOfStep as error:
            if problem is None:
                raise ValueError(str(error)) from None
        raise problem

    def _take_fault(self) -> str | None:
        """What the device found in the calls that did not wait."""
        found: dict[str, None] = {}
        for tally in self._standing.tallies.values():
            fw = framework_of(tally.spreads)
            if meanings := _header.meanings(fw.to_numpy(tally.spreads)):
                found |= dict.fromkeys(meanings)
                fw.copy_into(tally.spreads, fw.zeros(tally.spreads.shape, "float32", tally.spreads))
                tally.mirror.lower()
        return f"has returned NaN since an earlier call, in which the ranks {' and '.join(found)}" if found else None

    def _round(self, step: Step, complaint: str | None, stop: bool) -> Agreed:
        """Compare headers on the host. `complaint` is what to tell the others if the call cannot go on."""
        group, host = self._group, framework_named("numpy")
        fw, device = group.fw, group.device_for(step.like)
        inputs = step.tokens
        if step.checksum is not None:
            inputs = fw.to_numpy(step.checksum).item() + step.tokens
        counts = [0] * group.size if step.counts is None else fw.to_numpy(step.counts).tolist()
        words = _header.compared_words(
            inputs, *self._digests(step), self._layer_number(step), stop=stop or self._has_news(step)
        )
        header = fw.from_numpy(np.array([[*words, 1, *Plan().words(), *counts]], np.float32), device)
        headers = fw.to_numpy(group.all_gather(header))

        meanings = _header.meanings(_header.spreads(host, headers))
        plans = {tuple(row[_header.PLAN]) for row in headers if not row[_header.WAITS]}
        if not plans:
            self._standing.wary = False
            if meanings:
                self._confer(step, complaint, stop, headers[:, 0].tolist(), device)
        elif meanings:
            self._standing.wary = True
            if len(plans) == 1:
                _header.follow(group, plans.pop(), fw, header)
            cause = f"they {' and '.join(meanings)}" if complaint is None else f"rank {group.rank} {complaint}"
            raise _OutOfStep(
                f"ranks disagree: {cause}. Those that did not wait for the device get NaN, and raise later"
            )
        for use in step.layers:
            self.layers.number_unasked(use.layer)
        return Agreed(headers[:, _header.COUNTS].astype(np.int64).tolist())

    def _confer(self, step: Step, complaint: str | None, stop: bool, inputs: list[float], device: Device) -> None:
        """With every rank listening, find out why the headers differ, or number what is new to them."""
        facts = {**self._facts(step), "the number of tokens": step.tokens}
        reports = self._group.share(
            {
                "complaint": complaint,
                "stop": stop,
                "facts": {name: str(value) for name, value in facts.items()},
                "weights": step.weights and {name: str(value) for name, value in step.weights.items()},
                "serial": Lockstep._next_serial,
                **self.layers.report(step.layers),
            },
            device,
        )
        complaints = [(not r["stop"], f"rank {n} {r['complaint']}") for n, r in enumerate(reports) if r["complaint"]]
        if any(report["stop"] for report in reports):
            raise _OutOfStep(min(complaints, key=lambda pair: pair[0])[1])
        found = _differing_fact(reports, "facts") or _differing_fact(reports, "weights") or difference(reports)
        if found is None and len(set(inputs)) > 1:
            rank = next(rank for rank, word in enumerate(inputs) if word != inputs[0])
            found = f"x or its routing has other values on rank {rank} than on rank 0"
        if found is not None:
            causes = "".join(f". Earlier, {text}" for _, text in complaints[:1])
            raise _OutOfStep(f"ranks disagree: {found}; expected the same on every rank{causes}")
        self.layers.adopt(step.layers, reports, self._group.rank)
        if self._serial is None:
            self._serial = max(report["serial"] for report in reports)
            Lockstep._next_serial = self._serial + 1


def _key(step: Step) -> tuple[Any, ...]:
    return framework_of(step.like).device(step.like), *step.facts.items(), *(step.weights or {}).items()


def _is_capturing(like: Any) -> bool:
    fw = framework_or_none(like)
    return fw is not None and fw.is_capturing(fw.device(like))


def _differing_fact(reports: Sequence[dict[str, Any]], kind: str) -> str | None:
    said = [(rank, report[kind]) for rank, report in enumerate(reports) if report[kind]]
    for rank, theirs in said[1:]:
        first_rank, first = said[0]
        for name in {**first, **theirs}:
            if theirs.get(name) != first.get(name):
                return f"{name} is {theirs.get(name)} on rank {rank} and {first.get(name)} on rank {first_rank}"
    return None
