"""`quant_method: "awq"`, in its GEMM packing: [inputs, outputs / 8] words, each with its outputs shuffled."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from moe_hal._formats import int4_from_awq
from moe_hal._models.config import ModelConfig
from moe_hal._models.spellings._integers import bytes_of, check_symmetric, groups_in, integer_matrix
from moe_hal._models.spellings._settings import SEARCH_SETTINGS, bit_width, check_keys, group_size, one_of
from moe_hal._models.stored import Matrix, Reader, Stored

_DEFAULTS = {"bits": 4, "group_size": 128, "zero_point": True, "version": "gemm", "format": "gemm", "data_type": "int"}
_KERNEL_SETTINGS = ("backend", "do_fuse", "fuse_max_seq_len", "modules_to_fuse", "exllama_config")


def reader(section: ModelConfig) -> Reader:
    section = replace(section, defaults=_DEFAULTS)
    check_keys(section, (*_DEFAULTS, *_KERNEL_SETTINGS, *SEARCH_SETTINGS, "w_bit", "q_group_size", "sym", "meta"))
    bit_width(section, "w_bit" if section.has("w_bit") else "bits", 4)
    for key in ("version", "format", "data_type"):
        one_of(section, key, str(_DEFAULTS[key]))
    group = group_size(section, "q_group_size" if section.has("q_group_size") else "group_size")
    return partial(_read, group=group, symmetric=not section.flag("zero_point"))


def _read(stored: Stored, group: int | None, symmetric: bool) -> Matrix | None:
    if stored.first("qweight", "qzeros", "scales") not in stored:
        return None
    if stored.outputs % 8 or stored.inputs % 2:
        raise stored.error("qweight", f"packs {stored.outputs} outputs of {stored.inputs} inputs; expected 8n of 2m")
    words, groups = stored.outputs // 8, groups_in(stored, group)
    packed = bytes_of(stored.view("qweight", (stored.inputs, words), dtypes=("int32",)))
    scale = stored.view("scales", (groups, stored.outputs)).T
    data, zero = int4_from_awq(packed, bytes_of(stored.view("qzeros", (groups, words), dtypes=("int32",))))
    if symmetric:
        check_symmetric(stored, "qzeros", zero, 4, "the config's zero_point is false")
    return integer_matrix(stored, "qweight", 4, group, data, scale, None if symmetric else zero)
