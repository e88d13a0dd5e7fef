"""Spellings that no tool here writes, and malformed ones, made by editing the checkpoints that tools did write."""

import json
import re
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from made_checkpoints import FP8, make_config, make_tensors, write_checkpoint, write_shard
from quantized_decoding import decode_module, fields, read_shard
from quantized_source import BLOCK, KEPT

import moe_hal as mh
from moe_hal.plugin import framework_of
from moe_hal.testing import assert_same_bits

pytest.importorskip("safetensors")
pytestmark = pytest.mark.filterwarnings("error::UserWarning:moe_hal")

UP, DOWN = "experts.1.up_proj", "experts.1.down_proj"
W4, W4_ASYM, NVFP4 = "ct-w4a16-plain-shared", "ct-w4a16-asym-router", "ct-nvfp4-fp8-shared"


class Edited:
    """A copy of a kept checkpoint. Its tensors go by their names within the block."""

    def __init__(self, name, folder):
        self.folder, self.block = folder, BLOCK
        self.config = json.loads((KEPT / name / "config.json").read_text())
        self.settings = self.config["quantization_config"]
        self.group = next(iter(self.settings.get("config_groups", {"": {}}).values()))
        self.tensors = {k.removeprefix(BLOCK): t for k, t in read_shard(KEPT / name / "model.safetensors").items()}

    def change(self, suffix, function):
        self.tensors |= {name: function(tensor) for name, tensor in self.tensors.items() if name.endswith(suffix)}

    def load(self, layer=0, **options):
        (self.folder / "config.json").write_text(json.dumps(self.config))
        tensors = {self.block + name: tensor for name, tensor in self.tensors.items() if tensor is not None}
        write_shard(self.folder / "model.safetensors", tensors)
        return mh.MoELayer.from_pretrained(self.folder, layer, **options)

    def refused(self, message):
        with pytest.raises(ValueError, match=message):
            self.load()


@pytest.fixture
def edited(tmp_path):
    return lambda name: Edited(name, tmp_path)


def assert_same_weights(weights, name):
    expected = mh.MoELayer.from_pretrained(KEPT / name, 0).weights
    assert (weights.quantization, weights.tensors().keys()) == (expected.quantization, expected.tensors().keys())
    for field, tensor in weights.tensors().items():
        assert_same_bits(tensor, getattr(expected, field))


def packed(values):
    """Unsigned values of 4 bits as int32 words, along the last axis."""
    return (values.reshape(len(values), -1, 8) << np.arange(0, 32, 4)).sum(axis=-1).astype(np.uint32).view(np.int32)


@pytest.mark.parametrize("key", ["checkpoint_format", "format"])
def test_gptq_version_2_stores_its_zero_points_as_they_are(edited, key):
    checkpoint = edited("gptq-asym")
    checkpoint.settings[key] = "gptq_v2"
    checkpoint.change(".qzeros", lambda words: packed(fields(words, 4) + 1))
    assert_same_weights(checkpoint.load().weights, "gptq-asym")


def test_gptq_version_1_reaches_a_zero_point_of_16_unless_its_writer_wraps(edited):
    checkpoint = edited("gptq-asym")
    checkpoint.tensors[f"{DOWN}.qzeros"][:] = -1
    assert (checkpoint.load().weights.down_zero[1] == 16).all()
    checkpoint.settings["meta"] = {"quantizer": ["gptqmodel:2.2.0"]}
    checkpoint.refused(f"{DOWN}.qzeros has a zero point that wrapped")


def test_symmetric_gptq_keeps_no_zero_points_and_shows_a_wrong_version(edited):
    checkpoint = edited("gptq-asym")
    checkpoint.settings["sym"] = True
    checkpoint.change(".qzeros", lambda words: np.full_like(words, 0x77777777))
    assert checkpoint.load().weights.down_zero is None
    checkpoint.settings["checkpoint_format"] = "gptq_v2"
    checkpoint.refused("qzeros gives a zero point of 7; expected 8")


