"""Finds which matrices make up a set of experts, under the names that checkpoints give them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from moe_hal._contract import Activation, ExpertWeights
from moe_hal._formats import FP8_BLOCK
from moe_hal._models.block import Block
from moe_hal._models.matrices import Quantization, read_matrix, read_stack
from moe_hal._models.orientation import Orientation
from moe_hal._models.stacking import stack_experts
from moe_hal._models.stored import FP8

# Each spelling ends with the down projection. Before it come the gate and up, or one matrix that holds both.
_MLPS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("up_gate_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("input_linear", "output_linear"),
)
_STACKS = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
    ("gate_proj.weight", "up_proj.weight", "down_proj.weight"),
)
_GATELESS_MLP, _GATELESS_STACK = ("up_proj", "down_proj"), ("experts.up_proj", "experts.down_proj")


@dataclass(frozen=True)
class ExpertSpec:
    """The sizes that a set of experts must have, how it is stored, and the form to give it."""

    hidden: int
    width: int
    gated: bool
    activation: Activation
    orientation: Orientation
    quantization: Quantization
    dtype: str | None  # of unquantised tensors; None keeps the stored one
    whole: bool  # no other rank holds any of the layer's experts

    def outputs(self, first_names: Sequence[str]) -> int:
        """Of each matrix that comes before the activation."""
        return self.width * (2 if self.gated and len(first_names) == 1 else 1)


def _layout(block: Block, layouts: Sequence[str], shapes: dict[str, tuple[int, int]]) -> str:
    """The first of `layouts` in which the tensors have these [out, in] `shapes`, or else the first."""
    found = [(block.peek(name).shape[-2:], shape) for name, shape in shapes.items() if name in block]
    for layout in layouts:
        if all(stored == (shape if layout == "out_in" else shape[::-1]) for stored, shape in found):
            return layout
    return layouts[0]


def separate_experts(block: Block, mlps: Sequence[str], spec: ExpertSpec) -> ExpertWeights:
    """Experts that are each a module of linear layers, under the names in `mlps`."""
    spellings = _MLPS if spec.gated else (_GATELESS_MLP,)
    *names, down = next((names for names in spellings if block.holds(f"{mlps[0]}.{names[0]}")), spellings[0])
    shape, layout = (spec.outputs(names), spec.hidden), spec.orientation.linear
    first_layout = layout
    if names == ["up_gate_proj"]:
        first_layout = _layout(block, spec.orientation.up_gate_proj, {f"{mlps[0]}.up_gate_proj.weight": shape})
    firsts = [
        [read_matrix(block, f"{mlp}.{name}", *shape, spec.quantization, first_layout) for name in names] for mlp in mlps
    ]
    downs = [read_matrix(block, f"{mlp}.{down}", spec.hidden, spec.width, spec.quantization, layout) for mlp in mlps]
    return stack_experts(firsts, downs, spec.quantization, spec.dtype, spec.activation, whole=spec.whole)


def _stack_names(block: Block, module: str, gated: bool) -> list[str]:
    for spelling in _STACKS if gated else (_GATELESS_STACK,):
        names = [f"{module}.{name}" for name in spelling]
        if any(name.startswith(tuple(names)) for name in block.names):  # a quantiser adds suffixes
            return names
    return []


def routed_experts(
    block: Block, module: str, total: int, wanted: Sequence[int], spec: ExpertSpec, interleaved: bool
) -> ExpertWeights:
    """The `wanted` experts of the block called `module`. `interleaved` applies if they are stacked."""
    if not (names := _stack_names(block, module, spec.gated)):
        return separate_experts(block, [f"{module}.experts.{expert}" for expert in wanted], spec)
    *firsts, down = names
    shapes = {**dict.fromkeys(firsts, (spec.outputs(firsts), spec.hidden)), down: (spec.hidden, spec.width)}
    fused = spec.outputs(firsts) > spec.width and firsts[0] in block
    in_blocks = fused and block.peek(firsts[0]).dtype.name == FP8 and f"{firsts[0]}_weight_scale" not in block
    if in_blocks and spec.width % FP8_BLOCK:
        raise ValueError(
            f"tensor {block.prefix}{firsts[0]} is stacked FP8 with I = {spec.width}, which leaves open where its "
            f"scale blocks start; expected a multiple of {FP8_BLOCK}, or a checkpoint with one tensor per expert"
        )
    # [2I, H] and [H, I] are never both square, so the two stacks together fit one layout at most.
    layout = _layout(block, spec.orientation.stacks, shapes)
    *stacks, downs = (
        read_stack(block, name, total, wanted, *shape, spec.quantization, layout) for name, shape in shapes.items()
    )
    matrices = list(zip(*stacks, strict=True))
    return stack_experts(matrices, downs, spec.quantization, spec.dtype, spec.activation, interleaved, whole=spec.whole)
