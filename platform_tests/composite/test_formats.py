"""Each weight format's layout, its `quantize` and `dequantize`, and the checks on its tensors."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import moe_hal as mh
from moe_hal._contract import quantize_like
from moe_hal._frameworks import chunking
from moe_hal._reference.formats import matrix_of
from moe_hal._reference.probe import disagreement, probes_like
from moe_hal.parallel import shard_intermediate
from moe_hal.plugin import FORMATS, ExpertsCall, framework_of, run_primitive
from moe_hal.testing import (
    assert_close,
    assert_same_bits,
    random_routing,
    random_weights,
    reference,
    relative_error,
    to_numpy,
    tolerance,
)

# quantize's arguments, and the most that it may lose of normal weights, as a relative L2 error
RECIPES = {
    "int4": ("int4", {}, 0.115),
    "int4 by 32": ("int4", {"group_size": 32}, 0.097),
    "int4 by 64 with zeros": ("int4", {"group_size": 64, "zero_point": True}, 0.094),
    "int4 by channel": ("int4", {"group_size": None}, 0.125),
    "int8 by 32": ("int8", {"group_size": 32}, 0.0057),
    "mxfp4": ("mxfp4", {}, 0.115),
    "nvfp4": ("nvfp4", {}, 0.098),
    "fp8_channel": ("fp8_channel", {}, 0.028),
    "fp8_tensor": ("fp8_tensor", {}, 0.028),
}
each_recipe = pytest.mark.parametrize(("name", "options", "loss"), RECIPES.values(), ids=RECIPES)
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def need(target, name):
    if "fp8" in name and not target.fw.has_dtype("float8_e4m3fn"):
        pytest.skip("needs FP8 tensors")


def decoded(linear):
    """[E,out,in] by the float64 reference."""
    return np.stack([matrix_of(linear.map(to_numpy), expert) for expert in range(linear.experts)])


def test_every_format_has_a_recipe_here():
    floats = random_weights(1, 128, 128)
    made = {floats.quantize(name, **options).linears[0].format.name for name, options, _ in RECIPES.values()}
    assert made | {"dense", "fp8_block", "int8"} == set(FORMATS)


def first_row(target, format, codes, **parts):
    """The first output's weights, by `dequantize` and by `grouped_gemm`, of a matrix whose rows all hold `codes`."""
    data = np.uint8(codes[0::2]) | np.uint8(codes[1::2]) << 4
    size = len(codes)

    def stack(outputs):
        tiled = {name: np.tile(part, (1, outputs, 1)) for name, part in {"data": data, **parts}.items()}
        return {name: target.tensor(parts[name] if name == "global_scale" else part) for name, part in tiled.items()}

    fields = {f"gate_up_{name}".removesuffix("_data"): part for name, part in stack(2 * size).items()}
    fields |= {f"down_{name}".removesuffix("_data"): part for name, part in stack(size).items()}
    values = to_numpy(mh.ExpertWeights(**fields, format=format).dequantize().down)[0, 0]
    one = stack(1)
    identity, offsets = target.tensor(np.eye(size), "float32"), target.tensor([0, size], "int32")
    multiplied = to_numpy(mh.grouped_gemm(identity, one.pop("data"), offsets, format=format, **one))[:, 0]
    np.testing.assert_array_equal(values, multiplied)
    return values.tolist()


def test_int4_is_low_nibble_first_about_its_zero_point(target):
    codes, scale = [*range(16)] * 4, np.float16([0.5, -2])
    assert first_row(target, "int4", codes, scale=scale) == [(c - 8) * s for s in (0.5, -2) for c in codes[:32]]
    with_zeros = first_row(target, "int4", codes, scale=scale, zero=np.uint8([0, 16]))
    assert with_zeros == [c * 0.5 for c in codes[:32]] + [(c - 16) * -2 for c in codes[:32]]


def test_fp4_codes_and_scales(target):
    codes = [*range(16)] * 4
    assert first_row(target, "mxfp4", codes, scale=np.uint8([127, 124])) == E2M1 * 2 + [v / 8 for v in E2M1] * 2
    scale = np.uint8([0x38, 0x44, 0x01, 0xFE])
    expected = [v * s * 0.25 for s in (1, 3, 2**-9, -448) for v in E2M1]
    assert first_row(target, "nvfp4", codes, scale=scale, global_scale=np.float32([0.25])) == expected


