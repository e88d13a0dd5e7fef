"""Collectives on torch.distributed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from moe_hal._frameworks import Device, Tensor
from moe_hal.parallel._group import Group, Mirror


class PinnedMirror(Mirror):
    """A copy to pinned memory is queued like a kernel, so a graph can capture it."""

    def __init__(self, tensor: Tensor) -> None:
        self._source = tensor
        with torch.inference_mode(False):
            self._copy = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        self._values = self._copy.numpy()

    def refresh(self) -> None:
        self._copy.copy_(self._source, non_blocking=True)

    def is_raised(self) -> bool:
        return bool(self._values.any())

    def lower(self) -> None:
        self._values[...] = 0


class TorchGroup(Group):
    framework = "torch"

    def __init__(self, group: Any) -> None:
        self._group = group = group or dist.group.WORLD
        self.key = id(group)
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._host_only = dist.get_backend(group) == "gloo"
        # Such as "cpu:gloo,cuda:nccl".
        self._kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        if (bound := group.bound_device_id) is not None:
            self._home = Device(bound.type, bound.index)

    def _outgoing(self, rows: Tensor) -> Tensor:
        rows = (rows.cpu() if self._host_only else rows).contiguous()
        # Not every transport knows FP8, and all of them can move bytes.
        return rows.view(torch.uint8) if rows.element_size() == 1 else rows

    def all_gather(self, rows: Tensor) -> Tensor:
        sent = self._outgoing(rows)
        received = sent.new_empty((self.size * len(rows), *rows.shape[1:]))
        if self._host_only:
            dist.all_gather(list(received.chunk(self.size)), sent, group=self._group)
        else:
            _all_gather_flat(received, sent, group=self._group)
        return received.to(rows.device).view(rows.dtype)

    def all_to_all(self, rows: Tensor, send: Sequence[int], receive: Sequence[int], longest: int) -> Tensor:
        sent = self._outgoing(rows)
        received = sent.new_empty((sum(receive), *rows.shape[1:]))
        dist.all_to_all_single(received, sent, list(receive), list(send), group=self._group)
        return received.to(rows.device).view(rows.dtype)

    def all_reduce(self, values: Tensor) -> Tensor:
        total = self._outgoing(values)
        dist.all_reduce(total, group=self._group)
        return total.to(values.device)

    def bits(self, matrix: Tensor) -> Tensor:
        # Halves go in pairs, whatever the strides and the address, which may differ from rank to rank.
        if matrix.element_size() == 2 and matrix.shape[1] % 2:
            matrix = matrix.float()
        if matrix.stride() != (matrix.shape[1], 1) or matrix.storage_offset() % 2:
            matrix = matrix.new_empty(matrix.shape).copy_(matrix)
        return matrix.view(torch.int32)

    def wrapping_sum(self, matrix: Tensor) -> Tensor:
        return matrix.sum(1, keepdim=True, dtype=torch.int32)

    def mirror(self, tensor: Tensor) -> Mirror:
        return PinnedMirror(tensor) if tensor.is_cuda or tensor.is_cpu else Mirror()


def _all_gather_flat(received: Tensor, sent: Tensor, group: Any) -> None:
    # PyTorch 2.13 renamed it.
    (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(received, sent, group=group)


def wrap(group: Any) -> Group | None:
    """None if `group` is not PyTorch's, or is the default and PyTorch has none."""
    if not dist.is_available() or not dist.is_initialized():
        return None
    return TorchGroup(group) if group is None or isinstance(group, dist.ProcessGroup) else None
