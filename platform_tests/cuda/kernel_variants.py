"""Calls that between them make the CUDA backend choose every kind of kernel. Their tensors are never read."""

import itertools
from typing import NamedTuple

import numpy as np

import moe_hal as mh
from moe_hal._cli._shapes import SHAPES, Shape
from moe_hal._contract import as_activation, fields_of
from moe_hal._formats import FORMATS as WEIGHT_FORMATS
from moe_hal._formats import Linear, Recipe

SMALL = Shape(16, 4, 640, 384)


class Format(NamedTuple):
    dtype: str  # of the hidden states
    stored: str
    name: str = "dense"
    recipe: Recipe = Recipe()


FORMATS = {
    "bf16": Format("bfloat16", "bfloat16"),
    "fp16": Format("float16", "float16"),
    "fp32": Format("float32", "float32"),
    "int8": Format("bfloat16", "int8", "int8"),
    "fp8": Format("bfloat16", "float8_e4m3fn", "fp8_block"),
    "fp8_channel": Format("bfloat16", "float8_e4m3fn", "fp8_channel", Recipe(scale_dtype="bfloat16")),
    "fp8_tensor": Format("float16", "float8_e4m3fn", "fp8_tensor"),
    "int8_g32": Format("float16", "int8", "int8_grouped", Recipe(32)),
    "int4_g32": Format("bfloat16", "uint8", "int4", Recipe(32, scale_dtype="bfloat16")),
    "int4_zeros": Format("float16", "uint8", "int4", Recipe(64, zero_point=True, scale_dtype="float16")),
    "mxfp4": Format("bfloat16", "uint8", "mxfp4", Recipe(32, scale_dtype="uint8")),
    "nvfp4": Format("bfloat16", "uint8", "nvfp4", Recipe(16, scale_dtype="uint8")),
}
OPTIONS = {
    "layout": ("out_in", "in_out"),
    "interleaved": (False, True),
    "biases": (False, True),
    "activation": ("silu", "gelu", "gelu_tanh", "clamped_silu", "limited_silu", "capped_silu", "relu2"),
    "weight_at": ("output", "activation", "input"),
}


def blank(fw, dtype, *shape):
    """Memory that is never touched, so a model's weights cost nothing."""
    return fw.empty(shape, dtype, fw.from_numpy(np.zeros(1, np.float32)))


def blank_linear(fw, format, layout, sizes, bias_dtype=None):
    _, stored, name, recipe = FORMATS[format]
    dtypes = {"data": stored, "scale": recipe.scale_dtype, "zero": "uint8", "global_scale": "float32"}
    parts = {
        part: blank(fw, dtypes[part], *spec.shape(*sizes, layout))
        for part, spec in WEIGHT_FORMATS[name]._parts(recipe).items()
        if part != "zero" or recipe.zero_point
    }
    return Linear(WEIGHT_FORMATS[name], layout, **parts, bias=bias_dtype and blank(fw, bias_dtype, *sizes[:2]))


def blank_weights(fw, shape, format, layout="out_in", biases=False, **options):
    (experts, _, hidden, inter), bias_dtype = shape, FORMATS[format].dtype if biases else None
    halves = 2 if as_activation(options.get("activation", "silu")).gated else 1
    gate_up = blank_linear(fw, format, layout, (experts, halves * inter, hidden), bias_dtype)
    return mh.ExpertWeights(
        **fields_of(gate_up, blank_linear(fw, format, layout, (experts, hidden, inter), bias_dtype)), **options
    )


def blank_batch(fw, shape, format, tokens):
    routing = blank(fw, "float32", tokens, shape.top_k), blank(fw, "int32", tokens, shape.top_k)
    return blank(fw, FORMATS[format].dtype, tokens, shape.hidden), routing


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
        (90, "gemv", 1, " ".join(FORMATS)),
        (80, "gemv", 1, "bf16 fp16 fp32 int8 fp8 nvfp4"),
        (89, "gemv", 1, "fp8"),
        (90, "wgmma", 3, "bf16 fp16 int8 fp8 fp8_channel int4_zeros nvfp4"),
        (90, "wgmma", 1, "int8_g32"),
        (80, "mma", 2, "bf16 fp16 int8 fp8"),
        (80, "mma", 1, "fp8_tensor int8_g32 int4_zeros mxfp4 nvfp4"),
        (89, "mma", 1, "fp8_channel"),
        (90, "mma", 2, "bf16"),
        (80, "simt", 2, "fp32 bf16 int8"),
        (90, "simt", 2, "fp32 fp16"),
        (90, "simt", 1, "int4_zeros nvfp4 fp8"),
        (100, "gemv", 1, "bf16"),
        (100, "mma", 1, "bf16 mxfp4"),
        (120, "gemv", 1, "fp8"),
        (120, "mma", 1, "int8 fp8"),
        (120, "simt", 1, "fp32"),
    ]
    every_choice = [dict(zip(OPTIONS, values, strict=True)) for values in itertools.product(*OPTIONS.values())]
    every_choice = [choice for choice in every_choice if choice["activation"] != "relu2" or not choice["interleaved"]]
    covered = set()
    for capability, kernel, shares, formats in engines:
        for format, share in itertools.product(formats.split(), range(shares)):
            fixed = {"kernel": kernel, "tier": (kernel, share), "format": format, "operands": (kernel, format)}
            reads_columns = kernel != "gemv" or (capability >= 90 and format in ("bf16", "fp16"))
            reads_columns &= "in_out" in WEIGHT_FORMATS[FORMATS[format].name].layouts
            allowed = [choice for choice in every_choice if reads_columns or choice["layout"] == "out_in"]
            options = max(allowed, key=lambda choice, fixed=fixed: len(_pairs(fixed | choice) - covered))
            covered |= _pairs(fixed | options)
            yield Layer(capability, kernel, format, share, shares, options)


