"""Checks on options and sizes. Every error names the argument, its value and what is expected."""

from __future__ import annotations

import numbers
from typing import Any

_FLOAT32_MAX = 3.4028234663852886e38


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not isinstance(value, str | bool) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")


def check_count(name: str, value: Any, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if not 1 <= int(value) <= most:
        raise ValueError(f"{name} is {value}; expected 1 to {most}")
    return int(value)


def check_finite(name: str, value: Any, least: float = -_FLOAT32_MAX) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a number")
    if not least <= (int(value) if isinstance(value, int) else float(value)) <= _FLOAT32_MAX:
        raise ValueError(f"{name} is {value}; expected a finite fp32 number of at least {least:g}")
    return float(value)


def check_size(name: str, what: str, size: int, least: int, most: int) -> None:
    if not least <= size <= most:
        raise ValueError(f"{name} has {size} {what}; expected {least} to {most}")
