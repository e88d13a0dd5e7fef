"""How a layer's weights reach its two GEMMs."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from moe_hal.backends._gpu import params
from moe_hal.backends._gpu.projection import Projection, part_readers
from moe_hal.plugin import ExpertsCall, ExpertWeights, Framework, MaskedExpertsCall

Addresses: TypeAlias = Mapping[str | None, int]  # by part


class Weights(NamedTuple):
    """One projection's tensors."""

    linear: bytes
    address: int  # of its values
    shared_address: int = 0


def weights_at(projection: Projection, routed: Addresses, shared: Addresses | None = None) -> Weights:
    if projection.shared is None or shared is None:
        return Weights(params.LINEAR.pack(routed=projection.pack(routed)), routed["data"])
    linear = params.LINEAR.pack(routed=projection.pack(routed), shared=projection.shared.pack(shared))
    return Weights(linear, routed["data"], shared["data"])


class WeightsReader:
    """`readers` has each tensor that is present, by its path in a call, and gives what a kernel can read."""

    def __init__(self, fw: Framework, projections: tuple[Projection, Projection], **holders: ExpertWeights) -> None:
        """`holders` are by their names in the call: the projections' own, and then their shared expert's."""
        self._projections = projections
        self._parts = {
            f"{holder}.{name}": part_readers(fw, linear)
            for holder, weights in holders.items()
            for name, linear in zip(("gate_up", "down"), weights.linears, strict=True)
        }
        self.readers = {
            path if part == "data" else f"{path}_{part}": of
            for path, parts in self._parts.items()
            for part, of in parts.items()
        }
        self.at = functools.lru_cache(maxsize=256)(self._at)  # layers of one shape share a plan

    def _at(self, *addresses: int) -> list[Weights]:
        remaining = iter(addresses)
        found: list[Addresses] = [{part: next(remaining) for part in parts} for parts in self._parts.values()]
        return [weights_at(projection, *found[index::2]) for index, projection in enumerate(self._projections)]


def objection_to_fp8_rows(call: ExpertsCall | MaskedExpertsCall, up: Projection) -> str | None:
    if call.x_scale is not None and (not up.fp8 or up.preweighted):
        return "it takes FP8 rows only for FP8 weights, and only if they need not be weighted first"
    return None
