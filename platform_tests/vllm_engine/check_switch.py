"""When the plugin takes part, and when it stands aside."""

import pytest
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.plugins import load_general_plugins

from moe_hal.integrations.vllm import _layers, register


@pytest.fixture
def is_untouched(monkeypatch):
    """Takes the plugin out again. The function says whether vLLM is still as it is without it."""
    load_general_plugins()
    monkeypatch.setattr(RoutedExperts, "_get_quant_method", _layers._choose_method)
    monkeypatch.delitem(envs.environment_variables, "MOE_HAL_VLLM")
    before = dict(vars(RoutedExperts)), envs.compile_factors()
    return lambda: (dict(vars(RoutedExperts)), envs.compile_factors()) == before


@pytest.mark.parametrize("value", [None, "", "0"])
def test_without_the_variable_nothing_changes(value, is_untouched, monkeypatch, warnings_logged):
    monkeypatch.delenv("MOE_HAL_VLLM")
    if value is not None:
        monkeypatch.setenv("MOE_HAL_VLLM", value)
    register()
    assert is_untouched() and warnings_logged() == []


def test_with_it_vllm_reuses_no_graph_that_it_compiled_for_its_own_kernels(is_untouched):
    before = envs.compile_factors()
    register()
    assert envs.compile_factors() != before and not is_untouched()


def apply_with_a_new_setting(self, layer, x, topk_weights, topk_ids, shared_experts, shared_experts_input, x_scale):
    pass


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda patch: patch.setattr(FusedMoEMethodBase, "apply", apply_with_a_new_setting), "0.35.0 in x_scale"),
        (lambda patch: patch.delattr(FusedMoEMethodBase, "is_monolithic"), "is_monolithic, which 0.35.0 has"),
        (lambda patch: patch.delattr(base_router, "get_moe_padding_mask"), "get_moe_padding_mask, which 0.35.0 has"),
    ],
)
def test_a_changed_hook_is_named_and_the_plugin_stands_aside(change, named, is_untouched, monkeypatch, warnings_logged):
    change(monkeypatch)
    register()
    (line,) = warnings_logged()
    assert line.startswith("moe_hal stands aside") and named in line
    assert is_untouched()


def test_another_value_is_refused(monkeypatch):
    monkeypatch.setenv("MOE_HAL_VLLM", "true")
    with pytest.raises(ValueError, match="MOE_HAL_VLLM is 'true'; expected 1 or 0"):
        register()
