"""Runs one kernel on NumPy inputs, with the checks that apply to every call of every op."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from moe_hal._base.errors import KernelFailedError, UnsupportedError, describe
from moe_hal._contract import ExpertWeights
from moe_hal._formats import Recipe
from moe_hal._frameworks import Tensor
from moe_hal._reference.accuracy import assert_close, assert_same_bits, require, to_numpy
from moe_hal.testing._memory import (
    PLAIN,
    Placed,
    View,
    guarded_allocations,
    place,
    place_far_apart,
    poison_allocator,
    views_on,
)
from moe_hal.testing._target import Target

# How much worse than the tolerance a single row may be. Without it, one wrong row hides in a large batch.
_ROW_ALLOWANCE = 4

# An id, offset or row number that a careless kernel would index with, or truncate into range.
BAD_INDICES = {
    "int32": (-1, -2, -(2**31), 2**31 - 1, 2**16 + 1, 2**24),
    "int64": (-1, 2**32, 2**32 + 1, -(2**32) + 1, 2**31, 2**63 - 1, -(2**63)),
}


class _CannotPlaceError(Exception):
    """The target cannot hold a step's input, which is no fault of the kernel."""


@dataclass(frozen=True)
class Case:
    """One check of one op.

    `large` ones reserve about 5 GiB, of which they touch little. `extra` ones vary another case, so a quick run may
    leave them out.
    """

    op: str
    name: str
    check: Callable[[Trial], None] = field(repr=False)
    large: bool = False
    extra: bool = False

    def __str__(self) -> str:
        return f"{self.op}: {self.name}"