def test_activation_order_loads_only_if_groups_are_consecutive(edited):
    checkpoint = edited("gptq-asym")
    checkpoint.settings |= {"desc_act": True, "static_groups": True}
    assert_same_weights(checkpoint.load().weights, "gptq-asym")
    np.random.default_rng(0).shuffle(checkpoint.tensors[f"{UP}.g_idx"])
    checkpoint.refused(rf"{UP}.g_idx puts inputs in groups by activation order \(desc_act\)")
    checkpoint.tensors[f"{UP}.g_idx"] = None
    checkpoint.refused(f"{UP}.g_idx is missing")


@pytest.mark.parametrize("group", [96, 256, -1])
def test_other_group_sizes_keep_their_values(edited, group):
    """With 96, the last of the 128 inputs make a short group."""
    checkpoint = edited("gptq-asym")
    checkpoint.settings["group_size"] = group
    for name in [name.removesuffix(".g_idx") for name in checkpoint.tensors if name.endswith(".g_idx")]:
        inputs = len(checkpoint.tensors[f"{name}.g_idx"])
        order = checkpoint.tensors[f"{name}.g_idx"] = np.arange(inputs, dtype="int32") // (group % 1024)
        for part in (f"{name}.scales", f"{name}.qzeros"):
            checkpoint.tensors[part] = checkpoint.tensors[part][: order[-1] + 1]
    plain = checkpoint.load().weights.dequantize()
    np.testing.assert_array_equal(plain.gate_up[1, 64:], decode_module(checkpoint.tensors, UP, (64, 128), "gptq"))
    np.testing.assert_array_equal(plain.down[1], decode_module(checkpoint.tensors, DOWN, (128, 64), "gptq"))


def test_gptq_settings_of_single_modules(edited):
    checkpoint = edited("gptq-asym")
    checkpoint.settings["dynamic"]["+:.*shared_expert.*"] = {"bits": 8, "sym": True}
    for name in ("gate", "up", "down"):
        module = f"shared_expert.{name}_proj"
        words = checkpoint.tensors[f"{module}.qweight"]
        checkpoint.tensors[f"{module}.qweight"] = np.concatenate([words, ~words])
        checkpoint.tensors[f"{module}.qzeros"] = np.tile(checkpoint.tensors[f"{module}.qzeros"] * 0 + 0x7F7F7F7F, 2)
    layer = checkpoint.load()
    assert (layer.weights.quantization, layer.shared.quantization) == ("int4", "int8")
    expected = decode_module(checkpoint.tensors, "shared_expert.down_proj", (128, 64), "gptq")
    np.testing.assert_array_equal(layer.shared.dequantize().down[0], expected)


def test_older_compressed_tensors(edited):
    """It has its config under another key, and zero points one to a byte, or all 0 where there are none."""
    checkpoint = edited(W4_ASYM)
    checkpoint.config["compression_config"] = checkpoint.config.pop("quantization_config")
    checkpoint.change("proj.weight_zero_point", lambda words: (fields(words.T, 4).T - 8).astype("int8"))
    assert_same_weights(checkpoint.load().weights, W4_ASYM)
    checkpoint = edited(W4)
    checkpoint.tensors[f"{UP}.weight_zero_point"] = np.zeros((64, 4), "int8")
    assert_same_weights(checkpoint.load().weights, W4)


def test_four_bits_that_are_not_packed(edited):
    checkpoint = edited(W4)
    for name in [name for name in checkpoint.tensors if name.endswith("weight_packed")]:
        checkpoint.tensors[name.removesuffix("_packed")] = (fields(checkpoint.tensors.pop(name), 4) - 8).astype("int8")
        del checkpoint.tensors[name.replace("packed", "shape")]
    assert_same_weights(checkpoint.load().weights, W4)
    checkpoint.tensors[f"{UP}.weight"][3, 5] = -9
    checkpoint.refused(f"{UP}.weight holds -9; expected -8 to 7")