def _model_layers():
    """What dispatch picks for real models. Each tier meets each format, and the models take turns."""
    models = itertools.cycle(SHAPES)
    cards = [(90, 4, "bf16 fp8 int8 int4_g32 mxfp4"), (80, 3, "bf16 int8 mxfp4")]
    for capability, shares, formats in cards:
        for format, share in itertools.product(formats.split(), range(shares)):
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
        linear = blank_linear(fw, format, layout, (SMALL.experts, outputs, 256), "float32")
        rows, offsets = blank(fw, FORMATS[format].dtype, count, 256), blank(fw, "int32", SMALL.experts + 1)
        parts = {name: part for name, part in linear.tensors().items() if name != "data"}
        stated = {"format": linear.format.quantization, **options}
        return mh.grouped_gemm(rows, linear.data, offsets, layout=layout, backend="cuda", **parts, **stated)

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


def _masked(format, capacity, fp8_x=False):
    def run(fw):
        x = blank(fw, "float8_e4m3fn" if fp8_x else FORMATS[format].dtype, SMALL.experts, capacity, SMALL.hidden)
        x = (x, blank(fw, "float32", SMALL.experts, capacity, SMALL.hidden // 128)) if fp8_x else x
        return mh.masked_experts(x, blank(fw, "int32", SMALL.experts), blank_weights(fw, SMALL, format), backend="cuda")

    return run


def _mapped(tokens):
    def run(fw):
        weights, expert_map = blank_weights(fw, SMALL, "bf16"), blank(fw, "int32", 4 * SMALL.experts)
        return mh.experts(*blank_batch(fw, SMALL, "bf16", tokens), weights, expert_map=expert_map, backend="cuda")

    return run


def _logits(dtype, weight_dtype, experts, tokens):
    return lambda fw: mh.router_logits(
        blank(fw, dtype, tokens, 1096), blank(fw, weight_dtype, experts, 1096), backend="cuda"
    )


def blank_layer(fw, shape, format, shared_format=None, shared_width=None, layout="out_in"):
    """The arguments of `layer` after `x`."""
    shared = shape._replace(experts=1, intermediate=shared_width or shape.intermediate)
    return {
        "router_weight": blank(fw, "bfloat16", shape.experts, shape.hidden),
        "config": mh.RouterConfig(shape.top_k, "sigmoid", renormalize=True),
        "weights": blank_weights(fw, shape, format, layout),
        "selection_bias": blank(fw, "float32", shape.experts),
        "shared": blank_weights(fw, shared, shared_format or format, layout),
        "shared_gate": blank(fw, "bfloat16", 1, shape.hidden),
    }


def _layer(tokens, *forms):
    return lambda fw: mh.layer(
        blank(fw, "bfloat16", tokens, SMALL.hidden), **blank_layer(fw, SMALL, *forms), backend="cuda"
    )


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
    "sqrtsoftplus": _route("fused_scores", 256, mh.RouterConfig(6, "sqrtsoftplus", renormalize=True), bias="float32"),
    "select": _route("select", 256, NOAUX_TC, bias="float32"),
    "select-replay": _route("select", 60, mh.RouterConfig(4), replay="int32"),
    "router_logits": _logits("bfloat16", "bfloat16", 256, 5000),
    "router_logits-fp32": _logits("float16", "float32", 160, 300),
    "layer-one-token-shared-apart": _layer(1, "int4_g32", "bf16"),
    "layer-pieces": _layer(30, "bf16", "bf16", 768),
    "permute": _permute("bfloat16", 5, 64, SMALL.experts, 1),
    "permute-long-odd": _permute("float32", 5000, 7, 1024, 16),
    "grouped_gemm": _grouped_gemm("bf16", "out_in"),
    "grouped_gemm-int8": _grouped_gemm("int8", "in_out"),
    "grouped_gemm-mxfp4": _grouped_gemm("mxfp4", "out_in"),
    "grouped_gemm-odd": _grouped_gemm("fp16", "in_out", outputs=5),
    "masked_experts-mxfp4": _masked("mxfp4", 16),
    "expert_map": _mapped(tokens=30),
    "expert_map-gemv": _mapped(tokens=1),
    "swiglu": _swiglu("bfloat16", 64),
    "swiglu-interleaved": _swiglu("float16", 64, activation="clamped_silu", interleaved=True),
    "swiglu-no-gate": _swiglu("bfloat16", 64, activation="relu2"),
    "swiglu-odd": _swiglu("float32", 7, activation="gelu"),
    "swiglu-odd-interleaved": _swiglu("bfloat16", 7, activation="gelu_tanh", interleaved=True),
    "unpermute": _unpermute("bfloat16", 64, weighted=True),
    "unpermute-odd": _unpermute("float32", 7, weighted=False),
}
HOPPER_OPS = {
    "layer-one-token-in_out": _layer(1, "bf16", "bf16", 768, "in_out"),
    "layer-fp8": _layer(300, "fp8", "fp8", 768),
    "masked_experts-fp8": _masked("fp8", 16),
    "masked_experts-fp8-rows": _masked("fp8", 256, fp8_x=True),
    "experts-fp8-preweighted": _preweighted(tokens=300),
    "experts-fp8-preweighted-gemv": _preweighted(tokens=1),
    "grouped_gemm-fp8": _grouped_gemm("fp8", "out_in", power_of_two_scales=True),
    "grouped_gemm-fp8-long": _grouped_gemm("fp8", "out_in", outputs=144, count=4000),
}
