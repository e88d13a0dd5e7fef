"""A stand-in for the parts of FastDeploy 2.6 that the plugin meets, with the interface of `fd_real`.

It has the engine's module names, the order in which `FusedMoE` asks for a method, and its loaders' calls.
"""

import functools
import re
import sys
import types
from types import SimpleNamespace

import fd_deep_ep
import numpy as np
import paddle
from fd_checkpoints import BIAS, BLOCK, GATE, E, H, K

from moe_hal.integrations.fastdeploy import register
from moe_hal.parallel import Placement
from moe_hal.testing import Target

PADDLE = Target("paddle")
moe = types.ModuleType("moe")


class MoEMethodBase:
    def __init__(self, quant_config):
        self.ep_prefill_runner = self.ep_decoder_runner = None

    def import_backend_ep_runner(self):
        self.EPPrefillRunner, self.EPDecoderRunner = fd_deep_ep.PrefillRunner, fd_deep_ep.DecoderRunner

    def init_ep(self, layer):
        self.import_backend_ep_runner()
        config = layer.fd_config
        sizes = layer.num_experts, config.eplb_config.redundant_experts_num, config.parallel_config.ep_group
        self.ep_prefill_runner, self.ep_decoder_runner = self.EPPrefillRunner(*sizes), self.EPDecoderRunner(*sizes)
        self.ep_prefill_runner.buffer.clean_low_latency_buffer = lambda: None

    def create_weights(self, layer, **attributes):
        pass

    def apply(self, layer, x, gate, topk_ids_hookfunc=None, shared_experts=None):
        if layer.ep_size == 1:
            return self.apply_tp(layer, x, gate, topk_ids_hookfunc=topk_ids_hookfunc)
        prefill = layer.fd_config.model_config.moe_phase.phase == "prefill"
        (self.ep_prefill_runner if prefill else self.ep_decoder_runner).clean_low_latency_buffer()
        step = self.apply_ep_prefill if prefill else self.apply_ep_decode
        return step(layer, x, gate, topk_ids_hookfunc=topk_ids_hookfunc, shared_experts=shared_experts)


def _config_class(name, **attributes):
    def init(config, is_quantized):
        if name != "tensor_wise_fp8":
            config.is_checkpoint_bf16 = not is_quantized

    methods = {"name": lambda _: name, "get_quant_method": lambda config, layer: MoEMethodBase(config)}
    return type(name, (), {"__init__": init, **methods, **attributes})


class MixQuant:
    def __init__(self, inner):
        self.inner = inner

    def get_quant_method(self, layer):
        return self.inner.get_quant_method(layer)


CONFIGS = {
    "wint8": _config_class("wint8", algo="weight_only_int8"),
    "wint4": _config_class("wint4", algo="weight_only_int4"),
    "block_wise_fp8": _config_class("block_wise_fp8", weight_block_size=[128, 128], deepgemm_scale_ue8m0=False),
    **{name: _config_class(name) for name in ("wfp8afp8", "tensor_wise_fp8", "mxfp4", "w4afp8")},
    "mix_quant": MixQuant,
}


class Tables:
    """The redundancy tables. They start with every expert in its own slot, and the first ones again after them."""

    def __init__(self, redundant):
        self.place(Placement([*range(E), *range(redundant)], 1), load=1)

    def place(self, placement, load):
        tables = np.int32(list(placement)), *placement.replica_tables(), np.full(E, load, np.int32)
        self.tables = tuple(map(PADDLE.tensor, tables))

    def get_ep_rank_to_expert_id_list_by_layer(self, layer_id):
        return self.tables