def test_a_group_matters_only_to_the_layers_that_it_targets(edited):
    checkpoint = edited(W4)
    other = {"targets": ["re:.*self_attn.*"], "weights": {"num_bits": 3}}
    checkpoint.settings["config_groups"] = {"other": other, **checkpoint.settings["config_groups"]}
    assert_same_weights(checkpoint.load().weights, W4)
    for target in (BLOCK + UP, r"re:.*\.1\.up"):  # either beats the class "Linear"
        other["targets"] = [target]
        checkpoint.refused(f"{UP}.weight_packed cannot be read: num_bits in weights of other .* is 3")
    checkpoint.group["targets"] = ["re:.*gate_proj"]
    checkpoint.refused("up_proj.weight_packed is quantised, but none of the config_groups")


def test_a_layer_that_the_quantiser_ignored_is_plain(tmp_path):
    for folder in KEPT.iterdir():
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        layer = mh.MoELayer.from_pretrained(write_checkpoint(tmp_path, make_config(quantization_config=settings)), 1)
        assert_same_bits(layer.weights.down[3], make_tensors()["experts.3.down_proj.weight"])


def test_one_ignored_projection_among_quantised_ones_is_refused(edited):
    checkpoint = edited(W4)
    checkpoint.tensors = {name: t for name, t in checkpoint.tensors.items() if not name.startswith(DOWN)}
    checkpoint.tensors[f"{DOWN}.weight"] = np.zeros((128, 64), "bfloat16")
    checkpoint.refused(f"{DOWN}.weight has dtype bfloat16, but .*experts.0.gate_proj.weight_packed is int4")


@pytest.mark.parametrize("name", ["modelopt-fp8", "modelopt-nvfp4"])
def test_modelopt_with_only_its_own_config_file(edited, tmp_path, name):
    checkpoint, own = edited(name), json.loads((KEPT / name / "hf_quant_config.json").read_text())
    del checkpoint.config["quantization_config"]
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(own))
    assert_same_weights(checkpoint.load().weights, name)

    algorithm = {"quant_algo": own["quantization"]["quant_algo"]}
    layers = {f"{BLOCK}experts": algorithm, "lm_head": {"quant_algo": "W4A16_AWQ"}}
    own["quantization"] |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(own))
    checkpoint.refused("shared_expert.gate_proj.weight is quantised, but is not among the quantized_layers")
    layers |= {f"{BLOCK}shared_expert.{name}_proj": algorithm for name in ("gate", "up", "down")}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(own))
    assert_same_weights(checkpoint.load().weights, name)


@pytest.mark.parametrize(("name", "part"), [("modelopt-fp8", "weight_scale"), ("modelopt-nvfp4", "weight_scale_2")])
def test_a_gate_and_an_up_projection_keep_their_own_scales_and_ranks_agree(edited, name, part):
    checkpoint = edited(name)
    checkpoint.tensors[f"{UP}.{part}"] *= 3
    expected = decode_module(checkpoint.tensors, UP, (64, 128), "modelopt")
    np.testing.assert_allclose(checkpoint.load().weights.dequantize().gate_up[1, 64:], expected, rtol=2e-7)
    ranks = [SimpleNamespace(num_experts=2, local_experts=(e,), experts=None, shard=None) for e in range(2)]
    first, second = (checkpoint.load(parallel=rank).weights.tensors() for rank in ranks)
    assert {name: t.shape for name, t in first.items()} == {name: t.shape for name, t in second.items()}


@pytest.mark.parametrize("scale", ["weight_scale", "weight_scale_inv"])
def test_fp8_with_one_scale_for_a_matrix(edited, scale):
    checkpoint = edited("modelopt-fp8")
    checkpoint.config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static"}
    checkpoint.tensors = {name.replace("weight_scale", scale): t for name, t in checkpoint.tensors.items()}
    assert_same_weights(checkpoint.load().weights, "modelopt-fp8")


