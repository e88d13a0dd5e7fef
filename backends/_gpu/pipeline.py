"""What `experts` and `layer` ask of the sequences of launches that run the experts, and how they drive them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from moe_hal.backends._gpu.operands import ceil_div
from moe_hal.backends._gpu.program import Function
from moe_hal.backends._gpu.projection import Projection
from moe_hal.backends._gpu.runtime import Gpu, Launch
from moe_hal.backends._gpu.weights import Weights

# Each chunk reads the weights again, so the cap is generous: DeepSeek-V3 takes 14,000 tokens at once.
MAX_SCRATCH_BYTES = 2 << 30


class Problem(NamedTuple):
    """What a pipeline is built for."""

    gpu: Gpu
    up: Projection
    down: Projection
    tokens: int  # one of the counts that it will serve
    top_k: int  # with the shared expert's pieces
    x_stride: int  # in elements
    x_is_fp8: bool = False
    map_size: int = 0  # of the expert map, or 0 if there is none
    has_addend: bool = False
    sorts_in_one_launch: bool = False


class Operands(NamedTuple):
    """What a pipeline runs on: addresses, and structs of params.h."""

    x: int
    x_scales: int
    ids: bytes
    expert_map: bytes
    routing_weights: bytes
    up: Weights
    down: Weights
    out: int
    scratch: int
    addend: int = 0  # rows like the result's, which are one more term of its sums


class Pipeline(Protocol):
    functions: Sequence[Function]

    def scratch_bytes(self, tokens: int) -> int: ...

    def launches(self, tokens: int, operands: Operands) -> list[Launch]: ...


class Batch(NamedTuple):
    tokens: int
    top_k: int  # with the shared expert's pieces
    invariant: bool
    map_size: int = 0


class ExpertsEngine(NamedTuple):
    """One way to run the experts. `token_range` gives the counts that share a batch's plan, or its objection."""

    name: str
    formats: tuple[str, ...]
    extras: tuple[str, ...]
    objection: Callable[[Gpu, Projection, Projection, Batch], str | None]
    token_range: Callable[[Projection, Batch], range]
    plan: Callable[[Problem], Pipeline]


def even_chunks(scratch_bytes: Callable[[int], int], tokens: int) -> tuple[int, int]:
    """The largest even cut of a batch whose scratch fits the cap, and the bytes that its chunks need."""
    size = tokens
    while (needed := scratch_bytes(size)) > MAX_SCRATCH_BYTES and size > 1:
        size = ceil_div(size, ceil_div(needed, MAX_SCRATCH_BYTES))
    return size, max(needed, scratch_bytes(tokens % size)) if tokens % size else needed


@functools.lru_cache(maxsize=4096)
def remembered(launches_at: Callable[..., list[Launch]], *counts_and_addresses: int) -> list[Launch]:
    """Launches hold nothing but these, and a framework's allocator hands a serving loop the same addresses again."""
    return launches_at(*counts_and_addresses)
