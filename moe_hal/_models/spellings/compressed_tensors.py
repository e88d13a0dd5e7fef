"""`quant_method: "compressed-tensors"`, which llm-compressor writes. Each config group has a scheme of its own."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from moe_hal._formats import FP8_BLOCK
from moe_hal._frameworks import FLOATS, Tensor
from moe_hal._models.config import ModelConfig
from moe_hal._models.spellings import _floats as floats
from moe_hal._models.spellings import _integers as integers
from moe_hal._models.spellings import _settings as settings
from moe_hal._models.stored import FP8, Matrix, Reader, Stored

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mixed-precision", "dense"),
)
_KNOWN = ("config_groups", "format", "quantization_status", "global_compression_ratio", "version", "sparsity_config")
_GROUP_KEYS = ("targets", "weights", "input_activations", "output_activations", "format")
_WEIGHT_KEYS = (
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic", "actorder"),
    *("observer", "observer_kwargs", "scale_dtype", "zp_dtype"),
)
_ACTIVATION_TENSORS = ("input_scale", "input_zero_point", "input_global_scale", "output_scale", "output_zero_point")
_CLASS_NAME = re.compile(r"[A-Z]\w*")

_Read = Callable[[Stored], Matrix]


@dataclass(frozen=True)
class _Group:
    names: frozenset[str]
    patterns: tuple[re.Pattern[str], ...]
    takes_a_class: bool
    read: _Read | ValueError  # a scheme that is not supported matters only if the layer uses it


def reader(section: ModelConfig) -> Reader:
    settings.check_keys(section, _KNOWN)
    _check_format(section)
    # With the format "dense", a sparse matrix is stored whole, zeros and all.
    if section.section("sparsity_config") and section.section("sparsity_config").get("format") != "dense":
        raise settings.unsupported(section, "sparsity_config", "none, or one whose format is 'dense'")
    listed = settings.subsection(section, "config_groups")
    if not (listed.values or section.has("kv_cache_scheme") or section.section("sparsity_config")):
        raise ValueError(f"quant_method in {section.origin} is 'compressed-tensors', but it has no config_groups")
    groups = [settings.subsection(listed, name) for name in listed.values]
    parsed = [_group(group) for group in groups if group.has("weights")]
    errors = [group.read for group in parsed if isinstance(group.read, ValueError)]
    if errors and len(errors) == len(parsed):
        raise errors[0]
    return partial(_read, groups=parsed)


def _check_format(section: ModelConfig) -> None:
    if section.has("format"):
        settings.one_of(section, "format", *_FORMATS)


def _group(group: ModelConfig) -> _Group:
    targets = group.values.get("targets")
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise settings.unsupported(group, "targets", "a list of names")
    patterns = tuple(settings.pattern(group, target[3:]) for target in targets if target.startswith("re:"))
    read: _Read | ValueError
    try:
        read = _scheme(group)
    except ValueError as error:
        read = error
    return _Group(frozenset(targets), patterns, any(map(_CLASS_NAME.fullmatch, targets)), read)


def _scheme(group: ModelConfig) -> _Read:
    settings.check_keys(group, _GROUP_KEYS)
    _check_format(group)
    weights = settings.subsection(group, "weights")
    size = weights.values.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    weights = replace(weights, defaults={"num_bits": 8, "type": "int", "symmetric": True, "strategy": implied})
    settings.check_keys(weights, _WEIGHT_KEYS)
    if weights.values.get("dynamic"):
        raise settings.unsupported(weights, "dynamic", "false")
    bits, symmetric = settings.bit_width(weights, "num_bits", 4, 8), weights.flag("symmetric")
    is_float = settings.one_of(weights, "type", "int", "float") == "float"
    if not symmetric and (is_float or bits == 8):
        raise settings.unsupported(weights, "symmetric", "true, except for integers of 4 bits")
    if not is_float:
        strategy = settings.one_of(weights, "strategy", "group", "channel", "tensor")
        size = settings.group_size(weights, "group_size") if strategy == "group" else None
        reordered = weights.values.get("actorder") in (True, "group", "dynamic")
        return _Integers(bits, size, strategy == "tensor", symmetric, reordered).read
    if bits == 4:
        strategy = settings.one_of(weights, "strategy", "group", "tensor_group")
        if (strategy, weights.count("group_size")) not in (("group", 32), ("tensor_group", 16)):
            raise settings.unsupported(weights, "group_size", "32 for strategy 'group', or 16 for 'tensor_group'")
        return _mxfp4 if strategy == "group" else _nvfp4
    strategy = settings.one_of(weights, "strategy", "block", "channel", "tensor")
    if strategy == "block" and weights.values.get("block_structure") not in (
        [FP8_BLOCK] * 2,
        f"{FP8_BLOCK}x{FP8_BLOCK}",
    ):
        raise settings.unsupported(weights, "block_structure", f"[{FP8_BLOCK}, {FP8_BLOCK}]")
    return partial(_fp8, strategy=strategy, weight_only=not group.has("input_activations"))


def _read(stored: Stored, groups: list[_Group]) -> Matrix | None:
    stored.dismiss(*_ACTIVATION_TENSORS)
    data = stored.first("weight_packed", "weight")
    if data == "weight" and stored.dtype(data) in FLOATS:
        return None
    if data not in stored and "weight_scale" not in stored:
        return None
    # As in compressed-tensors, a name beats a pattern, and a pattern beats a class.
    matches = (
        *(group for group in groups if stored.module in group.names),
        *(group for group in groups if any(pattern.match(stored.module) for pattern in group.patterns)),
        *(group for group in groups if "Linear" in group.names),
        *(group for group in groups if group.takes_a_class),
    )
    if not matches:
        raise stored.error(data, "is quantised, but none of the config_groups has it among its targets")
    read = matches[0].read
    if isinstance(read, ValueError):
        raise stored.error(data, f"cannot be read: {read}")
    return read(stored)


def _check_no_zero_point(stored: Stored) -> None:
    """Older releases save a symmetric scheme's zero points too."""
    if "weight_zero_point" in stored:
        zero = stored.peek("weight_zero_point")
        if zero.dtype.name not in ("int8", FP8) or zero.astype(np.float32).any():
            raise stored.error("weight_zero_point", "has zero points, but the config says symmetric")
        stored.dismiss("weight_zero_point")


