"""How the plugin stores a layer's experts, or why it leaves the layer to FastDeploy."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from moe_hal import Activation, UnsupportedError
from moe_hal.integrations.fastdeploy._conventions import is_on
from moe_hal.plugin import FLOATS, FP8_BLOCK

E4M3 = "float8_e4m3fn"
MX_GROUP = 32
# ExpertWeights' name for each stack of matrices, and FastDeploy's.
STACKS = {"gate_up": "up_gate_proj", "down": "down_proj"}

_ACTIVATIONS = {"swiglu": Activation(), "swigluoai": Activation("clamped_silu")}
_FORMATS = {
    "weight_only_int8": "int8",
    "weight_only_int4": "int4",
    "block_wise_fp8": "fp8_block",
    "wfp8afp8": "fp8_channel",
    "tensor_wise_fp8": "fp8_tensor",
    "mxfp4": "mxfp4",
}
# The models' loaders find a parameter by its name.
_SCALE_SUFFIXES = {"fp8_block": "weight_scale_inv", "mxfp4": "scale"}


class Part(NamedTuple):
    """One parameter. `shape` is one expert's, outputs first."""

    stack: str
    kind: str
    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def field(self) -> str:
        """Its name in `ExpertWeights`."""
        return self.stack if self.kind == "data" else f"{self.stack}_{self.kind}"


