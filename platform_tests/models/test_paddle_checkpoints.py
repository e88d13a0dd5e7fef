"""Baidu's `-Paddle` checkpoints and what PaddleFormers saves, against float64 on the stored values."""

import json

import numpy as np
import pytest
from made_checkpoints import write_shard

import moe_hal as mh
from moe_hal.testing import assert_close, to_numpy

pytest.importorskip("safetensors")
pytestmark = pytest.mark.filterwarnings("error:.*moe_hal ignores the key")

TOP_K = 3
# With E = H and a square matrix in every expert, a transposed tensor would pass the checks of shapes.
SIZES = pytest.mark.parametrize(("hidden", "width"), [(32, 32), (32, 16)], ids=["H=I", "H=2I"])
PADDLEFORMERS = {"torch_dtype": "bfloat16", "paddleformers_version": "1.2.0"}
MIXED_FP8 = {"quantization": "mix_quant", "moe_quant_type": "block_wise_fp8", "dense_quant_type": "block_wise_fp8"}


def ernie_config(experts, hidden, width, **more):
    sizes = {"moe_num_experts": experts, "hidden_size": hidden, "moe_intermediate_size": width, "moe_k": TOP_K}
    paddle = {"moe_gate": "topk", "moe_capacity": [64, 64, 64], "moe_use_aux_free": True, "use_bias": False}
    return {
        "model_type": "ernie4_5_moe",
        "num_hidden_layers": 2,
        "moe_num_shared_experts": 1,
        **sizes,
        **paddle,
        **more,
    }


def ernie_tensors(experts, hidden, width, mlp_dtype="bfloat16"):
    """As Paddle holds them: [in, out], with the gate before the up projection."""
    rng = np.random.default_rng(0)
    tensors = {
        "gate.weight": rng.normal(0, hidden**-0.5, (hidden, experts)).astype("float32"),
        "moe_statics.e_score_correction_bias": rng.normal(0, 0.02, (1, experts)).astype("float32"),
    }
    for mlp in [*(f"experts.{expert}" for expert in range(experts)), "shared_experts"]:
        for name, shape in (("up_gate_proj", (hidden, 2 * width)), ("down_proj", (width, hidden))):
            tensors[f"{mlp}.{name}.weight"] = rng.normal(0, shape[0] ** -0.5, shape).astype(mlp_dtype)
    return tensors


def in_float64(tensors, x, score=lambda logits: np.exp(logits) / np.exp(logits).sum()):
    tensors = {name: array.astype(np.float64) for name, array in tensors.items()}

    def mlp(name, row):
        gate, up = np.split(row @ tensors[f"{name}.up_gate_proj.weight"], 2)
        return (gate / (1 + np.exp(-gate)) * up) @ tensors[f"{name}.down_proj.weight"]

    def token(row):
        scores = score(row @ tensors["gate.weight"])
        chosen = np.argsort(-(scores + tensors.get("moe_statics.e_score_correction_bias", 0)).ravel())[:TOP_K]
        routed = sum(scores[expert] * mlp(f"experts.{expert}", row) for expert in chosen) / scores[chosen].sum()
        return routed + (mlp("shared_experts", row) if "shared_experts.down_proj.weight" in tensors else 0)

    return np.stack([token(row) for row in x.astype(np.float64)])


def unfused(tensors):
    split = {name: array for name, array in tensors.items() if "up_gate_proj" not in name}
    for name in tensors.keys() - split.keys():
        for part, half in zip(("gate_proj", "up_proj"), np.split(tensors[name], 2, axis=1), strict=True):
            split[name.replace("up_gate_proj", part)] = half
    return split


def transposed(tensors, but=()):
    return {name: array if name.endswith(("bias", *but)) else array.T for name, array in tensors.items()}


def load(folder, config, tensors, model="model", writer=None, **options):
    (folder / "config.json").write_text(json.dumps(config))
    named = {f"{model}.layers.1.mlp.{name}": array for name, array in tensors.items()}
    write_shard(folder / "model.safetensors", named, writer and {"format": writer})
    return mh.MoELayer.from_pretrained(folder, 1, **options)


