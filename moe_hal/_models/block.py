"""Reads the tensors of one MoE block, checking each one's shape before any memory is allocated for it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from moe_hal._contract import Activation, ExpertWeights
from moe_hal._formats import FP8_BLOCK
from moe_hal._frameworks import FLOATS, Tensor
from moe_hal._models.checkpoint import Checkpoint

_FP8 = "float8_e4m3fn"
_SCALE_DTYPES = (*FLOATS, "float8_e8m0fnu")
_PROJECTION_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_STACK_NAMES = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))


def converted(name: str, view: Tensor, dtype: str) -> Tensor:
    """`view` in `dtype`, refusing values that fp16 would turn into infinity."""
    with np.errstate(over="ignore"):
        array = view.astype(dtype, copy=False)
    if dtype == "float16" and array is not view and np.isinf(array).any():
        raise ValueError(f"tensor {name} has values beyond float16's range; expected dtype 'bfloat16' or 'float32'")
    return array


def _blocks(*sizes: int) -> tuple[int, ...]:
    return tuple(-(-size // FP8_BLOCK) for size in sizes)


@dataclass(frozen=True)
class Format:
    """The sizes that a set of experts must have, and the form to give it."""

    hidden: int
    width: int
    dtype: str | None  # of unquantised tensors; None keeps the stored one
    activation: Activation
    power_of_two_scales: bool


class Block:
    """The tensors under one prefix of a checkpoint. It notes which were read, so that none goes unnoticed."""

    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        self._checkpoint = checkpoint
        self._prefix = prefix
        self._names = {name.removeprefix(prefix) for name in checkpoint.names if name.startswith(prefix)}
        self._unread = set(self._names)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def first(self, names: Sequence[str]) -> str:
        """The first of `names` that exists, or else the first, for the error to name."""
        return next((name for name in names if name in self), names[0])

    def view(self, name: str, *shapes: Sequence[int], dtypes: Sequence[str] = FLOATS) -> Tensor:
        view = self._checkpoint.view(self._prefix + name)
        self._unread.discard(name)
        if view.dtype.name not in dtypes:
            raise ValueError(f"tensor {self._prefix}{name} has dtype {view.dtype}; expected {' or '.join(dtypes)}")
        if view.shape not in map(tuple, shapes):
            raise ValueError(
                f"tensor {self._prefix}{name} has shape {list(view.shape)}; expected {list(shapes[0])}, from the config"
            )
        return view

    def read(self, name: str, *shapes: Sequence[int], dtype: str | None = None) -> Tensor:
        """A copy that does not depend on the file."""
        view = self.view(name, *shapes)
        return np.array(converted(self._prefix + name, view, dtype or view.dtype.name))

    def refuse_unread(self, skipped_experts: set[int]) -> None:
        for name in sorted(self._unread):
            expert = re.match(r"experts\.(\d+)\.", name)
            if not (expert and int(expert[1]) in skipped_experts):
                raise ValueError(
                    f"the checkpoint has tensor {self._prefix}{name}, which its config gives no use for; "
                    "a layer without it could be wrong"
                )

    def _stack(self, name: str, experts: Sequence[Sequence[Tensor]], shape: Sequence[int], dtype: str) -> Tensor:
        """Stack the experts. Each one's parts are zero-padded to `shape` and joined along their first axis."""
        stack = np.zeros((len(experts), len(experts[0]), *shape), dtype)
        for slot, parts in enumerate(experts):
            for index, part in enumerate(parts):
                stack[slot, index][tuple(map(slice, part.shape))] = converted(self._prefix + name, part, dtype)
        return stack.reshape(len(experts), -1, *shape[1:])

    def _has_fp8(self, weight: str) -> bool:
        return bool(self._checkpoint.view(self._prefix + weight).dtype.name == _FP8)

    def separate_experts(self, mlps: Sequence[str], form: Format) -> ExpertWeights:
        """Experts that are each an MLP of three linear layers, under the names in `mlps`."""
        gate, up, down = next(
            (names for names in _PROJECTION_NAMES if f"{mlps[0]}.{names[0]}.weight" in self), _PROJECTION_NAMES[0]
        )
        stored = self._checkpoint.view(f"{self._prefix}{mlps[0]}.{gate}.weight").dtype.name
        hidden, width, fp8 = form.hidden, form.width, stored == _FP8
        dtype = stored if fp8 else form.dtype or stored
        # Gate and up are blocked separately, so one set of scales fits both only if up starts on a block's
        # edge. The zero rows and columns that put it there add nothing to the result.
        padded = _blocks(width)[0] * FP8_BLOCK if fp8 else width

        def views(projections: Sequence[str], suffix: str, shape: Sequence[int], dtypes: Sequence[str]) -> Any:
            return [[self.view(f"{mlp}.{p}.{suffix}", shape, dtypes=dtypes) for p in projections] for mlp in mlps]

        tensors = {}
        for field, projections, shape, wide in (
            ("gate_up", (gate, up), (width, hidden), (padded, hidden)),
            ("down", (down,), (hidden, width), (hidden, padded)),
        ):
            name = f"{mlps[0]}.{projections[0]}"
            # With no dtype to convert to, a wider tensor among narrower ones would be rounded unasked.
            accepted = (stored,) if fp8 or not form.dtype else FLOATS
            tensors[field] = self._stack(name, views(projections, "weight", shape, accepted), wide, dtype)
            if fp8:
                scales = views(projections, "weight_scale_inv", _blocks(*shape), _SCALE_DTYPES)
                tensors[f"{field}_scale"] = self._stack(name, scales, _blocks(*shape), "float32")
            if f"{name}.bias" in self:
                biases = views(projections, "bias", shape[:1], FLOATS)
                tensors[f"{field}_bias"] = self._stack(name, biases, wide[:1], form.dtype or biases[0][0].dtype.name)
        return ExpertWeights(
            **tensors, activation=form.activation, power_of_two_scales=fp8 and form.power_of_two_scales
        )

    def stack_names(self) -> tuple[str, str] | None:
        """The names of the stacked gate/up and down tensors, if the experts are stored that way."""
        return next((names for names in _STACK_NAMES if names[0] in self or names[1] in self), None)

    def stacked_experts(
        self, names: tuple[str, str], total: int, wanted: Sequence[int], form: Format, layout: str, biased: bool
    ) -> dict[str, Any]:
        """`ExpertWeights`' arguments for the `wanted` experts, out of tensors that hold all `total` of them."""
        fp8 = self._has_fp8(names[0])
        if fp8 and form.width % FP8_BLOCK:
            raise ValueError(
                f"tensor {self._prefix}{names[0]} is stacked FP8 with I = {form.width}, which leaves open where its "
                f"scale blocks start; expected a multiple of {FP8_BLOCK}, or a checkpoint with one tensor per expert"
            )

        def take(name: str, shape: Sequence[int], dtypes: Sequence[str], dtype: str | None) -> Tensor:
            view = self.view(name, (total, *shape), dtypes=dtypes)
            return self._stack(name, [[view[expert]] for expert in wanted], shape, dtype or view.dtype.name)

        tensors = {}
        for field, name, outputs, inputs in (
            ("gate_up", names[0], 2 * form.width, form.hidden),
            ("down", names[1], form.hidden, form.width),
        ):
            shape = (outputs, inputs) if layout == "out_in" else (inputs, outputs)
            tensors[field] = take(name, shape, (_FP8,), None) if fp8 else take(name, shape, FLOATS, form.dtype)
            if fp8:
                tensors[f"{field}_scale"] = take(f"{name}_scale_inv", _blocks(*shape), _SCALE_DTYPES, "float32")
            if biased:
                tensors[f"{field}_bias"] = take(f"{name}_bias", (outputs,), FLOATS, form.dtype)
        return {**tensors, "layout": layout, "power_of_two_scales": fp8 and form.power_of_two_scales}
