"""Tensor parallelism: each rank holds a slice of every expert's intermediate size."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_hal import _ops
from moe_hal._base.validate import check_count
from moe_hal._contract import ExpertWeights, check_call
from moe_hal._formats import FP8_BLOCK
from moe_hal._frameworks import Tensor, framework_of
from moe_hal.parallel._agreement import FirstCalls, facts_of_experts, facts_of_tokens
from moe_hal.parallel._group import INVALID_INPUT, wrap_group
from moe_hal.parallel._placement import even_run
from moe_hal.parallel._replicas import ANY_BACKEND


def _whole_blocks(own: range, size: int, interleaved: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    """The channels of the FP8 blocks that `own` touches, and which of them count on this rank.

    If `size` is no multiple of the block, the up half starts in mid-block, and a run of channels can share
    its scales only between two edges of either half. A short run is filled up with copies of its last
    channel, which change no block's maximum.
    """
    edges = {size, *range(0, size, FP8_BLOCK), *(() if interleaved else range(-size % FP8_BLOCK, size, FP8_BLOCK))}
    runs = [(start, stop) for start, stop in itertools.pairwise(sorted(edges)) if start < own.stop and stop > own.start]
    starts, stops = np.array(runs).T[:, :, None]
    channels = starts + np.arange(FP8_BLOCK)
    counted = (channels >= own.start) & (channels < np.minimum(stops, own.stop))
    return np.minimum(channels, stops - 1).ravel(), counted.ravel()


def shard_intermediate(weights: ExpertWeights, rank: int, num_ranks: int) -> ExpertWeights:
    """A copy of part `rank` of the intermediate size. The `experts` of all the parts sum to that of `weights`.

    No value is requantised: an FP8 part is widened to whole blocks, with zeros in `down` for the channels
    of other ranks. Rank 0 keeps `down_bias`. The slicing is done on the host.
    """
    if not isinstance(weights, ExpertWeights):
        raise TypeError(f"weights is a {type(weights).__name__}; expected an ExpertWeights")
    size = weights.intermediate_size
    if rank not in range(check_count("num_ranks", num_ranks, size)):
        raise ValueError(f"rank is {rank!r}; expected 0 to {num_ranks - 1}")
    own, is_fp8 = even_run(size, rank, num_ranks), weights.quantization == "fp8_block"
    channels, counted = _whole_blocks(own, size, weights.interleaved) if is_fp8 else (np.array(own), None)
    if weights.interleaved:
        outputs = np.stack([2 * channels, 2 * channels + 1], axis=1).ravel()
    else:
        outputs = np.concatenate([channels, size + channels])

    out_axis, in_axis = (1, 2) if weights.layout == "out_in" else (2, 1)
    slices = {"gate_up": (outputs, out_axis), "down": (channels, in_axis), "gate_up_bias": (outputs, 1)}
    if is_fp8:
        slices["gate_up_scale"] = outputs[::FP8_BLOCK] // FP8_BLOCK, out_axis
        slices["down_scale"] = channels[::FP8_BLOCK] // FP8_BLOCK, in_axis
    else:
        slices["gate_up_scale"] = outputs, 1

    fw, parts = framework_of(weights.down), {}
    for name, tensor in weights.tensors().items():
        array = fw.to_numpy(tensor)
        array = array.take(*slices[name]) if name in slices else array.copy()
        if name == "down" and counted is not None:
            np.moveaxis(array, in_axis, 0)[~counted] = 0
        if name == "down_bias" and rank != 0:
            array[...] = 0
        parts[name] = fw.from_numpy(array, fw.device(tensor))
    return dataclasses.replace(weights, **parts)


class TensorParallel:
    """Splits every expert's intermediate size over the ranks of a process group, which all have the same tokens.

    `group` and `framework` are as for `ExpertParallel`.
    """

    def __init__(self, group: Any = None, *, framework: str | None = None) -> None:
        self._group = wrap_group(group, framework)
        self._first_calls = FirstCalls(self._group)

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def num_ranks(self) -> int:
        return self._group.size

    def shard(self, weights: ExpertWeights) -> ExpertWeights:
        """This rank's `shard_intermediate`."""
        return shard_intermediate(weights, self.rank, self.num_ranks)

    def experts(
        self,
        x: Tensor,
        routing: Sequence[Tensor],
        local_weights: ExpertWeights,
        *,
        weight_at: str = "output",
        batch_invariant: bool = False,
        backend: str | None = None,
    ) -> Tensor:
        """`moe_hal.experts` on this rank's shard, summed over the ranks in fp32.

        Every rank calls it with the same `x` and `routing`. After the first call nothing waits for the device.
        """
        group = self._group
        group.check_framework("x", x)
        try:
            call = _ops._experts_call(x, routing, local_weights, weight_at, batch_invariant, None)
            check_call(call)
        except INVALID_INPUT as problem:
            self._first_calls.check({}, problem, x)
        facts = {**facts_of_tokens(x, call.ids), **facts_of_experts(call), "batch_invariant": batch_invariant}
        facts["the number of experts"] = local_weights.num_experts
        self._first_calls.check(facts, None, x, first_only={"the number of tokens": x.shape[0]})

        y = _ops.experts(
            x, routing, local_weights, weight_at=weight_at, batch_invariant=batch_invariant, backend=backend
        )
        fw, tokens = framework_of(x), x.shape[0]
        if tokens == 0:
            return y
        if not batch_invariant:
            return fw.cast(group.all_reduce(fw.cast(y, "float32")), fw.dtype(x))
        # A transport's order of addition depends on a value's place in the batch.
        row_of = fw.transpose(fw.arange(group.size * tokens, x).reshape([group.size, tokens]))
        return _ops.unpermute(group.all_gather(y), row_of, backend=ANY_BACKEND)

    def __repr__(self) -> str:
        return f"TensorParallel(rank {self.rank} of {self.num_ranks})"
