"""Checkpoints that other tools quantised load with exactly the values that they stand for.

write_quantized.py made them. MOE_HAL_QUANTIZED_CHECKPOINTS names a folder of more.
"""

import functools
import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from quantized_decoding import decode_module, decode_stacked, read_shard
from quantized_source import BLOCK, KEPT, source_tensor

import moe_hal as mh
from moe_hal.testing import assert_close, assert_same_bits

pytest.importorskip("safetensors")
pytestmark = pytest.mark.filterwarnings("error::UserWarning:moe_hal", "ignore:the checkpoint leaves the activations")

FOLDERS = sorted(Path(os.environ.get("MOE_HAL_QUANTIZED_CHECKPOINTS", KEPT)).iterdir())
# By the start of a folder's name, the longest first: its routed experts' format.
FORMATS = {
    "ct-fp8-block": "fp8_block",
    "ct-fp8": "fp8_channel",
    "ct-mxfp4": "mxfp4",
    "ct-nvfp4": "nvfp4",
    "ct-w4": "int4",
    "ct-w8": "int8",
    "awq": "int4",
    "gptq-int8-shared": "int4",
    "gptq-int8": "int8",
    "gptq": "int4",
    "modelopt-fp8-block": "fp8_block",
    "modelopt-fp8-channel": "fp8_channel",
    "modelopt-fp8": "fp8_tensor",
    "modelopt-mxfp4": "mxfp4",
    "modelopt-nvfp4": "nvfp4",
    "oss-modelopt-fp8": "fp8_tensor",
    "oss-modelopt-nvfp4": "nvfp4",
    "oss-mxfp4": "mxfp4",
}
# Rounding alone costs this much. A zero point that is off by one costs 0.3, and a wrong order about 1.4.
ROUNDING = {"int8": 0.012, "fp8": 0.032, "int4": 0.17, "mxfp4": 0.15, "nvfp4": 0.11}

each_checkpoint = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def format_of(folder):
    return next(format for start, format in FORMATS.items() if folder.name.startswith(start))


@functools.cache
def matrices_of(folder):
    """Each matrix by its name within the block: as decoded here, and as it was before the tool quantised it."""
    config, tensors = json.loads((folder / "config.json").read_text()), read_shard(folder / "model.safetensors")
    hidden, width, decoded, source = config["hidden_size"], config["intermediate_size"], {}, {}
    if config["model_type"] == "gpt_oss":
        total = config["num_local_experts"]
        for name, shape in (("gate_up_proj", (2 * width, hidden)), ("down_proj", (hidden, width))):
            stack = f"{BLOCK}experts.{name}"
            for expert, matrix in enumerate(source_tensor(stack, (total, *shape[::-1]))):
                decoded[f"experts.{expert}.{name}"] = decode_stacked(tensors, stack, expert, shape)
                source[f"experts.{expert}.{name}"] = matrix.T
        return decoded, source
    shapes = {"gate": (config["num_experts"], hidden), "shared_expert_gate": (1, hidden)}
    for mlp in (*(f"experts.{expert}" for expert in range(config["num_experts"])), "shared_expert"):
        shapes |= {f"{mlp}.{name}_proj": (width, hidden) for name in ("gate", "up")}
        shapes[f"{mlp}.down_proj"] = (hidden, width)
    for name, shape in shapes.items():
        decoded[name] = decode_module(tensors, BLOCK + name, shape, config["quantization_config"]["quant_method"])
        source[name] = source_tensor(f"{BLOCK}{name}.weight", shape)
    return decoded, source


def loaded_matrices(weights, mlps):
    """The values of `weights`, by the names that `matrices_of` gives, and with any padding."""
    plain = weights.dequantize()
    for mlp, gate_up, down in zip(mlps, plain.gate_up, plain.down, strict=True):
        gate_up, down = (gate_up, down) if plain.layout == "out_in" else (gate_up.T, down.T)
        firsts = {"gate_up": gate_up} if plain.interleaved else zip(("gate", "up"), np.split(gate_up, 2), strict=True)
        yield from ((f"{mlp}.{name}_proj", matrix) for name, matrix in (*dict(firsts).items(), ("down", down)))


def assert_holds(matrices, decoded):
    for name, matrix in matrices:
        padded = np.zeros(matrix.shape)
        padded[tuple(map(slice, decoded[name].shape))] = decoded[name]
        # Decoding to fp32 rounds each product once, and the reciprocal of an NVFP4 divisor is rounded too.
        np.testing.assert_allclose(matrix, padded, rtol=2e-7, atol=0, err_msg=name)