def test_exponent_scales_stored_as_bytes(tmp_path):
    tensors, rng = make_tensors(256, "float8_e4m3fn"), np.random.default_rng(0)
    tensors |= {k: rng.integers(110, 125, t.shape, "uint8") for k, t in tensors.items() if k.endswith("scale_inv")}
    config = make_config(256, quantization_config=FP8 | {"scale_fmt": "ue8m0"})
    weights = mh.MoELayer.from_pretrained(write_checkpoint(tmp_path, config, tensors), 1).weights
    assert weights.power_of_two_scales
    np.testing.assert_array_equal(weights.down_scale[1], 2.0 ** (tensors[f"{DOWN}.weight_scale_inv"].astype(int) - 127))


def test_kimi_k2_5(edited):
    """Its language model's config is nested, quantisation and all, and its ignore list spares the shared expert."""
    checkpoint = edited(W4)
    sizes = {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
    checkpoint.settings["ignore"] = ["lm_head", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
    text = make_config(64, model_type="kimi_k2", quantization_config=checkpoint.settings, **sizes)
    checkpoint.config, checkpoint.block = {"model_type": "kimi_k25", "text_config": text}, f"language_model.{BLOCK}"
    checkpoint.tensors = {k.replace("shared_expert.", "shared_experts."): t for k, t in checkpoint.tensors.items()}
    checkpoint.tensors |= {"shared_expert_gate.weight": None, "gate.e_score_correction_bias": np.zeros(2, "float32")}
    checkpoint.change("weight_shape", lambda shape: shape.astype("int32"))
    layer = checkpoint.load()
    assert_same_weights(layer.weights, W4)
    assert layer.shared.quantization is None


@pytest.mark.parametrize("exponents", ["float8_e8m0fnu", "uint8"])
def test_deepseek_v4(edited, exponents):
    """Its routed experts are MXFP4 in int8 tensors, beside a shared expert in block FP8. Both call a scale `scale`."""
    checkpoint, rng = edited("ct-mxfp4"), np.random.default_rng(0)
    tensors = {"gate.weight": checkpoint.tensors["gate.weight"], "gate.bias": np.zeros(2, "float32")}
    for theirs, ours in (("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")):
        for mlp in ("experts.0", "experts.1"):
            tensors[f"{mlp}.{theirs}.weight"] = checkpoint.tensors[f"{mlp}.{ours}.weight_packed"].view("int8")
            tensors[f"{mlp}.{theirs}.scale"] = checkpoint.tensors[f"{mlp}.{ours}.weight_scale"].view(exponents)
        shape = (128, 64) if theirs == "w2" else (64, 128)
        tensors[f"shared_experts.{theirs}.weight"] = rng.normal(0, 50, shape).astype("float8_e4m3fn")
        tensors[f"shared_experts.{theirs}.scale"] = np.full((1, 1), 118, "uint8").view(exponents)
    checkpoint.tensors, checkpoint.block = tensors, "layers.1.ffn."
    checkpoint.config = {
        **{"model_type": "deepseek_v4", "hidden_size": 128, "moe_intermediate_size": 64, "num_hidden_layers": 2},
        **{"n_routed_experts": 2, "num_experts_per_tok": 2, "num_hash_layers": 1, "scoring_func": "sqrtsoftplus"},
        **{"expert_dtype": "fp4", "quantization_config": FP8 | {"scale_fmt": "ue8m0"}},
    }
    layer = checkpoint.load(1)
    assert_same_weights(layer.weights, "ct-mxfp4")
    assert layer.shared.power_of_two_scales
    shared = tensors["shared_experts.w2.weight"].astype(float) * 2.0**-9
    np.testing.assert_array_equal(layer.shared.dequantize().down[0, :, :64], shared)


def test_nemotron_with_quantised_latent_projections(edited):
    """Its experts have no gate, and ModelOpt quantises the projections around them."""
    checkpoint = edited("modelopt-fp8")
    tensors = {name: t for name, t in checkpoint.tensors.items() if "gate_proj" not in name and "shared" not in name}
    for name, scale in (("fc1_latent_proj", 0.002), ("fc2_latent_proj", 0.003)):
        tensors[f"{name}.weight"] = np.random.default_rng(0).normal(0, 50, (128, 128)).astype("float8_e4m3fn")
        tensors[f"{name}.weight_scale"] = tensors[f"{name}.input_scale"] = np.array(scale, "float32")
    checkpoint.tensors = tensors | {"gate.e_score_correction_bias": np.zeros(2, "float32")}
    checkpoint.block = "backbone.layers.0.mixer."
    checkpoint.config = {
        **{"model_type": "nemotron_h", "hybrid_override_pattern": "E", "num_hidden_layers": 1, "hidden_size": 128},
        **{"moe_intermediate_size": 64, "moe_latent_size": 128, "moe_shared_expert_intermediate_size": 0},
        **{"n_routed_experts": 2, "num_experts_per_tok": 2, "quantization_config": checkpoint.settings},
    }
    layer = checkpoint.load()
    assert layer.weights.quantization == "fp8_tensor"
    up, latent = (
        decode_module(tensors, *each, "modelopt") for each in ((UP, (64, 128)), ("fc2_latent_proj", (128, 128)))
    )
    np.testing.assert_allclose(layer.weights.dequantize().gate_up[1], up, rtol=2e-7)
    np.testing.assert_allclose(layer.from_latent, latent, rtol=2e-7)
    assert layer(np.ones((3, 128), "bfloat16")).dtype == "bfloat16"


def test_nvfp4_loads_in_a_framework_that_has_no_fp8(monkeypatch):
    expected = mh.MoELayer.from_pretrained(KEPT / "modelopt-nvfp4", 0).weights
    monkeypatch.setattr(type(framework_of(expected.down)), "has_dtype", lambda self, dtype: "float8" not in dtype)
    weights = mh.MoELayer.from_pretrained(KEPT / "modelopt-nvfp4", 0).weights
    assert (expected.down_scale.dtype, weights.down_scale.dtype) == ("float8_e4m3fn", "uint8")
    assert_same_bits(weights.dequantize().down, expected.dequantize().down)


def test_fp8_weights_whose_activations_were_to_stay_plain(edited):
    checkpoint = edited("ct-fp8-channel")
    checkpoint.group["input_activations"] = None
    with pytest.warns(UserWarning, match="leaves the activations of its FP8 weights unquantised"):
        assert_same_weights(checkpoint.load().weights, "ct-fp8-channel")


@pytest.mark.parametrize("name", [W4, "gptq-asym", "awq", "modelopt-fp8", "oss-mxfp4"])
def test_no_setting_passes_in_silence(edited, name):
    checkpoint = edited(name)
    checkpoint.settings |= {"switched_off": None, "novel_setting": 3}
    with pytest.warns(UserWarning, match="has novel_setting, which moe_hal does not know") as caught:
        checkpoint.load()
    assert len(caught) == 1
    checkpoint.settings |= {"novel_setting": None, "rotation": "hadamard"}
    checkpoint.refused("rotation in .* is 'hadamard'")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (W4, {"transform_config": {"config_groups": {"R4": {"type": "hadamard"}}}}),
        (W4, {"sparsity_config": {"format": "sparse-24-bitmask"}}),
        (W4, {"moe_sparsity_config": {"method": "prune", "num_experts": [1]}}),
        (W4, {"format": "marlin-24"}),
        (W4, {"quant_method": "bitsandbytes"}),
        ("gptq-asym", {"bits": 3}),
        ("gptq-asym", {"group_size": 16}),
        ("gptq-asym", {"checkpoint_format": "marlin"}),
        ("gptq-asym", {"is_marlin_format": True}),
        ("gptq-asym", {"pack_dtype": "int16"}),
        ("gptq-asym", {"adapter": {"name": "lora"}}),
        ("awq", {"version": "gemv"}),
        ("awq", {"bits": 8}),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}),
        ("modelopt-nvfp4", {"group_size": 32}),
    ],
)
def test_an_unsupported_setting_is_refused_by_name_before_any_shard(edited, tmp_path, name, changes):
    checkpoint = edited(name)
    checkpoint.settings |= changes
    (tmp_path / "config.json").write_text(json.dumps(checkpoint.config))
    ((key, value),) = changes.items()
    with pytest.raises(ValueError, match=f"{key} in .* is {re.escape(repr(value))}, which moe_hal does not support"):
        mh.MoELayer.from_pretrained(tmp_path, 0)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (W4, {"num_bits": 2}),
        (W4, {"group_size": 48}),
        (W4, {"dynamic": True}),
        ("ct-w8a16", {"symmetric": False}),
        ("ct-mxfp4", {"group_size": 16}),
        ("ct-fp8-channel", {"strategy": "group", "group_size": 32}),
        ("ct-fp8-channel", {"block_structure": [64, 64], "strategy": "block"}),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name(edited, name, changes):
    checkpoint = edited(name)
    checkpoint.group["weights"] |= changes
    checkpoint.refused(f"{next(iter(changes))} in weights of .* which moe_hal does not support")


