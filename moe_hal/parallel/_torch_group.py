"""Collectives on torch.distributed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from moe_hal._frameworks import Tensor
from moe_hal.parallel._group import Group


class TorchGroup(Group):
    framework = "torch"

    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._host_only = dist.get_backend(group) == "gloo"

    def _outgoing(self, rows: Tensor) -> Tensor:
        rows = (rows.cpu() if self._host_only else rows).contiguous()
        # Not every transport knows FP8, and all of them can move bytes.
        return rows.view(torch.uint8) if rows.element_size() == 1 else rows

    def all_gather_object(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def all_gather(self, rows: Tensor) -> Tensor:
        sent = self._outgoing(rows)
        received = sent.new_empty((self.size * len(rows), *rows.shape[1:]))
        if self._host_only:
            dist.all_gather(list(received.chunk(self.size)), sent, group=self._group)
        else:
            _all_gather_flat(received, sent, group=self._group)
        return received.to(rows.device).view(rows.dtype)

    def all_to_all(self, rows: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        sent = self._outgoing(rows)
        received = sent.new_empty((sum(receive), *rows.shape[1:]))
        dist.all_to_all_single(received, sent, list(receive), list(send), group=self._group)
        return received.to(rows.device).view(rows.dtype)

    def all_reduce(self, values: Tensor) -> Tensor:
        total = self._outgoing(values)
        dist.all_reduce(total, group=self._group)
        return total.to(values.device)


def _all_gather_flat(received: Tensor, sent: Tensor, group: Any) -> None:
    # PyTorch 2.13 renamed it.
    (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(received, sent, group=group)


def wrap(group: Any) -> Group | None:
    """None if `group` is not PyTorch's, or is the default and PyTorch has none."""
    if not dist.is_available() or not dist.is_initialized():
        return None
    return TorchGroup(group) if group is None or isinstance(group, dist.ProcessGroup) else None
