"""The runners that dispatch has chosen, each for one signature and a range of token counts."""

from __future__ import annotations

import itertools
import operator
import threading
from dataclasses import dataclass, field
from typing import NamedTuple

from moe_hal._contract import Call, Op
from moe_hal._dispatch.backend import Runner
from moe_hal._frameworks.base import Recognizer

MAX_CHOICES = 1024
# For each op. A layer makes two kinds of call to `experts` if it has a shared expert.
_MAX_REPEATS = 4


@dataclass(eq=False, slots=True)
class Choice:
    key: object
    counts: range
    runner: Runner
    last_used: int = 0


@dataclass(slots=True)
class _OfKey:
    """A signature may have hundreds of choices for single counts, but has few ranges."""

    key: object
    singles: dict[int, Choice] = field(default_factory=dict)
    ranges: tuple[Choice, ...] = ()
    # How often it has been found by its key.
    look_ups: int = 0


class _Repeat(NamedTuple):
    """A signature that has come several times, in a form that is quicker to compare."""

    options: object
    forced: str
    rows_if_known: Recognizer
    known: _OfKey
    fixed_count: int | None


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
        known = self._known(op, key)
        return None if known is None else self._for_count(known, count)

    def _known(self, op: Op, key: object) -> _OfKey | None:
        # A model's layers make the same call one after another, and comparing its key costs less than hashing it too.
        known = self._latest.get(op)
        if known is None or known.key != key:
            known = self._by_key.get(key)
            if known is not None:
                self._latest[op] = known
        return known

    def _for_count(self, known: _OfKey, count: int) -> Choice | None:
        choice = known.singles.get(count)
        if choice is None:
            for choice in known.ranges:
                if count in choice.counts:
                    break
            else:
                return None
        choice.last_used = next(self._clock)
        return choice

    def find_repeat(self, op: Op, call: Call, forced: str) -> Choice | None:
        """`find`, at any count, for a signature that `find_and_learn` has seen often enough."""
        repeats = self._repeats.get(op)
        if repeats and op.operands:
            options, tensors = op.operands(call)
            for their_options, their_forced, rows_if_known, known, fixed_count in repeats:
                if options == their_options and forced == their_forced and (rows := rows_if_known(tensors)):
                    return self._for_count(known, fixed_count or rows)
        return None

    def find_and_learn(self, op: Op, call: Call, forced: str, key: object, count: int) -> Choice | None:
        """`find`. Learning a signature takes several times as long as building it, so that waits for its return."""
        known = self._known(op, key)
        choice = None if known is None else self._for_count(known, count)
        if known is not None and choice is not None and op.operands and count:
            known.look_ups += 1
            if known.look_ups % 32 == 2:
                options, tensors = op.operands(call)
                if rows_if_known := call.fw._recognizer(tensors, op.counted):
                    repeat = _Repeat(options, forced, rows_if_known, known, None if op.counted else count)
                    kept = [old for old in self._repeats.get(op, ()) if old.known.key not in (None, key)]
                    self._repeats[op] = (repeat, *kept)[:_MAX_REPEATS]
        return choice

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
            self._all.discard(choice)
            known = self._by_key.get(choice.key, _OfKey(None))
            if known.singles.get(choice.counts.start) is choice:
                del known.singles[choice.counts.start]
            known.ranges = tuple(other for other in known.ranges if other is not choice)
            if not (known.singles or known.ranges):
                self._by_key.pop(choice.key, None)
                known.key = None  # in case it is an op's latest, or a repeat's

    def clear(self) -> None:
        with self.lock:
            for choice in list(self._all):
                self.discard(choice)
