"""One linear layer as a checkpoint stores it, and as a matrix in one of moe_hal's formats."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from moe_hal._frameworks import FLOATS, Tensor
from moe_hal._models.block import Block

FP8 = "float8_e4m3fn"


@dataclass(frozen=True)
class Matrix:
    """One linear layer. Its parts may be views of the file, and are indexed [out, in] in either `layout`."""

    name: str
    format: str
    layout: str
    parts: Mapping[str, Tensor]  # by the names of `Linear`'s fields, without the experts' axis
    plus_128: bool = False  # int8 values are stored 128 too high, which stacking undoes as it copies them
    weight_only: bool = False  # the checkpoint leaves unquantised the activations of these FP8 weights


@dataclass(frozen=True)
class Stored:
    """The tensors of one linear layer, by their last names, such as "weight" or "qzeros".

    `name` is that of the plain matrix, whether or not it exists. With `total`, it is a stack of that many experts'
    matrices, of which this is number `expert`.
    """

    block: Block
    name: str
    outputs: int
    inputs: int
    layout: str
    total: int | None = None
    expert: int = 0

    @property
    def module(self) -> str:
        """The full name, by which a config refers to the layer."""
        return self.block.prefix + self.name.removesuffix(".weight")

    def _name(self, part: str) -> str:
        if self.name.endswith(".weight"):
            return self.name.removesuffix("weight") + part
        return self.name if part == "weight" else f"{self.name}_{part}"  # a stack is a parameter, not a module

    def __contains__(self, part: str) -> bool:
        return self._name(part) in self.block

    def first(self, *parts: str) -> str:
        """The first of `parts` that exists, or else the first, for the error to name."""
        return next((part for part in parts if part in self), parts[0])

    def path(self, part: str) -> str:
        return self.block.prefix + self._name(part)

    def peek(self, part: str) -> Tensor:
        """An unchecked view, which does not count as read."""
        return self.block.peek(self._name(part))

    def dtype(self, part: str) -> str | None:
        return self.peek(part).dtype.name if part in self else None

    def view(self, part: str, *shapes: Sequence[int], dtypes: Sequence[str] = FLOATS) -> Tensor:
        """A tensor that has one of `shapes` as it is stored."""
        if self.total is None:
            return self.block.view(self._name(part), *shapes, dtypes=dtypes)
        return self.block.view(self._name(part), *((self.total, *s) for s in shapes), dtypes=dtypes)[self.expert, ...]

    def grid(self, part: str, rows: int, columns: int, dtypes: Sequence[str] = FLOATS) -> Tensor:
        """A tensor that follows the matrix's layout, indexed [out, in]."""
        if self.layout == "out_in":
            return self.view(part, (rows, columns), dtypes=dtypes)
        return self.view(part, (columns, rows), dtypes=dtypes).T

    def number(self, part: str) -> Tensor:
        """A float that stands for the whole matrix, as an array of no axes. A stack's experts may share one."""
        if self.total is not None and self.peek(part).size == 1:
            return self.block.view(self._name(part), (), (1,), (1, 1), (1, 1, 1)).reshape(())
        return self.view(part, (), (1,), (1, 1)).reshape(())

    def dismiss(self, *parts: str) -> None:
        """Let these tensors go unread, because the result does not depend on them."""
        for part in parts:
            self.block.dismiss(self._name(part))

    def error(self, part: str, problem: str) -> ValueError:
        return ValueError(f"tensor {self.path(part)} {problem}")


# Gives None for a layer that the quantiser left alone. The tensors show that better than an ignore list does: its
# patterns match the names of modules in memory, which are not always the names in the file.
Reader = Callable[[Stored], Matrix | None]
