"""One-layer checkpoints whose experts are random in each stored form, with what transformers makes of their values."""

import json
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch
import transformers
from cpu_engine import VOCABULARY
from quantized_decoding import decode, fp4
from safetensors.torch import load_file, save_file

HIDDEN, WIDTH, EXPERTS, STD = 256, 256, 8, 0.06
FP8 = ml_dtypes.float8_e4m3fn
_COMMON = dict(hidden_size=HIDDEN, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2, head_dim=64)
_COMMON |= dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=2, tie_word_embeddings=False)
_GROUPED = dict(n_routed_experts=EXPERTS, n_group=4, topk_group=2, routed_scaling_factor=2.5, n_shared_experts=1)
_FAMILIES = {
    "qwen3_moe": lambda width: dict(num_experts=EXPERTS, moe_intermediate_size=width, norm_topk_prob=True),
    "glm4_moe": lambda width: dict(moe_intermediate_size=width, first_k_dense_replace=0, **_GROUPED),
    "gpt_oss": lambda width: dict(num_local_experts=EXPERTS, intermediate_size=width),
}
# By the narrowest type that the activations pass through.
_TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2, "fp8": 1e-1}
_RNG = np.random.default_rng()  # each checkpoint seeds it


def _scales(typical, *shape, dtype=np.float32):
    """Far enough apart that a scale in the wrong place shows."""
    return np.asarray(typical * _RNG.uniform(0.4, 1.6, shape)).astype(dtype)


def _bytes(*shape):
    return _RNG.integers(0, 256, shape, np.uint8)


def _words(rows, columns):
    return _bytes(rows, 4 * columns).view(np.int32)


def _exponents(*shape):
    return _RNG.integers(120, 123, shape, np.uint8)


def _fp8(scale_shape, static=False):
    def store(n, k):
        parts = {
            "weight": _RNG.normal(0, 50, (n, k)).astype(FP8),
            "weight_scale": _scales(STD / 50, *scale_shape(n, k)),
        }
        return parts | ({"input_scale": np.array(0.01, np.float32)} if static else {})

    return store


