"""What `MoELayer.from_pretrained` reads, and what it makes of it."""

import codecs
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from made_checkpoints import (
    EXPERTS,
    FP8,
    MLPS,
    ROUTER,
    decoded,
    expected_output,
    hidden_states,
    make_config,
    make_tensors,
    write_checkpoint,
)

import moe_hal as mh
from moe_hal.testing import assert_close, assert_same_bits, to_numpy

pytest.importorskip("safetensors")


def load(folder, target=None, **options):
    where = {} if target is None else {"framework": target.framework, "device": str(target.device)}
    return mh.MoELayer.from_pretrained(folder, layer=1, **where, **options)


@pytest.mark.parametrize("sharded", [False, True])
def test_deepseek_format(target, tmp_path, sharded):
    layer, x = load(write_checkpoint(tmp_path, sharded=sharded), target), hidden_states()
    assert layer.config == ROUTER
    assert_close(layer(target.tensor(x)), expected_output(make_tensors(), x))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_dtype_converts_the_experts_and_never_the_selection_bias(target, tmp_path, dtype):
    tensors = make_tensors(dtype="float32")
    layer = load(write_checkpoint(tmp_path, tensors=tensors), target, dtype=dtype)
    assert_same_bits(to_numpy(layer.weights.down)[3], tensors["experts.3.down_proj.weight"].astype(dtype))
    assert target.fw.dtype(layer.shared.gate_up) == dtype
    assert_same_bits(layer.selection_bias, tensors["gate.e_score_correction_bias"])


def test_dtype_and_device_may_be_the_frameworks_own_objects(target, tmp_path):
    like = target.tensor([1], "float16")
    device = like.place if target.framework == "paddle" else getattr(like, "device", None)
    layer = mh.MoELayer.from_pretrained(write_checkpoint(tmp_path), 1, target.framework, device, like.dtype)
    assert (layer.weights.down.dtype, target.fw.device(layer.weights.down)) == (like.dtype, target.device)


def test_the_layer_does_not_depend_on_its_files(tmp_path):
    layer, x = load(write_checkpoint(tmp_path)), hidden_states()
    before = layer(x)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    assert_same_bits(layer(x), before)
    layer.router_weight[:] = layer.weights.down[:] = 0  # and it can be updated in place


