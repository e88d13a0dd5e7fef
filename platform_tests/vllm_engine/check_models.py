"""Whole tiny models in vLLM give the log-probabilities that transformers gives with their decoded weights."""

import pytest
from cpu_engine import engine, generate, moe_runner
from tiny_checkpoints import EXPERTS, SPELLINGS, write_checkpoint

from moe_hal._dispatch import dispatcher
from moe_hal.plugin import ExpertsCall, LayerCall, RouteCall

MODELS = {
    "bf16": {},
    "fp16": dict(dtype="float16"),
    "fp32": dict(dtype="float32"),
    "glm-bf16": dict(family="glm4_moe"),
    "glm-fp16": dict(family="glm4_moe", dtype="float16"),
    "gpt-oss-bf16": dict(family="gpt_oss"),
    "gpt-oss-mxfp4": dict(family="gpt_oss", spelling="mxfp4"),
    **{name: dict(spelling=name) for name in SPELLINGS},
    "awq-fp16": dict(spelling="awq", dtype="float16"),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_its_log_probabilities(name, tmp_path, warnings_logged):
    checkpoint = write_checkpoint(tmp_path, **MODELS[name])
    with engine(tmp_path) as llm:
        assert checkpoint.error_of(generate(llm)) < checkpoint.tolerance
        # This is what vLLM's load balancer moves between ranks.
        assert {len(tensor) for tensor in moe_runner(llm).get_expert_weights()} == {EXPERTS}
    assert warnings_logged() == []


def test_vllms_transformers_backend_keeps_its_router_and_has_its_experts_served(tmp_path, warnings_logged):
    checkpoint = write_checkpoint(tmp_path, "glm4_moe")
    with engine(tmp_path, model_impl="transformers") as llm:
        assert checkpoint.error_of(generate(llm)) < checkpoint.tolerance
    assert all("leaves the router" in line for line in warnings_logged())


def test_the_comparison_notices_a_gate_and_an_up_that_swap_scales(tmp_path):
    checkpoint = write_checkpoint(tmp_path, spelling="fp8-tensor")
    with engine(tmp_path) as llm:
        scales = moe_runner(llm).routed_experts.w13_weight_scale.data
        scales.copy_(scales.flip(1))
        assert checkpoint.error_of(generate(llm)) > checkpoint.tolerance


@pytest.mark.parametrize("spelling", [None, "fp8-block", "fp8-static", "awq", "gptq-8", "ct-int8", "ct-nvfp4"])
def test_reloaded_weights_are_used_and_stay_where_a_captured_graph_reads_them(spelling, tmp_path):
    first, second = (write_checkpoint(tmp_path / str(seed), spelling=spelling, seed=seed) for seed in (0, 1))
    with engine(first.folder) as llm:
        layer = moe_runner(llm).routed_experts

        def addresses():
            return {name: tensor.data_ptr() for name, tensor in layer.quant_method.weights(layer).tensors().items()}

        before = addresses()
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second.folder)})
        assert second.error_of(generate(llm)) < second.tolerance
        assert addresses() == before


@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen3_moe", "bfloat16"), ("glm4_moe", "bfloat16"), ("qwen3_moe", "float32")]
)
def test_no_kernel_is_planned_once_the_weights_are_loaded(family, dtype, tmp_path, monkeypatch):
    """On a GPU, vLLM captures its graphs next."""
    write_checkpoint(tmp_path, family, dtype=dtype)
    dispatcher.forget_choices()
    planned, choose = [], dispatcher.choose
    monkeypatch.setattr(dispatcher, "choose", lambda call, forced: planned.append(type(call)) or choose(call, forced))
    with engine(tmp_path) as llm:
        assert {RouteCall, ExpertsCall} <= set(planned)
        assert (LayerCall in planned) == (dtype == "float32")
        planned.clear()
        generate(llm)
    assert planned == []
