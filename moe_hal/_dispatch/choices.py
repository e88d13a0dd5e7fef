"""The runners that dispatch has chosen, each for one signature and a range of token counts."""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from moe_hal._contract import Call, Op
from moe_hal._dispatch.backend import Runner

MAX_CHOICES = 1024
# For each op. A layer makes two kinds of call to `experts` if it has a shared expert.
_MAX_REPEATS = 4


@dataclass(eq=False, slots=True)
class Choice:
    key: object
    counts: range
    runner: Runner
    last_used: int = 0
    is_kept: bool = True
    # The count that it last served, and how many times in a row.
    last_count: int = -1
    streak: int = 0


class _Repeat(NamedTuple):
    """A call that has come several times, in a form that is quicker to compare than its signature."""

    options: object
    forced: str
    recognizes: Callable[[Sequence[Any]], bool]
    choice: Choice


@dataclass(slots=True)
class _OfKey:
    """A signature may have hundreds of choices for single counts, but has few ranges."""

    key: object
    singles: dict[int, Choice] = field(default_factory=dict)
    ranges: tuple[Choice, ...] = ()


class Choices:
    """Evicts the choice that was used least recently. Finding one takes no lock."""

    def __init__(self) -> None:
        self._by_key: dict[object, _OfKey] = {}
        self._latest: dict[Op, _OfKey] = {}
        self._repeats: dict[Op, tuple[_Repeat, ...]] = {}
        self._all: set[Choice] = set()
        self._clock = itertools.count()
        self.lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._all)

    def find(self, op: Op, key: object, count: int) -> Choice | None:
        # A model's layers make the same call one after another, and comparing its key costs less than hashing it too.
        known = self._latest.get(op)
        if known is None or known.key != key:
            known = self._by_key.get(key)
            if known is None:
                return None
            self._latest[op] = known
        choice = known.singles.get(count)
        if choice is None:
            for choice in known.ranges:
                if count in choice.counts:
                    break
            else:
                return None
        choice.last_used = next(self._clock)
        return choice

    def find_repeat(self, op: Op, call: Call, forced: str) -> Runner | None:
        """`find`, for a call that `note_use` has seen often enough."""
        repeats = self._repeats.get(op)
        if repeats and op.operands:
            options, tensors = op.operands(call)
            for their_options, their_forced, recognizes, choice in repeats:
                if options == their_options and forced == their_forced and recognizes(tensors) and choice.is_kept:
                    choice.last_used = next(self._clock)
                    return choice.runner
        return None

    def note_use(self, op: Op, call: Call, forced: str, choice: Choice, count: int) -> None:
        """Learning a call takes several times as long as a signature, so it waits for a run of them."""
        choice.last_count, choice.streak = count, choice.streak + 1 if count == choice.last_count else 0
        if op.operands and count and choice.streak % 32 == 2:
            options, tensors = op.operands(call)
            if recognizes := call.fw._recognizer(tensors):
                kept = [old for old in self._repeats.get(op, ()) if old.choice.is_kept and old.choice.key != choice.key]
                self._repeats[op] = (_Repeat(options, forced, recognizes, choice), *kept)[:_MAX_REPEATS]

    def add(self, choice: Choice) -> None:
        """It goes before any older choice for the same counts."""
        with self.lock:
            known = self._by_key.setdefault(choice.key, _OfKey(choice.key))
            choice.last_used = next(self._clock)
            if len(choice.counts) == 1:
                known.singles[choice.counts.start] = choice
            else:
                known.ranges = (choice, *known.ranges)
            self._all.add(choice)
            while len(self._all) > MAX_CHOICES:
                self.discard(min(self._all, key=operator.attrgetter("last_used")))

    def discard(self, choice: Choice) -> None:
        with self.lock:
            choice.is_kept = False
            self._all.discard(choice)
            known = self._by_key.get(choice.key, _OfKey(None))
            if known.singles.get(choice.counts.start) is choice:
                del known.singles[choice.counts.start]
            known.ranges = tuple(other for other in known.ranges if other is not choice)
            if not (known.singles or known.ranges):
                self._by_key.pop(choice.key, None)
                known.key = None  # in case it is an op's latest

    def clear(self) -> None:
        with self.lock:
            for choice in list(self._all):
                self.discard(choice)
