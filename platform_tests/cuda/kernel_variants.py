"""Calls that between them make the CUDA backend choose every kind of kernel. Their tensors are never read."""

import itertools
from typing import NamedTuple

import numpy as np

import moe_hal as mh
from moe_hal._cli._shapes import SHAPES, Shape

SMALL = Shape(16, 4, 640, 384)
# The dtypes of the hidden states and of the weights.
FORMATS = {
    "bf16": ("bfloat16", "bfloat16"),
    "fp16": ("float16", "float16"),
    "fp32": ("float32", "float32"),
    "int8": ("bfloat16", "int8"),
    "fp8": ("bfloat16", "float8_e4m3fn"),
}
OPTIONS = {
    "layout": ("out_in", "in_out"),
    "interleaved": (False, True),
    "biases": (False, True),
    "activation": ("silu", "gelu", "gelu_tanh", "clamped_silu"),
    "weight_at": ("output", "activation", "input"),
}


def blank(fw, dtype, *shape):
    """Memory that is never touched, so a model's weights cost nothing."""
    return fw.empty(shape, dtype, fw.from_numpy(np.zeros(1, np.float32)))


def blank_projection(fw, format, layout, experts, outputs, inputs):
    rows, columns = (outputs, inputs) if layout == "out_in" else (inputs, outputs)
    scale_shape = {"int8": (outputs,), "fp8": (-(-rows // 128), -(-columns // 128))}.get(format)
    scale = blank(fw, "float32", experts, *scale_shape) if scale_shape else None
    return blank(fw, FORMATS[format][1], experts, rows, columns), scale


def blank_weights(fw, shape, format, layout="out_in", biases=False, **options):
    experts, _, hidden, inter = shape
    for name, outputs, inputs in (("gate_up", 2 * inter, hidden), ("down", hidden, inter)):
        options[name], options[f"{name}_scale"] = blank_projection(fw, format, layout, experts, outputs, inputs)
        options[f"{name}_bias"] = blank(fw, FORMATS[format][0], experts, outputs) if biases else None
    return mh.ExpertWeights(layout=layout, **options)


def blank_batch(fw, shape, format, tokens):
    routing = blank(fw, "float32", tokens, shape.top_k), blank(fw, "int32", tokens, shape.top_k)
    return blank(fw, FORMATS[format][0], tokens, shape.hidden), routing


class Layer(NamedTuple):
    """One share of a layer's batch-size tiers. The tiers are found by trying, so tuning may add or move them."""

    capability: int
    kernel: str | None  # None leaves it to dispatch
    format: str
    share: int
    shares: int
    options: dict
    model: str | None = None

    def __str__(self):
        options = [name if value is True else value for name, value in self.options.items() if value]
        parts = f"sm_{self.capability}", self.model or self.kernel, self.format, f"tier{self.share}", *options
        return "-".join(parts)

    def variants(self, driver, fw):
        shape, options = SHAPES.get(self.model, SMALL), dict(self.options)
        call = {"weight_at": options.pop("weight_at", "output"), "backend": f"cuda:{self.kernel or ''}"}
        weights, tiers = blank_weights(fw, shape, self.format, **options), {}
        for tokens in [1] if self.kernel == "gemv" else [1 << power for power in range(14)]:
            batch = blank_batch(fw, shape, self.format, tokens)
            launched = driver.launched_by(mh.experts, *batch, weights, **call)
            tiers.setdefault(frozenset(variant.program for variant in launched), set()).update(launched)
        tiers = list(tiers.values())
        return set().union(*(tiers[self.share :: self.shares] or tiers[-1:]))


def _pairs(choices):
    return set(itertools.combinations(choices.items(), 2))


def _pairwise_layers():
    """Each engine's tiers in each format. Each layer takes the options that add most pairs to those before it."""
    engines = [
        (90, "gemv", 1, "bf16 fp16 fp32 int8 fp8"),
        (80, "gemv", 1, "bf16 fp16 fp32 int8"),
        (89, "gemv", 1, "fp8"),
        (90, "wgmma", 3, "bf16 fp16 int8 fp8"),
        (80, "mma", 2, "bf16 fp16 int8"),
        (90, "mma", 2, "bf16"),
        (80, "simt", 2, "fp32 bf16 int8"),
        (90, "simt", 2, "fp32 fp16"),
        (100, "gemv", 1, "bf16"),
        (100, "mma", 1, "bf16"),
        (120, "gemv", 1, "fp8"),
        (120, "mma", 1, "int8"),
        (120, "simt", 1, "fp32"),
    ]
    every_choice = [dict(zip(OPTIONS, values, strict=True)) for values in itertools.product(*OPTIONS.values())]
    covered = set()
    for capability, kernel, shares, formats in engines:
        for format, share in itertools.product(formats.split(), range(shares)):
            fixed = {"kernel": kernel, "tier": (kernel, share), "format": format, "operands": (kernel, format)}
            reads_columns = kernel != "gemv" or (capability >= 90 and format in ("bf16", "fp16"))
            allowed = [choice for choice in every_choice if reads_columns or choice["layout"] == "out_in"]
            options = max(allowed, key=lambda choice, fixed=fixed: len(_pairs(fixed | choice) - covered))
            covered |= _pairs(fixed | options)
            yield Layer(capability, kernel, format, share, shares, options)


def _model_layers():
    """What dispatch picks for real models. Each tier meets each format, and the models take turns."""
    models = itertools.cycle(SHAPES)
    for capability, shares, formats in ((90, 4, ("bf16", "fp8", "int8")), (80, 3, ("bf16", "int8"))):
        for format, share in itertools.product(formats, range(shares)):
            yield Layer(capability, None, format, share, shares, {}, next(models))


PAIRWISE_LAYERS = list(_pairwise_layers())
MODEL_LAYERS = list(_model_layers())


def _route(kernel, experts, config, dtype="float32", bias=None, replay=None):
    def run(fw):
        logits = fw.zeros((5, experts), dtype, blank(fw, dtype, 1))
        biases = blank(fw, bias, experts) if bias else None
        replay_ids = blank(fw, replay, 5, config.top_k) if replay else None
        return mh.route(logits, config, bias=biases, replay_ids=replay_ids, backend=f"cuda:{kernel}")

    return run


def _permute(dtype, tokens, width, experts, alignment):
    return lambda fw: mh.permute(
        blank(fw, dtype, tokens, width), blank(fw, "int64", tokens, 4), experts, alignment, backend="cuda"
    )


def _grouped_gemm(format, layout, outputs=128, count=40, **options):
    def run(fw):
        weights, scale = blank_projection(fw, format, layout, SMALL.experts, outputs, 256)
        rows, offsets = blank(fw, FORMATS[format][0], count, 256), blank(fw, "int32", SMALL.experts + 1)
        bias = blank(fw, "float32", SMALL.experts, outputs)
        return mh.grouped_gemm(rows, weights, offsets, layout=layout, bias=bias, scale=scale, backend="cuda", **options)

    return run


def _swiglu(dtype, width, **options):
    return lambda fw: mh.swiglu(blank(fw, dtype, 5, 2 * width), blank(fw, "float32", 5), backend="cuda", **options)


def _unpermute(dtype, width, weighted):
    def run(fw):
        weights = blank(fw, "float32", 5, 4) if weighted else None
        return mh.unpermute(blank(fw, dtype, 20, width), blank(fw, "int32", 5, 4), weights, backend="cuda")

    return run


def _preweighted(tokens):
    def run(fw):
        weights = blank_weights(fw, SMALL, "fp8", power_of_two_scales=True)
        return mh.experts(*blank_batch(fw, SMALL, "fp8", tokens), weights, weight_at="input", backend="cuda")

    return run


NOAUX_TC = mh.RouterConfig(8, "sigmoid", 8, 4, renormalize=True, scale=2.5)
# Each takes a framework and calls one op. Odd widths rule out vector loads.
OTHER_OPS = {
    "noaux_tc": _route("fused_noaux_tc", 256, NOAUX_TC, bias="float32"),
    "noaux_tc-no-groups": _route("fused_noaux_tc", 384, mh.RouterConfig(8, "sigmoid"), "bfloat16", "bfloat16"),
    "noaux_tc-odd-groups": _route("fused_noaux_tc", 102, mh.RouterConfig(5, "sigmoid", 17, 3), "float16", "float32"),
    "noaux_tc-many-groups": _route("fused_noaux_tc", 128, mh.RouterConfig(32, "sigmoid", 64, 30), bias="float32"),
    "noaux_tc-replay": _route("fused_noaux_tc", 256, NOAUX_TC, bias="float32", replay="int64"),
    "softmax": _route("fused_scores", 128, mh.RouterConfig(8), "bfloat16"),
    "softmax-bias": _route("fused_scores", 64, mh.RouterConfig(6), bias="float32"),
    "softmax-max-groups": _route("fused_scores", 160, mh.RouterConfig(6, "softmax", 8, 3, "max")),
    "softmax-replay": _route("fused_scores", 8, mh.RouterConfig(2), replay="int32"),
    "sigmoid": _route("fused_scores", 16, mh.RouterConfig(1, "sigmoid"), "float16"),
    "select": _route("select", 256, NOAUX_TC, bias="float32"),
    "select-replay": _route("select", 60, mh.RouterConfig(4), replay="int32"),
    "permute": _permute("bfloat16", 5, 64, SMALL.experts, 1),
    "permute-long-odd": _permute("float32", 5000, 7, 1024, 16),
    "grouped_gemm": _grouped_gemm("bf16", "out_in"),
    "grouped_gemm-int8": _grouped_gemm("int8", "in_out"),
    "grouped_gemm-odd": _grouped_gemm("fp16", "in_out", outputs=5),
    "swiglu": _swiglu("bfloat16", 64),
    "swiglu-interleaved": _swiglu("float16", 64, activation="clamped_silu", interleaved=True),
    "swiglu-odd": _swiglu("float32", 7, activation="gelu"),
    "swiglu-odd-interleaved": _swiglu("bfloat16", 7, activation="gelu_tanh", interleaved=True),
    "unpermute": _unpermute("bfloat16", 64, weighted=True),
    "unpermute-odd": _unpermute("float32", 7, weighted=False),
}
HOPPER_OPS = {
    "experts-fp8-preweighted": _preweighted(tokens=300),
    "experts-fp8-preweighted-gemv": _preweighted(tokens=1),
    "grouped_gemm-fp8": _grouped_gemm("fp8", "out_in", power_of_two_scales=True),
    "grouped_gemm-fp8-long": _grouped_gemm("fp8", "out_in", outputs=144, count=4000),
}
