"""Finds which matrices make up a set of experts, under the names that checkpoints give them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from moe_hal._contract import Activation, ExpertWeights
from moe_hal._formats import FP8_BLOCK
from moe_hal._models.block import Block
from moe_hal._models.matrices import Quantization, read_matrix, read_stack
from moe_hal._models.stacking import stack_experts

# In each spelling, the last name is the down projection's.
_MLPS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_STACKS = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))


@dataclass(frozen=True)
class ExpertSpec:
    """The sizes that a set of experts must have, and the form to give it."""

    hidden: int
    width: int
    activation: Activation
    quantization: Quantization
    dtype: str | None  # of unquantised tensors; None keeps the stored one


def separate_experts(block: Block, mlps: Sequence[str], spec: ExpertSpec) -> ExpertWeights:
    """Experts that are each a module of linear layers, under the names in `mlps`."""
    *first_names, down_name = next((names for names in _MLPS if block.holds(f"{mlps[0]}.{names[0]}")), _MLPS[0])
    firsts = [
        [read_matrix(block, f"{mlp}.{name}", spec.width, spec.hidden, spec.quantization) for name in first_names]
        for mlp in mlps
    ]
    downs = [read_matrix(block, f"{mlp}.{down_name}", spec.hidden, spec.width, spec.quantization) for mlp in mlps]
    return stack_experts(firsts, downs, spec.quantization, spec.dtype, spec.activation)


def routed_experts(
    block: Block, module: str, total: int, wanted: Sequence[int], spec: ExpertSpec, layout: str, interleaved: bool
) -> ExpertWeights:
    """The `wanted` experts of the block called `module`. `layout` and `interleaved` apply if they are stacked."""
    for first, down in ((f"{module}.{first}", f"{module}.{down}") for first, down in _STACKS):
        # A quantiser adds a suffix to a stack's name.
        if any(name.startswith((first, down)) for name in block.names):
            break
    else:
        return separate_experts(block, [f"{module}.experts.{expert}" for expert in wanted], spec)
    if first in block and block.peek(first).dtype.name == "float8_e4m3fn" and spec.width % FP8_BLOCK:
        raise ValueError(
            f"tensor {block.prefix}{first} is stacked FP8 with I = {spec.width}, which leaves open where its "
            f"scale blocks start; expected a multiple of {FP8_BLOCK}, or a checkpoint with one tensor per expert"
        )
    firsts = read_stack(block, first, total, wanted, 2 * spec.width, spec.hidden, spec.quantization, layout)
    downs = read_stack(block, down, total, wanted, spec.hidden, spec.width, spec.quantization, layout)
    matrices = [[matrix] for matrix in firsts]
    return stack_experts(matrices, downs, spec.quantization, spec.dtype, spec.activation, interleaved)
