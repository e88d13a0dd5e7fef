"""Checkpoints in DeepSeek-V3's published format, written with NumPy alone, and what they should compute."""

import json

import numpy as np

import moe_hal as mh
from moe_hal.testing import reference

EXPERTS, HIDDEN = 8, 128
BLOCK = "model.layers.1.mlp."
ROUTER = mh.RouterConfig(2, "sigmoid", n_group=4, topk_group=2, renormalize=True, scale=2.5)
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MLPS = [*(f"experts.{expert}" for expert in range(EXPERTS)), "shared_experts"]
DTYPE_CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}
DTYPE_CODES |= {"float8_e8m0fnu": "F8_E8M0", "uint8": "U8"}
DTYPE_CODES |= {"int8": "I8", "uint16": "U16", "int32": "I32", "int64": "I64"}


def make_config(width=128, **changes):
    return {
        "model_type": "deepseek_v3",
        "hidden_act": "silu",
        "hidden_size": HIDDEN,
        "moe_intermediate_size": width,
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "n_group": 4,
        "topk_group": 2,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    } | changes


def make_tensors(width=128, dtype="bfloat16"):
    """Layer 1's, by name within the block. With FP8, every block of every matrix has a scale of its own."""
    rng = np.random.default_rng(0)
    tensors = {
        "gate.weight": rng.normal(0, 0.1, (EXPERTS, HIDDEN)).astype("bfloat16"),
        "gate.e_score_correction_bias": rng.normal(7, 0.01, EXPERTS).astype("float32"),
    }
    for mlp in MLPS:
        for name, shape in (("gate", (width, HIDDEN)), ("up", (width, HIDDEN)), ("down", (HIDDEN, width))):
            key = f"{mlp}.{name}_proj.weight"
            tensors[key] = rng.normal(0, 50 if dtype == "float8_e4m3fn" else 0.1, shape).astype(dtype)
            if dtype == "float8_e4m3fn":
                tensors[f"{key}_scale_inv"] = rng.uniform(1e-3, 4e-3, [-(-n // 128) for n in shape]).astype("float32")
    return tensors


def write_shard(path, tensors, metadata=None):
    """safetensors' NumPy writer has no FP8 in some releases."""
    header, offset = {"__metadata__": metadata} if metadata else {}, 0
    for name, array in tensors.items():
        span = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": DTYPE_CODES[array.dtype.name], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(array.tobytes() for array in tensors.values()))


def write_checkpoint(folder, config=None, tensors=None, sharded=False):
    """When sharded, each expert has its own file, and layer 2's file is listed but absent."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config or make_config(), indent=2))
    tensors = {BLOCK + name: array for name, array in (tensors or make_tensors()).items()}
    if not sharded:
        write_shard(folder / "model.safetensors", tensors)
        return folder
    shard_of = {name: f"{name.split('.')[5] if '.experts.' in name else 'rest'}.safetensors" for name in tensors}
    for shard in set(shard_of.values()):
        write_shard(folder / shard, {name: array for name, array in tensors.items() if shard_of[name] == shard})
    shard_of["model.layers.2.mlp.gate.weight"] = "layer2.safetensors"
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return folder


def decoded(tensors, key):
    matrix = tensors[key].astype(np.float64)
    if f"{key}_scale_inv" not in tensors:
        return matrix
    scales = np.kron(tensors[f"{key}_scale_inv"].astype(np.float64), np.ones((128, 128)))
    return matrix * scales[: matrix.shape[0], : matrix.shape[1]]


def expected_output(tensors, x):
    """In float64, straight from the checkpoint's matrices, and with no quantisation of activations."""
    x = x.astype(np.float64)
    outputs = []
    for mlp in MLPS:
        gate, up, down = (decoded(tensors, f"{mlp}.{name}_proj.weight") for name in ("gate", "up", "down"))
        outputs.append(((x @ gate.T) / (1 + np.exp(-x @ gate.T)) * (x @ up.T)) @ down.T)
    logits = x @ decoded(tensors, "gate.weight").T
    weights, ids = reference.route(logits, ROUTER, bias=tensors["gate.e_score_correction_bias"])
    chosen = np.stack(outputs, axis=1)[np.arange(len(x))[:, None], ids]
    return (weights[..., None] * chosen).sum(axis=1) + outputs[-1]


def hidden_states(tokens=40, dtype="bfloat16", seed=1):
    return np.random.default_rng(seed).standard_normal((tokens, HIDDEN)).astype(dtype)
