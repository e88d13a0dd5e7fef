"""Two steps that look alike in every framework, and that Paddle needs done another way."""

from __future__ import annotations

from collections.abc import Sequence

from moe_hal._frameworks import Framework, Tensor


def reshaped(fw: Framework, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    # To Paddle 2.6, a 0 in a new shape means "as before".
    if fw.name == "paddle" and 0 in shape:
        return fw.zeros(shape, fw.dtype(tensor), tensor)
    return tensor.reshape(shape)


def add(fw: Framework, a: Tensor, b: Tensor) -> Tensor:
    if fw.name == "torch":
        return a + b
    with fw.plain_arithmetic(a):  # Paddle's CPU has no half addition
        return fw.cast(fw.cast(a, "float32") + fw.cast(b, "float32"), fw.dtype(a))
