"""From a checkpoint and a layer's index to `MoELayer`'s arguments, as NumPy arrays."""

from __future__ import annotations

import numbers
from dataclasses import replace
from typing import Any

from moe_hal._base.limits import MAX_EXPERTS, MAX_WIDTH
from moe_hal._contract import check_grouping
from moe_hal._models.block import Block
from moe_hal._models.checkpoint import Checkpoint
from moe_hal._models.config import ModelConfig
from moe_hal._models.experts import ExpertSpec, routed_experts, separate_experts
from moe_hal._models.families import Family, identify, router_config
from moe_hal._models.files import CONFIG, ModelFiles
from moe_hal._models.matrices import read_matrix, read_quantization
from moe_hal._models.stacking import dense_matrix

# Listed, not matched by pattern: a multi-token-prediction head has "layers" of its own.
_MODEL_PREFIXES = ("model.", "", "language_model.model.", "model.language_model.", "language_model.")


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


def _find_block(checkpoint: Checkpoint, family: Family, layer: int) -> Block:
    blocks = [Block(checkpoint, f"{model}layers.{layer}.", family.blocks) for model in _MODEL_PREFIXES]
    return next((block for block in blocks if block.names), blocks[0])


def _shared_width(family: Family, config: ModelConfig, width: int) -> int:
    if family.shared_count_key:
        return width * config.count(family.shared_count_key, least=0, most=MAX_WIDTH // width, null=0)
    return config.count(family.shared_width_key, least=0, most=MAX_WIDTH, null=0) if family.shared_width_key else 0


def load_layer(files: ModelFiles, layer: int, dtype: str | None, parallel: Any) -> dict[str, Any]:
    """Everything that the config alone can rule out is refused before a shard is opened or downloaded."""
    family, config = identify(files.require(CONFIG))
    _check_layer(family, config, layer)
    router = router_config(family, config)
    total = config.count(*family.experts_keys, most=MAX_EXPERTS)
    check_grouping(router, total)
    hidden, width = (config.count(key, most=MAX_WIDTH) for key in ("hidden_size", family.width_key))
    spec = ExpertSpec(hidden, width, family.activation(config), read_quantization(config, files), dtype)
    shared_width = _shared_width(family, config, width)
    wanted = getattr(parallel, "local_experts", range(total))
    if getattr(parallel, "num_experts", total) != total:
        raise ValueError(f"parallel has {parallel.num_experts} experts; expected the model's {total}")

    block = _find_block(Checkpoint(files, config), family, int(layer))
    module = block.first(family.blocks)
    gate = read_matrix(
        block, block.first([f"{module}.{name}" for name in family.routers]), total, hidden, spec.quantization
    )
    router_dtype = None if family.fp32_router and dtype != "float32" else dtype
    arguments = {
        "router_weight": dense_matrix(gate, router_dtype),
        "config": router,
        "weights": None,
        "weight_at": family.weight_at,
    }
    if wanted:
        arguments["weights"] = routed_experts(block, module, total, wanted, spec, family.layout, family.interleaved)
    if family.biased:
        arguments["logit_bias"] = block.read(f"{module}.{family.routers[0]}.bias", (total,), dtype=router_dtype)
    if family.selection_biases:
        # Neighbouring biases differ by less than bf16 can hold, so narrowing them changes the experts chosen.
        name = block.first([f"{module}.{name}" for name in family.selection_biases])
        arguments["selection_bias"] = block.read(name, (total,), (1, total), dtype="float32").reshape(total)
    if shared_width:
        arguments["shared"] = separate_experts(block, [f"{module}.{family.shared}"], replace(spec, width=shared_width))
        if family.shared_gate:
            shared_gate = read_matrix(block, f"{module}.{family.shared_gate}", 1, hidden, spec.quantization)
            arguments["shared_gate"] = dense_matrix(shared_gate, dtype)
    if wanted:
        block.refuse_unread(skipped_experts=set(range(total)) - set(wanted))
    return arguments
