"""Brings integer weights, however they were packed and grouped, into "int4", "int8" or "int8_grouped"."""

from __future__ import annotations

import math

import numpy as np

from moe_hal._frameworks import Tensor
from moe_hal._models.stored import Matrix, Stored


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def groups_in(stored: Stored, group: int | None) -> int:
    return -(-stored.inputs // (group or stored.inputs))


def bytes_of(words: Tensor) -> Tensor:
    """Each row of int32 words as bytes, lowest first. It is a view if the rows are contiguous."""
    return np.ascontiguousarray(words).view(np.uint8)


def fields_of(words: Tensor, bits: int) -> Tensor:
    """The unsigned values of 4 or 8 bits in each row of int32 words, lowest first."""
    packed = bytes_of(words)
    return packed if bits == 8 else np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(words), -1)


def check_group_order(stored: Stored, part: str, group: int | None, setting: str) -> None:
    """With activation order, each matrix groups its inputs in an order of its own, which no format here can hold."""
    found = stored.view(part, (stored.inputs,), dtypes=("int32", "int64"))
    if not np.array_equal(found, np.arange(stored.inputs) // (group or stored.inputs)):
        raise stored.error(
            part,
            f"puts inputs in groups by activation order ({setting}), which moe_hal does not support; "
            f"expected runs of {group or stored.inputs} consecutive inputs",
        )


def check_symmetric(stored: Stored, part: str, zero: Tensor, bits: int, reason: str) -> None:
    middle = 1 << (bits - 1)
    if (zero != middle).any():
        raise stored.error(part, f"gives a zero point of {zero[zero != middle][0]}; expected {middle}, as {reason}")


def integer_matrix(
    stored: Stored, part: str, bits: int, group: int | None, data: Tensor, scale: Tensor, zero: Tensor | None = None
) -> Matrix:
    """`data` is the bytes of each output, unsigned unless it is int8. `scale` and `zero` are [outputs, groups]."""
    inputs = stored.inputs
    if inputs % (2 if bits == 4 else 1) or (group and inputs % 32 and (bits == 8 or group < inputs)):
        raise stored.error(part, f"has {inputs} inputs; expected a multiple of {32 if group else 2}")
    parts = {"scale": scale} if zero is None else {"scale": scale, "zero": zero}
    if group and (bits == 8 or group < inputs):
        # Smaller groups that repeat a scale stand for the same values. They also serve a last group that is short.
        finer = math.gcd(group, inputs, 128)
        if finer != group:
            parts = {name: values[:, np.arange(0, inputs, finer) // group] for name, values in parts.items()}
    data = data[:, : inputs * bits // 8]
    if bits == 4:
        return Matrix(stored.path(part), "int4", "out_in", {"data": data, **parts})
    parts = {"data": data.view(np.int8), "scale": parts["scale"] if group else scale[:, 0]}
    format = "int8_grouped" if group else "int8"
    return Matrix(stored.path(part), format, "out_in", parts, plus_128=data.dtype == np.uint8)
