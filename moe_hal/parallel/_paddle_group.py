"""Collectives on paddle.distributed."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group as ProcessGroup

from moe_hal._frameworks import Tensor, framework_named
from moe_hal._frameworks.paddle_adapter import reinterpret
from moe_hal.parallel._group import Group

_FW = framework_named("paddle")
# The first release whose BKCL is known to take unequal splits. Earlier ones take equal splits, or have no all-to-all.
_BKCL_ALL_TO_ALL = (3, 3)
_RELEASE = tuple(int(part) for part in re.findall(r"\d+", _FW.version)[:2])


class PaddleGroup(Group):
    framework = "paddle"

    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank, self.size = group.rank, group.nranks
        self.key, backend = id(group), group.backend.lower()
        self._host_only = backend == "gloo"
        self._kinds = list(dict.fromkeys(device.kind for device in _FW.accelerators())) or ["cpu"]
        self._lacks_all_to_all = backend == "bkcl" and _RELEASE < _BKCL_ALL_TO_ALL

    def _outgoing(self, rows: Tensor) -> Tensor:
        rows = _FW.contiguous(rows.detach())
        # Not every transport knows FP8, and all of them can move bytes.
        if _FW.dtype(rows) == "float8_e4m3fn":
            rows = reinterpret(rows, paddle.uint8) if rows.shape[0] else _FW.empty(rows.shape, "uint8", rows)
        return rows.cpu() if self._host_only else rows

    def _incoming(self, received: Tensor, like: Tensor) -> Tensor:
        if not received.shape[0]:
            return _FW.empty(received.shape, _FW.dtype(like), like)
        if _FW.device(received) != _FW.device(like):
            received = received._copy_to(like.place, True)
        return received if received.dtype == like.dtype else reinterpret(received, like.dtype)

    def all_gather(self, rows: Tensor) -> Tensor:
        sent = self._outgoing(rows)
        received = _rows_like(sent, self.size * sent.shape[0])
        dist.stream.all_gather(received, sent, group=self._group)
        return self._incoming(received, rows)

    def all_to_all(self, rows: Tensor, send: Sequence[int], receive: Sequence[int], longest: int) -> Tensor:
        if longest == 0:
            return _rows_like(rows, 0)
        sent = self._outgoing(rows)
        if self._host_only:
            received = self._exchange_in_turns(sent, send, receive)
        elif self._lacks_all_to_all:
            received = self._exchange_by_gathering(sent, send, receive, longest)
        else:
            received = self._exchange_at_once(sent, send, receive)
        return self._incoming(received, rows)

    def all_reduce(self, values: Tensor) -> Tensor:
        total = self._outgoing(values)
        dist.all_reduce(total, group=self._group)
        return self._incoming(total, values)

    def bits(self, matrix: Tensor) -> Tensor:
        return reinterpret(_FW.contiguous(_FW.cast(matrix.detach(), "float32")), paddle.int32)

    def wrapping_sum(self, matrix: Tensor) -> Tensor:
        return _FW.cast(paddle.sum(matrix, 1, keepdim=True), "int32")

    def _exchange_at_once(self, sent: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        # Paddle cuts a slice for each peer. Under NCCL in 2.6, and on custom devices, an empty one throws. Both ends
        # of a pair know its count, so an empty pair exchanges one row of padding.
        if 0 in send:
            sent = _join([block if block.shape[0] else _pad(block, 1) for block in _split(sent, send)])
        outgoing, incoming = ([max(count, 1) for count in counts] for counts in (send, receive))
        received = _rows_like(sent, sum(incoming))
        dist.alltoall_single(
            out_tensor=received, in_tensor=sent, in_split_sizes=outgoing, out_split_sizes=incoming, group=self._group
        )
        return _unpadded(_split(received, incoming), receive) if 0 in receive else received

    def _exchange_by_gathering(self, sent: Tensor, send: Sequence[int], receive: Sequence[int], longest: int) -> Tensor:
        """Every rank gets every block, padded to one size, and keeps its own."""
        everything = self.all_gather(_join([_pad(block, longest) for block in _split(sent, send)]))
        firsts = range(self.rank * longest, everything.shape[0], self.size * longest)
        return _unpadded([everything[first : first + longest] for first in firsts], receive)

    def _exchange_in_turns(self, sent: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        """Paddle's gloo has no all-to-all, so each rank in turn scatters its blocks, padded to one size.

        Its send and recv will not do: they pair up only between ranks that have made equally many calls.
        """
        blocks = _split(sent, send)
        incoming = [_rows_like(sent, 0)] * self.size
        incoming[self.rank], blocks[self.rank] = blocks[self.rank], incoming[self.rank]
        longest = max(block.shape[0] for block in blocks)
        for source, length in enumerate(self.all_gather(_FW.from_numpy(np.array([longest]))).tolist()):
            if length:
                padded = [_pad(block, length) for block in blocks] if source == self.rank else None
                received = _rows_like(sent, length)
                dist.scatter(received, padded, src=self._group.ranks[source], group=self._group)
                if source != self.rank:
                    incoming[source] = _split(received, [receive[source]])[0]
        return _join(incoming)


def _rows_like(like: Tensor, count: int) -> Tensor:
    return _FW.empty((count, *like.shape[1:]), _FW.dtype(like), like)


def _split(rows: Tensor, counts: Sequence[int]) -> list[Tensor]:
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [rows[first:last] if first < last else _rows_like(rows, 0) for first, last in bounds]


def _join(parts: list[Tensor]) -> Tensor:
    filled = [part for part in parts if part.shape[0]]
    return paddle.concat(filled) if filled else parts[0]


def _unpadded(blocks: list[Tensor], counts: Sequence[int]) -> Tensor:
    return _join([_split(block, [count])[0] for block, count in zip(blocks, counts, strict=True)])


def _pad(rows: Tensor, count: int) -> Tensor:
    return _join([rows, _FW.zeros((count - rows.shape[0], *rows.shape[1:]), _FW.dtype(rows), rows)])


def wrap(group: Any) -> Group | None:
    """None if `group` is not Paddle's, or is the default and Paddle has none."""
    if group is None and dist.is_initialized():
        group = dist.get_group(0)
    if not isinstance(group, ProcessGroup) or group.rank < 0:
        return None
    return PaddleGroup(group) if group.nranks > 1 else Group()