@dataclass
class Trial:
    """One case's run on one kernel. `backend` is what the ops get as theirs."""

    target: Target
    backend: str
    error: float = 0.0
    kernel_ran: bool = False
    objection: str = ""
    current_step: str = ""
    _view: View = PLAIN
    _only: tuple[str, ...] | None = None
    _far_apart: str = ""
    _has_work: bool = False

    @contextlib.contextmanager
    def step(self, name: str, view: View = PLAIN, only: tuple[str, ...] | None = None, far: str = "") -> Iterator[None]:
        """A part of a case, which the kernel may object to without losing the others.

        Its tensor arguments, or `only` some, are laid out as `view`. The one called `far` spans 2^31 elements.
        """
        self.current_step, self._view, self._only, self._far_apart = name, view, only, far
        self._has_work = False
        try:
            yield
        except KernelFailedError:
            raise
        except UnsupportedError as objection:
            if not self.backend:
                raise
            self.objection = str(objection).rpartition("\n")[2].strip()
        except _CannotPlaceError as error:
            self.objection = str(error)
        else:
            self.kernel_ran |= self._has_work

    def on_views(self, check: Callable[[], object], *groups: tuple[str, ...]) -> None:
        """Run `check` with each group of arguments in each kind of view."""
        for view in views_on(self.target):
            for group in groups:
                with self.step(f"{', '.join(group)}: {view.name}", view, group):
                    check()

    def invariance_batch(self, tokens: int) -> int:
        """How many tokens a case of batch invariance gets, if `tokens` reach a kernel's widest tiles.

        The composites take such a batch one token at a time, so more than a few dozen would only repeat those calls.
        """
        return min(tokens, 39) if self.backend.startswith("composite") else tokens

    def place(self, name: str, array: Any) -> Placed:
        if not self.target.fw.has_dtype(array.dtype.name):
            raise _CannotPlaceError(f"{self.target.framework} {self.target.fw.version} has no {array.dtype}")
        if name == self._far_apart:
            try:
                return place_far_apart(self.target, array)
            except (MemoryError, RuntimeError, OSError) as error:  # each framework has its own for "out of memory"
                raise _CannotPlaceError(f"cannot make a view across 2^31 elements: {describe(error)}") from error
        return place(self.target, array, self._view if self._only is None or name in self._only else PLAIN)

    def upload(self, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Placed]]:
        """The arguments with their arrays moved to the target, and each of those arrays by name."""
        placed: dict[str, Placed] = {}

        def move(name: str, value: Any) -> Any:
            if isinstance(value, ExpertWeights):
                prefix = "shared." if name == "shared" else ""
                return dataclasses.replace(
                    value, **{k: move(prefix + k, array) for k, array in value.tensors().items()}
                )
            if isinstance(value, tuple):
                return tuple(map(move, ("x", "x_scale") if name == "x" else ("routing weights", "ids"), value))
            if isinstance(value, np.ndarray):
                placed[name] = self.place(name, value)
                return placed[name].tensor
            return value

        moved = {name: move(name, value) for name, value in arguments.items()}
        # Empty calls never reach a kernel, so they are no evidence for one.
        self._has_work |= all(argument.original.size for argument in placed.values())
        return moved, placed

    def run(self, op: Callable[..., Any], *, repeat: bool = True, **arguments: Any) -> Any:
        """Call `op` in poisoned memory, and return its result as NumPy arrays.

        With `repeat`, and unless the step is about views, the call is made again and must give the same bits.
        """
        moved, placed = self.upload(arguments)
        with guarded_allocations(self.target):
            first = op(**moved, backend=self.backend)
        results = [self._download(tensor, placed) for tensor in _tensors_of(first)]
        for name, argument in placed.items():
            argument.assert_unchanged(name)
        if repeat and self._view is PLAIN:
            poison_allocator(self.target)
            second = op(**moved, backend=self.backend)
            for result, before, again in zip(results, _tensors_of(first), _tensors_of(second), strict=True):
                assert_same_bits(again, result, "the results of two equal calls")
                require(
                    not self._share_an_address(before, again),
                    "two calls returned the same memory; expected a new tensor from each",
                )
        return type(first)(*results) if isinstance(first, tuple) else results[0]

    def _share_an_address(self, result: Tensor, other: Tensor) -> bool:
        fw = self.target.fw
        return 0 not in result.shape and fw.has_address(result) and fw.pointer(result) == fw.pointer(other)

    def _download(self, tensor: Tensor, placed: Mapping[str, Placed]) -> Any:
        fw, target = self.target.fw, self.target
        require(isinstance(tensor, fw.tensor_type), f"a result is a {type(tensor).__name__}; expected a tensor")
        require(fw.device(tensor) == target.device, f"a result is on {fw.device(tensor)}; expected {target.device}")
        for name, argument in placed.items():
            require(not self._share_an_address(tensor, argument.tensor), f"a result aliases {name}")
        return to_numpy(tensor).copy()

    def record(self, error: float) -> None:
        self.error = max(self.error, error)

    def compare(self, actual: Any, expected: Any, dtype: Any, limit: float) -> None:
        """Check a matrix as a whole and row by row. Rows that the reference has as NaN may hold anything."""
        require(
            (actual.dtype, actual.shape) == (dtype, expected.shape),
            f"the result is {actual.dtype}{list(actual.shape)}; expected {dtype}{list(expected.shape)}",
        )
        rows = np.flatnonzero(np.isfinite(expected).all(axis=1))
        got, want = actual[rows].astype(np.float64), expected[rows]
        errors, sizes = np.linalg.norm(got - want, axis=1), np.linalg.norm(want, axis=1)
        # A row that should be zero must be exactly that. One that is merely tiny may have underflowed.
        floor = np.median(sizes[sizes > 0]) / 16 if sizes.any() else 0.0
        allowed = _ROW_ALLOWANCE * limit * np.where(sizes > 0, np.maximum(sizes, floor), 0.0)
        wrong = np.flatnonzero(~(errors <= allowed))
        if wrong.size:
            raise AssertionError(
                f"{wrong.size} of {len(rows)} rows are wrong; row {rows[wrong[0]]} has an error of "
                f"{errors[wrong[0]]:.3g} against a norm of {sizes[wrong[0]]:.3g}"
            )
        self.record(assert_close(got, want, limit))


def _tensors_of(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def with_bad_indices(indices: Any, dtype: str, size: int) -> Any:
    """A copy of `indices` [T,K] with every third entry, and all of token 1's, outside range(size)."""
    spoiled = indices.astype(dtype)
    bad = np.arange(spoiled.size).reshape(spoiled.shape) % 3 == 2
    bad[1] = True
    spoiled[bad] = np.resize(np.array([size, size + 1, *BAD_INDICES[dtype]], dtype), bad.sum())
    return spoiled


def recipe_words(recipe: Recipe) -> str:
    """For a case's name: the choices that are not the default ones."""
    chosen = {name: value for name, value in recipe._asdict().items() if value != Recipe._field_defaults[name]}
    return " ".join(name if value is True else f"{name}={value}" for name, value in chosen.items())
