"""One-layer checkpoints as FastDeploy reads them, and their MoE blocks in float64."""

import dataclasses
import functools

import numpy as np

import moe_hal as mh
from moe_hal.testing import random_weights, reference

E, H, K = 8, 256, 2
BLOCK = "model.layers.0.mlp"
X = np.random.default_rng(0).standard_normal((48, H)).astype("bfloat16")
GATE = (np.random.default_rng(1).standard_normal((E, H)) / 16).astype("bfloat16").astype(np.float32)
BIAS = np.random.default_rng(2).uniform(-0.1, 0.1, E).astype(np.float32)

SOFTMAX = mh.RouterConfig(K, renormalize=True)
ROUTERS = {"glm": mh.RouterConfig(K, "sigmoid", 2, 1, renormalize=True, scale=2.5)}


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """`weights` are the experts that `tensors` hold. "ernie" is in Paddle's format, and the others in PyTorch's."""

    family: str
    weights: mh.ExpertWeights
    tensors: dict
    quantization_config: dict | None = None

    @property
    def routing(self):
        logits = X.astype(np.float64) @ GATE.T + (BIAS if self.family == "gpt_oss" else 0)
        bias = BIAS if self.family in ("ernie", "glm") else None
        return reference.route(logits, ROUTERS.get(self.family, SOFTMAX), bias=bias)

    def expected(self, weights=None):
        return reference.experts(X, self.routing, weights or self.weights)


def _paddle_tensors(w, scale_name="weight_scale"):
    tensors = {"gate.weight": GATE.T, "moe_statics.e_score_correction_bias": BIAS[None]}
    for name, linear in zip(("up_gate_proj", "down_proj"), w.linears, strict=True):
        for expert in range(E):
            prefix = f"experts.{expert}.{name}"
            if linear.scale is None:
                tensors[f"{prefix}.weight"] = linear.data[expert].T
            else:
                tensors[f"{prefix}.quant_weight"] = linear.data[expert].T.view(np.int8)
                tensors[f"{prefix}.{scale_name}"] = np.atleast_1d(linear.scale[expert]).T
    return tensors


def _torch_tensors(w):
    tensors = {"gate.weight": GATE, "gate.e_score_correction_bias": BIAS}
    for suffix, gate_up, down in ("weight", w.gate_up, w.down), ("weight_scale_inv", w.gate_up_scale, w.down_scale):
        for expert in range(0 if down is None else E):
            matrices = *np.split(gate_up[expert], 2), down[expert]
            for name, matrix in zip(("gate_proj", "up_proj", "down_proj"), matrices, strict=True):
                tensors[f"experts.{expert}.{name}.{suffix}"] = matrix
    return tensors


def _gpt_oss_tensors(w):
    tensors = {"router.weight": GATE, "router.bias": BIAS}
    for name, linear in zip(("experts.gate_up_proj", "experts.down_proj"), w.linears, strict=True):
        tensors[f"{name}_bias"] = linear.bias
        if linear.scale is None:
            tensors[name] = linear.data.transpose(0, 2, 1)
        else:
            tensors[f"{name}_blocks"] = linear.data.reshape(*linear.scale.shape, 16)
            tensors[f"{name}_scales"] = linear.scale
    return tensors


@functools.cache
def checkpoint(family, format=None, width=256, seed=0):
    """At the usual width `down` is square, and at half of it `gate_up` is, so that no shape shows a transposition."""
    options = {"biases": True, "interleaved": True, "activation": "clamped_silu"} if family == "gpt_oss" else {}
    weights = random_weights(E, H, width, "bfloat16", seed=seed, **options)
    weights = weights.quantize(format) if format else weights
    tensors = {"ernie": _paddle_tensors, "gpt_oss": _gpt_oss_tensors}.get(family, _torch_tensors)(weights)
    config = None
    if format and family == "ernie":
        name = {"fp8_block": "block_wise_fp8", "fp8_tensor": "tensor_wise_fp8", "int8": "wint8"}[format]
        config = {"quantization": "mix_quant", "moe_quant_type": name, "is_quantized": True}
    elif format:
        config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        config = {"quant_method": "mxfp4"} if format == "mxfp4" else config
    return Checkpoint(family, weights, {f"{BLOCK}.{k}": np.ascontiguousarray(v) for k, v in tensors.items()}, config)
