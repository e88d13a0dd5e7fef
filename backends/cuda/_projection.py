"""One stack of expert matrices with its epilogue, as csrc/cuda/projection.cuh sees it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from moe_hal.backends.cuda._driver import TensorLayout
from moe_hal.backends.cuda._operands import ceil_div
from moe_hal.backends.cuda._program import Constants
from moe_hal.backends.cuda._row_launches import activation_constants
from moe_hal.plugin import FP8_BLOCK, ITEM_SIZE, Activation, ExpertsCall, Framework, GroupedGemmCall, Tensor


@dataclass(frozen=True)
class Projection:
    """Strides decide how the weights are read, not the layout's name, so a transposed view is as good as a copy."""

    dtype: str
    weight_dtype: str
    sizes: tuple[int, int, int]  # experts, outputs, inputs
    strides: tuple[int, int, int]
    scale_strides: tuple[int, int, int]
    starts_aligned: bool
    has_bias: bool
    power_of_two_scales: bool
    activation: Activation | None = None
    interleaved: bool = False
    weight_at: str = "output"

    @property
    def experts(self) -> int:
        return self.sizes[0]

    @property
    def outputs(self) -> int:
        return self.sizes[1]

    @property
    def inputs(self) -> int:
        return self.sizes[2]

    @property
    def gated(self) -> bool:
        return self.activation is not None

    @property
    def channels(self) -> int:
        return self.outputs // 2 if self.gated else self.outputs

    @property
    def item_size(self) -> int:
        return ITEM_SIZE[self.weight_dtype]

    @property
    def fp8(self) -> bool:
        return self.weight_dtype == "float8_e4m3fn"

    @property
    def int8(self) -> bool:
        return self.weight_dtype == "int8"

    @property
    def preweighted(self) -> bool:
        """Whether the input is weighted before it is quantised. Unless scales are powers of two, after is the same."""
        return self.gated and self.weight_at == "input" and self.power_of_two_scales

    @property
    def transposed(self) -> bool:
        return self.strides[2] != 1

    @property
    def row_stride(self) -> int:
        """Along whichever of outputs and inputs is not contiguous."""
        return self.strides[2 if self.transposed else 1]

    def objection_to_vectors(self) -> str | None:
        """Why the weights cannot be read in aligned runs of 16 bytes."""
        vector = 16 // self.item_size
        if self.inputs % vector or self.channels % vector:
            return f"the sizes {self.inputs} and {self.channels} are not both multiples of {vector}"
        steps = (self.strides[0], self.row_stride)
        if 1 not in self.strides[1:] or not self.starts_aligned or any(step % vector or step <= 0 for step in steps):
            return "the weights' rows are not contiguous and aligned to 16 bytes"
        return None

    def tensor_layout(self, box_inputs: int) -> TensorLayout:
        """For TMA, in boxes of 64 outputs."""
        (experts, outputs, inputs), item = self.sizes, self.item_size
        strides = (self.row_stride * item, self.strides[0] * item)
        if self.transposed:
            return TensorLayout(item, (outputs, inputs, experts), strides, (64, box_inputs))
        return TensorLayout(item, (inputs, outputs, experts), strides, (box_inputs, 64))

    def constants(self) -> Constants:
        axes = ("EXPERT", "OUTPUT", "INPUT")
        return {
            "T": self.dtype,
            "W": self.weight_dtype,
            **{f"{axis}S": size for axis, size in zip(axes, self.sizes, strict=True)},
            **{f"{axis}_STRIDE": stride for axis, stride in zip(axes, self.strides, strict=True)},
            **{f"SCALE_{axis}_STRIDE": stride for axis, stride in zip(axes, self.scale_strides, strict=True)},
            **activation_constants(self.activation),
            "HAS_BIAS": self.has_bias,
            "INTERLEAVED": self.interleaved,
            "WEIGHT_AT": f"WeightAt::{self.weight_at}",
            "PREWEIGHTED": self.preweighted,
            "POWER_OF_TWO_SCALES": self.power_of_two_scales,
        }


def _describe(fw: Framework, x: Tensor, weights: Tensor, bias: Tensor | None, layout: str, pow2: bool) -> Projection:
    def by_output(values: tuple[int, ...]) -> tuple[int, int, int]:
        first, second, third = values
        return (first, second, third) if layout == "out_in" else (first, third, second)

    (_, rows, columns), dtype = weights.shape, fw.dtype(weights)
    sizes = by_output(tuple(weights.shape))
    # Scales reach the kernel contiguous.
    per_row = ceil_div(columns, FP8_BLOCK)
    scale_strides = (
        (sizes[1], 1, 0) if dtype == "int8" else by_output((ceil_div(rows, FP8_BLOCK) * per_row, per_row, 1))
    )
    strides, aligned = by_output(fw.strides(weights)), fw.pointer(weights) % 16 == 0
    return Projection(fw.dtype(x), dtype, sizes, strides, scale_strides, aligned, bias is not None, pow2)


def projection_of(call: GroupedGemmCall) -> Projection:
    return _describe(call.fw, call.rows, call.weights, call.bias, call.layout, call.power_of_two_scales)


def projections_of(call: ExpertsCall) -> tuple[Projection, Projection]:
    w = call.weights
    up = _describe(call.fw, call.x, w.gate_up, w.gate_up_bias, w.layout, w.power_of_two_scales)
    down = _describe(call.fw, call.x, w.down, w.down_bias, w.layout, w.power_of_two_scales)
    return (
        replace(up, activation=call.activation, interleaved=w.interleaved, weight_at=call.weight_at),
        replace(down, weight_at=call.weight_at),
    )
