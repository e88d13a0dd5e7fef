"""The `torch.nn.Module` and `paddle.nn.Layer` forms."""

import copy
import sys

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
