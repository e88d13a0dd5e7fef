"""Finds one matrix's stored parts in a checkpoint, however its quantiser spelled them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from moe_hal._frameworks import FLOATS
from moe_hal._models.block import Block
from moe_hal._models.config import ModelConfig
from moe_hal._models.files import ModelFiles
from moe_hal._models.spellings import awq, compressed_tensors, fastdeploy, fp8, gpt_oss, gptq, modelopt
from moe_hal._models.stored import Matrix, Reader, Stored

_SPELLINGS: dict[str, Callable[[ModelConfig], Reader]] = {
    "awq": awq.reader,
    "compressed-tensors": compressed_tensors.reader,
    "fp8": fp8.reader,
    "gptq": gptq.reader,
    "modelopt": modelopt.reader,
    "mxfp4": gpt_oss.reader,
}


@dataclass(frozen=True)
class Quantization:
    """What a config says of its checkpoint's matrices."""

    read: Reader = fp8.read_blocks  # its tensors need no config to be understood
    power_of_two_scales: bool = False


def read_quantization(config: ModelConfig, files: ModelFiles) -> Quantization:
    """Refuses what the config alone rules out, before a shard is opened."""
    # Older releases of compressed-tensors use the second key.
    key = "quantization_config" if config.has("quantization_config") else "compression_config"
    section = ModelConfig(f"the {key} of {config.origin}", config.section(key))
    if not section.values:
        if config.values.get("quantization"):  # MLX
            raise ValueError(
                f"{config.origin} has quantization {config.values['quantization']!r}, a format moe_hal does not support"
            )
        own = modelopt.own_config(files)
        return Quantization(modelopt.reader(own)) if own else Quantization()
    if not section.has("quant_method"):
        if section.has("quant_algo") or section.has("producer"):
            return Quantization(modelopt.reader(section))
        if "quantization" in section.values:
            return Quantization(fastdeploy.reader(section))
        raise ValueError(
            f"{section.origin} is {dict(section.values)}; expected one with a quant_method: {', '.join(_SPELLINGS)}"
        )
    reader = section.choice("quant_method", _SPELLINGS)
    if reader is not fp8.reader:
        return Quantization(reader(section))
    if config.has("expert_dtype"):  # DeepSeek-V4 has it outside
        section = replace(section, values={"expert_dtype": config.values["expert_dtype"], **section.values})
    return Quantization(reader(section), fp8.rounds_scales(section))


def _read(stored: Stored, quantization: Quantization) -> Matrix:
    matrix = quantization.read(stored)
    if matrix is None:
        packed = stored.first("weight", "weight_packed", "qweight", "blocks")
        if packed != "weight":
            raise stored.error(packed, "is quantised in a way that the checkpoint's config does not describe")
        data = stored.grid("weight", stored.outputs, stored.inputs, FLOATS)
        matrix = Matrix(stored.path("weight"), "dense", stored.layout, {"data": data})
    if "bias" not in stored:
        return matrix
    return replace(matrix, parts={**matrix.parts, "bias": stored.view("bias", (stored.outputs,))})


def read_matrix(
    block: Block, module: str, outputs: int, inputs: int, quantization: Quantization, layout: str = "out_in"
) -> Matrix:
    """The linear layer called `module`. `layout` is that of the checkpoint's plain matrices."""
    return _read(Stored(block, f"{module}.weight", outputs, inputs, layout), quantization)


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
    return [_read(Stored(block, name, outputs, inputs, layout, total, expert), quantization) for expert in wanted]
