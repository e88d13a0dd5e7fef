"""One stack of expert matrices with its epilogue, as csrc/gpu/linear.cuh sees it. It holds no tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from moe_hal.backends._gpu import params
from moe_hal.backends._gpu.formats import FORMATS, DeviceFormat
from moe_hal.backends._gpu.operands import Flat, ceil_div, unchanged
from moe_hal.backends._gpu.program import Constants
from moe_hal.backends._gpu.rows import activation_constants
from moe_hal.plugin import (
    FP8_BLOCK,
    ITEM_SIZE,
    Activation,
    ExpertsCall,
    Framework,
    GroupedGemmCall,
    Linear,
    MaskedExpertsCall,
    Tensor,
)

_AXES = ("EXPERT", "OUTPUT", "INPUT")
_WHOLE_ROW = 1 << 20  # a group that no row outgrows. A power of two, so that it is whole stages of any GEMM
_MAX_PIECES = 8  # each is a slot, with a row of scratch for every token


@dataclass(frozen=True)
class Projection:
    """Strides decide how the weights are read, not the layout's name, so a transposed view is as good as a copy."""

    dtype: str
    format: DeviceFormat
    part_dtypes: Mapping[str, str]  # of the `Linear`'s tensors
    bits: int  # of a weight
    group_size: int  # 0 for none
    sizes: tuple[int, int, int]  # experts, outputs, inputs
    strides: tuple[int, int, int]
    block_scale_strides: tuple[int, int, int]
    output_scale_strides: tuple[int, int]
    starts_aligned: bool
    power_of_two_scales: bool
    activation: Activation | None = None
    interleaved: bool = False
    weight_at: str = "output"
    shared: Projection | None = None  # an expert that runs in the same launch, as `pieces` more of these

    @property
    def pieces(self) -> int:
        return 0 if self.shared is None else self.shared.outputs * self.shared.inputs // (self.outputs * self.inputs)

    @property
    def all_experts(self) -> int:
        return self.pieces + self.experts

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
    def first(self) -> bool:
        """Of a layer's two."""
        return self.activation is not None

    @property
    def gated(self) -> bool:
        return self.activation is not None and self.activation.gated

    @property
    def channels(self) -> int:
        return self.outputs // 2 if self.gated else self.outputs

    @property
    def item_size(self) -> int:
        return ITEM_SIZE[self.part_dtypes["data"]]

    @property
    def fp8(self) -> bool:
        return self.format.header == "fp8"

    @property
    def weight_only(self) -> bool:
        """Whether a GEMM must widen the weights to the activations' type."""
        return self.bits <= 8 and not self.fp8

    @property
    def row_bytes(self) -> int:
        return self.inputs * self.bits // 8

    @property
    def preweighted(self) -> bool:
        """Whether the input is weighted before it is quantised. Unless scales are powers of two, after is the same."""
        return self.first and self.weight_at == "input" and self.power_of_two_scales

    @property
    def transposed(self) -> bool:
        return self.strides[2] != 1

    @property
    def row_stride(self) -> int:
        """Along whichever of outputs and inputs is not contiguous."""
        return self.strides[2 if self.transposed else 1]

    def objection_to_vectors(self) -> str | None:
        """Why the weights cannot be read in aligned runs of 16 bytes."""
        vector, values = 16 // self.item_size, 128 // self.bits
        if self.inputs % values or self.channels % vector:
            return f"the sizes {self.inputs} and {self.channels} are not multiples of {values} and {vector}"
        if self.group_size and self.transposed:
            return "the weights have groups, and their inputs are not contiguous"
        steps = (self.strides[0], self.row_stride)
        if 1 not in self.strides[1:] or not self.starts_aligned or any(step % vector or step <= 0 for step in steps):
            return "the weights' rows are not contiguous and aligned to 16 bytes"
        return None

    def can_share_with(self, shared: Projection) -> bool:
        """Whether a kernel that is compiled for this stack can take an expert of `shared` in pieces."""
        # The kernels know a shared expert's own strides, and are told of its biases' dtype when they run.
        alike = replace(
            shared,
            sizes=self.sizes,
            strides=self.strides,
            block_scale_strides=self.block_scale_strides,
            output_scale_strides=(self.output_scale_strides[0], shared.output_scale_strides[1]),
            weight_at=self.weight_at,
        )
        readable = [(one.transposed, one.objection_to_vectors() is None) for one in (self, shared)]
        is_alike = (alike.constants(), alike.format, readable[1]) == (self.constants(), self.format, readable[0])
        width, shared_width = (one.channels if self.first else one.inputs for one in (self, shared))
        if not is_alike or shared_width % width:
            return False
        divides = not self.group_size and not (self.fp8 and width % FP8_BLOCK)
        return shared_width == width or (divides and shared_width <= _MAX_PIECES * width)

    def constants(self) -> Constants:
        def by_axis(pattern: str, values: tuple[int, ...]) -> Constants:
            return {pattern.format(axis): value for axis, value in zip(_AXES, values, strict=False)}

        shared = self.shared or self
        return {
            "T": self.dtype,
            "W": "nibbles" if self.bits == 4 else self.part_dtypes["data"],
            **by_axis("{}S", self.sizes),
            **by_axis("{}_STRIDE", self.strides),
            "GROUP": self.group_size,
            "GroupScale": self.format.scale_type or self.part_dtypes.get(self.format.group_scales or "", "float32"),
            "HAS_ZEROS": "zero" in self.part_dtypes,
            "USUAL_ZERO": self.format.usual_zero,
            "HAS_BLOCK_SCALES": self.format.block_scales is not None,
            **by_axis("BLOCK_SCALE_{}_STRIDE", self.block_scale_strides),
            "HAS_OUTPUT_SCALES": self.format.output_scales is not None,
            "OutputScale": self.part_dtypes.get(self.format.output_scales or "", "float32"),
            **by_axis("OUTPUT_SCALE_{}_STRIDE", self.output_scale_strides),
            **activation_constants(self.activation),
            "HAS_BIAS": "bias" in self.part_dtypes,
            "INTERLEAVED": self.interleaved,
            "WEIGHT_AT": f"WeightAt::{self.weight_at}",
            "PREWEIGHTED": self.preweighted,
            "POWER_OF_TWO_SCALES": self.power_of_two_scales,
            "PIECES": self.pieces,
            **by_axis("SHARED_{}_STRIDE", shared.strides),
            **by_axis("SHARED_BLOCK_SCALE_{}_STRIDE", shared.block_scale_strides),
        }

    def headers(self) -> dict[str, str]:
        return {"format.cuh": f'#include "formats/{self.format.header}.cuh"\n'}

    def pack(self, addresses: Mapping[str | None, int]) -> bytes:
        """The `Stack` of params.h, from the address of each part. All but the data are contiguous and aligned."""
        bias_dtype = params.FLOAT_DTYPES[self.part_dtypes.get("bias", "float32")]
        return params.STACK.pack(
            data=addresses["data"],
            scales=addresses.get(self.format.group_scales or self.format.block_scales, 0),
            zeros=addresses.get("zero", 0),
            output_scales=addresses.get(self.format.output_scales, 0),
            biases=params.FLOATS.pack(data=addresses.get("bias", 0), dtype=bias_dtype),
        )