@pytest.mark.parametrize(
    ("name", "tensor", "value", "message"),
    [
        (W4, f"{UP}.weight_shape", np.array([64, 120]), r"is \[64, 120\]; expected \[64, 128\]"),
        (W4, f"{UP}.weight_zero_point", np.ones((64, 4), "int8"), "has zero points, but the config says symmetric"),
        (W4, f"{UP}.weight_g_idx", np.arange(128, dtype="int32") % 4, "puts inputs in groups by activation order"),
        (NVFP4, f"{UP}.weight_global_scale", np.zeros(1, "float32"), "is 0.0; expected a positive number"),
        ("modelopt-nvfp4", f"{UP}.pre_quant_scale", np.ones(128, "float32"), ".*its config gives no use for"),
    ],
)
def test_a_tensor_that_would_change_the_result_is_named(edited, name, tensor, value, message):
    checkpoint = edited(name)
    checkpoint.tensors[tensor] = value
    checkpoint.refused(f"{BLOCK}{tensor} ?{message}")


@pytest.mark.parametrize("name", sorted(folder.name for folder in KEPT.iterdir()))
def test_a_tensor_that_is_missing_cut_or_of_another_dtype_is_named(edited, name):
    checkpoint = edited(name)
    parts = {
        k: t for k, t in checkpoint.tensors.items() if k.startswith((UP, "experts.down_proj")) and "input" not in k
    }
    assert len(parts) > 1
    for part, tensor in parts.items():
        other = "float32" if tensor.dtype.kind in "iu" else "int32"
        damaged = [np.stack([tensor, tensor], axis=-1), np.zeros(tensor.shape, other)]
        optional = part.endswith(("g_idx", "weight_shape", "bias"))
        for replacement in damaged if optional else [*damaged, None]:
            checkpoint.tensors[part] = replacement
            checkpoint.refused(re.escape(part) + r"\b")
        checkpoint.tensors[part] = tensor


