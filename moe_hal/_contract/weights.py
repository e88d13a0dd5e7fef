"""The weights of a set of experts."""

from __future__ import annotations

import operator
from dataclasses import KW_ONLY, dataclass, replace
from types import EllipsisType
from typing import Any

from moe_hal import _formats
from moe_hal._base.validate import check_choice
from moe_hal._contract.config import Activation, as_activation, check_halves
from moe_hal._formats import LAYOUTS, PARTS, Linear, Recipe, WeightFormat, format_of
from moe_hal._frameworks import Tensor, framework_of
from moe_hal._frameworks.checks import check_tensor
from moe_hal._frameworks.naming import float_dtype_named
from moe_hal._frameworks.paddle_translators import paddle_mode, translatable_holder
from moe_hal._frameworks.storage import check_all_stored
from moe_hal._frameworks.tracing import is_traced

# For each of the two stacks, the field that holds each of its parts.
FIELD_OF_PART = tuple(
    {part: name if part == "data" else f"{name}_{part}" for part in PARTS} for name in ("gate_up", "down")
)
TENSOR_FIELDS = tuple(
    fields[part] for part in ("data", "bias", "scale", "zero", "global_scale") for fields in FIELD_OF_PART
)
_all_tensors = operator.attrgetter(*TENSOR_FIELDS)
_options = operator.attrgetter("__class__", "format", "layout", "interleaved", "activation", "power_of_two_scales")


@translatable_holder(activation=lambda value: Activation(value) if isinstance(value, str) else value)
@dataclass(frozen=True, eq=False, repr=False)
class ExpertWeights:
    """Holds the caller's tensors without copying or repacking, so they can be updated in place.

    The shapes below count values. The 4-bit formats hold two inputs in each byte.

    Attributes:
        gate_up: [E,2I,H] for layout "out_in", [E,H,2I] for "in_out". An activation with no gate takes I, not 2I.
        down: [E,H,I] for "out_in", [E,I,H] for "in_out".
        interleaved: Whether gate and up alternate, gate first. Otherwise the gate is the first half.
        gate_up_bias: [E,2I], ordered like `gate_up`'s outputs.
        down_bias: [E,H].
        activation: An `Activation`, or its kind.
        gate_up_scale, down_scale: The multipliers of quantised weights, shaped as the format has them.
        power_of_two_scales: Whether FP8 activation scales are rounded up to a power of two.
        format: The name of the weights' format. If it is None, floats are dense, float8_e4m3fn is "fp8_block",
            and int8 is "int8" with a scale per output channel.
        gate_up_zero, down_zero: Zero points, for a format that has them.
        gate_up_global_scale, down_global_scale: A second multiplier, for a format that has one.
    """

    gate_up: Tensor
    down: Tensor
    _: KW_ONLY
    layout: str = "out_in"
    interleaved: bool = False
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    activation: Activation | str = "silu"
    gate_up_scale: Tensor | None = None
    down_scale: Tensor | None = None
    power_of_two_scales: bool = False
    format: str | None = None
    gate_up_zero: Tensor | None = None
    down_zero: Tensor | None = None
    gate_up_global_scale: Tensor | None = None
    down_global_scale: Tensor | None = None

    def __post_init__(self) -> None:
        if paddle_mode(self.gate_up) == "static":  # the op checks them
            setattr(self, "activation", self.activation)  # noqa: B010  (`translatable_holder` converts it)
            return
        object.__setattr__(self, "activation", as_activation(self.activation))
        if not is_traced(self.gate_up):  # dispatch checks them when the traced graph runs
            check_weights(self)

    @property
    def linears(self) -> tuple[Linear, Linear]:
        """`gate_up` and `down`, each with its other parts."""
        form = format_of(self.format, self.gate_up, self.gate_up_scale, "gate_up"), self.layout
        return (
            Linear(
                *form, self.gate_up, self.gate_up_scale, self.gate_up_zero, self.gate_up_global_scale, self.gate_up_bias
            ),
            Linear(*form, self.down, self.down_scale, self.down_zero, self.down_global_scale, self.down_bias),
        )

    @property
    def num_experts(self) -> int:
        return int(self.down.shape[0])

    @property
    def hidden_size(self) -> int:
        return int(self.down.shape[1 if self.layout == "out_in" else 2])

    @property
    def intermediate_size(self) -> int:
        return self.linears[1].inputs

    @property
    def quantization(self) -> str | None:
        """The format's name, or None for floats."""
        return format_of(self.format, self.gate_up, self.gate_up_scale).quantization

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that are present, by field name. Each has the experts on its first axis."""
        return {name: tensor for name in TENSOR_FIELDS if (tensor := getattr(self, name)) is not None}

    @property
    def _operands(self) -> tuple[object, tuple[Tensor | None, ...]]:
        """The weights' share of a call's signature: their options and their tensors.

        It is the holder's fields, not its identity, so layers of one shape share a choice and the cache keeps no
        weights alive. The holder is frozen, so they are gathered once.
        """
        gathered = self.__dict__.get("_gathered")
        if gathered is None:
            gathered = self.__dict__["_gathered"] = _options(self), _all_tensors(self)
        return gathered

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_gathered"}

    def quantize(
        self,
        format: str,
        *,
        power_of_two_scales: bool = False,
        group_size: int | EllipsisType | None = ...,
        zero_point: bool = False,
    ) -> ExpertWeights:
        """A copy in another format, on the same device. It shares the biases.

        A format with groups has layout "out_in", so "in_out" weights are transposed for it.

        Args:
            format: "fp8_block", "fp8_channel", "fp8_tensor", "int8", "int4", "mxfp4" or "nvfp4".
            power_of_two_scales: For FP8: rounds the weights' scales up to powers of two, and has
                the activations' scales rounded likewise.
            group_size: For "int4" and "int8": how many inputs share a scale. It is 32, 64, 128, or None for
                a whole channel. Left out, it is 128 for "int4" and None for "int8".
            zero_point: For "int4": fits each group's own range, where otherwise the range is symmetric.
        """
        chosen, recipe = _formats.chosen_recipe(format, self.linears[1], group_size, zero_point, power_of_two_scales)
        return _quantized(self, chosen, [recipe, recipe])

    def dequantize(self, dtype: object = None) -> ExpertWeights:
        """The values that the weights stand for, in bf16, fp16 or fp32. It shares the biases.

        `dtype` is a name or the framework's own dtype. The default is fp32, which adds no half rounding.
        Weights that are not quantised are returned as they are, unless `dtype` asks for another.
        """
        name = "float32" if dtype is None else float_dtype_named(dtype)
        if self.quantization is None and (dtype is None or name == framework_of(self.down).dtype(self.down)):
            return self
        check_all_stored(self.tensors())
        gate_up, down = (_formats.dequantize(linear, name) for linear in self.linears)
        return with_linears(self, gate_up, down, power_of_two_scales=False)

    def __repr__(self) -> str:
        try:
            fw = framework_of(self.down)
        except TypeError:  # Paddle's translator prints its copies, which hold symbols
            return f"ExpertWeights({self.format}, {self.layout})"
        return (
            f"ExpertWeights(E={self.num_experts}, H={self.hidden_size}, I={self.intermediate_size}, "
            f"{self.format or fw.dtype(self.down)}, {self.layout}, {fw.name} on {fw.device(self.down)})"
        )


def fields_of(gate_up: Linear, down: Linear) -> dict[str, Any]:
    """The arguments that make `ExpertWeights` hold these two stacks."""
    pairs = zip((gate_up, down), FIELD_OF_PART, strict=True)
    tensors = {field: getattr(linear, part) for linear, fields in pairs for part, field in fields.items()}
    return {**tensors, "layout": down.layout, "format": stated_format(down)}


def stated_format(linear: Linear) -> str | None:
    """The `format=` argument for `linear`. It is None where the dtype tells, so that tensors can be swapped freely."""
    return None if format_of(None, linear.data, linear.scale) is linear.format else linear.format.quantization


def with_linears(weights: ExpertWeights, gate_up: Linear, down: Linear, **options: Any) -> ExpertWeights:
    return replace(weights, **fields_of(gate_up, down), **options)


def _quantized(floats: ExpertWeights, format: WeightFormat, recipes: list[Recipe]) -> ExpertWeights:
    if floats.quantization is not None:
        raise ValueError(f"the weights are already {floats.quantization}; expected floats, so dequantize() first")
    check_all_stored(floats.tensors())
    for fields, linear, recipe in zip(FIELD_OF_PART, floats.linears, recipes, strict=True):
        _formats.check_fits(fields["data"], linear, format, recipe)
    gate_up, down = map(_formats.quantize, floats.linears, (format, format), recipes)
    return with_linears(floats, gate_up, down, power_of_two_scales=recipes[0].power_of_two_scales)


def quantize_like(floats: ExpertWeights, model: ExpertWeights) -> ExpertWeights:
    """`floats` in the format of the quantised `model`, with its groups, its optional parts and its scales' dtypes."""
    recipes = [
        _formats.recipe_of(linear)._replace(power_of_two_scales=model.power_of_two_scales) for linear in model.linears
    ]
    return _quantized(floats, model.linears[0].format, recipes)