class FusedMoE(paddle.nn.Layer):
    def __init__(self, fd_config, width, tp, ep, model_format, tables, **attributes):
        super().__init__()
        self.__dict__.update(attributes)
        self.fd_config, self.layer_idx, self.enable_routing_replay = fd_config, 0, False
        (self.tp_rank, self.tp_size), (self.ep_rank, self.ep_size) = tp, ep
        self.hidden_size, self.moe_intermediate_size, self.top_k = H, width // self.tp_size, K
        self.num_experts, self.num_local_experts = E, E // self.ep_size  # without the redundant ones
        self.expert_id_offset, self.weight_dtype = self.ep_rank * self.num_local_experts, "bfloat16"
        config = fd_config.quant_config
        if config and config.get_quant_method(self):
            self.quant_method = config.get_quant_method(self)
        else:
            self.quant_method = moe.get_moe_method(self)
        self.redundant_table_manger = tables
        if self.ep_size > 1:
            self.quant_method.init_ep(self)
        self.quant_method.create_weights(self, weight_loader=None, model_format=model_format, hidden_size=H)

    def extract_moe_ffn_weights(self, state_dict):
        slots = self.redundant_table_manger.tables[0]
        experts = slots[self.expert_id_offset : self.expert_id_offset + self.num_local_experts]
        keys = (self.weight_key_map[f"{name}_expert_weight_key"] for name in ("up_gate_proj", "down_proj"))
        return *([state_dict[key.format(int(expert))] for expert in experts] for key in keys), experts, slots

    def load_state_dict(self, state_dict, is_rearrange=False):
        if self.is_quantized:
            self.quant_method.process_prequanted_weights(self, state_dict, is_rearrange)
        else:
            self.quant_method.process_loaded_weights(self, state_dict)

    def forward(self, x, gate, forward_meta=None):
        hook = None
        if self.enable_routing_replay:
            buffer = forward_meta.device_routing_buffer
            hook = functools.partial(moe.save_routing_to_buffer_v2, device_routing_buffer=buffer, layer_idx=0)
        return self.quant_method.apply(self, x, gate, topk_ids_hookfunc=hook)


def start(patch):
    moe.__dict__.update(
        FusedMoE=FusedMoE,
        get_moe_method=lambda layer=None: MoEMethodBase(None),
        logger=SimpleNamespace(info=print, warning=print),
        save_routing_to_buffer_v2=None,
    )
    platform = SimpleNamespace(**{f"is_{name}": bool for name in ("cuda", "xpu", "intel_hpu", "iluvatar", "maca")})
    layers = "fastdeploy.model_executor.layers"
    modules = {
        "fastdeploy.platforms": SimpleNamespace(current_platform=platform),
        "fastdeploy.utils": SimpleNamespace(register_custom_python_op=paddle.static.register_op),
        f"{layers}.utils": SimpleNamespace(get_tensor=lambda tensor, model_path=None: tensor),
        f"{layers}.moe": SimpleNamespace(moe=moe),
        f"{layers}.moe.moe": moe,
        f"{layers}.moe.fused_moe_backend_base": SimpleNamespace(MoEMethodBase=MoEMethodBase),
        f"{layers}.quantization": SimpleNamespace(QUANTIZATION_METHODS=CONFIGS, get_quantization_config=CONFIGS.get),
    }
    for name, module in modules.items():
        patch.setitem(sys.modules, name, module)
    register()
    return moe


def _quant_config(checkpoint, quantization, is_quantized):
    config = checkpoint.quantization_config or quantization
    if not isinstance(config, dict):
        return config and CONFIGS[config](is_quantized)
    if "moe_quant_type" in config:
        return MixQuant(CONFIGS[config["moe_quant_type"]](is_quantized))
    return CONFIGS["block_wise_fp8" if config["quant_method"] == "fp8" else "mxfp4"](is_quantized)