def tokens(hidden, dtype="float32"):
    return np.random.default_rng(1).standard_normal((24, hidden)).astype(dtype)


@SIZES
@pytest.mark.parametrize(("model", "stored"), [("ernie", "uint16"), ("model", "bfloat16"), ("model", "uint16")])
def test_bf16_as_published(target, tmp_path, hidden, width, model, stored):
    tensors, x = ernie_tensors(hidden, hidden, width), tokens(hidden, "bfloat16")
    saved = {name: array.view(stored) if "proj" in name else array for name, array in tensors.items()}
    config = ernie_config(hidden, hidden, width, dtype="bfloat16")
    layer = load(tmp_path, config, saved, model, framework=target.framework, device=str(target.device))
    assert_close(layer(target.tensor(x)), in_float64(tensors, x))


# Each is a config's marks, its shard's, and what becomes of the tensors.
SAVES = {
    "paddleformers": (PADDLEFORMERS | {"source": "paddle"}, "np", dict),
    "paddleformers-unfused": (PADDLEFORMERS | {"source": "paddle"}, "np", unfused),
    "paddleformers-default": (PADDLEFORMERS, None, lambda tensors: transposed(unfused(tensors))),
    "paddleformers-default-again": (PADDLEFORMERS | {"source": "paddle"}, None, lambda t: transposed(unfused(t))),
    "paddleformers-save_to_hf": (PADDLEFORMERS, "pt", lambda tensors: transposed(tensors, ["up_gate_proj.weight"])),
    "paddle-with-torch_dtype": ({"torch_dtype": "bfloat16"}, "np", dict),
    "paddle-unfused": ({"dtype": "bfloat16"}, None, unfused),
    "torch-fused": ({"torch_dtype": "bfloat16"}, "pt", transposed),
    "transformers-5": ({"dtype": "bfloat16", "transformers_version": "5.0.0"}, None, lambda t: transposed(unfused(t))),
}


@SIZES
@pytest.mark.parametrize("save", SAVES)
def test_the_format_gives_the_orientation(tmp_path, hidden, width, save):
    (marks, writer, convert), tensors, x = SAVES[save], ernie_tensors(hidden, hidden, width), tokens(hidden)
    layer = load(
        tmp_path, ernie_config(hidden, hidden, width, **marks), convert(tensors), writer=writer, dtype="float32"
    )
    assert_close(layer(x), in_float64(tensors, x))


@SIZES
@pytest.mark.parametrize("save_to_hf", [False, True])
def test_paddleformers_never_transposes_stacked_experts(tmp_path, hidden, width, save_to_hf):
    tensors = {k: v for k, v in ernie_tensors(hidden, hidden, width).items() if k.startswith(("gate", "experts"))}
    saved = {"gate.weight": tensors["gate.weight"].T if save_to_hf else tensors["gate.weight"]}
    for stack, name in (("gate_up_proj", "up_gate_proj"), ("down_proj", "down_proj")):
        saved[f"experts.{stack}"] = np.stack([tensors[f"experts.{e}.{name}.weight"] for e in range(hidden)])
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 2, "num_experts_per_tok": TOP_K, "norm_topk_prob": True}
    config |= {"num_experts": hidden, "hidden_size": hidden, "moe_intermediate_size": width, **PADDLEFORMERS}
    layer = load(tmp_path, config, saved, writer="pt" if save_to_hf else "np", dtype="float32")
    assert_close(layer(tokens(hidden)), in_float64(tensors, tokens(hidden)))