@pytest.mark.parametrize(("format", "dtype"), [("mxfp4", "float8_e8m0fnu"), ("nvfp4", "float8_e4m3fn")])
def test_every_scale_byte(target, format, dtype):
    if not hasattr(ml_dtypes, dtype):
        pytest.skip("needs a newer ml_dtypes")
    weights = random_weights(1, 256, 32, quantization=format)
    scale = np.arange(256, dtype=np.uint8).reshape(1, 256, 1).repeat(weights.down_scale.shape[2], 2)
    changes = {"down": np.full_like(weights.down, 0x22), "down_scale": scale}  # every value is 1
    if format == "nvfp4":
        changes |= {"down_global_scale": np.float32([1]), "gate_up_scale": weights.gate_up_scale.view(np.uint8)}
    values = to_numpy(target.weights(dataclasses.replace(weights, **changes)).dequantize().down)[0, :, 0]
    # 2^-127 is subnormal, and a device may flush it.
    np.testing.assert_allclose(values, scale[0, :, 0].view(dtype).astype(np.float32), rtol=0, atol=2.0**-127)


def test_fp4_rounds_to_nearest_even(target):
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7]
    row = np.float32(ties + [-v for v in ties] + [v * (1 + 2**-20) for v in ties[:-1]] + [0] * 9)
    weights = mh.ExpertWeights(np.tile(row, (1, 64, 1)), np.tile(row, (1, 32, 1)))
    even = [0, 1, 1, 2, 2, 4, 4, 6]
    expected = even + [-v for v in even] + E2M1[1:8] + [0] * 9
    assert to_numpy(target.weights(weights).quantize("mxfp4").dequantize().down)[0, 0].tolist() == expected


@each_recipe
def test_quantize_loses_little_and_agrees_with_the_reference(target, monkeypatch, name, options, loss):
    need(target, name)
    monkeypatch.setattr(chunking, "CPU_VALUES", 1 << 17)  # several runs of experts
    floats = random_weights(3, 256, 128, "bfloat16", layout="in_out", biases=True)
    floats.gate_up[1] *= 64
    placed = target.weights(floats)
    weights, on_numpy = placed.quantize(name, **options), floats.quantize(name, **options)
    assert weights.quantization == name and weights.down_bias is placed.down_bias
    assert (weights.num_experts, weights.hidden_size, weights.intermediate_size) == (3, 256, 128)
    assert weights.layout == ("in_out" if "fp8" in name else "out_in")
    for field, tensor in weights.tensors().items():
        assert_same_bits(to_numpy(tensor).view(np.uint8), getattr(on_numpy, field).view(np.uint8), field)
    for original, linear, restored in zip(floats.linears, weights.linears, weights.dequantize().linears, strict=True):
        assert max(map(relative_error, decoded(linear), decoded(original))) < loss
        assert_close(decoded(restored), decoded(linear), 1e-7)
    x, routing = np.random.default_rng(0).standard_normal((32, 256)).astype("bfloat16"), random_routing(32, 3, 2)
    y = mh.experts(target.tensor(x), [*map(target.tensor, routing)], weights)
    assert_close(y, reference.experts(x, routing, weights), tolerance("bfloat16", name))


@each_recipe
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_zero_tiny_and_non_finite_weights(target, name, options, loss, dtype):
    need(target, name)
    floats = random_weights(5, 128, 128, dtype)
    floats.down[0], floats.down[1], floats.down[2, 0, 0], floats.down[3, 0, 0] = 0, 2.0**-24, np.nan, -np.inf
    floats.down[4] = np.abs(floats.down[4]) + 1
    values = to_numpy(target.weights(floats).quantize(name, **options).dequantize().down)
    assert not values[0].any() and np.isnan(values[2:4, 0, 0]).all()
    assert max(relative_error(values[expert], floats.down[expert]) for expert in (1, 4)) < 0.15


