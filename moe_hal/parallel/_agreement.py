"""Checks that the ranks make the same call, before a mismatch can hang or corrupt a collective."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

from moe_hal._contract import ExpertsCall
from moe_hal._frameworks import Tensor, framework_of
from moe_hal.parallel._group import Group

Facts = Mapping[str, Any]

_HAS_PROBLEM = -1


def facts_of_tokens(x: Tensor, ids: Tensor) -> Facts:
    return {"the hidden size": x.shape[1], "x's dtype": framework_of(x).dtype(x), "top_k": ids.shape[1]}


def facts_of_experts(call: ExpertsCall) -> Facts:
    weights = call.weights
    return {"the quantization": weights.quantization, "the activation": weights.activation, "weight_at": call.weight_at}


def agree(group: Group, facts: Facts, problem: Exception | None = None) -> None:
    """Raise on every rank if any of them has a `problem`, or if their `facts` differ."""
    reports = group.all_gather_object((dict(facts), None if problem is None else str(problem)))
    if problem is not None:
        raise problem
    for rank, (_, message) in enumerate(reports):
        if message is not None:
            raise ValueError(f"rank {rank} has invalid arguments: {message}")
    first = reports[0][0]
    for rank, (theirs, _) in enumerate(reports):
        for name in {**first, **theirs}:
            if theirs.get(name) != first.get(name):
                raise ValueError(
                    f"ranks disagree: {name} is {theirs.get(name)} on rank {rank} and {first.get(name)} on rank 0; "
                    "expected the same on every rank"
                )


def agree_and_share(group: Group, facts: Facts, problem: Exception | None, counts: Tensor) -> list[list[int]]:
    """`agree`, and return every rank's int32 `counts` [ranks]. If all is well, that takes one small collective."""
    fw = framework_of(counts)
    if fw.is_capturing(fw.device(counts)):
        raise problem or RuntimeError(
            "this call has to wait for the device, which a graph cannot capture; for expert parallelism give "
            "capacity, and in any case make the same call once before capturing"
        )
    digest = _HAS_PROBLEM if problem is not None else zlib.crc32(repr(facts).encode()) >> 1
    header = fw.concat([fw.full((1,), digest, "int32", counts), counts])
    headers = fw.to_numpy(group.all_gather(header.reshape([1, -1])))
    if problem is not None or (headers[:, 0] != digest).any():
        agree(group, facts, problem)
    shared: list[list[int]] = headers[:, 1:].tolist()
    return shared


class FirstCalls:
    """For calls that must not wait for the device: has the ranks agree only when the facts are new."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._agreed: set[tuple[Any, ...]] = set()

    def check(self, facts: Facts, problem: Exception | None, like: Tensor, first_only: Facts | None = None) -> None:
        """After the first call no other rank is listening, so a `problem` is raised here alone, with nothing sent."""
        key = tuple(facts.items())
        if problem is not None and self._agreed:
            raise problem
        if problem is not None or key not in self._agreed:
            no_counts = framework_of(like).zeros((self._group.size,), "int32", like)
            agree_and_share(self._group, {**facts, **(first_only or {})}, problem, no_counts)
            self._agreed.add(key)
