"""Checks on tensor arguments. Every error names the argument, its value and what is expected."""

from __future__ import annotations

from collections.abc import Sequence

from moe_hal._frameworks import Tensor, framework_of
from moe_hal._frameworks.storage import check_all_stored


def check_tensor(
    name: str, tensor: Tensor, shape: Sequence[int | str], dtypes: Sequence[str], beside: tuple[str, Tensor] | None
) -> tuple[int, ...]:
    """Check one tensor and return its shape. A letter in `shape` matches any size.

    `beside` is the name and value of the tensor whose framework and device this one must share.
    """
    fw = framework_of(tensor, name)
    if beside is not None:
        other_name, other = beside
        if fw is not framework_of(other):
            raise TypeError(f"{name} is a {fw.name} tensor; expected {framework_of(other).name}, like {other_name}")
        if fw.device(tensor) != fw.device(other):
            raise ValueError(f"{name} is on {fw.device(tensor)}; expected {fw.device(other)}, like {other_name}")
    if fw.dtype(tensor) not in dtypes:
        raise TypeError(f"{name} has dtype {fw.dtype(tensor)}; expected {' or '.join(dtypes)}")
    sizes = tuple(tensor.shape)
    if len(sizes) != len(shape) or any(
        want != size for want, size in zip(shape, sizes, strict=True) if not isinstance(want, str)
    ):
        raise ValueError(f"{name} has shape {list(sizes)}; expected [{', '.join(map(str, shape))}]")
    return sizes


def check_stored_tensor(
    name: str, tensor: Tensor, shape: Sequence[int | str], dtypes: Sequence[str], beside: tuple[str, Tensor] | None
) -> tuple[int, ...]:
    """Check a tensor that is about to be read or written, its memory included, and return its shape.

    A letter in `shape` matches any size. `beside` is the name and value of a tensor whose device it must share.
    """
    check_all_stored({name: tensor})
    return check_tensor(name, tensor, shape, dtypes, beside)