def test_loading_needs_no_framework(tmp_path):
    write_checkpoint(tmp_path, make_config(quantization_config=FP8), make_tensors(dtype="float8_e4m3fn"))
    program = (
        "import sys, moe_hal; moe_hal.MoELayer.from_pretrained(sys.argv[1], 1);"
        "assert not {'torch', 'paddle', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, cwd=mh.__path__[0] + "/..")


@pytest.mark.parametrize("width", [128, 200])
def test_fp8_keeps_every_block_with_its_own_scale(target, tmp_path, width):
    if not target.fw.has_dtype("float8_e4m3fn"):
        pytest.skip(f"{target.framework} {target.fw.version} has no FP8 tensors")
    tensors = make_tensors(width, "float8_e4m3fn")
    layer = load(write_checkpoint(tmp_path, make_config(width, quantization_config=FP8), tensors), target)
    assert layer.weights.quantization == layer.shared.quantization == "fp8_block"
    for weights, mlps in ((layer.weights, MLPS[:-1]), (layer.shared, MLPS[-1:])):
        plain = weights.dequantize()
        for gate_up, down, mlp in zip(to_numpy(plain.gate_up), to_numpy(plain.down), mlps, strict=True):
            for name, matrix in zip(("gate", "up", "down"), (*np.split(gate_up, 2), down.T), strict=True):
                stored = decoded(tensors, f"{mlp}.{name}_proj.weight")
                np.testing.assert_allclose(matrix[:width], stored.T if name == "down" else stored, rtol=1e-6)
                assert not matrix[width:].any()
    # Rounding to e4m3 costs 2.7% in each of the gate, the up projection and the activation.
    x = hidden_states()
    assert_close(layer(target.tensor(x)), expected_output(tensors, x), 0.06)


def test_stacked_fp8_with_bf16_scales_equals_separate_experts(tmp_path):
    config = make_config(quantization_config=FP8 | {"scale_fmt": "ue8m0", "fmt": "float8_e4m3fn"})
    tensors = {
        k: v.astype("bfloat16") if "scale_inv" in k else v for k, v in make_tensors(128, "float8_e4m3fn").items()
    }
    separate = load(write_checkpoint(tmp_path / "separate", config, tensors), dtype="bfloat16")
    w = separate.weights
    stacked = {k: v for k, v in tensors.items() if not k.startswith("experts.")}
    stacked |= {"experts.gate_up_proj": w.gate_up, "experts.gate_up_proj_scale_inv": w.gate_up_scale}
    stacked |= {"experts.down_proj": w.down, "experts.down_proj_scale_inv": w.down_scale}
    layer = load(write_checkpoint(tmp_path / "stacked", config, stacked))
    assert layer.weights.power_of_two_scales and layer.shared.power_of_two_scales
    assert_same_bits(layer(hidden_states()), separate(hidden_states()))


@pytest.mark.parametrize("local", [(5, 2, 5), ()])
def test_an_expert_parallel_rank_reads_only_its_own_experts(tmp_path, local):
    write_checkpoint(tmp_path, sharded=True)
    for expert in set(range(EXPERTS)) - set(local):
        (tmp_path / f"{expert}.safetensors").unlink()
    layer = load(tmp_path, parallel=SimpleNamespace(num_experts=EXPERTS, local_experts=local, experts=None, shard=None))
    assert (layer.weights is None) == (not local)
    for slot, expert in enumerate(local):
        assert_same_bits(layer.weights.down[slot], make_tensors()[f"experts.{expert}.down_proj.weight"])


@pytest.mark.parametrize("kind", ["expert", "tensor"])
def test_a_parallel_layer_adds_the_shared_expert_once(target, tmp_path, kind):
    """In a group of one, with the experts out of order. platform_tests/parallel has the real processes."""
    placement = mh.parallel.Placement(range(EXPERTS)[::-1], 1)
    parallel = (
        mh.parallel.ExpertParallel(EXPERTS, placement=placement) if kind == "expert" else mh.parallel.TensorParallel()
    )
    layer, x = load(write_checkpoint(tmp_path), target, parallel=parallel), hidden_states()
    assert_close(layer(target.tensor(x)), expected_output(make_tensors(), x))


def test_only_the_layers_shards_are_downloaded_and_all_from_one_commit(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    remote, snapshot, fetched = write_checkpoint(tmp_path / "remote", sharded=True), tmp_path / "c0ffee", {}
    (remote / "layer2.safetensors").touch()
    snapshot.mkdir()

    def download(repo, name, revision):
        if not (remote / name).exists():
            raise hub.utils.EntryNotFoundError(name)
        fetched[name] = revision
        return shutil.copy(remote / name, snapshot)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert load("someone/model", revision="v1").config == ROUTER
    assert fetched.pop("config.json") == "v1"
    assert fetched == {
        p.name: "c0ffee" for p in remote.iterdir() if p.name not in ("config.json", "layer2.safetensors")
    }


STALE = {name: np.zeros_like(array) for name, array in make_tensors().items()}


@pytest.mark.parametrize("sharded", [False, True])
def test_the_weights_that_the_config_names_win_over_stale_ones(tmp_path, sharded):
    usual = "model.safetensors.index.json" if sharded else "model.safetensors"
    named = usual.replace("model", "tuned")
    (write_checkpoint(tmp_path, sharded=sharded) / usual).rename(tmp_path / named)
    write_checkpoint(tmp_path, make_config(transformers_weights=named), STALE)
    assert_close(load(tmp_path)(hidden_states()), expected_output(make_tensors(), hidden_states()))


def test_a_single_file_beside_shards_is_read_with_a_warning(tmp_path):
    write_checkpoint(write_checkpoint(tmp_path, tensors=STALE, sharded=True))
    with pytest.warns(UserWarning, match="one of them may be stale"):
        assert_close(load(tmp_path)(hidden_states()), expected_output(make_tensors(), hidden_states()))


CLEAN = json.dumps(make_config(), indent=2)
AS_SAVED = {
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-be-no-bom": CLEAN.encode("utf-16-be"),
    "windows-1252": json.dumps(make_config(_name_or_path="C:\\Users\\Zoë"), ensure_ascii=False).encode("cp1252"),
    "floats": {key: float(value) if type(value) is int else value for key, value in make_config().items()},
    "quoted": {key: str(value) for key, value in make_config().items()},
    "shouted": make_config(hidden_act=" SiLU", norm_topk_prob="TRUE"),
    "nulls": make_config(quantization_config=None, text_config=None, hidden_act=None, scoring_func=None),
    "nested": {"model_type": "some_vlm", "hidden_size": 4, "text_config": make_config()},
    "nested-untyped": {"model_type": "deepseek_v3", "text_config": make_config(model_type=None)},
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_config_as_people_save_it_loads_like_a_clean_one(tmp_path, form):
    clean, content = load(write_checkpoint(tmp_path)), AS_SAVED[form]
    (tmp_path / "config.json").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    assert_same_bits(load(tmp_path)(hidden_states()), clean(hidden_states()))
    assert mh.RouterConfig.from_model_config(tmp_path) == ROUTER


def test_null_switches_off_groups_and_the_shared_expert(tmp_path):
    tensors = {name: array for name, array in make_tensors().items() if "shared" not in name}
    layer = load(write_checkpoint(tmp_path, make_config(n_group=None, topk_group=None, n_shared_experts=None), tensors))
    assert (layer.config.n_group, layer.config.topk_group, layer.shared) == (1, 1, None)