def _gptq(bits, group):
    def store(n, k):
        size = k if group == -1 else group
        zeros = np.full((k // size, n * bits // 8), 0x77 if bits == 4 else 0x7F, np.uint8)
        scales = _scales(STD * 3 / 2**bits, k // size, n, dtype=np.float16)
        order = np.arange(k, dtype=np.int32) // size
        return {"qweight": _words(k * bits // 32, n), "qzeros": zeros.view(np.int32), "scales": scales, "g_idx": order}

    return store, dict(quant_method="gptq", bits=bits, group_size=group, sym=True, desc_act=False)


def _awq(n, k):
    scales = _scales(STD / 6, k // 64, n, dtype=np.float16)
    return {"qweight": _words(k, n // 8), "qzeros": _words(k // 64, n // 8), "scales": scales}


def _compressed(store, format, weights, activations=None):
    group = dict(targets=["Linear"], weights=weights, input_activations=activations)
    config = dict(quant_method="compressed-tensors", format=format, config_groups={"group_0": group})
    return store, config | dict(ignore=["re:.*self_attn.*", "re:.*mlp.gate$", "lm_head"])


def _compressed_integers(bits, group, symmetric=True):
    def store(n, k):
        scales = _scales(STD * 3 / 2**bits, n, k // group, dtype=ml_dtypes.bfloat16)
        parts = {"weight_packed": _words(n, k * bits // 32), "weight_scale": scales, "weight_shape": np.array([n, k])}
        return parts if symmetric else parts | {"weight_zero_point": _words(n // 8, k // group)}

    weights = dict(num_bits=bits, type="int", strategy="group", group_size=group, symmetric=symmetric)
    return _compressed(store, "pack-quantized", weights)


def _compressed_fp8(store, weights, activations):
    floats = dict(num_bits=8, type="float")
    return _compressed(store, "float-quantized", floats | weights, floats | {"dynamic": True} | activations)


def _mxfp4(n, k):
    return {"weight_packed": _bytes(n, k // 2), "weight_scale": _exponents(n, k // 32)}


def _nvfp4(n, k):
    scales = {"weight_scale": _scales(64, n, k // 16, dtype=FP8), "weight_global_scale": _scales(64 * 3 / STD, 1)}
    return {"weight_packed": _bytes(n, k // 2), **scales}


_PLAIN = [f"model.layers.0.self_attn.{name}_proj" for name in "qkvo"] + ["model.layers.0.mlp.gate", "lm_head"]
_FP8 = dict(quant_method="fp8", activation_scheme="dynamic", ignored_layers=_PLAIN)
_FP4 = dict(num_bits=4, type="float", symmetric=True)
_BLOCKS = _fp8(lambda n, k: (n // 128, k // 128))
# What makes one [n, k] matrix's tensors, and the checkpoint's quantization_config.
SPELLINGS = {
    "fp8-block": (_BLOCKS, _FP8 | dict(weight_block_size=[128, 128])),
    "fp8-tensor": (_fp8(lambda n, k: ()), _FP8),
    "fp8-static": (_fp8(lambda n, k: (), static=True), _FP8 | dict(activation_scheme="static")),
    "awq": (_awq, dict(quant_method="awq", bits=4, group_size=64, zero_point=True, version="gemm")),
    "gptq-4": _gptq(4, 128),
    "gptq-4-channel": _gptq(4, -1),
    "gptq-8": _gptq(8, 64),
    "gptq-8-channel": _gptq(8, -1),
    "ct-int4": _compressed_integers(4, 32),
    "ct-int4-asymmetric": _compressed_integers(4, 128, symmetric=False),
    "ct-int8": _compressed_integers(8, 64),
    "ct-fp8-channel": _compressed_fp8(_fp8(lambda n, k: (n, 1)), dict(strategy="channel"), dict(strategy="token")),
    "ct-fp8-block": _compressed_fp8(
        _BLOCKS, dict(strategy="block", block_structure=[128, 128]), dict(strategy="group", group_size=128)
    ),
    "ct-mxfp4": _compressed(
        _mxfp4, "mxfp4-pack-quantized", _FP4 | dict(strategy="group", group_size=32, scale_dtype="torch.uint8")
    ),
    "ct-nvfp4": _compressed(_nvfp4, "nvfp4-pack-quantized", _FP4 | dict(strategy="tensor_group", group_size=16)),
    "fp8-with-mxfp4-experts": (
        lambda n, k: {"weight": _bytes(n, k // 2), "weight_scale": _exponents(n, k // 32)},
        _FP8 | dict(store_dtype="mxfp4"),
    ),
}


def _tensor(array):
    values = torch.from_numpy(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return values.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def _store_matrices(tensors, experts, spelling):
    """Replace the experts in `tensors`, and give the module `experts` the values that they stand for."""
    store, config = SPELLINGS[spelling]
    for index in range(EXPERTS):
        gate, up = experts.gate_up_proj[index].chunk(2)
        for name, values in (("gate", gate), ("up", up), ("down", experts.down_proj[index])):
            parts, module = store(*values.shape), f"model.layers.0.mlp.experts.{index}.{name}_proj"
            values.copy_(torch.from_numpy(decode(parts, values.shape, config["quant_method"])))
            if "weight_block_size" in config:
                parts["weight_scale_inv"] = parts.pop("weight_scale")
            del tensors[f"{module}.weight"]
            tensors |= {f"{module}.{part}": _tensor(array) for part, array in parts.items()}
    return config


def _store_gpt_oss(tensors, experts):
    for name in ("gate_up_proj", "down_proj"):
        values, stack = getattr(experts, name).mT, f"model.layers.0.mlp.experts.{name}"
        _, n, k = values.shape
        data, scales = _bytes(EXPERTS, n, k // 2), _exponents(EXPERTS, n, k // 32)
        values.copy_(torch.from_numpy(np.stack(list(map(fp4, data, scales)))))
        del tensors[stack]
        tensors |= {f"{stack}_blocks": _tensor(data.reshape(EXPERTS, n, -1, 16)), f"{stack}_scales": _tensor(scales)}
    return dict(quant_method="mxfp4")


class Checkpoint(NamedTuple):
    folder: Path
    model: torch.nn.Module  # in fp32
    tolerance: float  # of `error_of`

    @torch.no_grad()
    def error_of(self, results):
        """How far the log-probabilities are from transformers', as a share of what the routed experts add to them.

        It is that of the token at the 90th percentile, because rounding sends a few to another expert.
        """

        def expected():
            return torch.cat(
                [self.model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1) for tokens, _ in results]
            )

        right = expected()
        with self.model.model.layers[0].mlp.experts.register_forward_hook(lambda module, inputs, y: 0 * y):
            effect = (expected() - right).norm(dim=-1)
        found = torch.tensor([row for _, table in results for row in table])
        return ((found - right).norm(dim=-1) / effect).quantile(0.9).item()


@torch.no_grad()
def write_checkpoint(folder, family="qwen3_moe", spelling=None, dtype="bfloat16", width=WIDTH, seed=0):
    torch.manual_seed(seed)
    _RNG.bit_generator.state = np.random.PCG64(seed).state
    config = transformers.AutoConfig.for_model(family, num_experts_per_tok=3, **_COMMON, **_FAMILIES[family](width))
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for name, tensor in model.state_dict().items():
        if "norm" not in name:
            spread = 1 if "embed" in name else 0.3 if "proj_bias" in name else 0.03 if "attn" in name else STD
            tensor.copy_(torch.randn_like(tensor).mul(spread).to(getattr(torch, dtype)))
    model.save_pretrained(folder)
    tensors = {name: t.to(getattr(torch, dtype)) for name, t in load_file(folder / "model.safetensors").items()}
    written = json.loads((folder / "config.json").read_text()) | {"dtype": dtype}
    if spelling:
        experts = model.model.layers[0].mlp.experts
        stored = (
            _store_gpt_oss(tensors, experts) if family == "gpt_oss" else _store_matrices(tensors, experts, spelling)
        )
        written["quantization_config"] = stored
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(written))
    rounds_to_fp8 = any(t.dtype == torch.float8_e4m3fn for name, t in tensors.items() if name.endswith(".weight"))
    return Checkpoint(folder, model, _TOLERANCES["fp8" if rounds_to_fp8 else dtype])
