"""A tensor's shape and dtype alone, on which an op is checked and described while Paddle builds a program."""

from __future__ import annotations

from dataclasses import dataclass

from moe_hal._frameworks.base import Tensor
from moe_hal._frameworks.numpy_adapter import NumpyFramework


@dataclass(frozen=True)
class StandIn:
    """Unless `is_exact`, some of the sizes are made up, because they are known only when the program runs."""

    shape: tuple[int, ...]
    dtype: str
    is_exact: bool = True

    @property
    def ndim(self) -> int:
        return len(self.shape)


class StandInFramework(NumpyFramework):
    """As much of an adapter as the ops' checks need."""

    name = "paddle"
    tensor_type = StandIn  # type: ignore[assignment]

    def dtype(self, tensor: Tensor) -> str:
        return str(tensor.dtype)
