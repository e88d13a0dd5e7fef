"""What each format's stored values stand for, in float64. It shares no arithmetic with `_formats` or any backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from moe_hal._formats import Linear


def _fp8_block(data: Any, scale: Any) -> Any:
    return data * scale[:, np.arange(data.shape[1]) // 128][np.arange(data.shape[0]) // 128]


def _per_channel(data: Any, scale: Any) -> Any:
    return data * np.reshape(scale, (-1, 1))


def _spread(part: Any, inputs: int) -> Any:
    """A value for each group, as one for each input."""
    return np.repeat(part, inputs // part.shape[1], axis=1)


def _per_group(data: Any, scale: Any) -> Any:
    return data * _spread(scale, data.shape[1])


def _nibbles(data: Any) -> Any:
    return np.stack([data & 15, data >> 4], axis=2).reshape(len(data), -1)


def _int4(data: Any, scale: Any, zero: Any = None) -> Any:
    nibbles = _nibbles(data).astype(np.float64)
    return _per_group(nibbles - (8 if zero is None else _spread(zero, nibbles.shape[1])), scale)


_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _mxfp4(data: Any, scale: Any) -> Any:
    return _per_group(_E2M1[_nibbles(data)], np.where(scale == 255, np.nan, np.ldexp(1.0, scale.astype(int) - 127)))


def _nvfp4(data: Any, scale: Any, global_scale: Any) -> Any:
    scale = scale.view("float8_e4m3fn").astype(np.float64) if scale.dtype == np.uint8 else scale
    return _per_channel(_per_group(_E2M1[_nibbles(data)], scale), global_scale)


# Each takes one expert's parts, indexed [out,in], with numbers as float64 and uint8 as it is.
_DECODERS: dict[str, Callable[..., Any]] = {
    "dense": lambda data: data,
    "fp8_block": _fp8_block,
    "fp8_channel": _per_channel,
    "fp8_tensor": _per_channel,
    "int8": _per_channel,
    "int8_grouped": _per_group,
    "int4": _int4,
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
}


def matrix_of(linear: Linear, expert: int) -> Any:
    """One expert's matrix [out,in], from parts that are NumPy arrays."""
    parts = {name: stack[expert] for name, stack in linear.tensors().items() if name != "bias"}
    parts = {name: part.T if linear.layout == "in_out" else part for name, part in parts.items()}
    parts = {name: part if part.dtype == np.uint8 else part.astype(np.float64) for name, part in parts.items()}
    return _DECODERS[linear.format.name](**parts)
