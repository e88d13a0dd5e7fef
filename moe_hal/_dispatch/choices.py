"""The runners that dispatch has chosen, each for one signature and a range of token counts."""

from __future__ import annotations

import itertools
import operator
import threading
from dataclasses import dataclass, field

from moe_hal._dispatch.backend import Runner

MAX_CHOICES = 1024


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


class Choices:
    """Evicts the choice that was used least recently. Finding one takes no lock."""

    def __init__(self) -> None:
        self._by_key: dict[object, _OfKey] = {}
        self._latest: dict[object, _OfKey] = {}
        self._all: set[Choice] = set()
        self._clock = itertools.count()
        self.lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._all)

    def find(self, op: object, key: object, count: int) -> Runner | None:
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
        return choice.runner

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
                known.key = None  # in case it is an op's latest

    def clear(self) -> None:
        with self.lock:
            for choice in list(self._all):
                self.discard(choice)
