"""How a layer's weights reach its two GEMMs."""

from __future__ import annotations

import functools
from typing import NamedTuple

from moe_hal.backends._gpu.projection import Projection, part_readers, projections_of
from moe_hal.plugin import ExpertsCall, MaskedExpertsCall


class Weights(NamedTuple):
    """One projection's tensors."""

    address: int  # of its values
    linear: bytes


class WeightsReader:
    """For each tensor that is present, `paths` names it in a call, and `readers` gives what a kernel can read."""

    def __init__(self, call: ExpertsCall | MaskedExpertsCall) -> None:
        self._projections = projections_of(call)
        self._parts = up, down = [part_readers(call.fw, linear) for linear in call.weights.linears]
        self.readers = [*up.values(), *down.values()]
        self.paths = [
            f"weights.{name}" if part == "data" else f"weights.{name}_{part}"
            for name, parts in (("gate_up", up), ("down", down))
            for part in parts
        ]
        self.at = functools.lru_cache(maxsize=256)(self._at)  # layers of one shape share a plan

    def _at(self, *addresses: int) -> list[Weights]:
        remaining = iter(addresses)
        found: list[dict[str | None, int]] = [{part: next(remaining) for part in parts} for parts in self._parts]
        return [Weights(at["data"], own.pack(at)) for own, at in zip(self._projections, found, strict=True)]


def objection_to_fp8_rows(call: ExpertsCall | MaskedExpertsCall, up: Projection) -> str | None:
    if call.x_scale is not None and (not up.fp8 or up.preweighted):
        return "it takes FP8 rows only for FP8 weights, and only if they need not be weighted first"
    return None
