"""Indexed writes, which composites do without and so the framework adapters lack. None waits for the device."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from moe_hal._frameworks import INDICES, Device, Framework, Tensor


def spread(fw: Framework, values: Tensor, columns: Tensor, width: int) -> Tensor:
    """fp32 zeros [T,width] that hold `values` [T,K] at the int64 `columns` [T,K], which are in range."""
    dense = fw.zeros((values.shape[0], width), "float32", values)
    if values.shape[0] == 0:
        return dense
    if fw.name == "paddle":
        # The public wrapper reads the indices back to check them.
        return sys.modules["paddle"]._C_ops.put_along_axis_(dense, columns, values, 1, "assign", True)
    if fw.name == "torch":
        return dense.scatter_(1, columns, values)
    np.put_along_axis(dense, columns, values, 1)
    return dense


def put_rows(fw: Framework, target: Tensor, index: Tensor, rows: Tensor) -> None:
    """Write `rows` [N,K] into the contiguous `target` [..., K], counted as one run of rows, in place.

    The int64 `index` is in range, and repeats only for equal rows.
    """
    flat = target.reshape([-1, rows.shape[1]])
    if fw.name != "paddle":
        flat[index] = rows
        return
    if fw.dtype(target) in INDICES:
        flat.scatter_(index, rows)
    else:  # scatter is on more devices, but lacks the narrow integers
        flat.index_put_((index,), rows)
    fw.mark_written(target)  # `flat` has a version of its own where Paddle makes no views
    if fw.pointer(flat) != fw.pointer(target):  # a device without the kernel had the host write to a copy
        fw.copy_into(target, flat.reshape(target.shape))


def lasting(fw: Framework) -> AbstractContextManager[object]:
    """A context whose new tensors can be updated in place later, even if PyTorch is now in inference mode."""
    return sys.modules["torch"].inference_mode(False) if fw.name == "torch" else nullcontext()


def writable(fw: Framework, array: Any, device: Device) -> Tensor:
    """A `lasting` copy of `array`."""
    with lasting(fw):
        return fw.from_numpy(array.copy(), device)
