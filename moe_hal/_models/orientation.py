"""Tells from a checkpoint's format whether its matrices are [out, in], as PyTorch's are, or [in, out], as Paddle's."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from moe_hal._models.block import Block
from moe_hal._models.config import ModelConfig
from moe_hal._models.family import Family
from moe_hal._models.settings import Settings


@dataclass(frozen=True)
class Orientation:
    """The layouts of a block's tensors. Where there are two, the first holds unless the shapes rule it out."""

    router: str
    linear: str
    up_gate_proj: tuple[str, ...]
    stacks: tuple[str, ...]


def _says_torch(config: ModelConfig) -> bool:
    """FastDeploy's rule. Paddle's configs have `dtype`, which transformers' took up only after 4.56.0."""
    version = tuple(map(int, re.findall(r"\d+", str(config.values.get("transformers_version")))[:3]))
    return config.has("torch_dtype") or version > (4, 56, 0)


def _has_up_gate_proj(block: Block) -> bool:
    """Only Paddle's models use this name."""
    return any(".up_gate_proj." in name for name in block.names)


def _is_paddle_format(config: ModelConfig, block: Block, router: str, settings: Settings) -> bool:
    weight = f"{router}.weight"
    writer = block.checkpoint.metadata(block.prefix + weight).get("format") if weight in block else None
    says_paddle = config.values.get("source") == "paddle" or block.prefix.startswith("ernie.")
    if _has_up_gate_proj(block):
        return writer in ("np", "pd") or not _says_torch(config) or (says_paddle and writer != "pt")
    if writer in ("np", "pd") and (says_paddle or config.has("paddleformers_version")):
        return True
    # Configs written by hand lack the version too, so here the router's shape must agree.
    is_ernie = config.values["model_type"] == "ernie4_5_moe" and config.has("dtype") and not _says_torch(config)
    fits = weight in block and block.peek(weight).shape == (settings.hidden, settings.experts)
    return is_ernie and writer != "pt" and fits


def orientation_of(family: Family, config: ModelConfig, block: Block, router: str, settings: Settings) -> Orientation:
    """`router` is the name of the block's router."""
    if _is_paddle_format(config, block, router, settings):
        return Orientation(family.paddle_router, "in_out", ("in_out",), ("in_out",))
    torch = Orientation("out_in", "out_in", ("out_in",), family.stack_layouts)
    if not config.has("paddleformers_version"):
        return torch
    # PaddleFormers 1.2 transposes matrices by name when it saves for PyTorch, and misses the fused ones and the stacks.
    version = str(config.values["paddleformers_version"])
    square = settings.hidden in (2 * settings.width, 2 * settings.shared_width)
    if square and _has_up_gate_proj(block) and not version.startswith("1.2."):
        raise ValueError(
            f"{block.checkpoint.name} has a square up_gate_proj, and it is not known whether PaddleFormers {version} "
            "transposes those; expected a checkpoint saved in its default format, or with save_to_hf=False"
        )
    return replace(torch, up_gate_proj=("in_out", "out_in"), stacks=("in_out", "out_in"))
