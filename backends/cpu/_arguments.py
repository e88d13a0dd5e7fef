"""The parts of api.h's structs that stay the same over the calls of one signature."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from moe_hal.backends.cpu._library import library
from moe_hal.plugin import Activation, ExpertWeights, Framework, Linear, RouterConfig

# For each format, the macro that makes matmul.c decode it and the field of api.h's Linear that takes its scale.
FORMATS = {
    "dense": ("DENSE={dtype}", None),
    "int8": ("DENSE=INT8", "output_scale"),
    "fp8_block": ("FP8", "group_scale"),
    "fp8_channel": ("FP8", "output_scale"),
    "fp8_tensor": ("FP8", "output_scale"),
    "int8_grouped": ("INT8_GROUPED", "group_scale"),
    "int4": ("INT4", "group_scale"),
    "mxfp4": ("FP4", "group_scale"),
    "nvfp4": ("FP4", "group_scale"),
}
# Scales that may be stored as plain bytes.
_SCALE_DTYPES = {"mxfp4": "e8m0", "nvfp4": "float8_e4m3fn"}


class Stored(NamedTuple):
    """A Tensor of api.h, such as a weight, of which only the address changes from call to call."""

    attribute: str  # of the call, with dots
    dtype: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def constant(name: str) -> int:
    """A member of one of api.h's enums."""
    return int(getattr(library().functions, name.upper()))


def stored(attribute: str, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Stored:
    return Stored(attribute, constant(dtype), tuple(shape), tuple(strides))


def matmul_address(fw: Framework, linear: Linear, rows_dtype: str) -> int:
    """Builds the format's kernels if need be, and returns their address."""
    macros = [FORMATS[linear.format.name][0].format(dtype=fw.dtype(linear.data).upper())]
    if linear.zero is not None:
        macros.append("ZERO_POINTS")
    functions = library().functions
    if rows_dtype == "bfloat16" and macros[0] in ("INT4", "FP4") and functions.moe_multiplies_bytes():
        macros.append("FIXED_POINT")
    # bf16 holds every e4m3 number, so FP8 can use its dot products whatever the rows' dtype.
    elif (rows_dtype == "bfloat16" or linear.format.fp8_activations) and functions.moe_multiplies_pairs():
        macros.append("PAIRS")
        if macros[0].startswith(("DENSE", "FP8")) and functions.moe_multiplies_tiles():
            macros.append("AMX")
    return int(library("matmul.c", *macros).functions.moe_matmul())


def linear_argument(
    fw: Framework, first: Linear, attributes: tuple[str, str], rows_dtype: str, power_of_two_scales: bool
) -> dict[str, Any]:
    """api.h's Linear, for stacks that differ from `first` only in their addresses.

    `attributes` are the call's name for the data, and its prefix for the other parts.
    """
    linear: dict[str, Any] = {
        "matmul": matmul_address(fw, first, rows_dtype),
        "inputs": first.inputs,
        "power_of_two_scales": power_of_two_scales,
    }
    fields = {"scale": FORMATS[first.format.name][1], "global_scale": "output_scale"}
    for part, tensor in first.tensors().items():
        dtype, shape, strides = fw.dtype(tensor), list(tensor.shape), list(fw.strides(tensor))
        if part == "scale":
            dtype = _SCALE_DTYPES.get(first.format.name, dtype)
        if first.layout == "in_out":
            shape[1:], strides[1:] = shape[:0:-1], strides[:0:-1]
        attribute = attributes[0] if part == "data" else attributes[1] + part
        linear[fields.get(part) or part] = stored(attribute, dtype, shape, strides)
    return linear


def activation_argument(activation: Activation, interleaved: bool) -> tuple[Any, ...]:
    return constant(activation.kind), activation.alpha, activation.limit, interleaved


def select_arguments(config: RouterConfig) -> dict[str, Any]:
    """The fields of SelectArgs that are not tensors."""
    division = "divide_by_sum_plus_eps" if config.eps_mode == "add" else "divide_by_clamped_sum"
    return {
        "n_group": config.n_group,
        "topk_group": config.topk_group,
        "top2": config.group_score == "top2",
        "renormalize": constant(division if config.renormalize else "keep_weights"),
        "eps": config.eps,
        "scale": config.scale,
    }


def experts_arguments(
    fw: Framework, first: ExpertWeights, attribute: str, rows_dtype: str, weight_at: str
) -> dict[str, Any]:
    """The fields of ExpertsArgs that describe the call's `attribute`, which is laid out like `first`."""
    fields: dict[str, Any] = {}
    for name, linear in zip(("gate_up", "down"), first.linears, strict=True):
        attributes = f"{attribute}.{name}", f"{attribute}.{name}_"
        fields[name] = linear_argument(fw, linear, attributes, rows_dtype, first.power_of_two_scales)
    given = Activation(first.activation) if isinstance(first.activation, str) else first.activation
    fields["activation"] = activation_argument(given, first.interleaved)
    return fields | {"weight_at": constant(f"at_{weight_at}")}
