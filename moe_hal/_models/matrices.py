"""Finds one matrix's stored parts in a checkpoint, however its quantiser spelled them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moe_hal._formats import FP8_BLOCK
from moe_hal._frameworks import FLOATS, Tensor
from moe_hal._models.block import Block
from moe_hal._models.config import ModelConfig
from moe_hal._models.files import ModelFiles

_FP8 = "float8_e4m3fn"
_SCALE_DTYPES = (*FLOATS, "float8_e8m0fnu")
_FP8_SETTINGS = {"quant_method": ["fp8"], "fmt": ["e4m3", "float8_e4m3fn"], "activation_scheme": ["dynamic"]}


@dataclass(frozen=True)
class Matrix:
    """One linear layer. Its parts may be views of the file, and are indexed [out, in] in either `layout`."""

    name: str
    format: str
    layout: str
    parts: Mapping[str, Tensor]  # "data", and any of "scale" and "bias"


@dataclass(frozen=True)
class Quantization:
    """What a config says of its checkpoint's matrices."""

    power_of_two_scales: bool = False
    paddle_fp8: bool = False


def _paddle_quantization(section: ModelConfig) -> Quantization:
    """FastDeploy's spelling, which names one method, or one for the experts and one for the dense layers."""
    if "is_quantized" in section.values and not (section.flag("is_quantized") or section.flag("is_moe_quantized")):
        return Quantization()  # the engine is to quantise as it loads
    if not section.choice("quantization", {"mix_quant": False, "block_wise_fp8": True}):
        for key in filter(section.has, ("moe_quant_type", "dense_quant_type")):
            section.choice(key, {"block_wise_fp8": None})
    _check_block_size(section)
    return Quantization(paddle_fp8=True)


def _check_block_size(section: ModelConfig) -> None:
    if section.counts("weight_block_size") != [FP8_BLOCK, FP8_BLOCK]:
        raise ValueError(
            f"weight_block_size in {section.origin} is {section.values.get('weight_block_size')}, an fp8 format that "
            f"moe_hal does not support; expected [{FP8_BLOCK}, {FP8_BLOCK}]"
        )


def read_quantization(config: ModelConfig, files: ModelFiles) -> Quantization:
    """Refuses every format but block FP8, before a shard is opened."""
    for key in ("compression_config", "quantization"):  # older compressed-tensors; MLX
        if config.values.get(key) and not config.has("quantization_config"):
            raise ValueError(f"{config.origin} has {key} {config.values[key]!r}, a format moe_hal does not support")
    values, origin = config.section("quantization_config"), f"the quantization_config of {config.origin}"
    if not values:
        return Quantization()
    if values.get("quant_method") is None:
        if "quantization" not in values:
            raise ValueError(f"{origin} is {dict(values)}; expected one whose quant_method is 'fp8'")
        defaults = {"weight_block_size": (FP8_BLOCK, FP8_BLOCK), "is_moe_quantized": False}
        return _paddle_quantization(ModelConfig(origin, values, defaults))
    section = ModelConfig(
        origin, values, {"fmt": "e4m3", "activation_scheme": "dynamic", "scale_fmt": "float", "weight_block_size": ()}
    )
    for key, supported in _FP8_SETTINGS.items():
        section.choice(key, dict.fromkeys(supported))
    _check_block_size(section)
    return Quantization(bool(section.choice("scale_fmt", {"float": False, "ue8m0": True})))


def _blocks(*sizes: int) -> tuple[int, ...]:
    return tuple(-(-size // FP8_BLOCK) for size in sizes)


def _out_in(block: Block, name: str, shape: Sequence[int], layout: str, dtypes: Sequence[str]) -> Tensor:
    """A view whose `shape` ends in [out, in], of a tensor that is stored in `layout`."""
    if layout == "out_in":
        return block.view(name, shape, dtypes=dtypes)
    return block.view(name, (*shape[:-2], shape[-1], shape[-2]), dtypes=dtypes).swapaxes(-1, -2)


def _parts(block: Block, weight: str, bias: str, shape: Sequence[int], layout: str) -> tuple[str, dict[str, Tensor]]:
    parts = {"data": _out_in(block, weight, shape, layout, (*FLOATS, _FP8))}
    if parts["data"].dtype.name == _FP8:
        if f"{weight}_scale_inv" not in block:
            raise ValueError(f"tensor {block.prefix}{weight} has dtype {_FP8}, but {weight}_scale_inv is missing")
        blocks = (*shape[:-2], *_blocks(*shape[-2:]))
        parts["scale"] = _out_in(block, f"{weight}_scale_inv", blocks, layout, _SCALE_DTYPES)
    if bias in block:
        parts["bias"] = block.view(bias, shape[:-1])
    return "fp8_block" if "scale" in parts else "dense", parts


def read_matrix(
    block: Block, module: str, outputs: int, inputs: int, quantization: Quantization, layout: str = "out_in"
) -> Matrix:
    """The linear layer called `module`. `layout` is that of the checkpoint's plain matrices."""
    if quantization.paddle_fp8 and f"{module}.quant_weight" in block:
        # Paddle has no FP8 in its files, so the bits are saved as int8.
        data = _out_in(block, f"{module}.quant_weight", (outputs, inputs), "in_out", ("int8", _FP8)).view(_FP8)
        scale = _out_in(block, f"{module}.weight_scale", _blocks(outputs, inputs), "in_out", FLOATS)
        bias = {"bias": block.view(f"{module}.bias", (outputs,))} if f"{module}.bias" in block else {}
        return Matrix(
            f"{block.prefix}{module}.quant_weight", "fp8_block", "in_out", {"data": data, "scale": scale, **bias}
        )
    format, parts = _parts(block, f"{module}.weight", f"{module}.bias", (outputs, inputs), layout)
    return Matrix(f"{block.prefix}{module}.weight", format, layout, parts)


def read_stack(
    block: Block,
    name: str,
    total: int,
    wanted: Sequence[int],
    outputs: int,
    inputs: int,
    quantization: Quantization,
    layout: str = "out_in",
) -> list[Matrix]:
    """The `wanted` experts' matrices, out of the tensor called `name` that holds all `total` of them."""
    format, parts = _parts(block, name, f"{name}_bias", (total, outputs, inputs), layout)
    return [
        Matrix(block.prefix + name, format, layout, {part: stack[expert] for part, stack in parts.items()})
        for expert in wanted
    ]