def test_quantised_tensors_with_no_config_are_named(edited):
    checkpoint = edited("awq")
    del checkpoint.config["quantization_config"]
    checkpoint.refused("qweight is quantised in a way that the checkpoint's config does not describe")


@pytest.mark.parametrize("name", ["oss-mxfp4", W4, "ct-w8a16"])
def test_packed_values_are_copied_once(edited, name):
    checkpoint, times = edited(name), 64
    for key in ("intermediate_size", "moe_intermediate_size"):
        checkpoint.config[key] = 64 * times
    for key, tensor in list(checkpoint.tensors.items()):
        if key.endswith("weight_shape") or "shared" in key:
            checkpoint.tensors[key] = None
        elif key.startswith("experts.") and key != "experts.down_proj_bias":
            axis = ("down_proj" in key) + (name == "oss-mxfp4")
            checkpoint.tensors[key] = np.repeat(tensor, times, axis)
    checkpoint.config["shared_expert_intermediate_size"] = 0
    size = sum(tensor.nbytes for tensor in checkpoint.load().weights.tensors().values())
    tracemalloc.start()
    try:
        mh.MoELayer.from_pretrained(checkpoint.folder, 0)
        assert size < tracemalloc.get_traced_memory()[1] < 1.15 * size
    finally:
        tracemalloc.stop()
