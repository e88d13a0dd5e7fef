"""The parts of vLLM that the plugin relies on, as release 0.35.0 has them. None is a stable interface."""

from __future__ import annotations

import inspect
import pkgutil

_LAYERS = "vllm.model_executor.layers"
_MOE = f"{_LAYERS}.fused_moe"
_METHOD = f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase"
_SHARED = f"{_MOE}.runner.shared_experts:SharedExperts"
_ROUTER = "top_k global_num_experts eplb_state renormalize scoring_func"
_BIASED_ROUTER = f"{_ROUTER} routed_scaling_factor e_score_correction_bias"

# The parameters must be exactly these: a new one may be a setting that the plugin would ignore.
_PARAMETERS = {
    f"{_MOE}.config:FusedMoEConfig.__init__": (
        "num_experts experts_per_token hidden_dim intermediate_size num_local_experts num_logical_experts activation "
        "device routing_method moe_parallel_config in_dtype router_logits_dtype hidden_dim_unpadded "
        "intermediate_size_per_partition_unpadded intermediate_pad moe_backend max_num_tokens elastic_ep_max_dp_size "
        "has_bias is_lora_enabled has_hash_routing require_decomposed_backend shared_expert_prefix "
        "skip_final_all_reduce defer_moe_finalize_max_num_tokens swiglu_limit swiglu_alpha swiglu_beta "
        "activation_situ_beta activation_situ_linear_beta max_capture_size intermediate_size_per_partition "
        "tp_shard_with_padding rocm_aiter_fmoe_enabled is_fused_shared_expert_requested qat_activation_key "
        "use_mxfp4_w4a4_dsv4"
    ),
    f"{_MOE}.routed_experts:RoutedExperts.__init__": (
        "layer_name params_dtype moe_config quant_config expert_map_manager ckpt_gate_proj_name ckpt_down_proj_name "
        "ckpt_up_proj_name is_fused_checkpoint_transposed renormalize use_grouped_topk num_expert_group topk_group "
        "custom_routing_function scoring_func routed_scaling_factor swiglu_limit swiglu_alpha swiglu_beta "
        "e_score_correction_bias apply_router_weight_on_input hash_indices_table"
    ),
    f"{_MOE}.routed_experts:RoutedExperts._get_quant_method": "prefix quant_config moe_config",
    f"{_METHOD}.apply": "layer x topk_weights topk_ids shared_experts shared_experts_input",
    f"{_METHOD}.create_weights": (
        "layer num_experts hidden_size intermediate_size_per_partition params_dtype extra_weight_attrs"
    ),
    f"{_METHOD}.get_fused_moe_quant_config": "layer",
    f"{_METHOD}.maybe_roundup_sizes": "hidden_size intermediate_size_per_partition act_dtype moe_parallel_config",
    f"{_METHOD}.process_weights_after_loading": "layer",
    f"{_MOE}.router.base_router:BaseRouter._compute_routing": "hidden_states router_logits indices_type input_ids",
    f"{_MOE}.router.base_router:get_moe_padding_mask": "num_tokens",
    f"{_MOE}.router.fused_topk_router:FusedTopKRouter.__init__": _ROUTER,
    f"{_MOE}.router.fused_topk_bias_router:FusedTopKBiasRouter.__init__": (
        f"{_BIASED_ROUTER} hash_indices_table num_fused_shared_experts shared_expert_weight bias_vl image_sentinel_lo"
    ),
    f"{_MOE}.router.grouped_topk_router:GroupedTopKRouter.__init__": (
        f"{_BIASED_ROUTER} num_expert_group topk_group num_fused_shared_experts skip_padding"
    ),
    f"{_MOE}.router.cpu_router:CPURouter.__init__": (
        f"{_BIASED_ROUTER} use_grouped_topk num_expert_group topk_group custom_routing_function hash_indices_table"
    ),
    f"{_MOE}.router.gate_linear:GateLinear.__init__": (
        "input_size output_size bias out_dtype params_dtype force_fp32_compute skip_bias_add quant_config prefix "
        "return_bias"
    ),
    f"{_MOE}.runner.moe_runner:MoERunner.__init__": (
        "layer_name moe_config router routed_experts enable_dbo gate shared_experts shared_expert_gate "
        "routed_input_transform routed_output_transform routed_scaling_factor routed_scale_mode"
    ),
    f"{_MOE}.runner.moe_runner:MoERunner._forward_impl": "hidden_states router_logits shared_experts_input input_ids",
    f"{_SHARED}.forward": "shared_experts_input order",
    f"{_SHARED}.maybe_forward_async": "shared_experts_input",
    f"{_SHARED}.wait": "",
    f"{_LAYERS}.quantization.online.requantization:skip_checkpoint_backend_selection": "",
    "vllm.model_executor.utils:replace_parameter": "layer param_name new_tensor",
    "vllm.config:get_current_vllm_config": "",
}
_NAMES = (
    *(f"{_METHOD}.{name}" for name in ("is_monolithic", "skip_forward_padding", "has_unpadded_output")),
    *(f"{_METHOD}.{name}" for name in ("supports_eplb", "supports_pre_processed_weights")),
    *(f"{_MOE}.config:FusedMoEConfig.{name}" for name in ("dp_size", "pcp_size", "sp_size")),
    f"{_MOE}.routed_experts:RoutedExperts.expert_map",
    f"{_MOE}.router.base_router:BaseRouter.masks_padding",
    f"{_SHARED}.output",
    f"{_SHARED}Order.NO_OVERLAP",
    "vllm.config:KernelConfig.monokernel",
    "vllm.config:ParallelConfig.enable_elastic_ep",
    "vllm.envs:environment_variables",
    "vllm.envs:VLLM_BATCH_INVARIANT",
)


def changed_hook() -> str | None:
    """The first way in which the installed vLLM differs from what the plugin was written for."""
    for name in (*_PARAMETERS, *_NAMES):
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            return f"this vLLM has no {name}, which 0.35.0 has ({error})"
        if name in _PARAMETERS:
            differing = set(inspect.signature(found).parameters).difference(["self"]) ^ set(_PARAMETERS[name].split())
            if differing:
                return f"this vLLM's {name} differs from that of 0.35.0 in {', '.join(sorted(differing))}"
    return None