def expected_output(folder, x):
    """In float64, with no quantisation of activations."""
    w, x = matrices_of(folder)[0], x.astype(np.float64)
    plain = {name.removeprefix(BLOCK): t for name, t in read_shard(folder / "model.safetensors").items()}

    def sigmoid(values):
        return 1 / (1 + np.exp(-values))

    def qwen(mlp):
        gate = x @ w[f"{mlp}.gate_proj"].T
        return (gate * sigmoid(gate) * (x @ w[f"{mlp}.up_proj"].T)) @ w[f"{mlp}.down_proj"].T

    def gpt_oss(expert):
        both = x @ w[f"experts.{expert}.gate_up_proj"].T + plain["experts.gate_up_proj_bias"][expert].astype(float)
        gate, up = np.minimum(both[:, 0::2], 7), np.clip(both[:, 1::2], -7, 7)
        down = (gate * sigmoid(1.702 * gate) * (up + 1)) @ w[f"experts.{expert}.down_proj"].T
        return down + plain["experts.down_proj_bias"][expert].astype(float)

    is_qwen = "gate" in w
    logits = x @ w["gate"].T if is_qwen else x @ plain["router.weight"].astype(float).T + plain["router.bias"]
    scores = np.exp(logits)
    chosen = scores * (scores >= np.sort(scores)[:, -2:-1])
    chosen /= (scores if is_qwen else chosen).sum(axis=1, keepdims=True)
    y = sum(chosen[:, [e]] * (qwen(f"experts.{e}") if is_qwen else gpt_oss(e)) for e in range(scores.shape[1]))
    return y + sigmoid(x @ w["shared_expert_gate"].T) * qwen("shared_expert") if is_qwen else y


def hidden_states(layer):
    return np.random.default_rng(0).standard_normal((9, layer.router_weight.shape[1])).astype("bfloat16")


@each_checkpoint
def test_the_decoded_values_are_the_source_weights_rounded(folder):
    decoded, source = matrices_of(folder)
    for name, matrix in decoded.items():
        error = np.linalg.norm(matrix - source[name].astype(float)) / np.linalg.norm(matrix)
        assert error < ROUNDING[format_of(folder).split("_")[0]], name
        assert error > 0.002 or not name.startswith("experts."), f"{name} was not quantised"


@each_checkpoint
def test_every_value_loads_exactly(folder):
    layer, decoded = mh.MoELayer.from_pretrained(folder, 0), matrices_of(folder)[0]
    assert layer.weights.quantization == format_of(folder)
    loaded = dict(loaded_matrices(layer.weights, [f"experts.{e}" for e in range(layer.weights.num_experts)]))
    if layer.shared is not None:
        loaded |= loaded_matrices(layer.shared, ["shared_expert"])
        loaded |= {"gate": layer.router_weight.astype(float), "shared_expert_gate": layer.shared_gate.astype(float)}
    assert loaded.keys() == decoded.keys()
    assert_holds(loaded.items(), decoded)


@each_checkpoint
def test_the_layer_computes_with_them(target, folder):
    fp8 = "fp8" in folder.name
    if fp8 and not target.fw.has_dtype("float8_e4m3fn"):
        pytest.skip(f"{target.framework} {target.fw.version} has no FP8 tensors")
    layer = mh.MoELayer.from_pretrained(folder, 0, target.framework, str(target.device))
    x = hidden_states(layer)
    # Rounding to e4m3 costs 2.7% in each of the gate, the up projection and the activation.
    assert_close(layer(target.tensor(x)), expected_output(folder, x), 0.06 if fp8 else 0.01)


@each_checkpoint
def test_expert_parallel_ranks_read_their_own_experts_in_one_form(folder):
    total, forms = len(mh.MoELayer.from_pretrained(folder, 0).router_weight), []
    for local in ((total - 1,), (1, 0, 1)):
        rank = SimpleNamespace(num_experts=total, local_experts=local, experts=None, shard=None)
        weights = mh.MoELayer.from_pretrained(folder, 0, parallel=rank).weights
        assert_holds(loaded_matrices(weights, [f"experts.{expert}" for expert in local]), matrices_of(folder)[0])
        forms.append({name: (tensor.shape[1:], tensor.dtype) for name, tensor in weights.tensors().items()})
    assert forms[0] == forms[1]


@each_checkpoint
def test_tensor_parallel_ranks_sum_to_the_layer(folder):
    whole = mh.MoELayer.from_pretrained(folder, 0)
    x = hidden_states(whole).astype("float32")
    routing, parts = whole.route(x), []
    for rank in range(3):
        shard = functools.partial(mh.parallel.shard_intermediate, rank=rank, num_ranks=3)
        layer = mh.MoELayer.from_pretrained(folder, 0, parallel=SimpleNamespace(experts=None, shard=shard))
        assert layer.weights.quantization == whole.weights.quantization
        parts.append(mh.experts(x, routing, layer.weights.dequantize()))
    assert_close(sum(parts), mh.experts(x, routing, whole.weights.dequantize()))


@pytest.mark.parametrize(
    ("name", "shared", "router"),
    [
        ("ct-w4a16-plain-shared", None, "bfloat16"),
        ("ct-w4a16-asym-router", "int4", "float32"),
        ("ct-nvfp4-fp8-shared", "fp8_block", "bfloat16"),
    ],
)
def test_each_part_of_a_layer_has_its_own_format(name, shared, router):
    layer = mh.MoELayer.from_pretrained(KEPT / name, 0)
    assert (layer.shared.quantization, layer.router_weight.dtype.name) == (shared, router)


def test_dtype_leaves_quantised_values_and_their_scales_alone():
    stored, halved = (mh.MoELayer.from_pretrained(KEPT / "oss-mxfp4", 0, dtype=dtype) for dtype in (None, "float16"))
    assert halved.weights.down_bias.dtype == halved.router_weight.dtype == np.float16
    assert_same_bits(halved.weights.down_scale, stored.weights.down_scale)
    stored, halved = (mh.MoELayer.from_pretrained(KEPT / "awq", 0, dtype=dtype) for dtype in (None, "bfloat16"))
    assert_same_bits(halved.weights.down_scale, stored.weights.down_scale)
