"""What a weight format declares, and the value type for one stack of matrices."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from moe_hal._frameworks import Framework, Tensor, framework_of

LAYOUTS = ("out_in", "in_out")
PARTS = ("data", "scale", "zero", "global_scale", "bias")


class Part(NamedTuple):
    """One tensor of a format. Its first axis is the experts, and its others are a grid over each matrix.

    Attributes:
        outputs, inputs: How many of the matrix's outputs and inputs one element covers. None means all of them,
            and that the tensor has no such axis.
    """

    dtypes: tuple[str, ...]
    outputs: int | None = 1
    inputs: int | None = 1
    optional: bool = False

    def axes(self, layout: str) -> tuple[str, ...]:
        """The axes that follow the experts, each "outputs" or "inputs"."""
        order = ("outputs", "inputs") if layout == "out_in" else ("inputs", "outputs")
        return tuple(axis for axis in order if getattr(self, axis) is not None)

    def shape(self, experts: int, outputs: int, inputs: int, layout: str) -> tuple[int, ...]:
        sizes = {"outputs": outputs, "inputs": inputs}
        return experts, *(-(-sizes[axis] // getattr(self, axis)) for axis in self.axes(layout))


class Recipe(NamedTuple):
    """The choices that a format leaves to whoever quantises. Each format reads those that it has."""

    group_size: int | None = None
    zero_point: bool = False
    power_of_two_scales: bool = False
    scale_dtype: str = "float32"
    global_per_output: bool = False


class WeightFormat(ABC):
    """A way to store matrices.

    Attributes:
        name: What a kernel lists in `formats`.
        bits: Of one stored value, or None for plain floats.
        fp8_activations: Whether a GEMM's input is rounded to e4m3, with a scale per row and per 128 values.
        layouts: The layouts that it has.
        group_sizes: How many inputs may share a scale, the usual number first. None among them stands for
            a whole channel. It is empty unless the format has groups.
    """

    name: str
    bits: int | None
    fp8_activations = False
    layouts: tuple[str, ...] = LAYOUTS
    group_sizes: tuple[int | None, ...] = ()

    @property
    def quantization(self) -> str | None:
        """What `ExpertWeights.quantization` calls it."""
        return self.name

    @abstractmethod
    def _parts(self, recipe: Recipe) -> dict[str, Part]:
        """Its tensors other than the bias."""

    @abstractmethod
    def _decode(self, fw: Framework, linear: Linear) -> Tensor:
        """The matrices in fp32, in their layout."""

    @abstractmethod
    def _encode(self, fw: Framework, values: Tensor, layout: str, recipe: Recipe) -> dict[str, tuple[Tensor, str]]:
        """Each part for the fp32 matrices `values`: fp32 numbers, and the dtype that holds them exactly."""

    def _scale_dtype(self, fw: Framework, source: str) -> str:
        """The dtype that `quantize` gives the scales of weights whose own dtype is `source`."""
        return "float32"

    def _input_step(self, linear: Linear) -> int:
        """The inputs can be cut only at multiples of this."""
        return max(part.inputs or 1 for part in self._parts(Recipe(linear.group_size)).values())

    def __repr__(self) -> str:
        return f"WeightFormat({self.name!r})"


class Linear(NamedTuple):
    """One stack of matrices, with the experts on the first axis of each part. Absent parts are None."""

    format: WeightFormat
    layout: str
    data: Tensor
    scale: Tensor | None = None
    zero: Tensor | None = None
    global_scale: Tensor | None = None
    bias: Tensor | None = None

    @property
    def experts(self) -> int:
        return int(self.data.shape[0])

    @property
    def outputs(self) -> int:
        return int(self.data.shape[1 if self.layout == "out_in" else 2])

    @property
    def inputs(self) -> int:
        """In values, of which a byte may hold two."""
        return int(self.data.shape[2 if self.layout == "out_in" else 1]) * (8 // (self.format.bits or 8))

    @property
    def group_size(self) -> int | None:
        """How many inputs share a scale, or None unless the format has groups."""
        return self.inputs // int(self.scale.shape[2]) if self.format.group_sizes and self.scale is not None else None

    def tensors(self) -> dict[str, Tensor]:
        """The parts that are present, by field name."""
        return {name: tensor for name, tensor in zip(PARTS, self[2:], strict=True) if tensor is not None}

    def map(self, function: Callable[[Tensor], Tensor]) -> Linear:
        """With `function` applied to each part that is present, to pick some experts for example."""
        return Linear(self.format, self.layout, *(None if tensor is None else function(tensor) for tensor in self[2:]))

    def decode(self) -> Tensor:
        """The values that the matrices stand for, as fp32 in their layout, all at once."""
        return self.format._decode(framework_of(self.data), self)
