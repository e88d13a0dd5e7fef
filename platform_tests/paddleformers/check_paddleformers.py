"""`accelerate` on small random models of the real PaddleFormers. `nox -s paddleformers` runs this file.

It needs a process of its own, because PaddleFormers imports its trainers' packages, which are mocked here.
"""

import copy
import functools
import importlib
import importlib.abc
import importlib.machinery
import sys
from unittest.mock import MagicMock

import numpy as np
import paddle
import pytest

import moe_hal as mh
from moe_hal.integrations.paddleformers import accelerate
from moe_hal.testing import assert_close, relative_error

UNUSED = {
    *("GPUtil", "aistudio_sdk", "binpacking", "datasets", "fast_dataindex", "importlib_metadata", "librosa"),
    *("modelscope", "multiprocess", "omegaconf", "orjson", "paddlecodec", "paddlefleet_ops", "pandas", "scipy"),
    *("sklearn", "tiktoken", "visualdl"),
}


class Mocks(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for packages that no forward pass uses, and for the models' PaddleFleet variants."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in UNUSED or name.endswith(".gpt_provider"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, GPTModelProvider=type("Provider", (), {"transform_rules": {}}))

    def exec_module(self, module):
        pass


sys.modules["torch"] = None  # as PaddleFormers' own programs do
sys.meta_path.insert(0, Mocks())

SIZES = dict(hidden_size=32, intermediate_size=48, moe_intermediate_size=24, num_hidden_layers=2, vocab_size=50)
SIZES |= dict(num_attention_heads=2, num_key_value_heads=2, head_dim=16, num_experts_per_tok=3, pad_token_id=0)
SIZES |= dict(fuse_rms_norm=False)  # Paddle has that kernel only for GPUs
GLM = dict(n_routed_experts=16, first_k_dense_replace=1, n_shared_experts=2, num_nextn_predict_layers=0)
FAMILIES = {
    "qwen3_moe": ("Qwen3Moe", dict(num_experts=16, norm_topk_prob=True)),
    "glm4_moe": ("Glm4Moe", GLM | dict(n_group=4, topk_group=2, routed_scaling_factor=2.5)),
}
PROMPT = paddle.arange(3, 27).reshape([2, 12])


def tiny_model(family, stacked, seed=0, **overrides):
    prefix, values = FAMILIES[family]
    code = importlib.import_module(f"paddleformers.transformers.{family}.modeling")
    paddle.seed(seed)
    config = getattr(code, f"{prefix}Config")(**SIZES | values | overrides, fd_fallback=stacked)
    model = getattr(code, f"{prefix}ForCausalLMDeprecated")(config)
    for name, tensor in model.state_dict().items():
        if ".mlp." in name:
            tensor.set_value(paddle.randn(tensor.shape) * (0.03 if "e_score" in name else 0.2))
    model.eval()
    return model


@pytest.fixture(params=[(f, s) for f in FAMILIES for s in (False, True)], ids=lambda p: f"{p[0]}-stacked={p[1]}")
def form(request):
    return request.param


@pytest.fixture
def calls(monkeypatch):
    """The ops that a model calls, without those of `accelerate`'s own trial."""
    names = []

    def spy(name, *args, backend, **options):
        names.extend([name] if backend is None else [])
        return getattr(mh, name)(*args, backend=backend, **options)

    for name in ("experts", "layer"):
        monkeypatch.setattr(f"moe_hal.integrations.paddleformers.{name}", functools.partial(spy, name))
    return names


def first(result):
    return result[0] if isinstance(result, tuple) else result


@paddle.no_grad()
def logits(model):
    return model(PROMPT, return_dict=True).logits


def same_state(a, b):
    a, b = a.state_dict(), b.state_dict()
    return list(a) == list(b) and all(np.array_equal(a[key].numpy(), b[key].numpy()) for key in a)


@pytest.mark.parametrize("options", [{}, dict(norm_topk_prob=False, hidden_act="gelu", mlp_bias=True)])
def test_logits_match_the_models_own(form, options, calls, caplog):
    model, plain = accelerate(tiny_model(*form, **options)), tiny_model(*form, **options)
    assert_close(logits(model), logits(plain))
    assert calls == (["layer"] if form[0] == "glm4_moe" else ["experts"] * 2)
    assert same_state(model, plain) and not [record for record in caplog.records if record.name == "moe_hal"]


def test_generate(form):
    options = dict(max_new_tokens=4, decode_strategy="greedy_search")
    ours, theirs = (
        model.generate(PROMPT, **options)[0] for model in (accelerate(tiny_model(*form)), tiny_model(*form))
    )
    assert ours.tolist() == theirs.tolist()


def test_new_weights_are_used(form):
    model, other = accelerate(tiny_model(*form)), tiny_model(*form, seed=1)
    logits(model)
    model.set_state_dict(other.state_dict())
    assert_close(logits(model), logits(other))
    model.set_state_dict({key: tensor.numpy() for key, tensor in tiny_model(*form).state_dict().items()})
    assert_close(logits(model), logits(tiny_model(*form)))
    model.set_state_dict(other.state_dict())
    logits(model)
    with paddle.no_grad():
        for each in (model, other):
            for index, parameter in enumerate(each.model.layers[1].mlp.parameters()):
                parameter.scale_(1 + index % 3 / 4)
    assert_close(logits(model), logits(other))


def test_casting_and_copying(form):
    block, plain = (model.model.layers[1].mlp for model in (accelerate(tiny_model(*form)), tiny_model(*form)))
    x, twin = paddle.randn([1, 20, 32]).astype("bfloat16"), copy.deepcopy(block)
    with paddle.no_grad():
        assert_close(first(twin(x.astype("float32"))), first(plain(x.astype("float32"))))
        y = first(block.to(dtype="bfloat16")(x))
        assert y.dtype == paddle.bfloat16
        assert_close(y, first(plain.to(dtype="bfloat16").to(dtype="float32")(x.astype("float32"))))


def test_a_list_of_experts_is_held_once():
    block = accelerate(tiny_model("qwen3_moe", False)).model.layers[1].mlp
    stack = block.forward.tensors()[1].down
    offsets = [mlp.down_proj.weight.data_ptr() - stack.data_ptr() for mlp in block.experts]
    assert offsets == [index * 24 * 32 * 4 for index in range(16)]


@pytest.mark.parametrize("options", [{}, dict(save_checkpoint_format="", save_to_hf=False, safe_serialization=True)])
def test_it_saves_the_same_files(form, options, tmp_path):
    model = accelerate(tiny_model(*form))
    logits(model)
    for name, each in (("ours", model), ("theirs", tiny_model(*form))):
        each.save_pretrained(str(tmp_path / name), **options)
    files = sorted((tmp_path / "theirs").glob("*.safetensors"))
    assert files and all(file.read_bytes() == (tmp_path / "ours" / file.name).read_bytes() for file in files)


@pytest.mark.parametrize("options", [{}, dict(save_checkpoint_format="")])
def test_a_swapped_in_module_is_not_saved_as_if_it_would_load(options, tmp_path):
    model = tiny_model("glm4_moe", False)
    model.save_pretrained(str(tmp_path))
    model.model.layers[1].mlp = mh.MoELayer.from_pretrained(tmp_path, 1, "paddle").as_module()
    with pytest.raises(mh.UnsupportedError, match="loads without its experts"):
        model.save_pretrained(str(tmp_path / "swapped"), **options)


def test_a_block_that_cannot_be_served_is_left_with_one_log_line(calls, caplog):
    model = tiny_model("qwen3_moe", False, hidden_act="relu")
    expected = logits(model)
    assert relative_error(logits(accelerate(model)), expected) == 0 and not calls
    (line,) = (record.getMessage() for record in caplog.records if record.name == "moe_hal")
    assert "2 of 2" in line and "'relu'" in line


def test_a_release_with_another_formula_is_left_alone(monkeypatch, calls, caplog):
    model = tiny_model("glm4_moe", True)
    router = type(model.model.layers[1].mlp.gate)
    monkeypatch.setattr(router, "get_topk_indices", lambda self, scores: scores.topk(self.top_k)[1])
    logits(accelerate(model))
    assert not calls and "does not compute" in caplog.text


def test_an_adapter_that_is_added_later_is_refused():
    model = accelerate(tiny_model("qwen3_moe", False))
    mlp = model.model.layers[1].mlp.experts[5]
    mlp.down_proj = paddle.nn.Sequential(mlp.down_proj)
    with pytest.raises(mh.UnsupportedError, match="down_proj is a Sequential"):
        logits(model)


@pytest.mark.parametrize("part", ["gate", "experts"])
def test_a_hook_on_a_part_is_not_passed_over(form, part, calls, caplog):
    def hooked(model):
        for decoder in model.model.layers:
            if (layer := getattr(decoder.mlp, part, None)) is not None:
                layer = layer[0] if isinstance(layer, paddle.nn.LayerList) else layer
                layer.register_forward_pre_hook(lambda *_: None)
        return model

    logits(accelerate(hooked(tiny_model(*form))))
    assert not calls and "has a hook" in caplog.text
    with pytest.raises(mh.UnsupportedError, match="has a hook"):
        logits(hooked(accelerate(tiny_model(*form))))


def test_training_is_refused(form):
    with pytest.raises(RuntimeError, match="needs a gradient"):
        accelerate(tiny_model(*form))(PROMPT)


def test_the_callers_random_numbers_are_untouched():
    model = tiny_model("qwen3_moe", True)
    paddle.seed(7)
    expected = paddle.randn([4]).tolist()
    paddle.seed(7)
    accelerate(model)
    assert paddle.randn([4]).tolist() == expected
