"""Recognises the tensors of a repeated call, at any token count, in about half the time that their signatures take."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from moe_hal._frameworks.base import Recognizer, Tensor, reach

# The check in C++ with which torch.compile guards a graph. It compares each tensor's type, dispatch keys (and so the
# kind of device, and lazy negation), dtype, device index, requires_grad, sizes and strides, and keeps no tensor.
_TensorGuards = getattr(getattr(torch._C._dynamo, "guards", None), "TensorGuards", None)


def recognizer(tensors: Sequence[Tensor | None], counted: int) -> Recognizer | None:
    places = [place for place, tensor in enumerate(tensors) if tensor is not None]
    gaps = [place for place, tensor in enumerate(tensors) if tensor is None]
    present: list[Tensor] = [tensors[place] for place in places]
    if _TensorGuards is None or not all(tensor.is_cuda or tensor.is_cpu for tensor in present):
        return None
    # Of each tensor: its place, its alignment, the bytes of an element, and those that it reaches from its first.
    # For one with a row per token, that is with no rows, and the bytes that a row adds come last.
    by_token, fixed, sizes = [], [], []
    for place, t in zip(places, present, strict=True):
        memory = place, t.data_ptr() & 15, t.itemsize
        if place < counted:
            step = t.stride(0) * t.itemsize
            by_token.append((*memory, reach(t.shape[1:], t.stride()[1:]) * t.itemsize - step, step))
        else:
            fixed.append((*memory, reach(t.shape, t.stride()) * t.itemsize))
        sizes.append([None, *t.shape[1:]] if place < counted else list(t.shape))
    strides = [list(tensor.stride()) for tensor in present]
    check = _TensorGuards(*present, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    has_grad, is_grad_enabled = any(tensor.requires_grad for tensor in present), torch.is_grad_enabled
    pick = operator.itemgetter(*places) if len(places) > 1 else operator.itemgetter(slice(places[0], places[0] + 1))

    def rows_if_known(others: Sequence[Any]) -> int:
        if not check(*pick(others)) or (has_grad and is_grad_enabled()):
            return 0
        for place in gaps:
            if others[place] is not None:
                return 0
        rows = 0
        for place, alignment, item, size, step in by_token:
            tensor = others[place]
            pointer, own_rows = tensor.data_ptr(), tensor.shape[0]
            if not (pointer and own_rows) or pointer & 15 != alignment or (rows and own_rows != rows):
                return 0
            rows = own_rows
            if tensor.storage_offset() * item + size + rows * step > tensor.untyped_storage().nbytes():
                return 0
        for place, alignment, item, size in fixed:
            tensor = others[place]
            pointer = tensor.data_ptr()
            if not pointer or pointer & 15 != alignment:
                return 0
            if tensor.storage_offset() * item + size > tensor.untyped_storage().nbytes():
                return 0
        return rows or 1

    return rows_if_known
