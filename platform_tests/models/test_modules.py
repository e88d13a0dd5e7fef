"""The `torch.nn.Module` and `paddle.nn.Layer` forms."""

import copy
import dataclasses
import itertools
import sys
import warnings

import pytest
from made_layers import make_layer, tokens

from moe_hal.testing import assert_same_bits, to_numpy

PLAIN = {"router_weight", "logit_bias", "selection_bias", "gate_up", "down"}
SHARED = {"shared_gate", "shared_gate_up", "shared_down"}


@pytest.fixture
def framework(target):
    if target.framework == "numpy":
        pytest.skip("NumPy has no modules")
    return sys.modules[target.framework]


def parent_of(framework, module):
    return framework.nn.Sequential(module)


def test_it_shares_the_layers_memory_and_needs_no_grad_guard(target, framework):
    layer, x = make_layer(target), tokens(target, 2, 5)
    module = layer.as_module()
    assert set(module.state_dict()) == PLAIN | SHARED
    assert module.gate_up.data_ptr() == module.weights.gate_up.data_ptr() == layer.weights.gate_up.data_ptr()
    assert len(list(module.parameters())) == len(PLAIN | SHARED) - 1
    assert_same_bits(module(x), layer(x))
    assert "top 2 of 8" in repr(module)


def test_a_saved_state_dict_loads_in_place(target, framework, quantization, tmp_path):
    source, module = (make_layer(target, seed=seed, quantization=quantization).as_module() for seed in (0, 5))
    x, address, path = tokens(target, 9), module.down.data_ptr(), str(tmp_path / "state")
    module(x)
    framework.save(parent_of(framework, source).state_dict(), path)
    parent = parent_of(framework, module)
    (parent.load_state_dict if target.framework == "torch" else parent.set_state_dict)(framework.load(path))
    assert_same_bits(module(x), source(x))
    assert module.down.data_ptr() == address


def test_a_copy_is_independent(target, framework):
    module, x = make_layer(target).as_module(), tokens(target, 9)
    before, twin = module(x), copy.deepcopy(module)
    target.fw.copy_into(module.down, make_layer(target, seed=5).weights.down)
    assert_same_bits(twin(x), before)
    assert (to_numpy(module(x)) != to_numpy(before)).any()


def test_casting_spares_the_selection_bias_and_quantised_weights(target, framework, quantization):
    module = make_layer(target, "float32", quantization=quantization).as_module()
    spared = ["selection_bias", *(["gate_up", "down", "gate_up_scale", "down_scale"] if quantization else [])]
    before = {name: to_numpy(getattr(module, name)).copy() for name in spared}
    parent_of(framework, module).to(dtype=framework.bfloat16)
    assert module.shared_down.dtype == framework.bfloat16
    for name in spared:
        assert_same_bits(getattr(module, name), before[name])
    assert module(tokens(target, 9)).dtype == framework.bfloat16


def test_parameters_that_torch_replaces_are_used(target, framework):
    if target.framework != "torch":
        pytest.skip("PyTorch only")
    source, module, x = make_layer(target).as_module(), make_layer(target, seed=5).as_module(), tokens(target, 9)
    module(x)
    assert_same_bits(framework.func.functional_call(module, source.state_dict(), (x,)), source(x))
    module.to("meta").load_state_dict(source.state_dict(), assign=True)
    assert_same_bits(module(x), source(x))


def modules_by_format(target, seed=0):
    """Among them are pairs whose tensors have the same shapes."""
    floats = make_layer(target, seed=seed)
    recipes = {
        **{name: (name, {}) for name in ("int8", "mxfp4", "nvfp4")},
        **{
            name: (name, {})
            for name in ("fp8_block", "fp8_channel", "fp8_tensor")
            if target.fw.has_dtype("float8_e4m3fn")
        },
        "int8 by 32": ("int8", {"group_size": 32}),
        "int4": ("int4", {"group_size": 32}),
        "int4 with zeros": ("int4", {"group_size": 32, "zero_point": True}),
    }
    modules = {"dense": floats.as_module()}
    for label, (name, options) in recipes.items():
        routed, shared = (weights.quantize(name, **options) for weights in (floats.weights, floats.shared))
        modules[label] = dataclasses.replace(floats, weights=routed, shared=shared).as_module()
    return modules


def parts_of(module):
    return [to_numpy(tensor).copy() for held in (module.weights, module.shared) for tensor in held.tensors().values()]


def load(target, parent, state, **options):
    return parent.load_state_dict(state, **options) if target.framework == "torch" else parent.set_state_dict(state)


def test_every_format_survives_saving_and_casting(target, framework, tmp_path):
    sources, x, path = modules_by_format(target), tokens(target, 9), str(tmp_path / "state")
    modules = list(modules_by_format(target, seed=5).items())[1:]
    for label, module in modules:
        framework.save(parent_of(framework, sources[label]).state_dict(), path)
        load(target, parent_of(framework, module), framework.load(path))
        assert_same_bits(module(x), sources[label](x), label)
    for label, module in modules:
        parent_of(framework, module).to(dtype=framework.float16)
        for part, original in zip(parts_of(module), parts_of(sources[label]), strict=True):
            assert_same_bits(part, original, label)


def test_no_format_loads_silently_into_another(target, framework):
    sources, modules = modules_by_format(target), modules_by_format(target, seed=5)
    inferred = {"dense", "int8", "fp8_block"}
    for theirs, ours in itertools.permutations(sources, 2):
        state, before = parent_of(framework, sources[theirs]).state_dict(), parts_of(modules[ours])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                load(target, parent_of(framework, modules[ours]), state)
            except (RuntimeError, TypeError, AssertionError, ValueError):
                caught.append("raised")
        assert any(w == "raised" or "Skip loading" in str(w.message) for w in caught), (theirs, ours)
        if target.framework == "torch" or {theirs, ours} != inferred - {"dense"}:
            for part, original in zip(parts_of(modules[ours]), before, strict=True):
                assert_same_bits(part, original, f"{ours} before and after it was offered {theirs}")


def test_torch_casts_no_scale_and_no_code(target, framework):
    if target.framework != "torch":
        pytest.skip("PyTorch only")
    modules = modules_by_format(target)
    state = modules["nvfp4"].state_dict()
    state["down_scale_nvfp4"] = state["down_scale_nvfp4"].view(framework.uint8)
    for module, given in ((modules["nvfp4"], state), (modules["int8"], modules["dense"].state_dict())):
        with pytest.raises(TypeError, match="as the module holds it"):
            module.load_state_dict(given, strict=False)
    modules["int8"].load_state_dict({name: t.float() for name, t in modules["int8"].state_dict().items()})