@each_recipe
def test_quantize_like_follows_the_model(name, options, loss):
    model = random_weights(2, 256, 128, "float16", quantization=name, **options)
    if name == "nvfp4":
        changes = {"gate_up_global_scale": np.ones((2, 256), np.float32), "down_scale": model.down_scale.view(np.uint8)}
        model = dataclasses.replace(model, **changes)
    if "fp8" in name:
        model = dataclasses.replace(model, down_scale=model.down_scale.astype("bfloat16"))
    floats = random_weights(2, 256, 128)
    weights = quantize_like(floats, model)
    made, wanted = ({field: (t.dtype, t.shape) for field, t in w.tensors().items()} for w in (weights, model))
    assert made == wanted
    for linear, original in zip(weights.linears, floats.linears, strict=True):
        assert relative_error(decoded(linear), original.data) < loss


@each_recipe
@pytest.mark.parametrize(("activation", "interleaved"), [("gelu", False), ("clamped_silu", True), ("relu2", False)])
@pytest.mark.parametrize("ranks", [2, 3, 7])
def test_tensor_parallel_shards_sum_to_the_whole(name, options, loss, activation, interleaved, ranks):
    form = {"activation": activation, "interleaved": interleaved, "biases": True}
    weights = random_weights(2, 128, 256, quantization=name, **options, **form)
    shards = [shard_intermediate(weights, rank, ranks) for rank in range(ranks)]
    x, routing = np.random.default_rng(0).standard_normal((5, 128), np.float32), random_routing(5, 2, 2)
    assert_close(sum(reference.experts(x, routing, s) for s in shards), reference.experts(x, routing, weights), 1e-12)
    assert ranks != 2 or [shard.intermediate_size for shard in shards] == [128, 128]


def test_plain_int8_is_as_it_was_and_groups_are_told_by_the_scales():
    floats = random_weights(2, 128, 128)
    plain, grouped = floats.quantize("int8"), floats.quantize("int8", group_size=64)
    assert (plain.format, plain.down_scale.shape, plain.linears[1].group_size) == (None, (2, 128), None)
    assert (grouped.format, grouped.linears[1].format.name, grouped.linears[1].group_size) == (
        "int8",
        "int8_grouped",
        64,
    )
    assert_same_bits(floats.quantize("int8", group_size=None).down, plain.down)
    assert dataclasses.replace(plain, format="int8").linears[0].format.name == "int8"


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("int3", {}, ValueError, "format is 'int3'"),
        ("dense", {}, ValueError, "format is 'dense'"),
        ("int4", {}, ValueError, "down has 96 inputs; expected a multiple of 128"),
        ("int4", {"group_size": 16}, ValueError, "group_size is 16.*128 or 64 or 32 or None"),
        ("int4", {"group_size": 32.0}, TypeError, "group_size is 32.0"),
        ("int4", {"group_size": 32, "power_of_two_scales": True}, ValueError, "power_of_two_scales is True"),
        ("mxfp4", {"group_size": None}, ValueError, "group_size is None.*expected 32"),
        ("fp8_channel", {"group_size": 32}, ValueError, "group_size is 32.*expected None"),
        ("int8", {"group_size": 32, "zero_point": True}, ValueError, "zero_point is True"),
    ],
)
def test_quantize_names_a_bad_argument(name, options, error, message):
    with pytest.raises(error, match=message):
        random_weights(2, 128, 96).quantize(name, **options)


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("int4", {"format": None}, TypeError, "gate_up has dtype uint8.*format="),
        ("int4", {"format": "q4"}, ValueError, "format is 'q4'"),
        ("int4", {"format": "mxfp4"}, TypeError, "gate_up_scale has dtype float32; expected uint8"),
        ("int4", {"format": "int8"}, TypeError, "gate_up has dtype uint8; expected int8"),
        ("int4", {"layout": "in_out"}, ValueError, "layout is 'in_out', which int4 lacks"),
        ("int4", {"down_scale": None}, ValueError, "down_scale is None"),
        ("int4", {"down_scale": zeros(2, 256)}, ValueError, "down_scale has shape"),
        ("int4", {"down_scale": zeros(2, 256, 0)}, ValueError, "down_scale has 0 scales"),
        ("int4", {"down_scale": zeros(2, 256, 3)}, ValueError, "down_scale has 3 scales for down's 128 inputs"),
        ("int4", {"down_scale": zeros(2, 256, 8)}, ValueError, "down_scale has 8 scales"),
        ("int4", {"down_scale": zeros(2, 255, 1)}, ValueError, r"down_scale has shape .*expected \[2, 256, 1\]"),
        ("int4", {"down_zero": zeros(2, 256, 2, dtype="uint8")}, ValueError, "down_zero has shape"),
        ("int4", {"down_zero": zeros(2, 256, 1)}, TypeError, "down_zero has dtype float32"),
        ("int4", {"down_global_scale": zeros(2)}, ValueError, "down_global_scale is given"),
        ("int4", {"down": zeros(2, 256, 128, dtype="uint8")}, ValueError, r"down has shape .*expected \[2, 256, 64\]"),
        (
            "int4",
            {"gate_up": zeros(2, 254, 128, dtype="uint8"), "gate_up_scale": zeros(2, 254, 2)},
            ValueError,
            "128 inputs",
        ),
        ("int4", {"power_of_two_scales": True}, ValueError, "not FP8"),
        ("mxfp4", {"format": "nvfp4"}, ValueError, "gate_up_scale has 8 scales"),
        ("mxfp4", {"gate_up_zero": zeros(2, 256, 8, dtype="uint8")}, ValueError, "gate_up_zero is given"),
        ("nvfp4", {"down_global_scale": None}, ValueError, "down_global_scale is None"),
        ("nvfp4", {"down_global_scale": zeros(2, 1)}, ValueError, "down_global_scale has shape"),
        ("fp8_channel", {"format": None}, ValueError, "gate_up_scale has shape"),
        ("fp8_channel", {"format": "fp8_tensor"}, ValueError, "gate_up_scale has shape"),
        ("fp8_block", {"down_scale": zeros(2, 2, 1, dtype="bfloat16")}, TypeError, "down_scale has dtype bfloat16"),
        ("int8", {"down_zero": zeros(2, 256, dtype="uint8")}, ValueError, "down_zero is given"),
        ("int8_grouped", {"format": None}, ValueError, "gate_up_scale has shape"),
    ],
)
def test_tensors_that_do_not_fit_their_format_are_named(name, changes, error, message):
    with pytest.raises(error, match=message):
        dataclasses.replace(random_weights(2, 256, 128, quantization=name), **changes)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "dense"])
