"""What every quantisation config is checked for."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable

from moe_hal._models.config import ModelConfig

# These say who wrote the file, or which layers are plain, which their tensors show too.
_HARMLESS = {
    *("quant_method", "producer", "provider", "transformers_version", "kv_cache_scheme", "kv_cache_quant_algo"),
    *("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert", "modules_to_convert"),
}
# How auto-round, GPTQ and their like searched for the values. The values themselves are in the file.
SEARCH_SETTINGS = {
    *("autoround_version", "amp", "batch_size", "dataset", "enable_minmax_tuning", "enable_norm_bias_tuning"),
    *("enable_quanted_input", "gradient_accumulate_steps", "iters", "low_gpu_mem_usage", "lr", "minmax_lr", "nsamples"),
    *("scale_dtype", "seqlen", "to_quant_block_names", "block_name_to_quantize", "quant_block_list", "tokenizer"),
}
_CHANGES_THE_LAYER = re.compile("transform|rotat|hadamard|spars|adapter|lora")


def check_keys(section: ModelConfig, known: Iterable[str]) -> None:
    """No setting that is switched on passes in silence: it is `known`, or refused, or warned of."""
    for key in sorted(section.values.keys() - _HARMLESS - set(known)):
        if not section.values[key]:
            continue
        if _CHANGES_THE_LAYER.search(key):
            raise unsupported(section, key, "a checkpoint without it")
        warnings.warn(
            f"{section.origin} has {key}, which moe_hal does not know and does not apply; "
            "the layer is wrong if it changes what the tensors mean",
            stacklevel=2,
        )


def unsupported(section: ModelConfig, key: str, expected: str) -> ValueError:
    value = repr(section.values.get(key))
    shown = value if len(value) < 200 else f"{value[:200]}..."
    return ValueError(f"{key} in {section.origin} is {shown}, which moe_hal does not support; expected {expected}")


def one_of(section: ModelConfig, key: str, *choices: str) -> str:
    return str(section.choice(key, {choice: choice for choice in choices}))


def bit_width(section: ModelConfig, key: str, *supported: int) -> int:
    bits = section.count(key)
    if bits not in supported:
        raise unsupported(section, key, " or ".join(map(str, supported)))
    return bits


def group_size(section: ModelConfig, key: str) -> int | None:
    """None stands for a whole channel, which configs spell as -1."""
    size = section.count(key, least=-1)
    if size != -1 and (size == 0 or size % 32):
        raise unsupported(section, key, "a multiple of 32, or -1")
    return None if size == -1 else size


def subsection(section: ModelConfig, key: str, **defaults: object) -> ModelConfig:
    return ModelConfig(f"{key} of {section.origin}", section.section(key), defaults)


def pattern(section: ModelConfig, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"{section.origin} has {text!r}, which is not a regular expression: {error}") from None
