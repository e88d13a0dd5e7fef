"""What each format's stored values stand for, in float64. It shares no arithmetic with `_formats` or any backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from moe_hal._formats import Linear


def _fp8_block(data: Any, scale: Any) -> Any:
    return data * scale[np.arange(data.shape[0])[:, None] // 128, np.arange(data.shape[1]) // 128]


def _per_channel(data: Any, scale: Any) -> Any:
    return data * np.reshape(scale, (-1, 1))


# Each takes one expert's parts, indexed [out,in], with numbers as float64 and uint8 as it is.
_DECODERS: dict[str, Callable[..., Any]] = {
    "dense": lambda data: data,
    "fp8_block": _fp8_block,
    "int8": _per_channel,
}


def matrix_of(linear: Linear, expert: int) -> Any:
    """One expert's matrix [out,in], from parts that are NumPy arrays."""
    parts = {name: stack[expert] for name, stack in linear.tensors().items() if name != "bias"}
    parts = {name: part.T if linear.layout == "in_out" else part for name, part in parts.items()}
    parts = {name: part if part.dtype == np.uint8 else part.astype(np.float64) for name, part in parts.items()}
    return _DECODERS[linear.format.name](**parts)
