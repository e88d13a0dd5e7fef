"""A backend for NumPy, written against the release, 314f0b9. It stands for others' code, so never edit it.

It implements all that the release had, and so objects to almost nothing. It tells a format by the weights' dtype and
takes the last activation for granted, so it would misread anything newer. Being trusted, it gets no first-use check.
"""

import math

import numpy as np

import moe_hal as mh
from moe_hal.plugin import Backend, Kernel, scores_and_choice

BLOCK = 128


def as_fp8(rows, power_of_two_scales):
    blocks = []
    for block in np.split(rows.astype(np.float32), range(BLOCK, rows.shape[1], BLOCK), axis=1):
        scale = np.maximum(np.abs(block).max(1, keepdims=True), 1e-30) / np.float32(448)
        scale = np.exp2(np.ceil(np.log2(scale))) if power_of_two_scales else scale
        blocks.append((block / scale).clip(-448, 448).astype("float8_e4m3fn").astype(np.float64) * scale)
    return np.hstack(blocks)


def project(rows, expert, stack, scale, bias, layout, power_of_two_scales):
    matrix = stack[expert].astype(np.float64)
    if stack.dtype.name == "float8_e4m3fn":
        matrix *= scale[expert].repeat(BLOCK, 0).repeat(BLOCK, 1)[: len(matrix), : matrix.shape[1]]
        rows = as_fp8(rows, power_of_two_scales)
    y = rows.astype(np.float64) @ (matrix.T if layout == "out_in" else matrix)
    y = y * scale[expert] if stack.dtype.name == "int8" else y
    return y if bias is None else y + bias[expert].astype(np.float64)


def activate(x, activation, interleaved):
    gate, up = (x[:, ::2], x[:, 1::2]) if interleaved else np.split(x, 2, axis=1)
    if activation.kind == "clamped_silu":
        gate, up = np.minimum(gate, activation.limit), up.clip(-activation.limit, activation.limit)
        return gate / (1 + np.exp(-activation.alpha * gate)) * (up + 1)
    if activation.kind == "gelu":
        return gate / 2 * (1 + np.vectorize(math.erf)(gate / math.sqrt(2))) * up
    if activation.kind == "gelu_tanh":
        return gate / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) * up
    return gate / (1 + np.exp(-gate)) * up


def experts(call):
    w, y = call.weights, np.zeros(call.x.shape)
    options = w.layout, w.power_of_two_scales
    for expert in np.intersect1d(call.ids, np.arange(w.num_experts)):
        tokens, slots = np.nonzero(call.ids == expert)
        at = {"input": 1, "activation": 1, "output": 1}
        at[call.weight_at] = call.routing_weights[tokens, slots, None].astype(np.float64)
        rows = call.x[tokens].astype(np.float64) * at["input"]
        rows = project(rows, expert, w.gate_up, w.gate_up_scale, w.gate_up_bias, *options)
        rows = activate(rows, call.activation, w.interleaved) * at["activation"]
        np.add.at(y, tokens, project(rows, expert, w.down, w.down_scale, w.down_bias, *options) * at["output"])
    return y.astype(call.x.dtype)


def grouped_gemm(call):
    bounds = np.maximum.accumulate(call.offsets.clip(0, len(call.rows)))
    y = np.zeros((len(call.rows), call.weights.shape[1 if call.layout == "out_in" else 2]))
    for expert in np.flatnonzero(np.diff(bounds)):
        own = slice(*bounds[expert : expert + 2])
        y[own] = project(
            call.rows[own], expert, call.weights, call.scale, call.bias, call.layout, call.power_of_two_scales
        )
    return y.astype(call.rows.dtype)


def swiglu(call):
    y = activate(call.x.astype(np.float64), call.activation, call.interleaved)
    return (y if call.row_scale is None else y * call.row_scale.astype(np.float64).reshape(-1, 1)).astype(call.x.dtype)


def route(call):
    scores, choice = scores_and_choice(call)
    ids = np.argsort(-choice, axis=1, kind="stable")[:, : call.config.top_k]
    return mh.Routing(np.take_along_axis(scores, ids, 1) * np.float32(call.config.scale), ids.astype(np.int32))


def route_objection(call):
    plain = call.config.n_group == 1 and not call.config.renormalize and call.replay_ids is None
    return None if plain else "it only takes the best experts"


def experts_objection(call):
    return "NumPy's matmul depends on the batch" if call.batch_invariant else None


def kernels():
    return [
        Kernel("experts", "loop", experts, experts_objection, None, ("numpy",)),
        Kernel("grouped_gemm", "loop", grouped_gemm, frameworks=("numpy",)),
        Kernel("swiglu", "plain", prepare=lambda call: swiglu, frameworks=("numpy",)),
        Kernel("route", "argsort", route, route_objection, frameworks=("numpy",)),
    ]


BACKEND = Backend("trusting", kernels, lambda fw, device: fw.name == "numpy", 10, True)
