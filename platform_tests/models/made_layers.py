"""A layer with every optional part, and its float64 result."""

import numpy as np

import moe_hal as mh
from moe_hal.testing import random_weights, reference, to_numpy

EXPERTS, HIDDEN, WIDTH = 8, 128, 128
ROUTER = mh.RouterConfig(2, "sigmoid", n_group=4, topk_group=2, renormalize=True, scale=2.5)


def make_layer(target, dtype="bfloat16", seed=0, quantization=None, **options):
    rng = np.random.default_rng(seed)
    parts = {
        "router_weight": target.tensor(rng.normal(0, 0.1, (EXPERTS, HIDDEN)), dtype),
        "config": ROUTER,
        "weights": target.weights(random_weights(EXPERTS, HIDDEN, WIDTH, dtype, seed=seed, quantization=quantization)),
        "selection_bias": target.tensor(rng.normal(7, 0.01, EXPERTS), "float32"),
        "logit_bias": target.tensor(rng.normal(0, 0.5, EXPERTS), dtype),
        "shared": target.weights(random_weights(1, HIDDEN, WIDTH, dtype, seed=seed + 100)),
        "shared_gate": target.tensor(rng.normal(0, 0.1, (1, HIDDEN)), dtype),
    }
    return mh.MoELayer(**parts | options)


def tokens(target, *shape, dtype="bfloat16", seed=1):
    return target.tensor(np.random.default_rng(seed).standard_normal((*shape, HIDDEN)), dtype)


def in_float64(layer, x, replay_ids=None):
    def wide(tensor):
        return to_numpy(tensor).astype(np.float64)

    rows = wide(x).reshape(-1, HIDDEN)
    logits = rows @ wide(layer.router_weight).T + wide(layer.logit_bias)
    routing = reference.route(logits, layer.config, bias=layer.selection_bias, replay_ids=replay_ids)
    shared = reference.experts(rows, (np.ones((len(rows), 1)), np.zeros((len(rows), 1), np.int32)), layer.shared)
    gate = 1 / (1 + np.exp(-rows @ wide(layer.shared_gate).T))
    return (reference.experts(rows, routing, layer.weights) + gate * shared).reshape(x.shape)