def _fp8(stored: Stored, strategy: str, weight_only: bool) -> Matrix:
    _check_no_zero_point(stored)
    scales = {"block": floats.block_scales, "channel": floats.channel_scales, "tensor": Stored.number}[strategy]
    return floats.fp8_matrix(stored, f"fp8_{strategy}", scales(stored, "weight_scale"), weight_only)


def _mxfp4(stored: Stored) -> Matrix:
    return floats.mxfp4_matrix(stored, "weight_packed", "weight_scale")


def _nvfp4(stored: Stored) -> Matrix:
    divisor = stored.number("weight_global_scale").astype(np.float32)
    if not divisor >= np.finfo(np.float32).tiny:
        raise stored.error("weight_global_scale", f"is {divisor}; expected a positive number")
    return floats.nvfp4_matrix(stored, "weight_packed", "weight_scale", np.asarray(np.float32(1) / divisor))


@dataclass(frozen=True)
class _Integers:
    bits: int
    group: int | None
    per_tensor: bool
    symmetric: bool
    reordered: bool

    def read(self, stored: Stored) -> Matrix:
        shape = (stored.outputs, integers.groups_in(stored, self.group))
        part = "weight_packed" if "weight_packed" in stored or "weight_shape" in stored else "weight"
        data = self._packed(stored) if part == "weight_packed" else self._unpacked(stored)
        if self.per_tensor:
            scale = np.broadcast_to(stored.number("weight_scale"), shape)
        else:
            scale = stored.grid("weight_scale", *shape)
        if self.reordered or "weight_g_idx" in stored:
            integers.check_group_order(stored, "weight_g_idx", self.group, "actorder")
        if self.symmetric:
            _check_no_zero_point(stored)
        zero = None if self.symmetric else self._zero_points(stored, *shape)
        return integers.integer_matrix(stored, part, self.bits, self.group, data, scale, zero)

    def _packed(self, stored: Stored) -> Tensor:
        shape = (stored.outputs, integers.words_for(stored.inputs, self.bits))
        words = stored.view("weight_packed", shape, dtypes=("int32",))
        if "weight_shape" in stored:
            found = stored.view("weight_shape", (2,), dtypes=("int64", "int32")).tolist()
            if found != [stored.outputs, stored.inputs]:
                raise stored.error("weight_shape", f"is {found}; expected {[stored.outputs, stored.inputs]}")
        return integers.bytes_of(words)

    def _unpacked(self, stored: Stored) -> Tensor:
        values = stored.grid("weight", stored.outputs, stored.inputs, ("int8",))
        if self.bits == 8:
            return values
        nibbles = _nibbles(stored, "weight", values)
        return nibbles[:, :-1:2] | (nibbles[:, 1::2] << 4)

    def _zero_points(self, stored: Stored, outputs: int, groups: int) -> Tensor:
        part = "weight_zero_point"
        if stored.dtype(part) == "int8":
            return _nibbles(stored, part, stored.grid(part, outputs, groups, ("int8",)))
        words = stored.view(part, (integers.words_for(outputs, 4), groups), dtypes=("int32",))
        return integers.fields_of(words.T, 4)[:, :outputs].T


def _nibbles(stored: Stored, part: str, values: Tensor) -> Tensor:
    """From signed values of 4 bits, one to a byte, to unsigned ones."""
    nibbles = (values + np.int8(8)).view(np.uint8)
    if nibbles.max() > 15:
        raise stored.error(part, f"holds {values[nibbles > 15][0]}; expected -8 to 7, as num_bits is 4")
    return nibbles
