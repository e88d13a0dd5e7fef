"""A checkpoint that cannot be loaded faithfully is refused, with its cause."""

import json
import os

import numpy as np
import pytest
from made_checkpoints import FP8, make_config, make_tensors, write_checkpoint

import moe_hal as mh

pytest.importorskip("safetensors")

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n"
WEIGHT = "experts.3.up_proj.weight"


def refused(folder, message, error=ValueError, layer=1, **options):
    with pytest.raises(error, match=message):
        mh.MoELayer.from_pretrained(folder, layer, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "model_type in .* is 'llama', which moe_hal does not support; expected deepseek_v2"),
        ({"model_type": None}, "gives no model_type"),
        ({"model_type": ["mixtral"]}, r"is \['mixtral'\]"),
        ({"hidden_size": None}, "gives no hidden_size"),
        ({"hidden_act": "relu2"}, "hidden_act in .* is 'relu2'"),
        ({"num_experts_per_tok": 2.5}, "num_experts_per_tok in .* is 2.5; expected a whole number"),
        ({"num_experts_per_tok": True}, "num_experts_per_tok in .* is True"),
        ({"num_experts_per_tok": float("nan")}, "num_experts_per_tok in .* is nan"),
        ({"num_experts_per_tok": 5}, "top_k is 5; expected at most 4"),
        ({"n_group": 3}, "n_group is 3; expected a divisor"),
        ({"n_routed_experts": 10**400}, "n_routed_experts in .* from 1 to 65536"),
        ({"moe_intermediate_size": 1 << 40}, "moe_intermediate_size in .* from 1 to 1048576"),
        ({"routed_scaling_factor": float("inf")}, "routed_scaling_factor in .* is inf"),
        ({"norm_topk_prob": "maybe"}, "norm_topk_prob in .* is 'maybe'; expected true or false"),
        ({"text_config": 3}, "text_config in .* is 3; expected an object"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method in .* is 'hqq'"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "is 'compressed-tensors'"),
        ({"quantization_config": {"load_in_4bit": True}}, "load_in_4bit"),
        (
            {"quantization_config": FP8 | {"weight_block_size": [1, 32]}},
            r"weight_block_size in .* is \[1, 32\], an fp8",
        ),
        ({"quantization_config": FP8 | {"weight_block_size": [64, 64]}}, r"weight_block_size in .* is \[64, 64\]"),
        ({"quantization_config": FP8 | {"activation_scheme": "static"}}, "is 'static'"),
        ({"quantization_config": FP8 | {"fmt": "e5m2"}}, "is 'e5m2'"),
        ({"quantization": {"bits": 4}}, "has quantization {'bits': 4}"),
    ],
)
def test_a_bad_config_is_refused_before_any_weights_are_needed(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(make_config(**changes)))
    refused(tmp_path, message)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not valid JSON"),
        (b'{"model_type": "mix', "is not valid JSON"),
        (b"[" * 200_000, "is not valid JSON"),
        (b"[]", "holds a list"),
        (LFS_POINTER, "Git LFS pointer"),
    ],
    ids=["empty", "cut", "deep", "list", "lfs"],
)
def test_a_config_that_is_no_json_object(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    refused(tmp_path, f"config.json.* {message}")


def test_bad_arguments(tmp_path):
    write_checkpoint(tmp_path)
    refused(tmp_path, "layer 0 is dense; expected one of this model's MoE layers: 1, 2", layer=0)
    refused(tmp_path, "layer is 3; expected 0 to 2", layer=3)
    refused(tmp_path, "layer is -1", layer=-1)
    refused(tmp_path, "layer is '1'", TypeError, layer="1")
    refused(tmp_path, "framework is 'jax'", framework="jax")
    refused(tmp_path, "dtype is 'int8'", dtype="int8")
    refused(tmp_path, "device is 'cuda'; expected one that numpy has: cpu", device="cuda")
    refused(tmp_path, "revision is 'main', but .* is a local folder", revision="main")
    refused(tmp_path, "parallel is a int", TypeError, parallel=2)
    refused(tmp_path / "config.json", "is a file; expected the folder", NotADirectoryError)
    refused(str(tmp_path / "absent"), "is neither a folder nor", FileNotFoundError)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({WEIGHT: None}, f"tensor model.layers.1.mlp.{WEIGHT} is missing"),
        ({"gate.e_score_correction_bias": None}, "e_score_correction_bias is missing"),
        ({"shared_experts.down_proj.weight": None}, "shared_experts.down_proj.weight is missing"),
        ({WEIGHT: np.zeros((127, 128), "bfloat16")}, rf"{WEIGHT} has shape \[127, 128\]; expected \[128, 128\]"),
        ({WEIGHT: np.zeros((128, 128), "int32")}, f"{WEIGHT} has dtype int32"),
        ({WEIGHT: np.zeros((128, 128), "float8_e4m3fn")}, f"{WEIGHT} has dtype float8_e4m3fn"),
        ({f"{WEIGHT}_scale": np.ones(1, "float32")}, f"{WEIGHT}_scale, which its config gives no use for"),
        ({"experts.8.up_proj.weight": np.ones(1, "float32")}, "experts.8.up_proj.weight, which its config"),
    ],
)
def test_bad_tensors(tmp_path, changes, message):
    tensors = {name: array for name, array in (make_tensors() | changes).items() if array is not None}
    refused(write_checkpoint(tmp_path, tensors=tensors), message)


