"""Decides, as vLLM builds each MoE layer, whether moe_hal serves it."""

from __future__ import annotations

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

from moe_hal.integrations.vllm._experts import serve_experts
from moe_hal.integrations.vllm._log import LOG, LeftToVllm, leave_if

# These subclasses change only how weights are loaded. Others compute something of their own.
_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
# On some GPUs these decode with kernels of their own, unasked, which read the weights as vLLM's kernels lay them out.
_SELF_DECODING_MODELS = ("flint", "glm5_next")
_choose_method = RoutedExperts._get_quant_method


def _check_deployment(layer: Any) -> None:
    config, moe = get_current_vllm_config(), layer.moe_config
    exchange, model = moe.moe_parallel_config.all2all_backend, config.model_config.hf_config.model_type
    leave_if(type(layer).__name__ not in _LAYERS, f"the model computes it with its own {type(layer).__name__}")
    leave_if(model.startswith(_SELF_DECODING_MODELS), f"{model} decodes with kernels of its own")
    leave_if(moe.moe_backend != "auto", f"--moe-backend asks for {moe.moe_backend}")
    leave_if(config.kernel_config.monokernel, "--monokernel reads the weights in the layouts of vLLM's kernels")
    # vLLM's exchanges are a part of its kernels, and the plugin replaces those whole.
    is_split = moe.dp_size > 1 or moe.pcp_size > 1 or moe.sp_size > 1 or config.parallel_config.enable_elastic_ep
    leave_if(is_split or exchange == "passthrough", f"its tokens are exchanged between ranks, by {exchange}")
    leave_if(moe.is_lora_enabled, "LoRA adapters run inside vLLM's kernels")
    leave_if(moe.rocm_aiter_fmoe_enabled, "AITER's MoE kernels are switched on")
    leave_if(layer.expert_map_manager.num_fused_shared_experts, "its shared experts are stored among the routed ones")
    leave_if(moe.qat_activation_key is not None, "it was trained for its own rounding of activations")
    leave_if(moe.num_local_experts == 0, "this rank holds no experts")


def _method_without_kernel(layer: Any, *arguments: Any) -> Any:
    try:
        with skip_checkpoint_backend_selection():
            return _choose_method(layer, *arguments)
    except Exception as error:  # if the checkpoint is at fault, vLLM's own attempt raises it again
        raise LeftToVllm(f"vLLM loads these weights only for a kernel of its own ({error!r})") from error


def _get_quant_method(self: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
    try:
        _check_deployment(self)
        method = _method_without_kernel(self, prefix, quant_config, moe_config)
        serve_experts(method, self)
        return method
    except LeftToVllm as reason:
        LOG.warning("moe_hal leaves %s to vLLM: %s", prefix, reason)
    return _choose_method(self, prefix, quant_config, moe_config)


def install() -> None:
    """vLLM's registry of replacements goes by exact class name, so it would miss the models that subclass this."""
    RoutedExperts._get_quant_method = _get_quant_method