@pytest.mark.parametrize(("model_type", "router_is_transposed"), [("glm4_moe", False), ("deepseek_v3", True)])
def test_paddleformers_keeps_glms_router_as_pytorch_does(tmp_path, model_type, router_is_transposed):
    tensors, x = ernie_tensors(32, 32, 32), tokens(32)
    saved = unfused(tensors) | ({} if router_is_transposed else {"gate.weight": tensors["gate.weight"].T})
    saved["gate.e_score_correction_bias"] = saved.pop("moe_statics.e_score_correction_bias")[0]
    config = {"model_type": model_type, "num_hidden_layers": 2, "first_k_dense_replace": 1, "n_group": None}
    config |= {"topk_group": None, "routed_scaling_factor": 1, "num_experts_per_tok": TOP_K, "n_routed_experts": 32}
    config |= {"hidden_size": 32, "moe_intermediate_size": 32, "source": "paddle", **PADDLEFORMERS}
    layer = load(tmp_path, config, saved, writer="np", dtype="float32")
    assert_close(layer(x), in_float64(tensors, x, lambda logits: 1 / (1 + np.exp(-logits))))


def test_a_format_that_the_shapes_contradict_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"up_gate_proj.weight has shape \[64, 32\]; expected \[32, 64\]"):
        load(tmp_path, ernie_config(32, 32, 32, dtype="bfloat16"), transposed(ernie_tensors(32, 32, 32)))


def test_a_square_matrix_from_an_unknown_paddleformers_is_refused(tmp_path):
    config = ernie_config(32, 32, 16, **PADDLEFORMERS | {"paddleformers_version": "9.0"})
    with pytest.raises(ValueError, match="square up_gate_proj"):
        load(tmp_path, config, transposed(ernie_tensors(32, 32, 16)), writer="pt")


def test_no_selection_bias_without_moe_use_aux_free(tmp_path):
    config, tensors = ernie_config(8, 32, 16, dtype="bfloat16", moe_use_aux_free=False), ernie_tensors(8, 32, 16)
    with pytest.raises(ValueError, match="e_score_correction_bias, which its config gives no use for"):
        load(tmp_path, config, tensors)
    del tensors["moe_statics.e_score_correction_bias"]
    assert_close(load(tmp_path, config, tensors, dtype="float32")(tokens(32)), in_float64(tensors, tokens(32)))


@pytest.mark.parametrize(("hidden", "width"), [(256, 256), (256, 128), (256, 96)], ids=["H=I", "H=2I", "I=96"])
def test_block_fp8(target, tmp_path, hidden, width):
    if not target.fw.has_dtype("float8_e4m3fn"):
        pytest.skip(f"{target.framework} {target.fw.version} has no FP8 tensors")
    tensors, rng, saved = ernie_tensors(4, hidden, width, "float64"), np.random.default_rng(2), {}
    for name, array in tensors.items():
        if "proj" not in name:
            saved[name] = array
            continue
        scale = rng.uniform(1e-3, 4e-3, [-(-size // 128) for size in array.shape]).astype("float32")
        bits = (array * 400).astype("float8_e4m3fn")
        saved[name.replace("weight", "quant_weight")], saved[f"{name}_scale"] = bits.view("int8"), scale
        tensors[name] = bits.astype(np.float64) * np.kron(scale, np.ones((128, 128)))[: len(bits), : bits.shape[1]]
    config = ernie_config(4, hidden, width, dtype="bfloat16", quantization_config=MIXED_FP8)
    layer = load(tmp_path, config, saved, "ernie", framework=target.framework, device=str(target.device))
    assert layer.weights.quantization == layer.shared.quantization == "fp8_block"
    plain = layer.weights.dequantize()
    for stack, name in ((plain.gate_up, "up_gate_proj"), (plain.down, "down_proj")):
        matrix = to_numpy(stack)[3] if plain.layout == "in_out" else to_numpy(stack)[3].T
        np.testing.assert_allclose(matrix, tensors[f"experts.3.{name}.weight"], rtol=1e-6)
    # Rounding to e4m3 costs 2.7% in each of the gate, the up projection and the activation.
    x = tokens(hidden, "bfloat16")
    assert_close(layer(target.tensor(x)), in_float64(tensors, x), 0.06)


def test_fastdeploys_other_formats_are_refused_by_name(tmp_path):
    config = ernie_config(8, 32, 16, dtype="bfloat16", quantization_config=MIXED_FP8 | {"moe_quant_type": "w4a8"})
    with pytest.raises(ValueError, match=r"moe_quant_type in .* is 'w4a8'"):
        load(tmp_path, config, ernie_tensors(8, 32, 16))
