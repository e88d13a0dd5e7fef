"""NVIDIA's ModelOpt, whose config is in config.json, or only in a file of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from moe_hal._formats import FP8_BLOCK
from moe_hal._frameworks import FLOATS
from moe_hal._models.config import ModelConfig
from moe_hal._models.files import ModelFiles, read_json
from moe_hal._models.spellings import _floats as floats
from moe_hal._models.spellings._settings import check_keys, one_of, subsection, unsupported
from moe_hal._models.stored import Matrix, Reader, Stored

_CONFIG = "hf_quant_config.json"
# config_groups restates quant_algo for other readers.
_KNOWN = ("quant_algo", "group_size", "quantized_layers", "config_groups", "quant_library")
_KV_CACHE = ("kv_cache_quantized_layers", "kv_cache_schema_version", "kv_cache_deployment_supported")


def _fp8_tensor(stored: Stored) -> Matrix:
    return floats.fp8_matrix(stored, "fp8_tensor", stored.number("weight_scale"))


def _fp8_channel(stored: Stored) -> Matrix:
    return floats.fp8_matrix(stored, "fp8_channel", floats.channel_scales(stored, "weight_scale"))


def _fp8_block(stored: Stored) -> Matrix:
    transposed = stored.layout == "in_out"
    rows, columns = floats.blocks_in(stored)[::-1] if transposed else floats.blocks_in(stored)
    scale = stored.view("weight_scale", (rows, 1, columns, 1), (rows, columns)).reshape(rows, columns)
    return floats.fp8_matrix(stored, "fp8_block", scale.T if transposed else scale, weight_only=True)


def _nvfp4(stored: Stored) -> Matrix:
    return floats.nvfp4_matrix(stored, "weight", "weight_scale", stored.number("weight_scale_2"))


def _mxfp4(stored: Stored) -> Matrix:
    return floats.mxfp4_matrix(stored, "weight", "weight_scale")


# Each algorithm's reader and its group size. Those that share a reader differ only in their activations.
_ALGORITHMS: dict[str, tuple[Callable[[Stored], Matrix], int | None]] = {
    "fp8": (_fp8_tensor, None),
    "fp8_per_channel_per_token": (_fp8_channel, None),
    "fp8_pb_wo": (_fp8_block, FP8_BLOCK),
    "nvfp4": (_nvfp4, 16),
    "w4a16_nvfp4": (_nvfp4, 16),
    "mxfp4": (_mxfp4, 32),
    "w4a16_mxfp4": (_mxfp4, 32),
}


def own_config(files: ModelFiles) -> ModelConfig | None:
    path = files.find(_CONFIG)
    return ModelConfig(str(path), read_json(path)) if path else None


def _algorithm(section: ModelConfig) -> Callable[[Stored], Matrix]:
    read, group = _ALGORITHMS[one_of(section, "quant_algo", *_ALGORITHMS)]
    if group and replace(section, defaults={"group_size": group}).count("group_size") != group:
        raise unsupported(section, "group_size", str(group))
    return read


def reader(section: ModelConfig) -> Reader:
    if section.has("quantization"):
        section = subsection(section, "quantization")
    check_keys(section, (*_KNOWN, *_KV_CACHE))
    if section.values.get("quant_algo") == "MIXED_PRECISION":
        return partial(_read, read=partial(_read_listed, layers=subsection(section, "quantized_layers")))
    if "quant_algo" in section.values and not section.has("quant_algo"):
        return lambda stored: None  # only the KV cache is quantised
    return partial(_read, read=_algorithm(section))


def _read_listed(stored: Stored, layers: ModelConfig) -> Matrix:
    """The config lists the layer itself, or a module that holds it."""
    name = stored.module
    while name and not layers.has(name):
        name = name.rpartition(".")[0]
    if not name:
        raise stored.error("weight", f"is quantised, but is not among the {layers.origin}")
    return _algorithm(subsection(layers, name))(stored)


def _read(stored: Stored, read: Callable[[Stored], Matrix]) -> Matrix | None:
    if stored.dtype("weight") in (None, *FLOATS):
        return None
    stored.dismiss("input_scale", "output_scale")
    return read(stored)