@dataclass(frozen=True)
class Storage:
    """A layer's experts on this rank.

    Attributes:
        format: moe_hal's name for it, or None for floats.
        dtype: The model's float type.
        width: This rank's share of the intermediate size, with any padding.
        column_scales: Whether a scale for each output is kept as [N,1], as trainers send it for wfp8afp8.
    """

    format: str | None
    dtype: str
    hidden: int
    width: int
    activation: Activation
    biases: bool
    layout: str = "out_in"
    group_size: int | None = None
    power_of_two_scales: bool = False
    column_scales: bool = False

    def __str__(self) -> str:
        return self.format or self.dtype

    @property
    def interleaved(self) -> bool:
        return self.activation.kind == "clamped_silu"

    def parts(self) -> list[Part]:
        parts = []
        for stack, n, k in ("gate_up", 2 * self.width, self.hidden), ("down", self.hidden, self.width):
            data, scale = self._data_and_scale(n, k)
            prefix, suffix = STACKS[stack], _SCALE_SUFFIXES.get(self.format or "", "weight_scale")
            parts.append(Part(stack, "data", f"{prefix}_weight", *data))
            if scale:
                parts.append(Part(stack, "scale", f"{prefix}_{suffix}", *scale))
            if self.biases:
                parts.append(Part(stack, "bias", f"{prefix}_bias", (n,), self.dtype))
        return parts

    def _data_and_scale(self, n: int, k: int) -> tuple[Any, Any]:
        return {
            None: (((n, k), self.dtype), None),
            "int8": (((n, k), "int8"), ((n,), "float32")),
            "int4": (((n, k // 2), "uint8"), ((n, k // (self.group_size or k)), self.dtype)),
            "fp8_block": (((n, k), E4M3), ((math.ceil(n / FP8_BLOCK), math.ceil(k / FP8_BLOCK)), "float32")),
            "fp8_channel": (((n, k), E4M3), ((n,), "float32")),
            "fp8_tensor": (((n, k), E4M3), ((), "float32")),
            "mxfp4": (((n, k // 2), "uint8"), ((n, k // MX_GROUP), "uint8")),
        }[self.format]

    def parameter_shape(self, part: Part) -> tuple[int, ...]:
        """One expert's shape in the parameter itself."""
        if part.kind == "scale" and self.column_scales:
            return (*part.shape, 1)
        return part.shape[::-1] if self.layout == "in_out" else part.shape


def _refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise UnsupportedError(reason)


def _check_quantized(layer: Any, config: Any, format: str, prequantized: bool, platform: Any) -> None:
    """Refuse whatever would hand us bytes that do not mean what `format` says."""
    from_trainer = layer.fd_config.load_config.dynamic_load_weight
    if format in ("int8", "int4"):
        packed = "in the packing of FastDeploy's own kernels"
        _refuse_if(prequantized or from_trainer, f"its weights arrive already quantised, {packed}")
        # The cache's key does not tell the plugin's bytes from the engine's, and the shapes can be equal.
        _refuse_if(is_on("FD_ENABLE_MODEL_LOAD_CACHE"), f"FD_ENABLE_MODEL_LOAD_CACHE keeps weights {packed}")
    elif format in ("fp8_tensor", "mxfp4"):
        _refuse_if(from_trainer, "a trainer sends its weights in the shapes of FastDeploy's own kernels")
        _refuse_if(
            format == "fp8_tensor" and prequantized and not platform.is_intel_hpu(),
            "outside HPU, a tensor-wise FP8 checkpoint expects activations with a Hadamard rotation",
        )
        _refuse_if(
            format == "fp8_tensor" and is_on("FD_ENABLE_MODEL_LOAD_CACHE"),
            "FD_ENABLE_MODEL_LOAD_CACHE keeps weights in the shapes of FastDeploy's own kernels",
        )
    elif format == "fp8_block":
        _refuse_if(list(config.weight_block_size) != [FP8_BLOCK] * 2, f"its blocks are {config.weight_block_size}")
        _refuse_if(config.deepgemm_scale_ue8m0, "its scales are packed as UE8M0")
        _refuse_if(
            prequantized and layer.moe_intermediate_size % FP8_BLOCK,
            f"its intermediate size on this rank, {layer.moe_intermediate_size}, cuts through a block",
        )


def storage_for(layer: Any, config: Any, platform: Any) -> Storage:
    """The storage of a `FusedMoE` whose quantisation is `config`, or None. Raises `UnsupportedError` with a reason."""
    activation, dtype = _ACTIVATIONS.get(layer.activation), layer.weight_dtype
    if activation is None:
        raise UnsupportedError(f"its activation is {layer.activation!r}")
    _refuse_if(dtype not in FLOATS, f"its dtype is {dtype}")
    _refuse_if(layer.ep_size > 1 and is_on("USE_TBO"), "USE_TBO overlaps two batches inside FastDeploy's own method")
    _refuse_if(
        platform.is_intel_hpu() and is_on("FD_HPU_MEASUREMENT_MODE"),
        "FD_HPU_MEASUREMENT_MODE calibrates inside FastDeploy's own kernel",
    )
    hidden, width, biases = layer.hidden_size, layer.moe_intermediate_size, layer.with_bias
    if config is None:
        # As FastDeploy has them, because an RL trainer refills them in that shape.
        inputs_first = platform.is_cuda() or platform.is_intel_hpu() or platform.is_iluvatar() or platform.is_maca()
        layout = "in_out" if inputs_first else "out_in"
        return Storage(None, dtype, hidden, width, activation, biases, layout)

    name = getattr(config, "algo", None) or config.name()
    if name not in _FORMATS:
        raise UnsupportedError(f"moe_hal has no format for {name}")
    format, group_size = _FORMATS[name], None
    prequantized = layer.is_quantized or not getattr(config, "is_checkpoint_bf16", True)
    _check_quantized(layer, config, format, prequantized, platform)
    if format == "fp8_tensor" and prequantized:
        format = "fp8_channel"  # gate and up have a scale each
    elif format == "int4":
        _refuse_if(hidden % 2 or width % 2, f"its sizes, {hidden} and {width}, do not fill whole bytes")
        group_size = next((size for size in (128, 64, 32) if hidden % size == 0 and width % size == 0), None)
    elif format == "mxfp4":
        whole = width * layer.tp_size
        _refuse_if(hidden % MX_GROUP or whole % MX_GROUP, f"its sizes, {hidden} and {whole}, cut through a group")
        width = math.ceil(width / MX_GROUP) * MX_GROUP
    power_of_two = format == "fp8_block" and is_on("FD_FP8_QUANT_WITH_POW2SCALE")
    return Storage(
        format, dtype, hidden, width, activation, biases, "out_in", group_size, power_of_two, name == "wfp8afp8"
    )
