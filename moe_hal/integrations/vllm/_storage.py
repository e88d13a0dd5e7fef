"""How each of vLLM's methods holds its experts once they are loaded, and what brings them into moe_hal's formats.

The results replace the layer's own parameters, so that offloading, EPLB and reloading find every tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from moe_hal.integrations.vllm._log import LeftToVllm, leave_if
from moe_hal.plugin import FP8_BLOCK, Tensor, int4_from_awq

Parts = dict[str, Tensor]  # of one stack of matrices, by the names of `Linear`'s fields


@dataclass(frozen=True)
class Storage:
    """`names` has each part's parameter, after "w13_" or "w2_". `convert` returns the parts that it changes."""

    format: str | None
    names: Mapping[str, str]
    convert: Callable[[Parts], Parts] | None = None
    width_step: int = 1  # a rank's intermediate size is padded to a multiple of this
    may_interleave: bool = False  # elsewhere vLLM's own kernels disagree on the order of gpt-oss's gate and up


def _check_groups(moe: Any, group: int) -> None:
    hidden, width = moe.hidden_dim, moe.intermediate_size_per_partition
    leave_if(hidden % group or width % group, f"groups of {group} do not divide {hidden} and this rank's {width}")


def _by_output(scale: Tensor, outputs: int) -> Tensor:
    """From a scale for each projection or each output of an expert, to [E,N]. A gate and its up may differ."""
    scale = scale.reshape(len(scale), -1)
    return scale.repeat_interleave(outputs // scale.shape[1], dim=1)


def _dense(method: Any) -> Storage:
    return Storage(None, {"data": "weight"}, may_interleave=True)


def _channel_scales(parts: Parts) -> Parts:
    return {"scale": _by_output(parts["scale"], parts["data"].shape[1])}


def _fp8(method: Any) -> Storage:
    names, block = {"data": "weight", "scale": getattr(method, "weight_scale_name", "weight_scale")}, FP8_BLOCK
    if method.weight_block_size is None:
        return Storage("fp8_channel", names, _channel_scales)
    leave_if(list(method.weight_block_size) != [block, block], f"its FP8 blocks are {method.weight_block_size}")
    width = method.moe.intermediate_size_per_partition
    leave_if(width % block, f"this rank's intermediate size, {width}, cuts through blocks of {block}")
    return Storage("fp8_block", names)


def _gpt_oss_mxfp4(method: Any) -> Storage:
    # Its loader deals out whole groups, so a rank may get more than its share.
    return Storage("mxfp4", {"data": "weight", "scale": "weight_scale"}, width_step=32, may_interleave=True)


def _mxfp4(method: Any, data: str) -> Storage:
    _check_groups(method.moe, 32)
    return Storage("mxfp4", {"data": data, "scale": "weight_scale"})


def _global_scales(parts: Parts) -> Parts:
    """compressed-tensors divides by them."""
    return {"global_scale": _by_output(1 / parts["global_scale"], parts["data"].shape[1])}


def _nvfp4(method: Any) -> Storage:
    _check_groups(method.moe, 16)
    names = {"data": "weight_packed", "scale": "weight_scale", "global_scale": "weight_global_scale"}
    return Storage("nvfp4", names, _global_scales)


def _packed_along_inputs(parts: Parts, bits: int, whole_channels: bool) -> Parts:
    """From unsigned values [E,N,packed K], lowest first, with zero points [E,packed N,G]."""
    data = parts["data"].view(torch.uint8)
    if bits == 8:
        scale = parts["scale"][:, :, 0].float() if whole_channels else parts["scale"]
        return {"data": (data ^ 128).view(torch.int8), "scale": scale}
    if "zero" not in parts:
        return {"data": data, "scale": parts["scale"]}
    pairs = parts["zero"].mT.flatten().view(torch.uint8).reshape(len(data), parts["scale"].shape[2], -1)
    return {"data": data, "zero": torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(2).mT}


def _from_gptq(parts: Parts, bits: int, whole_channels: bool) -> Parts:
    transposed = {name: tensor.mT.contiguous() for name, tensor in parts.items()}
    return _packed_along_inputs(transposed, bits, whole_channels)


def _from_awq(parts: Parts, bits: int, whole_channels: bool) -> Parts:
    words, scale = parts["data"].view(torch.uint8), parts["scale"].mT
    data, zero = words.new_empty(*scale.shape[:2], words.shape[1] // 2), words.new_empty(scale.shape)
    for expert, zero_words in enumerate(parts["zero"].view(torch.uint8)):  # one at a time bounds the temporaries
        data[expert], zero[expert] = int4_from_awq(words[expert], zero_words)
    return {"data": data, "scale": scale, "zero": zero}


def _integers(
    convert: Callable[..., Parts], names: tuple[str, ...], bits: int, group: int, zero_points: bool = False
) -> Storage:
    """`names` are those of the data, the scales and the zero points. A `group` of -1 is a whole channel."""
    leave_if(bits not in (4, 8), f"its weights have {bits} bits")
    leave_if(bits == 8 and zero_points, "its 8-bit weights have zero points")
    leave_if(group not in (-1, 32, 64, 128), f"its groups have {group} inputs")
    parts = ("data", "scale", "zero") if zero_points else ("data", "scale")
    convert = functools.partial(convert, bits=bits, whole_channels=group == -1)
    return Storage(f"int{bits}", dict(zip(parts, names, strict=False)), convert)


_GPTQ_NAMES = ("qweight", "scales", "qzeros")


def _gptq(method: Any) -> Storage:
    config = method.quant_config
    leave_if(config.desc_act or not config.is_sym, "its GPTQ weights are reordered or asymmetric")
    _check_groups(method.moe, max(config.group_size, 8))
    return _integers(_from_gptq, _GPTQ_NAMES, config.weight_bits, config.group_size)


def _awq(method: Any) -> Storage:
    config = method.quant_config
    leave_if(not config.zero_point or config.group_size < 0, "its AWQ weights have no zero points or no groups")
    _check_groups(method.moe, config.group_size)
    return _integers(_from_awq, _GPTQ_NAMES, config.weight_bits, config.group_size, zero_points=True)


def _regrouped_integers(method: Any) -> Storage:
    """AWQ and GPTQ where a rank's share cuts through groups. vLLM's loader then repacks them in smaller ones."""
    config = method.quant_config
    leave_if(config.group_size < 0, "its weights have a scale for each channel")
    _check_groups(method.moe, 32)
    return _integers(_packed_along_inputs, _GPTQ_NAMES, config.weight_bits, config.group_size, config.has_zp)


def _compressed_integers(method: Any) -> Storage:
    leave_if(method.weight_quant.type != "int", f"its weights are of type {method.weight_quant.type}")
    leave_if(getattr(method.weight_quant, "actorder", None) in ("group", "dynamic"), "its inputs are reordered")
    names = ("weight_packed", "weight_scale", "weight_zero_point")
    return _integers(_packed_along_inputs, names, method.num_bits, method.group_size, not method.symmetric)


# By exact class: a subclass, or another plugin's class of the same name, may hold or compute something else.
_READERS: dict[str, Callable[[Any], Storage]] = {
    "UnquantizedFusedMoEMethod": _dense,
    "Fp8MoEMethod": _fp8,
    "GptOssMxfp4MoEMethod": _gpt_oss_mxfp4,
    "Mxfp4MoEMethod": functools.partial(_mxfp4, data="weight"),
    "AutoAWQMoEMethod": _awq,
    "AutoGPTQMoEMethod": _gptq,
    "MoeWNA16Method": _regrouped_integers,
    "CompressedTensorsW8A8Fp8MoEMethod": _fp8,
    "CompressedTensorsWNA16MoEMethod": _compressed_integers,
    "CompressedTensorsW4A4Mxfp4MoEMethod": functools.partial(_mxfp4, data="weight_packed"),
    "CompressedTensorsW4A4Nvfp4MoEMethod": _nvfp4,
}


def storage_of(method: Any) -> Storage:
    kind = type(method)
    if kind.__name__ not in _READERS or not kind.__module__.startswith("vllm.model_executor.layers."):
        raise LeftToVllm(f"moe_hal does not read the weights of {kind.__name__}")
    return _READERS[kind.__name__](method)
