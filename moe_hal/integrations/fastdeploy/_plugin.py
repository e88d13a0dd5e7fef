"""Puts moe_hal's method where FastDeploy's `FusedMoE` looks for one. FastDeploy has no registry of MoE methods."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from moe_hal import UnsupportedError

_APPLY_PARAMETERS = ["self", "layer", "x", "gate", "topk_ids_hookfunc", "shared_experts"]
_MARK = "_moe_hal"


def _replace_once(owner: Any, name: str, wrap: Callable[[Any], Callable[..., Any]]) -> None:
    original = getattr(owner, name)
    if not hasattr(original, _MARK):
        wrapper = functools.wraps(original)(wrap(original))
        setattr(wrapper, _MARK, True)
        setattr(owner, name, wrapper)


def _method_for(layer: Any, config: Any) -> Any:
    """moe_hal's method for `layer`, or None. `FusedMoE` asks twice, and the log should say it once."""
    from fastdeploy.model_executor.layers.moe.moe import logger

    from moe_hal.integrations.fastdeploy._method import MoeHalMethod

    if not hasattr(layer, _MARK):
        try:
            method = MoeHalMethod(config, layer)
            logger.info(f"moe_hal serves MoE layer {layer.layer_idx} in {method.storage}")
        except UnsupportedError as reason:
            logger.warning(f"moe_hal leaves MoE layer {layer.layer_idx} to FastDeploy: {reason}")
            method = None
        setattr(layer, _MARK, method)
    return getattr(layer, _MARK)


def _wrap_get_moe_method(original: Callable[..., Any]) -> Callable[..., Any]:
    def get_moe_method(layer: Any = None) -> Any:
        # The loaders call it with no layer, to learn the type of the engine's own method.
        return (layer is not None and _method_for(layer, None)) or original(layer)

    return get_moe_method


def _wrap_get_quant_method(original: Callable[..., Any]) -> Callable[..., Any]:
    from fastdeploy.model_executor.layers.moe.moe import FusedMoE

    def get_quant_method(config: Any, layer: Any) -> Any:
        return (isinstance(layer, FusedMoE) and _method_for(layer, config)) or original(config, layer)

    return get_quant_method


def _wrap_init(original: Callable[..., None]) -> Callable[..., None]:
    def init(layer: Any, fd_config: Any, *args: Any, **kwargs: Any) -> None:
        # The configs' modules load GPU libraries, so they are left alone until a model has brought them in.
        if fd_config.quant_config is not None:
            from fastdeploy.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config

            for name in QUANTIZATION_METHODS:
                if name not in ("mix_quant", "kvcache"):  # the first asks one of the others, and the second is not ours
                    _replace_once(get_quantization_config(name), "get_quant_method", _wrap_get_quant_method)
        original(layer, fd_config, *args, **kwargs)

    return init


def register() -> None:
    """Serve every `FusedMoE` that is built from now on. FastDeploy calls this if `FD_PLUGINS` has `moe_hal`."""
    from fastdeploy.model_executor.layers.moe import moe
    from fastdeploy.model_executor.layers.moe.fused_moe_backend_base import MoEMethodBase

    parameters = list(inspect.signature(MoEMethodBase.apply).parameters)
    if parameters != _APPLY_PARAMETERS:
        moe.logger.warning(
            f"moe_hal leaves every MoE layer to FastDeploy: its methods take {parameters}, unlike those of release 2.6"
        )
        return
    _replace_once(moe, "get_moe_method", _wrap_get_moe_method)
    _replace_once(moe.FusedMoE, "__init__", _wrap_init)
