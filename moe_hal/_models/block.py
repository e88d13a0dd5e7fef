"""The tensors of one MoE block. Each one's shape is checked before any memory is allocated for it."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from moe_hal._frameworks import FLOATS, Tensor
from moe_hal._models.checkpoint import Checkpoint


def converted(name: str, view: Tensor, dtype: str) -> Tensor:
    """`view` in `dtype`, refusing values that fp16 would turn into infinity."""
    with np.errstate(over="ignore"):
        array = view.astype(dtype, copy=False)
    if dtype == "float16" and array is not view and np.isinf(array).any():
        raise ValueError(f"tensor {name} has values beyond float16's range; expected dtype 'bfloat16' or 'float32'")
    return array


class Block:
    """The tensors of some `modules` of the decoder layer at `prefix`, by their names within that layer.

    It notes which were read, so that none goes unnoticed.
    """

    def __init__(self, checkpoint: Checkpoint, prefix: str, modules: Sequence[str]) -> None:
        self.checkpoint = checkpoint
        self.prefix = prefix
        starts = tuple(f"{prefix}{module}." for module in modules)
        self.names = {name.removeprefix(prefix) for name in checkpoint.names if name.startswith(starts)}
        self._unread = set(self.names)

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def first(self, names: Sequence[str]) -> str:
        """The first of `names` that is a tensor or holds one, or else the first, for the error to name."""
        return next((name for name in names if self.holds(name)), names[0])

    def holds(self, module: str) -> bool:
        return module in self or any(name.startswith(f"{module}.") for name in self.names)

    def peek(self, name: str) -> Tensor:
        """An unchecked view, which does not count as read."""
        return self.checkpoint.view(self.prefix + name)

    def view(self, name: str, *shapes: Sequence[int], dtypes: Sequence[str] = FLOATS) -> Tensor:
        view = self.peek(name)
        self._unread.discard(name)
        if view.dtype.name not in dtypes:
            raise ValueError(f"tensor {self.prefix}{name} has dtype {view.dtype}; expected {' or '.join(dtypes)}")
        if view.shape not in map(tuple, shapes):
            raise ValueError(
                f"tensor {self.prefix}{name} has shape {list(view.shape)}; expected {list(shapes[0])}, from the config"
            )
        return view

    def read(self, name: str, *shapes: Sequence[int], dtype: str | None = None) -> Tensor:
        """A copy that does not depend on the file."""
        view = self.view(name, *shapes)
        return np.array(converted(self.prefix + name, view, dtype or view.dtype.name))

    def dismiss(self, name: str) -> None:
        """Count a tensor as read, if it exists."""
        self._unread.discard(name)

    def refuse_unread(self, skipped_experts: set[int]) -> None:
        for name in sorted(self._unread):
            expert = re.search(r"\.experts\.(\d+)\.", name)
            if not (expert and int(expert[1]) in skipped_experts):
                raise ValueError(
                    f"the checkpoint has tensor {self.prefix}{name}, which its config gives no use for; "
                    "a layer without it could be wrong"
                )
