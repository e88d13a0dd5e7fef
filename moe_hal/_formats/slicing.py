"""Takes some of a stack's outputs or inputs, on the host and with no value requantised."""

from __future__ import annotations

from typing import Any

from moe_hal._formats.base import Linear
from moe_hal._formats.checks import parts_of
from moe_hal._formats.fp8 import FP8_BLOCK


def cutting_steps(linear: Linear) -> tuple[int, int]:
    """The multiples at which the outputs, and the inputs, can be cut without changing any result."""
    outputs = max(part.outputs or 1 for part in parts_of(linear).values())
    return outputs, FP8_BLOCK if linear.format.fp8_activations else linear.format._input_step(linear)


def take(linear: Linear, axis: str, index: Any) -> Linear:
    """A copy of NumPy parts with the "outputs" or "inputs" at `index`, which is made of whole steps."""
    taken, parts = {}, parts_of(linear)
    for name, array in linear.tensors().items():
        axes, step = parts[name].axes(linear.layout), getattr(parts[name], axis)
        taken[name] = array.take(index[::step] // step, 1 + axes.index(axis)) if axis in axes else array.copy()
    return linear._replace(**taken)


def silence(linear: Linear, axis: str, mask: Any) -> None:
    """Make the weights of some "outputs" or "inputs" zero, in place. For inputs a stored 0 must stand for zero."""
    parts = parts_of(linear)
    for name, array in linear.tensors().items():
        if getattr(parts[name], axis) == 1:
            array.swapaxes(0, 1 + parts[name].axes(linear.layout).index(axis))[mask] = 0