def test_sizes_that_the_files_do_not_back_are_never_allocated(tmp_path):
    refused(write_checkpoint(tmp_path, make_config(1 << 20)), r"has shape \[128, 128\]; expected \[1048576, 128\]")


def test_a_value_that_float16_cannot_hold(tmp_path):
    tensors = make_tensors() | {WEIGHT: np.full((128, 128), 1e6, "bfloat16")}
    refused(write_checkpoint(tmp_path, tensors=tensors), "beyond float16's range", dtype="float16")


def test_fp8_without_its_scales(tmp_path):
    tensors = make_tensors(dtype="float8_e4m3fn")
    del tensors[f"{WEIGHT}_scale_inv"]
    refused(write_checkpoint(tmp_path, make_config(quantization_config=FP8), tensors), "weight_scale_inv is missing")


def test_stacked_fp8_whose_blocks_are_ambiguous(tmp_path):
    tensors = make_tensors(96, "float8_e4m3fn") | {"experts.gate_up_proj": np.zeros((8, 192, 128), "float8_e4m3fn")}
    refused(write_checkpoint(tmp_path, make_config(96, quantization_config=FP8), tensors), "stacked FP8 with I = 96")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-1], "truncated or corrupt"),
        (lambda content: content[:20], "truncated or corrupt"),
        (lambda content: b"", "truncated or corrupt"),
        (lambda content: b"\xff" * 8 + content[8:], "truncated or corrupt"),
        (lambda content: LFS_POINTER, "a Git LFS pointer"),
    ],
    ids=["last-byte", "header", "empty", "huge-header", "lfs"],
)
def test_a_damaged_shard(tmp_path, damage, message):
    shard = write_checkpoint(tmp_path, sharded=True) / "3.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    refused(tmp_path, f"3.safetensors is {message}")


def test_a_missing_shard(tmp_path):
    (write_checkpoint(tmp_path, sharded=True) / "3.safetensors").unlink()
    refused(tmp_path, "has no file 3.safetensors", FileNotFoundError)
    os.mkfifo(tmp_path / "3.safetensors")  # opening it would hang
    refused(tmp_path, "has no file 3.safetensors", FileNotFoundError)


@pytest.mark.parametrize("shard", ["../3.safetensors", "a/../../3.safetensors", "..\\3.safetensors", "C:\\3", "{}"])
def test_an_index_that_points_outside_its_folder(tmp_path, shard):
    folder = write_checkpoint(tmp_path / "model", sharded=True)
    outside = (folder / "3.safetensors").rename(tmp_path / "3.safetensors")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"3.safetensors"', json.dumps(shard.format(outside))))
    refused(folder, "points outside its folder")


def test_an_index_that_does_not_fit_its_shards(tmp_path):
    index = write_checkpoint(tmp_path, sharded=True) / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"3.safetensors"', '"4.safetensors"'))
    refused(tmp_path, "is missing from .*4.safetensors, where the index puts it")
    index.write_text('{"weight_map": {"a": 1}}')
    refused(tmp_path, "has no valid weight_map")


def test_pickles_and_a_checkpoints_own_code_are_left_alone(tmp_path):
    write_checkpoint(tmp_path, make_config(auto_map={"AutoConfig": "modeling.Config"}))
    (tmp_path / "modeling.py").write_text("raise SystemExit('the code of a checkpoint ran')")
    assert mh.MoELayer.from_pretrained(tmp_path, 1).weights.num_experts == 8
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    refused(tmp_path, "reads only safetensors", FileNotFoundError)


@pytest.mark.parametrize(
    ("name", "message", "error"),
    [
        ("absent.safetensors", "has no file absent.safetensors", FileNotFoundError),
        ("pytorch_model.bin", "transformers_weights in .* expected the name of a safetensors file", ValueError),
        ("../model.safetensors", "transformers_weights in .* points outside its folder", ValueError),
    ],
)
def test_other_weights_never_stand_in_for_the_named_ones(tmp_path, name, message, error):
    refused(write_checkpoint(tmp_path, make_config(transformers_weights=name)), message, error)
