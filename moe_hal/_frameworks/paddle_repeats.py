"""Recognises the tensors of a repeated call, at any token count, more quickly than their signatures would."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from moe_hal._frameworks.base import Recognizer, Tensor

# Enough for the layers of any model that share a signature.
_MOST_ADDRESSES = 1024

_pointer = paddle.Tensor.data_ptr  # it raises for a contiguous tensor that does not fit its storage


def recognizer(tensors: Sequence[Any], counted: int, fits_storage: Callable[[Tensor], bool]) -> Recognizer | None:
    present = [(index, tensor) for index, tensor in enumerate(tensors) if tensor is not None]
    place = present[0][1].place
    if not (place.is_gpu_place() or place.is_cpu_place()) or not all(t.place._equals(place) for _, t in present):
        return None
    # Paddle 2.6 makes a new object for each dtype, and comparing two of those takes longer than all the other checks.
    dtype = "dtype" if present[0][1].dtype is present[0][1].dtype else "dtype.value"
    form_of = operator.attrgetter("strides", dtype, "stop_gradient")
    form_and_shape_of = operator.attrgetter("strides", dtype, "stop_gradient", "shape")
    kinds, is_here = list(map(type, tensors)), place._equals
    by_token = [(index, _pointer(t) & 15, form_of(t), list(t.shape)[1:]) for index, t in present if index < counted]
    fixed = [index for index, _ in present if index >= counted]
    forms, alignments = [form_and_shape_of(tensors[i]) for i in fixed], [_pointer(tensors[i]) & 15 for i in fixed]
    pick = operator.itemgetter(*fixed) if len(fixed) > 1 else lambda others: [others[index] for index in fixed]
    strided = [index for index, tensor in present if not tensor.is_contiguous()]
    has_grad, is_grad_enabled = not all(tensor.stop_gradient for _, tensor in present), paddle.is_grad_enabled
    # Comparing a place takes as long as all of a tensor's other checks. A host and its GPUs share one address space,
    # so weights that are all at the addresses of some that passed are on their device too.
    passed: set[tuple[int, ...]] = set()

    def rows_if_known(others: Sequence[Any]) -> int:
        if list(map(type, others)) != kinds or (has_grad and is_grad_enabled()):
            return 0
        rows = 0
        for index, alignment, form, rest in by_token:
            tensor = others[index]
            pointer, shape = _pointer(tensor), tensor.shape
            if not pointer or pointer & 15 != alignment or form_of(tensor) != form or not is_here(tensor.place):
                return 0
            own_rows, *own_rest = shape
            if own_rest != rest or not own_rows or (rows and own_rows != rows):
                return 0
            rows = own_rows
        weights = pick(others)
        pointers = tuple(map(_pointer, weights))
        if not all(pointers) or list(map(form_and_shape_of, weights)) != forms:
            return 0
        if pointers not in passed:
            if [pointer & 15 for pointer in pointers] != alignments or not all(is_here(t.place) for t in weights):
                return 0
            if len(passed) >= _MOST_ADDRESSES:
                passed.clear()
            passed.add(pointers)
        for index in strided:
            if not fits_storage(others[index]):
                return 0
        return rows or 1

    return rows_if_known