def _load_weights(layer, checkpoint):
    """Calls each parameter's `weight_loader`. As in the engine, a tensor with no parameter of its name is dropped."""
    params, offered = dict(layer.named_parameters()), layer.fd_config.parallel_config
    for name, array in sorted(checkpoint.tensors.items()):
        expert = shard = None
        if found := re.search(r"experts\.(\d+)\.(\w+)_proj\.(?:quant_)?(\w+)$", name):
            expert, shard = int(found[1]), None if found[2] == "up_gate" else found[2]
            name = f"{'down' if shard == 'down' else 'up_gate'}_proj_{found[3]}"
            if checkpoint.family == "ernie":
                name += "_inv" if found[3] == "weight_scale" and checkpoint.weights.quantization == "fp8_block" else ""
                if not 0 <= expert - offered.num_experts_start_offset < offered.num_experts_per_rank:
                    continue
        elif found := re.search(r"experts\.(gate_up|down)_proj(\w*)$", name):
            suffix = {"_bias": "bias", "_scales": "scale"}.get(found[2], "weight")
            name = f"{'down' if found[1] == 'down' else 'up_gate'}_proj_{suffix}"
        if name in params:
            params[name].weight_loader(params[name], PADDLE.tensor(array), expert_id=expert, shard_id=shard)
            layer.quant_method.process_weights_after_loading(layer)


def load(checkpoint, quantization=None, tp=(0, 1), ep=(0, 1), redundant=None, rl=False, fill=True):
    family, stored = checkpoint.family, checkpoint.quantization_config is not None
    slots = (E + (redundant or 0)) // ep[1]
    fd_config = SimpleNamespace(
        quant_config=_quant_config(checkpoint, quantization, stored or rl),
        model_config=SimpleNamespace(model=None, moe_phase=SimpleNamespace(phase="prefill")),
        load_config=SimpleNamespace(load_choices="default_v1", dynamic_load_weight=rl, is_pre_sharded=False),
        eplb_config=SimpleNamespace(redundant_experts_num=redundant or 0),
        parallel_config=SimpleNamespace(
            ep_group=SimpleNamespace(rank=ep[0], world_size=ep[1]),
            num_experts_per_rank=slots,
            num_experts_start_offset=ep[0] * slots,
        ),
    )
    keys = {
        f"{name}_expert_{kind}_key": f"{BLOCK.replace('model', 'ernie')}.experts.{{}}.{name}.{suffix}"
        for name in ("up_gate_proj", "down_proj")
        for kind, suffix in (("weight", "quant_weight" if stored else "weight"), ("weight_scale", "weight_scale"))
    }
    grouped = {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5, "renormalize": True}
    with paddle.LazyGuard():
        layer = FusedMoE(
            fd_config,
            checkpoint.weights.intermediate_size,
            tp,
            ep,
            {"ernie": "paddle", "gpt_oss": ""}.get(family, "torch"),
            None if redundant is None else Tables(redundant),
            **({"topk_method": "noaux_tc", **grouped} if family == "glm" else {"topk_method": ""}),
            gate_correction_bias=PADDLE.tensor(BIAS[None]) if family in ("ernie", "glm") else None,
            activation="swigluoai" if family == "gpt_oss" else "swiglu",
            with_bias=family == "gpt_oss",
            is_quantized=stored,
            weight_key_map=keys,
        )
    if fill and not rl:
        _load_weights(layer, checkpoint)
    weight, bias = PADDLE.tensor(GATE.T.copy()), PADDLE.tensor(BIAS * (family == "gpt_oss"))
    return layer, lambda x: x.cast("float32") @ weight + bias


def place_experts(layer, placement):
    layer.redundant_table_manger.place(placement, load=0)


def without_graph_breaks(function):
    """Translates `function` once, for any number of tokens, and from then on runs that code with no guard."""
    from paddle.jit import sot

    def forward(self, x):
        return self(x).clone()  # a break in the last call would leave no trace

    translations = sot.opcode_translator.executor.executor_cache.OpcodeExecutorCache().cache

    def run(x):
        if forward.__code__ not in translations:
            paddle.jit.marker.dynamic_dims(x, 0)
            sot.symbolic_translate(forward, training=False)(function, x)
        ((translation, _),), _ = translations[forward.__code__]
        # Paddle calls whatever follows a break by a name that starts with $.
        if any(name.startswith("$") for name in translation.code.co_names):
            raise RuntimeError("Model has breakgraph")
        return types.FunctionType(translation.code, globals())(function, x)

    return run
