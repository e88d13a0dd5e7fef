"""The weights of a set of experts."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace

from moe_hal._base.validate import check_choice
from moe_hal._contract.config import LAYOUTS, Activation, as_activation
from moe_hal._formats import QUANTIZATIONS, check_projection
from moe_hal._formats import quantization as _quantization
from moe_hal._frameworks import Tensor, framework_of
from moe_hal._frameworks.checks import check_tensor
from moe_hal._frameworks.naming import float_dtype_named
from moe_hal._frameworks.tracing import is_traced

TENSOR_FIELDS = ("gate_up", "down", "gate_up_bias", "down_bias", "gate_up_scale", "down_scale")


@dataclass(frozen=True, eq=False, repr=False)
class ExpertWeights:
    """Holds the caller's tensors without copying or repacking, so they can be updated in place.

    Attributes:
        gate_up: [E,2I,H] for layout "out_in", [E,H,2I] for "in_out".
        down: [E,H,I] for "out_in", [E,I,H] for "in_out".
        interleaved: Whether gate and up alternate, gate first. Otherwise the gate is the first half.
        gate_up_bias: [E,2I], ordered like `gate_up`'s outputs.
        down_bias: [E,H].
        activation: An `Activation`, or its kind.
        gate_up_scale, down_scale: fp32 multipliers for quantised weights. For float8_e4m3fn there is one
            per 128x128 block of the tensor as stored; for int8, one per output channel: [E,2I] and [E,H].
        power_of_two_scales: Whether FP8 activation scales are rounded up to a power of two.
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

    def __post_init__(self) -> None:
        object.__setattr__(self, "activation", as_activation(self.activation))
        if not is_traced(self.gate_up):  # dispatch checks them when the traced graph runs
            check_weights(self)

    @property
    def num_experts(self) -> int:
        return int(self.down.shape[0])

    @property
    def hidden_size(self) -> int:
        return int(self.down.shape[1 if self.layout == "out_in" else 2])

    @property
    def intermediate_size(self) -> int:
        return int(self.down.shape[2 if self.layout == "out_in" else 1])

    @property
    def quantization(self) -> str | None:
        """ "fp8_block", "int8" or None."""
        return QUANTIZATIONS.get(framework_of(self.down).dtype(self.down))

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that are present, by field name. Each has the experts on its first axis."""
        return {name: tensor for name in TENSOR_FIELDS if (tensor := getattr(self, name)) is not None}

    def quantize(self, format: str, *, power_of_two_scales: bool = False) -> ExpertWeights:
        """A copy in "fp8_block" or "int8", on the same device. It shares the biases.

        Args:
            power_of_two_scales: For "fp8_block": rounds the weights' scales up to powers of two, and has
                the activations' scales rounded likewise.
        """
        dtypes = {name: dtype for dtype, name in QUANTIZATIONS.items()}
        check_choice("format", format, tuple(dtypes))
        check_choice("power_of_two_scales", power_of_two_scales, (True, False))
        fw, dtype = framework_of(self.down), dtypes[format]
        if self.quantization is not None:
            raise ValueError(f"the weights are already {self.quantization}; expected floats, so dequantize() first")
        if power_of_two_scales and format != "fp8_block":
            raise ValueError(f"power_of_two_scales is True, but format is {format!r}; expected False")
        if not fw.has_dtype(dtype):
            raise ValueError(
                f"format is {format!r}, but {fw.name} {fw.version} has no {dtype}; upgrade it or use 'int8'"
            )
        gate_up, gate_up_scale = _quantization.quantize(fw, self.gate_up, dtype, self.layout, power_of_two_scales)
        down, down_scale = _quantization.quantize(fw, self.down, dtype, self.layout, power_of_two_scales)
        scales = {"gate_up_scale": gate_up_scale, "down_scale": down_scale}
        return replace(self, gate_up=gate_up, down=down, power_of_two_scales=power_of_two_scales, **scales)

    def dequantize(self, dtype: object = None) -> ExpertWeights:
        """The values that the weights stand for, in bf16, fp16 or fp32. It shares the biases.

        `dtype` is a name or the framework's own dtype. The default is fp32, which adds no half rounding.
        Weights that are not quantised are returned as they are, unless `dtype` asks for another.
        """
        fw = framework_of(self.down)
        name = "float32" if dtype is None else float_dtype_named(dtype)
        if self.quantization is None and (dtype is None or name == fw.dtype(self.down)):
            return self
        gate_up = _quantization.dequantize(fw, self.gate_up, self.gate_up_scale, self.layout, name)
        down = _quantization.dequantize(fw, self.down, self.down_scale, self.layout, name)
        return replace(self, gate_up=gate_up, down=down, gate_up_scale=None, down_scale=None, power_of_two_scales=False)

    def __repr__(self) -> str:
        fw = framework_of(self.down)
        return (
            f"ExpertWeights(E={self.num_experts}, H={self.hidden_size}, I={self.intermediate_size}, "
            f"{fw.dtype(self.down)}, {self.layout}, {fw.name} on {fw.device(self.down)})"
        )


def check_weights(weights: ExpertWeights) -> None:
    w = weights
    check_choice("layout", w.layout, LAYOUTS)
    check_choice("interleaved", w.interleaved, (True, False))
    check_choice("power_of_two_scales", w.power_of_two_scales, (True, False))
    experts, width, hidden = check_projection(
        ("gate_up", "gate_up_bias", "gate_up_scale"), w.gate_up, w.gate_up_bias, w.gate_up_scale, w.layout
    )
    if width % 2:
        raise ValueError(f"gate_up has {width} outputs in layout {w.layout!r}; expected an even number, 2I")
    shape = (experts, hidden, width // 2) if w.layout == "out_in" else (experts, width // 2, hidden)
    check_tensor("down", w.down, shape, (framework_of(w.gate_up).dtype(w.gate_up),), ("gate_up", w.gate_up))
    check_projection(("down", "down_bias", "down_scale"), w.down, w.down_bias, w.down_scale, w.layout)
    if w.power_of_two_scales and w.quantization != "fp8_block":
        raise ValueError("power_of_two_scales is True, but the weights are not FP8; expected False")


def hold_weights(
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_scale: Tensor | None,
    down_scale: Tensor | None,
    layout: str,
    interleaved: bool,
    power_of_two_scales: bool,
    activation: Activation,
) -> ExpertWeights:
    """Skips the constructor's checks, which cost as much as a kernel launch. Dispatch repeats them per signature.

    Modules use this on each call rather than keep a holder, which would go stale when a parameter is replaced.
    """
    weights = object.__new__(ExpertWeights)
    fill = object.__setattr__  # in the constructor's order, which a call's signature depends on
    fill(weights, "gate_up", gate_up)
    fill(weights, "down", down)
    fill(weights, "layout", layout)
    fill(weights, "interleaved", interleaved)
    fill(weights, "gate_up_bias", gate_up_bias)
    fill(weights, "down_bias", down_bias)
    fill(weights, "activation", activation)
    fill(weights, "gate_up_scale", gate_up_scale)
    fill(weights, "down_scale", down_scale)
    fill(weights, "power_of_two_scales", power_of_two_scales)
    return weights
