"""What `experts` asks of the sequences of launches that can serve it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from moe_hal.backends._gpu.program import Function
from moe_hal.backends._gpu.projection import Projection
from moe_hal.backends._gpu.runtime import Gpu, Launch
from moe_hal.backends._gpu.weights import Weights


class Problem(NamedTuple):
    """What a pipeline is built for."""

    gpu: Gpu
    up: Projection
    down: Projection
    tokens: int  # one of the counts that it will serve
    top_k: int
    x_stride: int  # in elements
    x_is_fp8: bool = False
    map_size: int = 0  # of the expert map, or 0 if there is none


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


class Pipeline(Protocol):
    functions: Sequence[Function]

    def scratch_bytes(self, tokens: int) -> int: ...

    def launches(self, tokens: int, operands: Operands) -> list[Launch]: ...