def _describe(fw: Framework, dtype: str, linear: Linear, power_of_two_scales: bool) -> Projection:
    def by_output(first: int, second: int, third: int) -> tuple[int, int, int]:
        return (first, second, third) if linear.layout == "out_in" else (first, third, second)

    format, parts = FORMATS[linear.format.name], linear.tensors()
    block_rows, block_columns = (ceil_div(size, FP8_BLOCK) for size in linear.data.shape[1:])
    per_output = format.output_scales is not None and len(parts[format.output_scales].shape) == 2
    group_size = (linear.group_size or linear.inputs) if format.group_scales else 0
    return Projection(
        dtype=dtype,
        format=format,
        part_dtypes={name: fw.dtype(tensor) for name, tensor in parts.items()},
        bits=linear.format.bits or 8 * ITEM_SIZE[fw.dtype(linear.data)],
        group_size=_WHOLE_ROW if group_size == linear.inputs else group_size,
        sizes=(linear.experts, linear.outputs, linear.inputs),
        strides=by_output(*fw.strides(linear.data)),
        block_scale_strides=by_output(block_rows * block_columns, block_columns, 1),
        output_scale_strides=(linear.outputs, 1) if per_output else (1, 0),
        starts_aligned=fw.pointer(linear.data) % 16 == 0,
        power_of_two_scales=power_of_two_scales,
    )


def projection_of(call: GroupedGemmCall) -> Projection:
    return _describe(call.fw, call.fw.dtype(call.rows), call.linear, call.power_of_two_scales)


def projections_of(call: ExpertsCall | MaskedExpertsCall) -> tuple[Projection, Projection]:
    w, weight_at = call.weights, call.weight_at if isinstance(call, ExpertsCall) else "output"
    up, down = (_describe(call.fw, call.dtype, linear, w.power_of_two_scales) for linear in w.linears)
    return (
        replace(up, activation=call.activation, interleaved=w.interleaved, weight_at=weight_at),
        replace(down, weight_at=weight_at),
    )


def part_readers(fw: Framework, linear: Linear) -> dict[str, Callable[[Tensor], Tensor]]:
    """For each part that is present, what gives the tensor whose address `Projection.pack` needs."""
    format = FORMATS[linear.format.name]
    in_vectors = ("zero", format.group_scales, format.output_scales if format.header == "fp8" else None)
    readers = {name: Flat(fw, part, must_align=name in in_vectors).of for name, part in linear.tensors().items()}
    return readers | {"data": unchanged}
