"""From a checkpoint and a layer's index to `MoELayer`'s arguments, as NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from moe_hal._contract.parallel import SplitByExpert, held_experts
from moe_hal._frameworks import INDICES, Tensor
from moe_hal._models.block import Block
from moe_hal._models.checkpoint import Checkpoint
from moe_hal._models.experts import ExpertSpec, routed_experts, separate_experts
from moe_hal._models.families import identify
from moe_hal._models.family import Family
from moe_hal._models.files import CONFIG, ModelFiles
from moe_hal._models.ignored_keys import warn_of_contradictions
from moe_hal._models.layers import config_of_layer, layer_prefixes
from moe_hal._models.matrices import read_matrix, read_quantization
from moe_hal._models.orientation import orientation_of
from moe_hal._models.settings import Settings, settings_of
from moe_hal._models.stacking import dense_matrix


@dataclass(frozen=True)
class _Reader:
    """Reads the parts of the block called `module`. Each method gives some of `MoELayer`'s arguments."""

    family: Family
    settings: Settings
    block: Block
    module: str
    spec: ExpertSpec  # of the routed experts

    def _name(self, names: Sequence[str]) -> str:
        return self.block.first([f"{self.module}.{name}" for name in names])

    def _linear(self, name: str, outputs: int, inputs: int, layout: str, dtype: str | None) -> Tensor:
        return dense_matrix(read_matrix(self.block, name, outputs, inputs, self.spec.quantization, layout), dtype)

    def _refuse_bias(self, name: str) -> None:
        if f"{name}.bias" in self.block:
            raise ValueError(
                f"the checkpoint has tensor {self.block.prefix}{name}.bias, which its config gives no use for"
            )

    def router(self) -> dict[str, Any]:
        family, settings, total = self.family, self.settings, self.settings.experts
        name = self._name(family.routers)
        dtype = None if family.fp32_router and self.spec.dtype != "float32" else self.spec.dtype
        parts = {"router_weight": self._linear(name, total, settings.hidden, self.spec.orientation.router, dtype)}
        selection_bias = self._name(family.selection_biases) if settings.selection_bias else None
        if selection_bias:
            # Neighbouring biases differ by less than bf16 can hold, so narrowing them changes the experts chosen.
            bias = self.block.read(selection_bias, (total,), (1, total), dtype="float32")
            parts["selection_bias"] = bias.reshape(total)
        if family.biased:
            parts["logit_bias"] = self.block.read(f"{name}.bias", (total,), dtype=dtype)
        elif selection_bias != f"{name}.bias":
            self._refuse_bias(name)
        if settings.hashed_tokens:
            parts["token_experts"] = self._token_experts(f"{name}.tid2eid")
        return parts

    def _token_experts(self, name: str) -> Tensor:
        total = self.settings.experts
        table = self.block.view(name, (self.settings.hashed_tokens, self.settings.router.top_k), dtypes=INDICES)
        if table.min() < 0 or table.max() >= total:
            raise ValueError(
                f"tensor {self.block.prefix}{name} has ids {table.min()} to {table.max()}; expected 0 to {total - 1}"
            )
        return table.astype(np.int32)

    def latent(self) -> dict[str, Any]:
        hidden, latent, spec = self.settings.hidden, self.settings.latent, self.spec
        if not latent:
            return {}
        parts = {}
        for field, name, shape in (
            ("to_latent", f"{self.module}.fc1_latent_proj", (latent, hidden)),
            ("from_latent", f"{self.module}.fc2_latent_proj", (hidden, latent)),
        ):
            parts[field] = self._linear(name, *shape, spec.orientation.linear, spec.dtype)
            if f"{name}.bias" in self.block:
                parts[f"{field}_bias"] = self.block.read(f"{name}.bias", shape[:1], dtype=spec.dtype)
        return parts

    def routed(self, wanted: Sequence[int]) -> dict[str, Any]:
        if not wanted:
            return {"weights": None}
        total, interleaved = self.settings.experts, self.family.interleaved
        weights = routed_experts(self.block, self.module, total, wanted, self.spec, interleaved)
        if self.family.biased and (weights.gate_up_bias is None or weights.down_bias is None):
            raise ValueError(f"the biases of {self.block.prefix}{self.module}.experts are missing")
        return {"weights": weights}

    def shared(self) -> dict[str, Any]:
        family, settings = self.family, self.settings
        if not settings.shared_width:
            return {}
        spec = replace(
            self.spec, hidden=settings.hidden, width=settings.shared_width, activation=settings.shared_activation
        )
        name = self.block.first([*family.shared_beside, self._name(family.shared)])
        parts = {"shared": separate_experts(self.block, [name], spec)}
        if family.shared_gate:
            gate = f"{self.module}.{family.shared_gate}"
            self._refuse_bias(gate)
            parts["shared_gate"] = self._linear(gate, 1, settings.hidden, spec.orientation.linear, spec.dtype)
        return parts


def _find_block(checkpoint: Checkpoint, family: Family, prefixes: Sequence[str]) -> Block:
    blocks = (Block(checkpoint, prefix, (*family.blocks, *family.shared_beside)) for prefix in prefixes)
    return next((block for block in blocks if block.names), Block(checkpoint, prefixes[0], ()))


def _has_mlp_bias(arguments: dict[str, Any]) -> set[bool]:
    """Biases of zero, which some quantisers add, fit either answer."""
    experts = [arguments[name] for name in ("weights", "shared") if arguments.get(name) is not None]
    biases = [weights.down_bias for weights in experts if weights.down_bias is not None]
    return {bool(biases), any(map(np.any, biases))}


def load_layer(files: ModelFiles, layer: int, dtype: str | None, parallel: Any) -> dict[str, Any]:
    """Everything that the config alone can rule out is refused before a shard is opened or downloaded."""
    family, config = identify(files.require(CONFIG))
    prefixes = layer_prefixes(family, config, layer)
    config = config_of_layer(config, layer)
    settings, quantization = settings_of(family, config, layer), read_quantization(config, files)
    total = settings.experts
    wanted = held_experts(parallel, total, "the model's")

    block = _find_block(Checkpoint(files, config), family, prefixes)
    module = block.first(family.blocks)
    orientation = orientation_of(family, config, block, f"{module}.{family.routers[0]}", settings)
    inputs, whole = settings.latent or settings.hidden, not isinstance(parallel, SplitByExpert)
    spec = ExpertSpec(
        inputs, settings.width, family.gated, settings.activation, orientation, quantization, dtype, whole
    )
    reader = _Reader(family, settings, block, module, spec)
    arguments = reader.router() | reader.latent() | reader.routed(wanted) | reader.shared()
    if wanted:
        block.refuse_unread(skipped_experts=set(range(total)) - set(wanted))
        warn_of_contradictions(family, config, mlp_bias=_has_mlp_bias(arguments))
    return arguments | {"config": settings.router, "weight_at": family.weight_at}
