"""A step that looks alike in every framework, and that Paddle needs done another way."""

from __future__ import annotations

from moe_hal._frameworks import Framework, Tensor


def add(fw: Framework, a: Tensor, b: Tensor) -> Tensor:
    if fw.name == "torch":
        return a + b
    with fw.plain_arithmetic(a):  # Paddle's CPU has no half addition
        return fw.cast(fw.cast(a, "float32") + fw.cast(b, "float32"), fw.dtype(a))
