"""Writes the files that test_released_artifacts.py opens. They must come from the release, and so are never remade.

    git worktree add ../release 314f0b9
    PYTHONPATH=../release python platform_tests/release/make_artifacts.py

It needs PyTorch and Paddle 3.
"""

import dataclasses
import io
import zipfile
from pathlib import Path

import numpy as np

import moe_hal as mh
from moe_hal.testing import Target, random_weights, to_numpy

FOLDER = Path(__file__).parent / "artifacts"
EXPERTS, HIDDEN, INTERMEDIATE, TOKENS = 4, 16, 8, 5
# By the weights' format, the activations' dtype.
LAYERS = {None: "bfloat16", "int8": "float32", "fp8_block": "float32"}


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def module(target, quantization, seed):
    """A layer with every tensor that a state dict can hold."""
    dtype = LAYERS[quantization]

    def weights(experts, seed):
        options = {"quantization": quantization, "biases": True, "seed": seed}
        return target.weights(random_weights(experts, HIDDEN, INTERMEDIATE, dtype, **options))

    return mh.MoELayer(
        target.tensor(normal(seed, EXPERTS, HIDDEN) / 4, dtype),
        mh.RouterConfig(2, "sigmoid", renormalize=True),
        weights(EXPERTS, seed),
        selection_bias=target.tensor(normal(seed + 1, EXPERTS) / 4),
        logit_bias=target.tensor(normal(seed + 2, EXPERTS), dtype),
        shared=weights(1, seed + 3),
        shared_gate=target.tensor(normal(seed + 4, 1, HIDDEN) / 4, dtype),
    ).as_module()


def write_state_dicts():
    import paddle
    import torch

    results = {}
    for framework, save, suffix in (("torch", torch.save, "pt"), ("paddle", paddle.save, "pdparams")):
        target = Target(framework)
        for quantization, dtype in LAYERS.items():
            layer, name = module(target, quantization, seed=0), f"{quantization or 'dense'}.{suffix}"
            save(layer.state_dict(), str(FOLDER / name))
            results[name] = to_numpy(layer(target.tensor(normal(9, TOKENS, HIDDEN), dtype))).astype(np.float32)
    return results


def every_op():
    """A module that calls each op. Few options have their defaults, so that one read from the wrong place shows."""
    import torch

    target, clamped = Target("torch"), mh.Activation("clamped_silu", alpha=1.3, limit=0.9)
    options = {"biases": True, "layout": "in_out", "interleaved": True, "activation": clamped}
    int8 = target.weights(random_weights(EXPERTS, HIDDEN, INTERMEDIATE, quantization="int8", **options))
    fp8 = target.weights(random_weights(EXPERTS, HIDDEN, INTERMEDIATE)).quantize("fp8_block", power_of_two_scales=True)
    grouped = mh.RouterConfig(2, "sigmoid", 2, 1, group_score="max", renormalize=True, eps=0.5, scale=2.5)

    class EveryOp(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = module(target, "int8", seed=0)
            for prefix, weights in (("int8", int8), ("fp8", fp8)):
                for name, tensor in weights.tensors().items():
                    self.register_buffer(f"{prefix}_{name}", tensor)

        def held(self, prefix, weights):
            return dataclasses.replace(
                weights, **{name: getattr(self, f"{prefix}_{name}") for name in weights.tensors()}
            )

        def forward(self, x):
            w = self.held("int8", int8)
            routing = mh.route(x[:, :EXPERTS], grouped, bias=x[0, -EXPERTS:] / 4)
            replayed = mh.route(x[:, -EXPERTS:], mh.RouterConfig(2), replay_ids=routing.ids)
            rows, offsets, row_of = mh.permute(x, routing.ids, EXPERTS, alignment=2)
            wide = mh.grouped_gemm(
                rows, w.gate_up, offsets, layout="in_out", bias=w.gate_up_bias, scale=w.gate_up_scale
            )
            narrow = mh.swiglu(wide, rows[:, 0], activation=clamped, interleaved=True)
            return (
                self.layer(x),
                mh.unpermute(narrow, row_of, routing.weights),
                mh.experts(x, replayed, w, weight_at="input", batch_invariant=True),
                mh.experts(x, routing, self.held("fp8", fp8), backend="composite"),
            )

    return EveryOp()


def write_archive(name, save, graph):
    """Compressed, and without TorchScript's debugging records, which name the files of the machine that wrote them."""
    buffer = io.BytesIO()
    save(graph, buffer)
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(FOLDER / name, "w", zipfile.ZIP_DEFLATED) as archive:
        for entry in source.namelist():
            if not entry.endswith(".debug_pkl"):
                archive.writestr(entry, source.read(entry))


def write_graphs():
    import torch

    model, example = every_op(), torch.from_numpy(normal(8, TOKENS, HIDDEN))
    exported = torch.export.export(model, (example,))
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)
    write_archive("exported.pt2", torch.export.save, exported)
    write_archive("traced.pt", torch.jit.save, torch.jit.trace(model, example, check_trace=False))
    return {f"graph {index}": y.numpy() for index, y in enumerate(model(torch.from_numpy(normal(9, TOKENS, HIDDEN))))}


if __name__ == "__main__":
    np.savez_compressed(FOLDER / "results.npz", x=normal(9, TOKENS, HIDDEN), **write_state_dicts(), **write_graphs())
