"""`experts_implementation="moe_hal"` on small random models."""

import pytest
from tiny_models import HIDDEN, MODELS, moe_block, run_block, tiny_model, torch, transformers

import moe_hal as mh
from moe_hal.integrations import transformers as integration
from moe_hal.testing import assert_close, random_routing, random_weights, reference, relative_error, tolerance

integration.register()
PROMPT = torch.arange(3, 27).reshape(2, 12)


@pytest.fixture
def fused_calls(monkeypatch):
    calls = []

    def spy(x, routing, weights):
        calls.append(weights)
        return mh.experts(x, routing, weights)

    monkeypatch.setattr(integration._hook, "experts", spy)
    return calls


def hooked_model(name, **options):
    model = tiny_model(name, "moe_hal", **options)
    if name == "step3p7" and not hasattr(moe_block(model, 1).experts, "has_gate"):
        pytest.skip(f"transformers {transformers.__version__} never calls the hook for Step")
    return model


def logits_of(model, implementation):
    model.set_experts_implementation(implementation)
    with torch.no_grad():
        return model(PROMPT.to(model.device), use_cache=False).logits


# Llama-4 never calls the hook.
@pytest.mark.parametrize("name", [name for name in MODELS if "-" not in name and name != "llama4_text"])
def test_logits_match_eager_with_no_copy_of_the_weights(name, fused_calls):
    model = hooked_model(name)
    ours = logits_of(model, "moe_hal")
    module = moe_block(model, 1).experts
    first = module.gate_up_proj if module.has_gate else module.up_proj
    assert fused_calls[-1].gate_up is first and fused_calls[-1].down is module.down_proj
    assert_close(ours, logits_of(model, "eager"))


@pytest.mark.parametrize(
    ("name", "options", "activation"),
    [
        ("deepseek_v4", {"swiglu_limit": 10.0}, mh.Activation("limited_silu", limit=10)),
        ("glm5_next", {"swiglu_limit": 10.0}, mh.Activation("limited_silu", limit=10)),
        ("step3p7", {"swiglu_limits": [0, 10]}, mh.Activation("capped_silu", limit=10)),
        ("step3p7", {"swiglu_limits": None}, mh.Activation("silu")),
        ("nemotron_h", {}, mh.Activation("relu2")),
    ],
)
def test_the_fused_op_gets_the_models_own_activation(name, options, activation, fused_calls):
    """At a limit of 10, clamping before SiLU and after it differ by just 5e-5."""
    run_block(moe_block(hooked_model(name, **options), 1), torch.randn(1, 9, HIDDEN))
    assert [weights.activation for weights in fused_calls] == [activation]


def test_a_saved_model_generates_the_same_tokens(tmp_path, fused_calls):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    ours, eager = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation=name)
        for name in ("moe_hal", "eager")
    )
    assert torch.equal(*(model.generate(PROMPT, max_new_tokens=8, do_sample=False) for model in (ours, eager)))
    assert fused_calls


def soft_capped(gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * 30 * torch.tanh(up / 30)


@pytest.mark.parametrize("unusual", ["act_fn", "gate"])
def test_an_activation_that_we_do_not_fuse_is_run_by_the_model(unusual, fused_calls):
    model = tiny_model("qwen3_moe", "grouped_mm", hidden_act="relu2" if unusual == "act_fn" else "silu")
    block, x = moe_block(model, 1), torch.randn(1, 9, HIDDEN) * 5
    if unusual == "gate":
        block.experts._apply_gate = soft_capped
    expected = run_block(block, x)
    model.set_experts_implementation("moe_hal")
    assert_close(run_block(block, x), expected)
    assert not fused_calls


def test_a_changed_clamp_is_noticed():
    model = tiny_model("gpt_oss")
    logits_of(model, "moe_hal")
    moe_block(model, 1).experts.limit = 0.1
    assert_close(logits_of(model, "moe_hal"), logits_of(model, "eager"))


def test_training_is_refused():
    with pytest.raises(RuntimeError, match="needs a gradient"):
        tiny_model("mixtral", "moe_hal")(PROMPT)


def test_autocast():
    model = tiny_model("mixtral", "moe_hal")
    module, x = moe_block(model, 1).experts, torch.randn(9, HIDDEN).bfloat16()
    weights, ids = map(torch.from_numpy, random_routing(9, 16, 3))
    with torch.no_grad():
        expected = module(x.float(), ids.long(), weights)
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(module(x, ids.long(), weights), expected.bfloat16())


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_the_block_compiles_as_one_graph(name):
    torch._dynamo.reset()
    block, x = moe_block(tiny_model(name, "moe_hal"), 1), torch.randn(1, 9, HIDDEN)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert_close(run_block(compiled, x), run_block(block, x))


@pytest.mark.parametrize("width", [128, 96])
def test_fp8_experts(width, fused_calls):
    from transformers.integrations import finegrained_fp8

    config = transformers.MixtralConfig(hidden_size=128, intermediate_size=width, num_local_experts=8)
    module = finegrained_fp8.FP8Experts(config, block_size=(128, 128))
    forward = finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS["moe_hal"]
    target, routing = mh.testing.Target("torch"), random_routing(40, 8, 2)
    x, arguments = (
        torch.randn(40, 128).bfloat16(),
        (target.tensor(routing.ids, "int64"), target.tensor(routing.weights)),
    )
    if width % 128:
        with pytest.raises(mh.UnsupportedError, match="I = 96"):
            forward(module, x, *arguments)
        return
    w = target.weights(random_weights(8, 128, width, quantization="fp8_block"))
    state = {"gate_up_proj": w.gate_up, "gate_up_proj_scale_inv": w.gate_up_scale}
    module.load_state_dict(state | {"down_proj": w.down, "down_proj_scale_inv": w.down_scale})
    with torch.no_grad():
        y = forward(module, x, *arguments)
    assert_close(y, reference.experts(x, routing, w), tolerance("bfloat16", "fp8_block"))
    assert fused_calls[-1].down is module.down_proj


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_bf16_on_the_gpu_is_no_worse_than_eager(name):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
    model = tiny_model(name, **sizes).bfloat16().cuda()
    module, x = moe_block(model, 1).experts, torch.randn(200, 128, device="cuda").bfloat16()
    weights, ids = (torch.from_numpy(part).cuda() for part in random_routing(200, 16, 3))
    results = {}
    for implementation, dtype in (("moe_hal", torch.bfloat16), ("eager", torch.bfloat16), ("eager", torch.float32)):
        model.to(dtype).set_experts_implementation(implementation)
        with torch.no_grad():
            results[implementation, dtype] = module(x.to(dtype), ids.long(), weights.bfloat16().to(dtype))
    ours, eager, exact = results.values()
    assert assert_close(ours, exact) <= relative_error(eager, exact)
