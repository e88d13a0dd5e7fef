"""Recognises the tensors of a repeated call in less than half the time that their signatures take."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import torch

from moe_hal._frameworks.base import Tensor, reach

# The check in C++ with which torch.compile guards a graph. It compares each tensor's type, dispatch keys (and so the
# kind of device, and lazy negation), dtype, device index, requires_grad, sizes and strides, and keeps no tensor.
_TensorGuards = getattr(getattr(torch._C._dynamo, "guards", None), "TensorGuards", None)


def recognizer(tensors: Sequence[Tensor | None]) -> Callable[[Sequence[Tensor | None]], bool] | None:
    places = [place for place, tensor in enumerate(tensors) if tensor is not None]
    gaps = [place for place, tensor in enumerate(tensors) if tensor is None]
    present: list[Tensor] = [tensors[place] for place in places]
    if _TensorGuards is None or not all(tensor.is_cuda or tensor.is_cpu for tensor in present):
        return None
    check = _TensorGuards(*present, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    memory = [(t.data_ptr() & 15, t.itemsize, reach(t.shape, t.stride())) for t in present]
    has_grad, is_grad_enabled = any(tensor.requires_grad for tensor in present), torch.is_grad_enabled
    pick = operator.itemgetter(*places) if len(places) > 1 else operator.itemgetter(slice(places[0], places[0] + 1))

    def recognizes(others: Sequence[Tensor | None]) -> bool:
        picked = pick(others)
        if not check(*picked) or (has_grad and is_grad_enabled()):
            return False
        for place in gaps:
            if others[place] is not None:
                return False
        for tensor, (alignment, item, count) in zip(picked, memory):  # noqa: B905  (a keyword would slow it)
            pointer = tensor.data_ptr()
            if not pointer or pointer & 15 != alignment:
                return False
            if (tensor.storage_offset() + count) * item > tensor.untyped_storage().nbytes():
                return False
        return True

    return recognizes