def test_an_untrusted_kernel_is_probed_in_the_call_s_own_format(name):
    x, weights = zeros(3, 384), random_weights(2, 384, 256, quantization=name, zero_point=name == "int4")
    probe = next(probes_like(ExpertsCall(framework_of(x), x, *random_routing(3, 2, 2), weights)))
    assert probe.weights.tensors().keys() == weights.tensors().keys() and probe.weights.hidden_size < 384
    assert [(p.format, p.group_size) for p in probe.weights.linears] == [
        (p.format, p.group_size) for p in weights.linears
    ]

    def misreading(call):
        scale = call.weights.down_scale[::-1].copy()
        return run_primitive(call._replace(weights=dataclasses.replace(call.weights, down_scale=scale)))

    assert disagreement(run_primitive, probe) is None
    assert "relative error" in disagreement(misreading, probe)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("activation", ["silu", "relu2"])
def test_the_tolerance_allows_for_a_kernel_that_rounds_scales_and_scaled_weights(dtype, activation):
    weights = random_weights(4, 256, 128, quantization="int8", group_size=32, activation=activation)
    scales = {name: scale.astype(dtype) for name, scale in weights.tensors().items() if name.endswith("scale")}
    rounded = dataclasses.replace(weights, **scales).dequantize(dtype)
    x, routing = np.random.default_rng(0).standard_normal((64, 256)).astype(dtype), random_routing(64, 4, 2)
    y = mh.experts(x, routing, rounded, backend="composite")
    error = assert_close(y, reference.experts(x, routing, weights), tolerance(dtype, "int8_grouped"))
    assert error > tolerance(dtype, "int8_grouped") / 4  # and it is not far wider than that needs
