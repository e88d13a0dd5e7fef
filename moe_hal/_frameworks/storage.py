"""Checks on the memory behind a tensor, which native kernels reach through a bare pointer and strides."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from moe_hal._frameworks import ITEM_SIZE, Framework, Tensor, framework_of
from moe_hal._frameworks.tracing import is_traced

# Bounds NumPy's exact overlap test, which is exponential at worst. Views of one buffer need a few steps.
_OVERLAP_EFFORT = 10_000


def _unusual_kind(fw: Framework, tensor: Tensor) -> str | None:
    if fw.name == "numpy":
        if isinstance(tensor, np.ma.MaskedArray | np.matrix):
            return f"a {type(tensor).__name__}"
        if tensor.itemsize and any(stride % tensor.itemsize for stride in tensor.strides):
            return f"a view with strides of {list(tensor.strides)} bytes, which split its elements"
    elif fw.name == "torch":
        if tensor.is_nested:
            return "a nested tensor"
        if str(tensor.layout) != "torch.strided":
            return f"a {tensor.layout} tensor"
    elif tensor.is_sparse() or tensor.is_dist():
        return "a sparse tensor" if tensor.is_sparse() else "a distributed tensor"
    return None


def _holds_data(fw: Framework, tensor: Tensor) -> bool:
    try:
        return fw.device(tensor).kind != "meta" and (
            0 in tensor.shape or fw.pointer(tensor) != 0 or not fw.has_address(tensor)
        )
    except (RuntimeError, ValueError):
        return False


def _wrapped_parts(tensor: Tensor) -> list[str]:
    """The tensors inside a PyTorch subclass such as torchao's or DTensor."""
    return list(tensor.__tensor_flatten__()[0]) if hasattr(tensor, "__tensor_flatten__") else []


def check_storage(fw: Framework, name: str, tensor: Tensor) -> None:
    """Check that the tensor's values are where its address and strides say. Frameworks' own ops assume so too."""
    if fw.is_plainly_stored(tensor):
        return
    if kind := _unusual_kind(fw, tensor):
        raise TypeError(f"{name} is {kind}; expected a plain dense tensor")
    if parts := _wrapped_parts(tensor):
        raise ValueError(
            f"{name} is a {type(tensor).__name__}, a tensor subclass that wraps others ({', '.join(parts)}); expected "
            "a plain dense tensor. Unwrap or dequantise it, or give quantised values and scales to ExpertWeights"
        )
    if not _holds_data(fw, tensor):
        raise ValueError(
            f"{name} is a {type(tensor).__name__} that holds no data of its own "
            "(it is meta, uninitialised, freed or a wrapper); expected a plain dense tensor"
        )
    if not fw.fits_storage(tensor):
        raise ValueError(
            f"{name} reaches past the end of its storage, which may have been freed or shrunk, as offloading does; "
            "expected a tensor whose memory is in place"
        )


def check_all_stored(tensors: Mapping[str, Tensor | None], prefix: str = "") -> None:
    """`check_storage` for those that are present, before the framework's own ops read or write them.

    Those ops take tensors that are being traced, and meta ones, and read neither.
    """
    for name, tensor in tensors.items():
        if tensor is not None and not is_traced(tensor) and not getattr(tensor, "is_meta", False):
            check_storage(framework_of(tensor, prefix + name), prefix + name, tensor)


def distinct_rows(fw: Framework, matrix: Tensor) -> int:
    """The most rows that a matrix of this width and these strides can have before two elements share an address."""
    columns, (down, across) = matrix.shape[1], map(abs, fw.strides(matrix))
    if columns > 1 and not across:
        return 0
    if not down:
        return 1
    common = math.gcd(down, across)
    return int(across // common) if columns > 1 and down // common < columns else sys.maxsize


def axes_nest(fw: Framework, tensor: Tensor) -> bool:
    """Whether each axis steps over all that the finer ones reach, as in any slice or transpose of a packed tensor."""
    reached = 1
    for stride, size in sorted(zip(map(abs, fw.strides(tensor)), tensor.shape, strict=True)):
        if size > 1 and stride < reached:
            return 0 in tensor.shape
        reached += (size - 1) * stride
    return True


def is_read_only(tensor: Tensor) -> bool:
    return isinstance(tensor, np.ndarray) and not tensor.flags.writeable


def byte_span(fw: Framework, tensor: Tensor) -> range:
    """The bytes from a tensor's lowest element to its highest, counted from its address."""
    if 0 in tensor.shape:
        return range(0)
    item = ITEM_SIZE[fw.dtype(tensor)]
    low = high = 0
    for size, stride in zip(tensor.shape, fw.strides(tensor), strict=True):
        if stride < 0:
            low += (size - 1) * stride * item
        else:
            high += (size - 1) * stride * item
    return range(low, high + item)


def _addresses(fw: Framework, tensor: Tensor) -> Any:
    """An array at the tensor's addresses. They may be a device's, so it must never be read."""
    item = ITEM_SIZE[fw.dtype(tensor)]
    strides = tuple(stride * item for stride in fw.strides(tensor))
    layout = {"shape": tuple(tensor.shape), "strides": strides, "typestr": f"<u{item}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__={**layout, "data": (fw.pointer(tensor), True)}))


def share_elements(fw: Framework, first: Tensor, second: Tensor) -> bool:
    """For tensors whose spans meet. They can still be disjoint, like two halves of each row."""
    if not (fw.has_address(first) and fw.has_address(second)):
        return False
    return bool(np.may_share_memory(_addresses(fw, first), _addresses(fw, second), max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
