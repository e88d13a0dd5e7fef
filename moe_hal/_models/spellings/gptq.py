"""`quant_method: "gptq"`: words packed along the inputs, and zero points that version 1 stores one too low."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from moe_hal._frameworks import Tensor
from moe_hal._models.config import ModelConfig
from moe_hal._models.spellings import _integers as integers
from moe_hal._models.spellings import _settings as settings
from moe_hal._models.stored import Matrix, Reader, Stored

_DEFAULTS = {"group_size": 128, "sym": False, "desc_act": False, "pack_dtype": "int32", "data_type": "int"}
_VERSIONS = {"gptq": 1, "gptq_v2": 2}
_KNOWN = (
    *("bits", "dynamic", "checkpoint_format", "format", "is_marlin_format", "meta", "method"),
    *("lm_head", "modules_in_block_to_quantize", "module_name_preceding_first_block", "model_seqlen", "pad_token_id"),
    *("damp_percent", "damp_auto_increment", "true_sequential", "static_groups", "act_group_aware", "hyb_act", "mse"),
    *("v2", "v2_alpha", "gptaq", "cache_block_outputs", "model_name_or_path", "model_file_base_name", "backend"),
    *("use_cuda_fp16", "use_exllama", "disable_exllama", "exllama_config", "max_input_length"),
)


@dataclass(frozen=True)
class _Scheme:
    bits: int
    group: int | None
    symmetric: bool
    reordered: bool
    version: int
    by_gptqmodel: bool


def _version(section: ModelConfig) -> int:
    versions = {section.choice(key, _VERSIONS) for key in ("checkpoint_format", "format") if section.has(key)}
    if len(versions) > 1:
        raise settings.unsupported(section, "format", "the same as its checkpoint_format")
    if section.values.get("is_marlin_format"):
        raise settings.unsupported(section, "is_marlin_format", "false")
    return int(versions.pop()) if versions else 1


def _scheme(section: ModelConfig) -> _Scheme:
    settings.one_of(section, "pack_dtype", "int32")
    settings.one_of(section, "data_type", "int")
    return _Scheme(
        settings.bit_width(section, "bits", 4, 8),
        settings.group_size(section, "group_size"),
        section.flag("sym"),
        section.flag("desc_act"),
        _version(section),
        "gptqmodel" in str(section.section("meta").get("quantizer")),
    )


def reader(section: ModelConfig) -> Reader:
    section = replace(section, defaults=_DEFAULTS)
    settings.check_keys(section, (*_DEFAULTS, *_KNOWN, *settings.SEARCH_SETTINGS))
    # `dynamic` changes the settings of the layers that a pattern matches. One that starts with "-:" leaves them plain.
    dynamic = settings.subsection(section, "dynamic")
    changes = [
        (settings.pattern(dynamic, key.removeprefix("+:")), settings.subsection(dynamic, key))
        for key in dynamic.values
        if not key.startswith("-:")
    ]
    return partial(_read, section=section, usual=_scheme(section), changes=changes)


def _zero_points(stored: Stored, scheme: _Scheme, groups: int) -> Tensor:
    words = stored.view("qzeros", (groups, integers.words_for(stored.outputs, scheme.bits)), dtypes=("int32",))
    zero = integers.fields_of(words, scheme.bits)[:, : stored.outputs].T
    if scheme.version == 2:
        return zero
    if scheme.by_gptqmodel and (zero == (1 << scheme.bits) - 1).any():
        # Some of its releases borrow from the next field as they subtract one from 0, and others do not.
        raise stored.error(
            "qzeros", "has a zero point that wrapped around in checkpoint_format 'gptq'; expected it saved as 'gptq_v2'"
        )
    return zero + np.uint8(1)


def _read(
    stored: Stored, section: ModelConfig, usual: _Scheme, changes: list[tuple[re.Pattern[str], ModelConfig]]
) -> Matrix | None:
    if stored.first("qweight", "qzeros", "scales") not in stored:
        return None
    scheme = usual
    if change := next((change for pattern, change in changes if pattern.match(stored.module)), None):
        settings.check_keys(change, (*_DEFAULTS, *_KNOWN, *settings.SEARCH_SETTINGS))
        scheme = _scheme(ModelConfig(change.origin, {**section.values, **change.values}, _DEFAULTS))
    bits, groups = scheme.bits, integers.groups_in(stored, scheme.group)
    words = stored.view("qweight", (integers.words_for(stored.inputs, bits), stored.outputs), dtypes=("int32",))
    scale, zero = stored.view("scales", (groups, stored.outputs)).T, _zero_points(stored, scheme, groups)
    if scheme.reordered or "g_idx" in stored:
        integers.check_group_order(stored, "g_idx", scheme.group, "desc_act")
    if scheme.symmetric:  # any other value means that the config has the wrong version
        integers.check_symmetric(stored, "qzeros", zero, bits, f"the config says sym and version {scheme.version}")
    elif bits == 8:
        integers.check_symmetric(stored, "qzeros", zero, bits, "moe_hal supports 8 bits only without zero points")
    data = integers.bytes_of(words.T)
    return integers.integer_matrix(
        stored, "qweight", bits, scheme.group, data, scale, None if scheme.symmetric else zero
    )
