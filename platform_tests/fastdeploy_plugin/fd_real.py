"""Loads a checkpoint with a real FastDeploy, on the CPU. The plugin comes in through its entry point."""

import copy
import inspect
import json
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import fd_deep_ep
import numpy as np
import paddle
from fd_checkpoints import E, H, K
from safetensors.numpy import save_file

_COMMON = {
    "hidden_size": H,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 64,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "num_experts_per_tok": K,
}
_FAMILIES = {
    "ernie": {
        "architectures": ["Ernie4_5_MoeForCausalLM"],
        "model_type": "ernie4_5_moe",
        "dtype": "bfloat16",
        "moe_num_experts": E,
        "moe_k": K,
        "moe_layer_start_index": 0,
        "moe_num_shared_experts": 0,
        "moe_use_aux_free": True,
    },
    "glm": {
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "torch_dtype": "bfloat16",
        "n_routed_experts": E,
        "n_shared_experts": 0,
        "n_group": 2,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 0,
        "attention_bias": False,
        "use_qk_norm": False,
    },
    "qwen": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "torch_dtype": "bfloat16",
        "num_experts": E,
        "decoder_sparse_step": 1,
    },
    "gpt_oss": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "torch_dtype": "bfloat16",
        "num_local_experts": E,
        "layer_types": ["full_attention"],
        "sliding_window": 16,
    },
}


def start(patch):
    patch.setenv("FD_PLUGINS", "moe_hal")
    patch.setenv("FD_LOG_DIR", os.environ.get("FD_LOG_DIR") or tempfile.mkdtemp(prefix="fastdeploy-log-"))
    paddle.set_device("cpu")
    patch.setattr(paddle.distributed.communication, "deep_ep", fd_deep_ep, raising=False)
    import fastdeploy.model_executor.models  # noqa: F401
    from fastdeploy import config
    from fastdeploy.model_executor.layers import linear, normalization
    from fastdeploy.model_executor.layers.moe import ep
    from fastdeploy.model_executor.layers.quantization import block_wise_fp8
    from fastdeploy.platforms import current_platform

    paddle.distributed.fleet.init(is_collective=True)
    patch.setattr(config, "get_host_ip", lambda: "127.0.0.1")
    # The dense layers refuse the CPU, and their quantised kernels need a GPU.
    patch.setattr(linear, "current_platform", mock.Mock(wraps=current_platform, is_dcu=lambda: True))
    for module in linear, normalization:
        patch.setattr(module, "modules_to_convert", lambda *_: False)
    patch.setattr(block_wise_fp8, "get_sm_version", lambda: 90)
    # It is a singleton, and here one process plays every rank.
    patch.setattr(ep, "DeepEPEngine", inspect.getclosurevars(ep.DeepEPEngine).nonlocals["cls"])
    return sys.modules["fastdeploy.model_executor.layers.moe.moe"]


def _write(checkpoint, folder):
    width = checkpoint.weights.intermediate_size
    config = {**_COMMON, **_FAMILIES[checkpoint.family], "moe_intermediate_size": width, "intermediate_size": width}
    if checkpoint.quantization_config:
        config["quantization_config"] = checkpoint.quantization_config
    shapes = {f"model.layers.0.self_attn.{name}_proj": (32, H) for name in "qkv"}
    shapes |= {"model.layers.0.self_attn.o_proj": (H, 32), "lm_head": (64, H)}
    order = -1 if checkpoint.family == "ernie" else 1
    tensors = {f"{name}.weight": np.zeros(shape[::order], "bfloat16") for name, shape in shapes.items()}
    tensors |= checkpoint.tensors
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def _config(folder, family, quantization, ep, redundant, rl):
    from fastdeploy import config
    from fastdeploy.model_executor.layers.quantization import parse_quant_config
    from fastdeploy.scheduler import SchedulerConfig

    model = config.ModelConfig({"model": str(folder), "max_model_len": 64, "moe_gate_fp32": True})
    parallel = config.ParallelConfig({"engine_worker_queue_port": "0"})
    arguments = SimpleNamespace(quantization=copy.deepcopy(quantization), dynamic_load_weight=rl)
    fd_config = config.FDConfig(
        model_config=model,
        parallel_config=parallel,
        cache_config=config.CacheConfig({}),
        scheduler_config=SchedulerConfig({}),
        load_config=config.LoadConfig({"load_choices": "default_v1", "dynamic_load_weight": rl}),
        quant_config=parse_quant_config(arguments, model, family == "ernie", True),
        graph_opt_config=config.GraphOptimizationConfig({}),
        speculative_config=config.SpeculativeConfig({}),
        eplb_config=config.EPLBConfig({"enable_eplb": redundant is not None, "redundant_experts_num": redundant or 0}),
        routing_replay_config=config.RoutingReplayConfig({}),
        test_mode=True,
    )
    parallel.tp_group, parallel.ep_group = None, SimpleNamespace(rank=ep[0], world_size=ep[1])
    parallel.expert_parallel_rank, parallel.expert_parallel_size = ep
    parallel.num_experts_per_rank = (E + (redundant or 0)) // ep[1]
    parallel.num_experts_start_offset = ep[0] * parallel.num_experts_per_rank
    return fd_config


def load(checkpoint, quantization=None, tp=(0, 1), ep=(0, 1), redundant=None, rl=False, fill=True):
    """The model's `FusedMoE` and its gate. `tp` and `ep` are a rank and a size."""
    from fastdeploy.model_executor.layers.moe.moe import FusedMoE
    from fastdeploy.model_executor.model_loader import get_model_loader
    from fastdeploy.model_executor.models.model_base import ModelRegistry

    init = FusedMoE.__init__

    def init_on_rank(layer, fd_config, **options):
        """The rest of the model would need a process group, so only this layer is split."""
        with mock.patch.multiple(fd_config.parallel_config, tensor_parallel_rank=tp[0], tensor_parallel_size=tp[1]):
            init(layer, fd_config, **{**options, "reduce_results": False})

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(FusedMoE, "__init__", init_on_rank):
        _write(checkpoint, Path(folder))
        fd_config = _config(folder, checkpoint.family, quantization, ep, redundant, rl)
        if fill and not rl:
            model = get_model_loader(fd_config.load_config).load_model(fd_config)
        else:
            with paddle.LazyGuard():
                model = ModelRegistry.get_class(fd_config.model_config.architectures[0])(fd_config)
    block = next(sublayer for sublayer in model.sublayers() if isinstance(getattr(sublayer, "experts", 0), FusedMoE))
    return block.experts, block.router if checkpoint.family == "gpt_oss" else block.gate


def place_experts(layer, placement):
    """Rewrite the redundancy tables, as a rearrangement does."""
    slots, counts = placement.replica_tables()
    layer.redundant_table_manger.update_expert_rank_table(np.int32([list(placement)]), slots[None], counts[None])


def without_graph_breaks(function):
    """`function` as graph_opt_level=1 compiles it, which raises on a break."""
    from fastdeploy.model_executor.graph_optimization import graph_optimization_backend as backend
    from fastdeploy.model_executor.graph_optimization.utils import sot_warmup_guard

    def forward(self, x: paddle.Tensor):
        return self(x).clone()  # a break in the last call would leave no trace

    compiled, warmed = backend.apply_to_static_optimization(forward, backend.ToStaticBackend.PHI), []

    def run(x):
        if not warmed:
            with sot_warmup_guard(True):
                warmed.append(compiled(function, x))
        return compiled(function, x)

    return run
