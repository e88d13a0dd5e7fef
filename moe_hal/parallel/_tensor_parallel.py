"""Tensor parallelism: each rank holds a slice of every expert's intermediate size."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from moe_hal import _ops
from moe_hal._base.validate import check_choice, check_count
from moe_hal._contract import ExpertsCall, ExpertWeights, as_activation, with_linears
from moe_hal._formats import FP8_BLOCK, cutting_steps, silence, take
from moe_hal._frameworks import Tensor, framework_of
from moe_hal._frameworks.storage import check_all_stored
from moe_hal.parallel._agreement import Step, facts_of_experts, facts_of_tokens, poisoned
from moe_hal.parallel._group import Group, wrap_group
from moe_hal.parallel._header import Plan, Sends
from moe_hal.parallel._member import Member, uncompiled
from moe_hal.parallel._placement import even_run
from moe_hal.parallel._replicas import ANY_BACKEND


def _whole_blocks(own: range, size: int, has_halves: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    """The channels of the FP8 blocks that `own` touches, and which of them count on this rank.

    If `size` is no multiple of the block, the up half starts in mid-block, and a run of channels can share
    its scales only between two edges of either half. A short run is filled up with copies of its last
    channel, which change no block's maximum.
    """
    edges = {size, *range(0, size, FP8_BLOCK), *(range(-size % FP8_BLOCK, size, FP8_BLOCK) if has_halves else ())}
    runs = [(start, stop) for start, stop in itertools.pairwise(sorted(edges)) if start < own.stop and stop > own.start]
    starts, stops = np.array(runs).T[:, :, None]
    channels = starts + np.arange(FP8_BLOCK)
    counted = (channels >= own.start) & (channels < np.minimum(stops, own.stop))
    return np.minimum(channels, stops - 1).ravel(), counted.ravel()


def shard_intermediate(weights: ExpertWeights, rank: int, num_ranks: int) -> ExpertWeights:
    """A copy of part `rank` of the intermediate size. The `experts` of all the parts sum to that of `weights`.

    No value is requantised: a part that would split a block or a group of scales is widened to whole ones, with zero
    weights for the channels of other ranks. Rank 0 keeps `down_bias`. The slicing is done on the host.
    """
    if not isinstance(weights, ExpertWeights):
        raise TypeError(f"weights is a {type(weights).__name__}; expected an ExpertWeights")
    check_all_stored(weights.tensors(), "weights.")
    size = weights.intermediate_size
    if rank not in range(check_count("num_ranks", num_ranks, size)):
        raise ValueError(f"rank is {rank!r}; expected 0 to {num_ranks - 1}")
    fw, own, gated = (
        framework_of(weights.down),
        even_run(size, rank, num_ranks),
        as_activation(weights.activation).gated,
    )
    gate_up, down = (linear.map(fw.to_numpy) for linear in weights.linears)
    if cutting_steps(gate_up)[0] > 1:
        channels, counted = _whole_blocks(own, size, gated and not weights.interleaved)
    else:
        step = cutting_steps(down)[1]
        channels = np.arange(own.start - own.start % step, min(own.stop + -own.stop % step, size))
        counted = (channels >= own.start) & (channels < own.stop)

    def of_both_halves(gate: NDArray[Any], up: NDArray[Any]) -> NDArray[Any]:
        return np.stack([gate, up], axis=int(weights.interleaved)).ravel() if gated else gate

    outputs = of_both_halves(
        *((2 * channels, 2 * channels + 1) if weights.interleaved else (channels, size + channels))
    )
    gate_up, down = take(gate_up, "outputs", outputs), take(down, "inputs", channels)
    if down.format.fp8_activations:  # other ranks' activations must stay, as they set their block's scale
        silence(down, "inputs", ~counted)
    else:  # no stored value need stand for zero, but every activation of zeros is zero
        silence(gate_up, "outputs", ~of_both_halves(counted, counted))
    if down.bias is not None and rank != 0:
        down.bias[...] = 0
    place = functools.partial(fw.from_numpy, device=fw.device(weights.down))
    return with_linears(weights, gate_up.map(place), down.map(place))


# Primes. Remainders by the first keep a trace of every bit, and those by the second are exact in fp32.
_SMALL_PRIME, _LARGE_PRIME = 65521, 8388593


def _checksum(group: Group, call: ExpertsCall) -> Tensor:
    """fp32 [1,1], from the bits of each live slot's token, id and weight, and from the slot's place."""
    fw, ids = call.fw, call.ids
    tokens = group.wrapping_sum(group.bits(call.x) % _SMALL_PRIME)
    slots = group.bits(fw.cast(call.routing_weights, "float32")) % _SMALL_PRIME + fw.cast(ids, "int32") * 8191 + tokens
    # A padding row may hold anything.
    slots = fw.where((ids >= 0) & (ids < call.weights.num_experts), slots, 0).reshape([1, -1])
    total = group.wrapping_sum(slots * (fw.arange(slots.shape[1], ids) * 2 + 1))
    return fw.cast(total % _LARGE_PRIME, "float32")


class TensorParallel(Member):
    """Splits every expert's intermediate size over the ranks of a process group, which all have the same tokens.

    `group` and `framework` are as for `ExpertParallel`.

    Args:
        compare_inputs: Whether each call checks that the ranks have the same `x` and routing, by a checksum.
    """

    def __init__(self, group: Any = None, *, framework: str | None = None, compare_inputs: bool = True) -> None:
        super().__init__(wrap_group(group, framework))
        check_choice("compare_inputs", compare_inputs, (True, False))
        self._compare_inputs, self._has_run = compare_inputs, False

    def shard(self, weights: ExpertWeights) -> ExpertWeights:
        """This rank's `shard_intermediate`."""
        part = shard_intermediate(weights, self.rank, self.num_ranks)
        if self.num_ranks > 1:
            self._step.layers.note_shard(weights.down, part.down)
        return part

    @uncompiled
    def experts(
        self,
        x: Tensor,
        routing: Sequence[Tensor],
        local_weights: ExpertWeights,
        *,
        weight_at: str = "output",
        batch_invariant: bool = False,
        backend: str | None = None,
        layer: str | int | None = None,
    ) -> Tensor:
        """`moe_hal.experts` on this rank's shard, summed over the ranks in fp32.

        Every rank calls it with the same `x` and `routing`. After a layer's first call nothing waits for the device.
        The ranks know a layer by its tensors, or by the name in `layer`.
        """
        group = self._group
        try:
            group.check_tensor("x", x)
            y = _ops.experts(
                x, routing, local_weights, weight_at=weight_at, batch_invariant=batch_invariant, backend=backend
            )
            fw, tokens = framework_of(x), x.shape[0]
            call = ExpertsCall(fw, x, routing[0], routing[1], local_weights, weight_at, batch_invariant)
            step, terms = self._step_of(call, layer), y if batch_invariant else fw.cast(y, "float32")
        except Exception as problem:
            self._refuse(problem, x, None)
        is_sound, self._has_run = self._step.join(step).is_sound, True
        if tokens == 0:
            return y
        if not batch_invariant:
            return poisoned(fw.cast(group.all_reduce(terms), fw.dtype(x)), is_sound)
        # A transport's order of addition depends on a value's place in the batch.
        row_of = fw.transpose(fw.arange(group.size * tokens, x).reshape([group.size, tokens]))
        return poisoned(_ops.unpermute(group.all_gather(terms), row_of, backend=ANY_BACKEND), is_sound)

    def __repr__(self) -> str:
        return f"TensorParallel(rank {self.rank} of {self.num_ranks})"

    def _step_of(self, call: ExpertsCall, name: str | int | None) -> Step:
        x, (tokens, hidden) = call.x, call.x.shape
        facts = {"the call": "TensorParallel.experts", **facts_of_tokens(x, call.ids), **facts_of_experts(call)}
        facts |= {"weight_at": call.weight_at, "batch_invariant": call.batch_invariant}
        facts |= {"the number of experts": call.weights.num_experts, "compare_inputs": self._compare_inputs}
        sends = Sends.NOTHING if tokens == 0 else Sends.GATHER if call.batch_invariant else Sends.REDUCE
        step = Step(facts, x, Plan(sends, tokens, hidden, call.fw.dtype(x)), tokens=tokens)
        if self._group.framework is None:
            return step
        checksum = _checksum(self._group, call) if self._compare_inputs and tokens else None
        return step._replace(layers=self._uses(call.weights.down, name), checksum=checksum)

    @uncompiled
    def _refuse(self, problem: Exception, x: Any, capacity: Any) -> NoReturn:
        # After the first call the other ranks may not be listening, and this one may try again.
        self._step.refuse(problem, x, alone=self._has_run)
