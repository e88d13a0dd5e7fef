"""Collectives on paddle.distributed."""

from __future__ import annotations

import itertools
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


class PaddleGroup(Group):
    framework = "paddle"

    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank, self.size = group.rank, group.nranks
        self._host_only = group.backend.lower() == "gloo"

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

    def all_gather_object(self, value: Any) -> list[Any]:
        values: list[Any] = []
        dist.all_gather_object(values, value, group=self._group)
        return values

    def all_gather(self, rows: Tensor) -> Tensor:
        sent = self._outgoing(rows)
        received = _rows_like(sent, self.size * sent.shape[0])
        dist.stream.all_gather(received, sent, group=self._group)
        return self._incoming(received, rows)

    def all_to_all(self, rows: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        exchange = self._exchange_in_turns if self._host_only else self._exchange_at_once
        return self._incoming(exchange(self._outgoing(rows), list(send), list(receive)), rows)

    def all_reduce(self, values: Tensor) -> Tensor:
        total = self._outgoing(values)
        dist.all_reduce(total, group=self._group)
        return self._incoming(total, values)

    def _exchange_at_once(self, sent: Tensor, send: list[int], receive: list[int]) -> Tensor:
        if sum(send) and sum(receive):
            received = _rows_like(sent, sum(receive))
            dist.alltoall_single(
                out_tensor=received, in_tensor=sent, in_split_sizes=send, out_split_sizes=receive, group=self._group
            )
            return received
        # An empty Paddle tensor has no memory to hand to a transport. A row sent to oneself keeps both
        # tensors filled, and no other rank needs to know of it.
        sent_before, received_before = sum(send[: self.rank]), sum(receive[: self.rank])
        before, after = _split(sent, [sent_before, sum(send[self.rank :])])
        padded = _join([_pad(before, sent_before + 1), after])
        send[self.rank] = receive[self.rank] = 1
        received = self._exchange_at_once(padded, send, receive)
        before, _, after = _split(received, [received_before, 1, sum(receive[self.rank + 1 :])])
        return _join([before, after])

    def _exchange_in_turns(self, sent: Tensor, send: list[int], receive: list[int]) -> Tensor:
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


def _split(rows: Tensor, counts: list[int]) -> list[Tensor]:
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [rows[first:last] if first < last else _rows_like(rows, 0) for first, last in bounds]


def _join(parts: list[Tensor]) -> Tensor:
    filled = [part for part in parts if part.shape[0]]
    return paddle.concat(filled) if filled else parts[0]


def _pad(rows: Tensor, count: int) -> Tensor:
    return _join([rows, _FW.zeros((count - rows.shape[0], *rows.shape[1:]), _FW.dtype(rows), rows)])


def wrap(group: Any) -> Group | None:
    """None if `group` is not Paddle's, or is the default and Paddle has none."""
    if group is None and dist.is_initialized():
        group = dist.get_group(0)
    if not isinstance(group, ProcessGroup) or group.rank < 0:
        return None
    return PaddleGroup(group) if group.nranks > 1 else Group()
