"""From a checkpoint and a layer's index to `MoELayer`'s arguments, as NumPy arrays."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from moe_hal._base.limits import MAX_EXPERTS, MAX_WIDTH
from moe_hal._contract import ExpertWeights, check_grouping
from moe_hal._formats import FP8_BLOCK
from moe_hal._models.block import Block, Format
from moe_hal._models.checkpoint import Checkpoint
from moe_hal._models.config import ModelConfig
from moe_hal._models.families import Family, identify, router_config
from moe_hal._models.files import CONFIG, ModelFiles

# Listed, not matched by pattern: a multi-token-prediction head has "layers" of its own.
_MODEL_PREFIXES = ("model.", "", "language_model.model.", "model.language_model.", "language_model.")
_FP8_SETTINGS = {"quant_method": ["fp8"], "fmt": ["e4m3", "float8_e4m3fn"], "activation_scheme": ["dynamic"]}


def _check_layer(family: Family, config: ModelConfig, layer: Any) -> None:
    if isinstance(layer, bool) or not isinstance(layer, numbers.Integral):
        raise TypeError(f"layer is {layer!r}; expected an integer")
    count = config.count("num_hidden_layers", most=1 << 12)
    if not 0 <= int(layer) < count:
        raise ValueError(f"layer is {layer}; expected 0 to {count - 1}")
    if not family.is_moe_layer(config, int(layer)):
        sparse = [str(index) for index in range(count) if family.is_moe_layer(config, index)] or ["none"]
        listed = sparse if len(sparse) < 6 else [*sparse[:3], "...", sparse[-1]]
        raise ValueError(f"layer {layer} is dense; expected one of this model's MoE layers: {', '.join(listed)}")


def _check_quantization(config: ModelConfig) -> bool:
    """Refuse every format but DeepSeek's block FP8. Returns whether activation scales are powers of two."""
    for key in ("compression_config", "quantization"):  # older compressed-tensors; MLX
        if config.values.get(key) and not config.has("quantization_config"):
            raise ValueError(f"{config.origin} has {key} {config.values[key]!r}, a format moe_hal does not support")
    section = config.section("quantization_config")
    if not section:
        return False
    defaults = {"fmt": "e4m3", "activation_scheme": "dynamic", "scale_fmt": "float", "weight_block_size": ()}
    quantization = ModelConfig(f"the quantization_config of {config.origin}", section, defaults)
    if not quantization.has("quant_method"):
        raise ValueError(f"{quantization.origin} is {dict(section)}; expected one whose quant_method is 'fp8'")
    for key, supported in _FP8_SETTINGS.items():
        quantization.choice(key, dict.fromkeys(supported))
    if quantization.counts("weight_block_size") != [FP8_BLOCK, FP8_BLOCK]:
        raise ValueError(
            f"weight_block_size in {quantization.origin} is {section.get('weight_block_size')}, an fp8 format that "
            f"moe_hal does not support; expected [{FP8_BLOCK}, {FP8_BLOCK}]"
        )
    return bool(quantization.choice("scale_fmt", {"float": False, "ue8m0": True}))


def _find_block(checkpoint: Checkpoint, family: Family, layer: int) -> Block:
    prefixes = [f"{model}layers.{layer}.{block}." for model in _MODEL_PREFIXES for block in family.blocks]
    found = (prefix for prefix in prefixes if any(name.startswith(prefix) for name in checkpoint.names))
    return Block(checkpoint, next(found, prefixes[0]))


def _shared_width(family: Family, config: ModelConfig, width: int) -> int:
    if family.shared_count_key:
        return width * config.count(family.shared_count_key, least=0, most=MAX_WIDTH // width, null=0)
    return config.count(family.shared_width_key, least=0, most=MAX_WIDTH, null=0) if family.shared_width_key else 0


def _routed_experts(block: Block, family: Family, total: int, wanted: Sequence[int], form: Format) -> ExpertWeights:
    names = block.stack_names()
    if names is None:
        return block.separate_experts([f"experts.{expert}" for expert in wanted], form)
    arguments = block.stacked_experts(names, total, wanted, form, family.layout, family.biased)
    return ExpertWeights(**arguments, interleaved=family.interleaved, activation=form.activation)


def load_layer(files: ModelFiles, layer: int, dtype: str | None, parallel: Any) -> dict[str, Any]:
    """Everything that the config alone can rule out is refused before a shard is opened or downloaded."""
    family, config = identify(files.require(CONFIG))
    _check_layer(family, config, layer)
    router = router_config(family, config)
    total = config.count(*family.experts_keys, most=MAX_EXPERTS)
    check_grouping(router, total)
    hidden, width = (config.count(key, most=MAX_WIDTH) for key in ("hidden_size", family.width_key))
    form = Format(hidden, width, dtype, family.activation(config), _check_quantization(config))
    shared_width = _shared_width(family, config, width)
    wanted = getattr(parallel, "local_experts", range(total))
    if getattr(parallel, "num_experts", total) != total:
        raise ValueError(f"parallel has {parallel.num_experts} experts; expected the model's {total}")

    block = _find_block(Checkpoint(files), family, int(layer))
    router_weight = block.first([f"{name}.weight" for name in family.routers])
    router_dtype = None if family.fp32_router and dtype != "float32" else dtype
    arguments = {
        "router_weight": block.read(router_weight, (total, hidden), dtype=router_dtype),
        "config": router,
        "weights": _routed_experts(block, family, total, wanted, form) if wanted else None,
        "weight_at": family.weight_at,
    }
    if family.biased:
        arguments["logit_bias"] = block.read(f"{family.routers[0]}.bias", (total,), dtype=router_dtype)
    if family.selection_biases:
        # Neighbouring biases differ by less than bf16 can hold, so narrowing them changes the experts chosen.
        bias = block.read(block.first(family.selection_biases), (total,), (1, total), dtype="float32")
        arguments["selection_bias"] = bias.reshape(total)
    if shared_width:
        arguments["shared"] = block.separate_experts([family.shared], replace(form, width=shared_width))
        if family.shared_gate:
            arguments["shared_gate"] = block.read(f"{family.shared_gate}.weight", (1, hidden), dtype=dtype)
    if wanted:
        block.refuse_unread(skipped_experts=set(range(total)) - set(wanted))
    return arguments
