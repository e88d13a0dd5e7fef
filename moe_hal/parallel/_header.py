"""The row of fp32 words that opens every collective call. It has one size, so any two calls can compare theirs.

Each compared word is sent twice, once negated. The largest of each over the ranks then add up to the word's
spread, which is positive only if two ranks differ, and a device can work that out without its host.
"""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from moe_hal._frameworks import FLOATS, Framework, Tensor
from moe_hal.parallel._group import Group

Facts = Mapping[str, Any]

# What it means if each compared word differs.
_MEANINGS = (
    "passed different tokens or routing",
    "made different calls, or passed different shapes, dtypes or options",
    "made different calls, or passed different shapes, dtypes or options",
    "passed different kinds of weights",
    "were at different layers",
    "were not all able to go on, or not all new to the layer",
)
COMPARED = len(_MEANINGS)
WAITS, PLAN, COUNTS = 2 * COMPARED, slice(2 * COMPARED + 1, 2 * COMPARED + 6), slice(2 * COMPARED + 6, None)
# Below every word and its negation, so that a rank with nothing to say agrees with all.
_SILENT = -(2.0**25)


class Sends(enum.IntFlag):
    """The collectives that follow a header, in their order."""

    NOTHING = 0
    GATHER = enum.auto()
    GATHER_ROUTING = enum.auto()
    RETURN = enum.auto()
    REDUCE = enum.auto()


class Plan(NamedTuple):
    """What a rank that does not wait for the headers sends next, whatever they say."""

    sends: Sends = Sends.NOTHING
    rows: int = 0
    hidden: int = 0
    dtype: str = "float32"
    top_k: int = 0

    def words(self) -> list[float]:
        return [int(self.sends), self.rows, self.hidden, FLOATS.index(self.dtype), self.top_k]


def follow(group: Group, words: tuple[float, ...], fw: Framework, like: Tensor) -> None:
    """Meet the collectives of another rank's plan with zeros, so that it is not left waiting."""
    sends, rows, hidden, dtype, top_k = map(int, words)
    if sends & Sends.GATHER:
        group.all_gather(fw.zeros((rows, hidden), FLOATS[dtype], like))
    if sends & Sends.GATHER_ROUTING:
        group.all_gather(fw.zeros((rows, 2 * top_k), "float32", like))
    if sends & Sends.RETURN:
        blocks = [rows] * group.size
        group.all_to_all(fw.zeros((sum(blocks), hidden), FLOATS[dtype], like), blocks, blocks, rows)
    if sends & Sends.REDUCE:
        group.all_reduce(fw.zeros((rows, hidden), "float32", like))


def digest(facts: Facts) -> tuple[int, int]:
    """Two words that fp32 holds exactly."""
    text = repr([(name, str(value)) for name, value in facts.items()])
    return divmod(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest(), "little"), 1 << 24)


def compared_words(
    inputs: Any, facts: tuple[int, int], weights: int | None, layer: int | None, stop: bool
) -> list[Any]:
    """The first `2 * COMPARED` words. `inputs` is a number or a tensor [1,1]. `stop` differs even from itself."""
    values = inputs, *facts, weights, layer
    rising = [_SILENT if value is None else value for value in values]
    falling = [_SILENT if value is None else -value for value in values]
    return [*rising, int(stop), *falling, 0]


def spreads(fw: Framework, headers: Tensor) -> Tensor:
    """[1,COMPARED], from every rank's header: positive for each word that differs, and otherwise 0."""
    largest = fw.max(headers, 0)
    return fw.clip(largest[:, :COMPARED] + largest[:, COMPARED : 2 * COMPARED], 0.0, None)


def meanings(spread: Any) -> list[str]:
    """What the ranks did, in words, from `spreads` as a NumPy array. NaN counts as a difference."""
    return list(dict.fromkeys(text for text, size in zip(_MEANINGS, spread[0].tolist(), strict=True) if size != 0))
