"""Each family's layer, loaded from what transformers saves, against transformers' own block."""

import json

import pytest
from made_checkpoints import write_shard
from tiny_models import (
    HIDDEN,
    MODELS,
    VOCABULARY,
    model_type_of,
    moe_block,
    run_block,
    run_layer,
    tiny_model,
    torch,
    transformers,
)

import moe_hal as mh
from moe_hal._models.table import FAMILIES, ROWS
from moe_hal.testing import assert_close, targets

CPUS = targets(platform="cpu")
pytestmark = pytest.mark.filterwarnings("error:.*moe_hal ignores the key")


def edit_config(folder, edit):
    path = folder / "config.json"
    path.write_text(json.dumps(edit(json.loads(path.read_text()))))


def test_every_family_has_a_model():
    assert {FAMILIES[name.partition("-")[0]].models for name in MODELS} == {family.models for family in ROWS}


# One matrix or another is square in each, so that a transposed one would pass every check of shapes.
@pytest.mark.parametrize("width", [HIDDEN, HIDDEN // 2], ids=["H=I", "H=2I"])
@pytest.mark.parametrize("name", MODELS)
def test_layer_matches_the_block(name, width, tmp_path):
    model = tiny_model(name, width=width)
    x, ids = torch.randn(2, 19, HIDDEN), torch.randint(VOCABULARY, (2, 19))
    expected = run_layer(model, 1, x, ids).numpy()
    model.save_pretrained(tmp_path / "published", max_shard_size="100KB")
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert (tmp_path / "published" / "model.safetensors.index.json").exists()

    for folder in tmp_path.iterdir():
        if name.endswith("kimi"):  # transformers runs Kimi-K2 with DeepSeek-V3's classes
            edit_config(folder, lambda config: config | {"model_type": "kimi_k2"})
        for target in CPUS if (width, folder.name) == (HIDDEN, "published") else CPUS[:1]:
            layer = mh.MoELayer.from_pretrained(folder, layer=1, framework=target.framework, device="cpu")
            assert_close(layer(target.tensor(x.numpy()), token_ids=target.tensor(ids.numpy())), expected)
    assert mh.RouterConfig.from_model_config(model.config) == layer.config


@pytest.mark.parametrize("width", [HIDDEN, HIDDEN // 2], ids=["H=I", "H=2I"])
def test_qwen3_vl_as_published_has_its_stacks_transposed(width, tmp_path):
    model, x = tiny_model("qwen3_vl_moe", width=width), torch.randn(1, 19, HIDDEN)
    model.config.save_pretrained(tmp_path)
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    write_shard(
        tmp_path / "model.safetensors", {k: v.swapaxes(1, 2) if ".experts." in k else v for k, v in tensors.items()}
    )
    assert_close(mh.MoELayer.from_pretrained(tmp_path, 1)(x.numpy()), run_layer(model, 1, x))


@pytest.mark.parametrize(
    ("name", "key", "prefix"),
    [
        ("deepseek_v3", "num_nextn_predict_layers", "model.layers.2.mlp."),
        ("deepseek_v4", "num_nextn_predict_layers", "mtp.0.ffn."),
        ("glm4_moe_lite", "num_nextn_predict_layers", "model.layers.2.mlp."),
        ("qwen3_5_moe", "mtp_num_hidden_layers", "mtp.layers.0.mlp."),
    ],
)
def test_the_multi_token_prediction_block_follows_the_last_layer(name, key, prefix, tmp_path):
    """transformers leaves it out of a model, so the last block stands in for it, with its signs flipped."""
    model, x = tiny_model(name, **{key: 1}), torch.randn(1, 19, HIDDEN)
    model.config.save_pretrained(tmp_path)
    tensors = {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
    tensors |= {prefix + name: tensor.neg_().numpy() for name, tensor in moe_block(model, 1).state_dict().items()}
    write_shard(tmp_path / "model.safetensors", tensors)
    assert_close(mh.MoELayer.from_pretrained(tmp_path, 2)(x.numpy()), run_layer(model, 1, x))
    with pytest.raises(ValueError, match="layer is 3; expected 0 to 2"):
        mh.MoELayer.from_pretrained(tmp_path, 3)


@pytest.mark.parametrize(
    "name",
    [
        "deepseek_v3",
        "ernie4_5_moe",
        "glm4_moe_lite",
        "lfm2_moe",
        "llama4_text",
        "minimax_m3_vl",
        "nemotron_h",
        "qwen3_moe",
        "step3p7",
    ],
)
def test_a_layer_that_transformers_builds_dense_is_refused(name, tmp_path):
    model = tiny_model(name)
    assert not hasattr(moe_block(model, 0), "experts")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"layer 0 is dense; .* MoE layers: 1"):
        mh.MoELayer.from_pretrained(tmp_path, layer=0)


def test_a_hash_table_that_names_no_expert_is_refused(tmp_path):
    model = tiny_model("deepseek_v4")
    moe_block(model, 0).gate.tid2eid[7, 0] = 16
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="tid2eid has ids 0 to 16; expected 0 to 15"):
        mh.MoELayer.from_pretrained(tmp_path, 0)


def test_llama4_with_its_vision_tower(tmp_path):
    text = tiny_model("llama4_text")
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    vision |= dict(vision_output_dim=16, projector_input_dim=16, projector_output_dim=16)
    config = transformers.Llama4Config(text_config=text.config.to_dict(), vision_config=vision)
    model = transformers.Llama4ForConditionalGeneration(config)
    model.language_model.load_state_dict(text.state_dict())
    model.save_pretrained(tmp_path)
    x = torch.randn(1, 19, HIDDEN)
    assert_close(mh.MoELayer.from_pretrained(tmp_path, 1)(x.numpy()), run_block(moe_block(text, 1), x))


def test_a_key_that_transformers_ignores_is_ignored_with_a_warning(tmp_path):
    model = tiny_model("deepseek_v2")
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config | {"norm_topk_prob": True})
    with pytest.warns(UserWarning, match="norm_topk_prob is True"):
        layer = mh.MoELayer.from_pretrained(tmp_path, 1)
    x = torch.randn(1, 19, HIDDEN)
    assert_close(layer(x.numpy()), run_block(moe_block(model, 1), x))


@pytest.mark.parametrize("model_type", sorted({name.partition("-")[0] for name in MODELS} - {"kimi_k25"}))
def test_absent_keys_get_the_defaults_of_transformers(model_type):
    needed = {"moe_k": 3} if model_type == "ernie4_5_moe" else {"num_experts_per_tok": 3}
    full = transformers.AutoConfig.for_model(model_type_of(model_type)).get_text_config().to_dict() | needed
    bare = {"model_type": model_type, **needed}
    assert mh.RouterConfig.from_model_config(bare) == mh.RouterConfig.from_model_config(full)