def check_weights(w: ExpertWeights) -> None:
    check_choice("layout", w.layout, LAYOUTS)
    (gate_up, down), stated = w.linears, w.format is not None
    _formats.check_linear(gate_up, FIELD_OF_PART[0], stated)
    described = f"gate_up has {gate_up.outputs} outputs in layout {w.layout!r}"
    width = check_halves(as_activation(w.activation), w.interleaved, gate_up.outputs, described)
    shape = _formats.parts_of(gate_up)["data"].shape(gate_up.experts, gate_up.inputs, width, w.layout)
    check_tensor("down", w.down, shape, (framework_of(w.gate_up).dtype(w.gate_up),), ("gate_up", w.gate_up))
    if down.inputs != width:
        raise ValueError(f"{described}; expected those that go with down's {down.inputs} inputs")
    _formats.check_linear(down, FIELD_OF_PART[1], stated)
    _formats.check_power_of_two(w.power_of_two_scales, down.format)


def hold_weights(gate_up: Tensor, down: Tensor, **fields: Any) -> ExpertWeights:
    """`ExpertWeights` without the constructor's checks, which cost as much as a kernel launch. The ops repeat them.

    It is for a module that makes a holder on each call, because one that it kept would go stale when a parameter
    is replaced.
    """
    weights, fill = object.__new__(ExpertWeights), object.__setattr__
    fill(weights, "gate_up", gate_up)
    fill(weights, "down", down)
    for name, value in fields.items():
        if name not in _FIELDS:
            raise TypeError(f"{name} is not a field of ExpertWeights")
        fill(weights, name, value)
    fill(weights, "activation", as_activation(fields.get("activation", "silu")))
    return weights


_FIELDS = frozenset(ExpertWeights.__dataclass_fields__)
