"""Single layers, built by vLLM's factory: the routers and activations that no tiny model on a CPU has, and refusals."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from cpu_engine import engine
from tiny_checkpoints import SPELLINGS, write_checkpoint
from vllm import envs
from vllm.config import get_current_vllm_config, set_current_vllm_config
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers import activation as activations
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.fused_moe.router.cpu_router import _grouped_topk
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.quantization import get_quantization_config

import moe_hal as mh
from moe_hal.integrations.vllm import _layers
from moe_hal.integrations.vllm._activations import activation_of

EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 24, 3, 128, 64, 37
_NAMES = (f"layers.{index}.experts" for index in itertools.count())


@pytest.fixture(scope="module", autouse=True)
def inside_an_engine(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), dtype="float32").folder
    with engine(folder) as llm, set_current_vllm_config(llm.llm_engine.vllm_config), torch.inference_mode():
        yield


def build(**options):
    sizes = dict(num_experts=EXPERTS, top_k=TOP_K, hidden_size=HIDDEN, intermediate_size=WIDTH)
    return FusedMoEFactory(**sizes | dict(params_dtype=torch.float32, prefix=next(_NAMES)) | options)


def loaded(**options):
    torch.manual_seed(0)
    runner = build(**options)
    for parameter in runner.parameters():
        parameter.normal_(std=0.1)
    runner.routed_experts.quant_method.process_weights_after_loading(runner.routed_experts)
    return runner


def run(runner, x, logits, padding=None):
    with set_forward_context(None, get_current_vllm_config()):
        get_forward_context().is_padding = padding
        return runner(x, logits)


def inputs(tokens=TOKENS):
    return torch.randn(tokens, HIDDEN), torch.randn(tokens, EXPERTS)


def by_expert(weights, ids):
    return torch.zeros(len(ids), EXPERTS).scatter(1, ids.long(), weights)


def plain_experts(runner, x, weights, weighs_input=False):
    """`weights` is [T,E]."""
    layer, rows = runner.routed_experts, x[:, None].expand(-1, EXPERTS, -1)
    before, after = (weights, weights != 0) if weighs_input else (torch.ones_like(weights), weights)
    gate, up = torch.einsum("teh,enh->ten", rows * before[..., None], layer.w13_weight).chunk(2, -1)
    return torch.einsum("tei,ehi,te->th", torch.nn.functional.silu(gate) * up, layer.w2_weight, after.float())


@pytest.fixture
def gpu_routers(monkeypatch):
    monkeypatch.setattr(router_factory, "current_platform", SimpleNamespace(is_cpu=lambda: False))


_GROUPS = dict(use_grouped_topk=True, num_expert_group=4, topk_group=2, routed_scaling_factor=2.5)


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("name", "biased", "options"),
    [
        ("FusedTopKRouter", False, {}),
        ("FusedTopKBiasRouter", True, dict(routed_scaling_factor=2.5)),
        ("GroupedTopKRouter", False, _GROUPS),
        ("GroupedTopKRouter", True, _GROUPS),
    ],
)
def test_a_gpus_router_chooses_as_vllms_own_pytorch_code_does(name, biased, options, scoring, renormalize, gpu_routers):
    bias = 0.1 * torch.randn(EXPERTS) if biased else None
    runner = loaded(scoring_func=scoring, renormalize=renormalize, e_score_correction_bias=bias, **options)
    assert type(runner.router).__name__ == name
    x, logits = inputs()
    groups = options.get("num_expert_group", 1), options.get("topk_group", 1)
    scale = options.get("routed_scaling_factor", 1)
    expected = by_expert(*_grouped_topk(logits, TOP_K, renormalize, *groups, scoring, scale, bias))
    torch.testing.assert_close(by_expert(*runner.router.select_experts(x, logits)), expected)
    torch.testing.assert_close(run(runner, x, logits), plain_experts(runner, x, expected))


def test_deepseek_v4s_scores_are_served(gpu_routers):
    bias, (x, logits) = torch.randn(EXPERTS), inputs()
    runner = loaded(scoring_func="sqrtsoftplus", e_score_correction_bias=bias, routed_scaling_factor=1.5)
    scores = torch.nn.functional.softplus(logits).sqrt()
    ids = (scores + bias).topk(TOP_K).indices
    weights = 1.5 * torch.nn.functional.normalize(scores.gather(1, ids), p=1)
    torch.testing.assert_close(by_expert(*runner.router.select_experts(x, logits)), by_expert(weights, ids))


def test_padding_reaches_no_expert_and_routes_are_still_captured(gpu_routers):
    runner, (x, logits), captured = loaded(), inputs(), []
    runner.router.set_capture_fn(captured.append)
    padding = torch.arange(TOKENS) >= 30
    whole, padded = run(runner, x, logits), run(runner, x.masked_fill(padding[:, None], torch.nan), logits, padding)
    torch.testing.assert_close(padded, whole.masked_fill(padding[:, None], 0))
    assert torch.equal(captured[0].long(), logits.topk(TOP_K).indices)
    assert torch.equal(captured[1], captured[0].masked_fill(padding[:, None], -1))


def with_gate(dtype=torch.bfloat16, out_dtype=torch.float32, **options):
    gate = GateLinear(HIDDEN, EXPERTS, out_dtype=out_dtype, params_dtype=torch.float32 if out_dtype else dtype)
    gate.quant_method = SimpleNamespace(apply=lambda gate, x, bias: x @ gate.weight.T)  # vLLM's is set up by its loader
    return loaded(gate=gate, params_dtype=dtype, **options)


@pytest.fixture
def layer_calls(monkeypatch):
    """The token count of each call of `mh.layer`."""
    counts, layer = [], mh.layer
    monkeypatch.setattr(mh, "layer", lambda x, *rest, **options: counts.append(len(x)) or layer(x, *rest, **options))
    return counts


@pytest.mark.parametrize("has_shared", [False, True])
def test_with_an_fp32_gate_the_smallest_batches_are_one_op(has_shared, gpu_routers, layer_calls):
    shared = torch.nn.Linear(HIDDEN, HIDDEN, dtype=torch.bfloat16) if has_shared else None
    bias = 0.1 * torch.randn(EXPERTS)
    runner = with_gate(scoring_func="sigmoid", e_score_correction_bias=bias, shared_experts=shared, **_GROUPS)
    x, _ = inputs(12)
    parts = x.bfloat16().split([1, 2, 2, 3, 4])
    layer_calls.clear()
    found, whole = torch.cat([run(runner, part, part) for part in parts]), run(runner, x.bfloat16(), None)
    assert layer_calls == [1, 2, 2]
    assert (found - whole).norm() / whole.norm() < 1e-2


def test_it_is_not_where_logits_are_rounded_routes_captured_or_bits_promised(layer_calls, monkeypatch):
    rounding, capturing, captured = with_gate(out_dtype=None), with_gate(), []
    capturing.router.set_capture_fn(captured.append)
    monkeypatch.setattr(envs, "VLLM_BATCH_INVARIANT", True)  # the engine has already read the environment
    invariant = with_gate()
    layer_calls.clear()
    for runner in (rounding, capturing, invariant):
        run(runner, inputs(1)[0].bfloat16(), None)
    assert layer_calls == [] and len(captured) == 1


def test_a_models_own_router_is_left_and_its_weights_can_go_on_the_input(warnings_logged):
    def as_llama4(hidden_states, gating_output, topk, renormalize):
        best = gating_output.topk(topk)
        return best.values.sigmoid(), best.indices

    runner, (x, logits) = (
        loaded(top_k=1, custom_routing_function=as_llama4, apply_router_weight_on_input=True),
        inputs(),
    )
    reason = "the model has its own routing function"
    assert warnings_logged() == [f"moe_hal leaves the router of {runner.layer_name} to vLLM: {reason}"]
    expected = plain_experts(runner, x, by_expert(*as_llama4(x, logits, 1, False)), weighs_input=True)
    torch.testing.assert_close(run(runner, x, logits), expected)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (dict(scoring_func="sqrtsoftplus", hash_indices_table=torch.zeros(9, TOP_K)), "by token id"),
        (dict(e_score_correction_bias=torch.zeros(EXPERTS), bias_vl=torch.zeros(EXPERTS)), "image tokens"),
        (_GROUPS | dict(num_expert_group=5), "do not form 5 groups"),
        (_GROUPS | dict(num_expert_group=12, topk_group=1), "do not hold its top-k"),
    ],
)
def test_a_router_that_moe_hal_lacks_stays_vllms(options, reason, gpu_routers, warnings_logged):
    router = loaded(**options).router
    (line,) = warnings_logged()
    assert reason in line
    assert type(router).__module__.startswith("vllm.")


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_in_batch_invariant_mode_a_token_has_the_same_bits_in_any_batch(scoring, monkeypatch, warnings_logged):
    monkeypatch.setattr(envs, "VLLM_BATCH_INVARIANT", True)  # the engine has already read the environment
    runner, (x, logits) = loaded(scoring_func=scoring), inputs(200)
    assert warnings_logged() == []
    whole = run(runner, x, logits)
    for size in (1, 3, 50):
        parts = zip(x.split(size), logits.split(size), strict=True)
        assert torch.equal(torch.cat([run(runner, *part) for part in parts]), whole)


@pytest.mark.parametrize(
    ("name", "limit", "alpha", "beta", "theirs"),
    [
        ("silu", None, None, None, activations.SiluAndMul),
        ("gelu", None, None, None, activations.GeluAndMul),
        ("gelu_tanh", None, None, None, lambda: activations.GeluAndMul("tanh")),
        ("relu2_no_mul", None, None, None, activations.ReLUSquaredActivation),
        ("silu", 3.0, None, None, lambda: activations.SiluAndMulWithClamp(3)),
        ("swiglustep", None, None, None, activations.SwigluStepAndMul),
        ("swiglustep", 2.0, None, None, lambda: activations.SwigluStepAndMul(2)),
        ("swigluoai", None, None, None, activations.SwigluOAIAndMul),
        ("swigluoai_uninterleave", 3.0, None, None, lambda: activations.SiluAndMulWithClamp(3)),
        ("swigluoai_uninterleave", 3.0, 1.5, 1.0, lambda: activations.SiluAndMulWithClamp(3, 1.5, 1)),
    ],
)
def test_an_activation_is_vllms(name, limit, alpha, beta, theirs):
    moe = SimpleNamespace(activation=MoEActivation(name), swiglu_limit=limit, swiglu_alpha=alpha, swiglu_beta=beta)
    (activation, interleaved), x = activation_of(moe), 6 * torch.randn(TOKENS, WIDTH)
    found = mh.swiglu(x, activation=activation, interleaved=interleaved)
    torch.testing.assert_close(found, theirs().forward_native(x))


def quantized(spelling, **changes):
    config = SPELLINGS[spelling][1] | changes
    return dict(quant_config=get_quantization_config(config["quant_method"]).from_config(config))


def compressed(**weights):
    group = SPELLINGS["ct-int8"][1]["config_groups"]["group_0"]
    return quantized("ct-int8", config_groups={"group_0": group | dict(weights=group["weights"] | weights)})


class OwnExperts(RoutedExperts):
    pass


@pytest.mark.parametrize(
    ("options", "setting", "reason"),
    [
        (lambda: dict(activation="situ", activation_situ_beta=1.0), None, "no activation situ"),
        (lambda: dict(swiglu_limit=7.0, swiglu_alpha=2.0), None, "alpha 2.0"),
        (lambda: dict(activation="swigluoai", swiglu_limit=3.0), None, "limit 3.0"),
        (lambda: dict(routed_experts_cls=OwnExperts), None, "its own OwnExperts"),
        (lambda: quantized("fp8-block"), None, "64, cuts through blocks"),
        (lambda: quantized("fp8-block", weight_block_size=[64, 64]), None, "blocks are [64, 64]"),
        (lambda: quantized("awq") | dict(activation="swigluoai"), None, "no order of gate and up"),
        (lambda: compressed(symmetric=False), None, "8-bit weights have zero points"),
        (lambda: compressed(group_size=16), None, "groups have 16 inputs"),
        (lambda: compressed(strategy="channel", group_size=None), None, "only for a kernel of its own"),
        (dict, ("kernel_config", "moe_backend", "triton"), "--moe-backend asks for triton"),
        (dict, ("kernel_config", "monokernel", True), "--monokernel"),
        (dict, ("parallel_config", "enable_elastic_ep", True), "exchanged between ranks"),
        (dict, ("model_config", "hf_config", SimpleNamespace(model_type="glm5_next")), "kernels of its own"),
    ],
)
def test_a_layer_that_cannot_be_served_is_left_with_one_line(options, setting, reason, monkeypatch, warnings_logged):
    if setting:
        monkeypatch.setattr(getattr(get_current_vllm_config(), setting[0]), *setting[1:])

    def outcome():
        """vLLM's wheel has no kernel for most of these on a CPU, and then its refusal is what must not change."""
        try:
            return type(build(prefix=next(_NAMES), **options()).routed_experts.quant_method)
        except (NotImplementedError, ValueError, AssertionError) as error:
            return type(error)

    found = outcome()
    (line,) = warnings_logged()
    assert line.startswith("moe_hal leaves layers.") and reason in line
    monkeypatch.setattr(RoutedExperts, "_get_quant_method", _layers._choose_method)
    assert found is outcome()
