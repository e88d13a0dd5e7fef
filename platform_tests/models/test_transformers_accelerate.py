"""`accelerate` on small random models, against the same models as transformers runs them."""

import copy
import ctypes
import gc
import io
import logging
import mmap
import weakref
from types import SimpleNamespace

import pytest
from tiny_models import HIDDEN, MODELS, layers_of, moe_block, run_block, run_layer, tiny_model, torch, transformers
from torch._dynamo.testing import CompileCounterWithBackend

import moe_hal as mh
from moe_hal.integrations import transformers as integration
from moe_hal.integrations.transformers import accelerate, record_routes, replay_routes
from moe_hal.testing import assert_close, reference, relative_error, tolerance

PROMPT = torch.arange(3, 27).reshape(2, 12)
INT4 = {"format": "int4", "group_size": 32, "zero_point": True}


@pytest.fixture
def calls(monkeypatch):
    """For each call of `experts` its number of experts, and for each call of `layer` that name."""
    made = []

    def experts(x, routing, weights, **options):
        made.append(weights.num_experts)
        return mh.experts(x, routing, weights, **options)

    def layer(*args, **options):
        made.append("layer")
        return mh.layer(*args, **options)

    monkeypatch.setattr(integration._hook, "experts", experts)
    monkeypatch.setattr(integration._blocks, "layer", layer)
    return made


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.WARNING, "moe_hal")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "moe_hal"]


def output(model, tokens=PROMPT, **options):
    with torch.no_grad():
        return model(tokens.to(model.device), use_cache=False, **options)


def logits(model, tokens=PROMPT):
    return output(model, tokens).logits


def pair(name, width=48, **options):
    plain = tiny_model(name, width=width)
    return accelerate(copy.deepcopy(plain), **options), plain


def reloaded(model, folder):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, experts_implementation="eager")


@pytest.mark.parametrize("name", MODELS)
def test_every_part_of_every_family_is_served(name, calls, log):
    model, plain = pair(name)
    with record_routes(model) as routes:
        assert_close(logits(model), logits(plain))
    assert not log()
    blocks, has_shared = routes.ids.shape[2], any("shared" in key for key in layers_of(plain)[1].state_dict())
    by_parts = [1] * blocks * has_shared + [16] * blocks
    # Two blocks return their router's results, and one has latent projections. Granite's shared expert is outside.
    whole = [1] * blocks * (has_shared and "granite" in name) + ["layer"] * blocks
    assert sorted(calls, key=str) == (by_parts if name in ("gpt_oss", "llama4_text", "nemotron_h") else whole)

    calls.clear()
    moe_block(model, 1).experts.register_forward_hook(lambda *_: None)
    wanted = {"output_router_logits": name != "deepseek_v4-hashed"}  # transformers needs a layer that is not hashed
    with record_routes(model) as again:
        ours = output(model, **wanted)
    theirs = output(plain, **wanted)
    assert_close(ours.logits, theirs.logits)
    assert 16 in calls and torch.equal(again.ids, routes.ids)
    assert ours.keys() == theirs.keys()
    for a, b in zip(ours.get("router_logits", ()), theirs.get("router_logits", ()), strict=True):
        assert_close(*(each[-1] if isinstance(each, tuple) else each for each in (a, b)))
    state = model.state_dict()
    assert list(state) == list(plain.state_dict())
    assert all(torch.equal(state[key], tensor) for key, tensor in plain.state_dict().items())


@pytest.mark.parametrize("name", ["deepseek_v2-lite", "granitemoeshared", "llama4_text", "minimax_m2"])
def test_a_model_is_saved_as_it_was(name, tmp_path):
    model, plain = pair(name)
    logits(model)
    ours, theirs = (reloaded(each, tmp_path / str(id(each))).state_dict() for each in (model, plain))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in theirs)


@pytest.mark.parametrize("name", MODELS)
def test_a_tokens_bits_do_not_depend_on_the_batch(name):
    model, plain = pair(name, batch_invariant=True)
    x, tokens = torch.randn(1, 37, HIDDEN), torch.arange(37)[None]
    whole = run_layer(model, 1, x, tokens)
    assert_close(whole, run_layer(plain, 1, x, tokens))
    for part in (slice(0, 1), slice(5, 8), slice(19, 37)):
        assert torch.equal(run_layer(model, 1, x[:, part], tokens[:, part]), whole[:, part])


def test_generating_and_saving(tmp_path):
    model, plain = pair("qwen2_moe")
    ours, theirs = (each.generate(PROMPT, max_new_tokens=6, do_sample=False) for each in (model, plain))
    assert torch.equal(ours, theirs)
    assert torch.equal(logits(reloaded(model, tmp_path)), logits(plain))


@pytest.mark.parametrize("assign", [False, True])
def test_new_weights_are_used(assign):
    model, plain = pair("ernie4_5_moe")
    logits(model)
    with torch.no_grad():
        for tensor in plain.parameters():
            tensor.add_(torch.randn_like(tensor) * 0.05)
    model.load_state_dict(copy.deepcopy(plain.state_dict()), assign=assign)
    with torch.inference_mode():
        assert_close(logits(model), logits(plain))
    for each in (model, plain):
        dict(each.named_parameters())["model.layers.1.mlp.shared_experts.up_proj.weight"].data.mul_(3)
    assert_close(logits(model), logits(plain))


def test_casting_copying_and_pickling():
    model, plain = pair("glm4_moe")
    logits(model)
    saved = io.BytesIO()
    torch.save(model, saved)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    expected, x = logits(plain), torch.randn(1, 20, HIDDEN).bfloat16()
    y = run_layer(model.bfloat16(), 1, x)
    assert y.dtype == torch.bfloat16
    assert_close(y, run_layer(plain.bfloat16().float(), 1, x.float()))
    for each in copies:
        assert_close(logits(each), expected)


@pytest.mark.parametrize("path", ["shared_expert.up_proj", "shared_expert", "shared_expert_gate", "experts"])
@pytest.mark.parametrize("change", ["hook", "adapter", "forward"])
def test_what_is_added_to_a_block_later_is_not_passed_over(path, change):
    class Doubled(torch.nn.Sequential):
        def forward(self, *args):
            return self[0](*args) * 2

    model, plain = pair("qwen2_moe")
    before = logits(plain)
    for block in (moe_block(model, 1), moe_block(plain, 1)):
        module = block.get_submodule(path)
        if change == "hook":
            module.register_forward_hook(lambda module, args, y: y * 2)
        elif change == "adapter":
            block.set_submodule(path, Doubled(module).eval())
        else:
            module.forward = lambda *args, forward=module.forward: forward(*args) * 2
    assert_close(logits(model), logits(plain))
    assert relative_error(logits(plain), before) > 1e-3


def test_a_setting_that_is_changed_later_is_not_ignored(log):
    model, plain = pair("qwen3_moe")
    for each in (model, plain):
        moe_block(each, 1).gate.top_k = 2
    with pytest.raises(RuntimeError, match="top_k of Qwen3MoeTopKRouter has changed"):
        logits(model)
    model.config.num_experts_per_tok = 2
    assert_close(logits(accelerate(model)), logits(plain))
    assert not log()


def test_a_block_that_joins_its_parts_in_another_way_runs_its_own_code(monkeypatch, calls):
    model = tiny_model("glm4_moe")
    kind = type(moe_block(model, 1))
    monkeypatch.setattr(kind, "forward", lambda self, x, own=kind.forward: own(self, x) + self.shared_experts(x) / 50)
    expected = logits(model)
    assert_close(logits(accelerate(model)), expected)
    assert calls == [16, 1, 1]


def test_a_shared_expert_that_is_not_plain_runs_its_own_code(calls, log):
    model = tiny_model("glm4_moe")
    moe_block(model, 1).shared_experts.act_fn = torch.nn.Tanh()
    expected = logits(model)
    with pytest.raises(mh.UnsupportedError, match="cannot be batch-invariant: Glm4MoeMLP is not plain"):
        accelerate(model, batch_invariant=True)
    assert_close(logits(accelerate(model)), expected)
    assert calls == [16] and "the shared expert of 1 of 1" in log()[0]


def test_a_hook_that_would_undo_batch_invariance_is_refused():
    model = pair("glm4_moe", batch_invariant=True)[0]
    moe_block(model, 1).shared_experts.up_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(mh.UnsupportedError, match="cannot be batch-invariant"):
        logits(model)


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
def test_a_block_of_a_published_fp8_model(scale_format, calls, log):
    """transformers' own FP8 code needs a GPU, so the reference stands in for it."""
    from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

    model = tiny_model("glm4_moe", width=128, hidden_size=128).bfloat16()
    block, form = moe_block(model, 1), {"block_size": (128, 128), "scale_fmt": scale_format}
    mlp, options = block.shared_experts, {"power_of_two_scales": scale_format == "ue8m0"}
    stacks = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])[None], mlp.down_proj.weight[None]
    routed, shared = (
        mh.ExpertWeights(gate_up.detach(), down.detach()).quantize("fp8_block", **options)
        for gate_up, down in ((block.experts.gate_up_proj, block.experts.down_proj), stacks)
    )
    block.experts = FP8Experts(model.config, **form)
    state = {"gate_up_proj": routed.gate_up, "gate_up_proj_scale_inv": routed.gate_up_scale}
    block.experts.load_state_dict(state | {"down_proj": routed.down, "down_proj_scale_inv": routed.down_scale})
    values, scales = (
        (*shared.gate_up[0].chunk(2), shared.down[0]),
        (*shared.gate_up_scale[0].chunk(2), shared.down_scale[0]),
    )
    for name, weight, scale in zip(("gate_proj", "up_proj", "down_proj"), values, scales, strict=True):
        setattr(mlp, name, FP8Linear(*reversed(weight.shape), **form))
        getattr(mlp, name).load_state_dict({"weight": weight, "weight_scale_inv": scale})

    x = torch.randn(20, 128).bfloat16()
    with torch.no_grad():
        _, weights, ids = block.gate(x)
    expected = reference.experts(x, (weights, ids), routed)
    expected += reference.experts(x, (torch.ones(20, 1), torch.zeros(20, 1, dtype=torch.int32)), shared)
    for batch_invariant in (False, True):
        accelerate(model.eval(), batch_invariant=batch_invariant)
        assert_close(run_block(block, x[None])[0], expected, tolerance("bfloat16", "fp8_block"))
    assert calls == ["layer", 16, 1] and not log()


def test_autocast():
    (model, plain), x = pair("qwen2_moe"), torch.randn(1, 9, HIDDEN).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        y = run_layer(model, 1, x)
    assert_close(y, run_layer(plain, 1, x.float()), tolerance("bfloat16"))


def test_training_is_refused():
    with pytest.raises(RuntimeError, match="needs a gradient"):
        pair("mixtral")[0](PROMPT)


@pytest.mark.parametrize(
    ("name", "quantization"), [("qwen2_moe", None), ("gpt_oss", "fp8_block"), ("llama4_text", None)]
)
def test_a_block_compiles_as_one_graph(name, quantization):
    torch._dynamo.reset()
    block, x = moe_block(pair(name, quantization=quantization)[0], 1), torch.randn(1, 9, HIDDEN)
    counter = CompileCounterWithBackend("aot_eager")
    assert_close(run_block(torch.compile(block, fullgraph=True, backend=counter), x), run_block(block, x))
    assert "moe_hal.route" in counter.graphs[0].code and "moe_hal.experts" in counter.graphs[0].code


@pytest.mark.full
def test_a_compiled_block_keeps_its_bits_and_records_and_replays():
    torch._dynamo.reset()
    model = pair("qwen2_moe", batch_invariant=True)[0]
    with record_routes(model) as routes:
        expected = logits(model)
    other = (routes.ids + 1) % 16
    with replay_routes(model, other):
        replayed = logits(model)
    moe_block(model, 1).compile(backend="eager")
    assert torch.equal(logits(model), expected) and not torch.equal(replayed, expected)
    with replay_routes(model, other), record_routes(model) as again:
        assert torch.equal(logits(model), replayed)
    assert torch.equal(again.ids, other)


def test_an_unknown_family_gets_its_experts_served_and_one_log_line(calls, log):
    sizes = dict(hidden_size=HIDDEN, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, vocab_size=50)
    config = transformers.OlmoeConfig(**sizes, num_experts=8, num_experts_per_tok=2, eos_token_id=2)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    expected = logits(model)
    with pytest.raises(mh.UnsupportedError, match=r"cannot be batch-invariant.*olmoe"):
        accelerate(model, batch_invariant=True)
    assert_close(logits(accelerate(model)), expected)
    assert calls == [8, 8]
    (line,) = log()
    assert "only the routed experts of 2 of 2" in line and "olmoe" in line
    with pytest.raises(mh.UnsupportedError, match="does not run the router"), record_routes(model):
        pass
    assert 0 < relative_error(logits(accelerate(model, quantization="int8")), expected) < 0.02


@pytest.mark.parametrize(("setting", "value"), [("top_k", 2), ("norm_topk_prob", True), ("routed_scaling_factor", 2.0)])
def test_a_router_that_departs_from_its_config_runs_its_own_code(setting, value, log):
    model = tiny_model("glm4_moe")
    setattr(moe_block(model, 1).gate, setting, value)
    expected = logits(model)
    assert_close(logits(accelerate(model)), expected)
    assert "Glm4MoeTopkRouter does not compute" in log()[0]


def test_experts_that_cannot_be_served_are_left_alone(calls, log):
    model = tiny_model("mixtral")
    moe_block(model, 1).experts.has_post_expert_norm = True
    expected, keys = logits(model), list(model.state_dict())
    with pytest.raises(mh.UnsupportedError, match=r"layers\.1\.mlp cannot be quantised"):
        accelerate(model, quantization="int8")
    assert list(model.state_dict()) == keys
    assert_close(logits(accelerate(model)), expected)
    assert calls == ["layer"] and "leaves to transformers 1 of 2" in log()[0]


def test_bad_arguments_change_nothing():
    model = tiny_model("mixtral")
    expected = logits(model)
    for options in ({"quantization": "int3"}, {"quantization": "int4"}, {"quantization": 8}, {"batch_invariant": "no"}):
        with pytest.raises((TypeError, ValueError), match=r"int3|multiple of 128|quantization|batch_invariant"):
            accelerate(model, **options)
    assert torch.equal(logits(model), expected)
    with pytest.raises(ValueError, match="no MoE block"):
        accelerate(torch.nn.Linear(2, 2))


def decoded(model, options):
    """Give a plain model's experts the values that their quantised form stands for."""
    for module in model.modules():
        if getattr(getattr(module, "down_proj", None), "ndim", 0) == 3:
            first, has_gate = (
                module.gate_up_proj if hasattr(module, "gate_up_proj") else module.up_proj,
                hasattr(module, "gate_up_proj"),
            )
            flipped = getattr(module, "is_transposed", "Llama4" in type(module).__name__)
            stacks = [stack.data.mT if flipped else stack.data for stack in (first, module.down_proj)]
            weights = mh.ExpertWeights(*(s.contiguous() for s in stacks), activation="silu" if has_gate else "relu2")
            for stack, values in zip(stacks, weights.quantize(**options).dequantize().tensors().values(), strict=True):
                stack.copy_(values)
    return model


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2_moe", {"format": "int8"}),
        ("gpt_oss", {"format": "mxfp4"}),
        ("llama4_text", INT4),
        ("nemotron_h", {"format": "nvfp4"}),
        *((name, {"format": "int8"}) for name in ("deepseek_v4", "granitemoe", "step3p7")),
    ],
)
def test_quantised_experts_compute_with_their_decoded_values(name, options):
    model, plain = pair(name, 64, quantization=options)
    assert_close(logits(model), logits(decoded(plain, options)))


def test_quantising_frees_the_floats_at_once():
    model = tiny_model("mixtral", width=128).bfloat16()
    stacks = [tensor for key, tensor in model.named_parameters() if ".experts." in key]
    before, floats, size = model.get_memory_footprint(), list(map(weakref.ref, stacks)), sum(s.nbytes for s in stacks)
    del stacks
    gc.disable()
    try:
        accelerate(model, quantization="mxfp4")
        assert not any(ref() is not None for ref in floats)
    finally:
        gc.enable()
    assert before - model.get_memory_footprint() == size * (16 - 4.25) / 16


def test_quantising_gives_back_the_pages_of_a_mapped_checkpoint(tmp_path, monkeypatch):
    plain, madvise, ends = tiny_model("granitemoe"), ctypes.CDLL(None).madvise, []
    model = reloaded(plain, tmp_path)
    stacks = {key: tensor for key, tensor in model.named_parameters() if ".experts." in key}
    for each in (model, plain):  # a page that differs from the file must survive
        moe_block(each, 0).experts.down_proj.data.add_(1)

    def spy(start, length, advice):
        assert start.value % mmap.PAGESIZE == 0
        ends.append(start.value + length.value)
        madvise(start, length, advice)

    libc = SimpleNamespace(CDLL=lambda _: SimpleNamespace(madvise=spy))
    monkeypatch.setattr(integration._experts, "ctypes", SimpleNamespace(**vars(ctypes) | vars(libc)))
    accelerate(model, quantization="int8")
    assert ends == [stack.data_ptr() + stack.nbytes for stack in stacks.values()]
    assert all(torch.equal(stack, plain.get_parameter(key)) for key, stack in stacks.items())


@pytest.mark.parametrize("quantization", ["fp8_block", INT4], ids=["fp8_block", "int4"])
def test_a_quantised_models_state(quantization, tmp_path):
    model, plain = pair("gpt_oss", 64, quantization=quantization)
    for part in (model, model.model):
        with pytest.raises(mh.UnsupportedError, match="save_pretrained"):
            part.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))

    with torch.no_grad():
        for tensor in plain.parameters():
            tensor.mul_(1.5)
    fresh = accelerate(copy.deepcopy(plain), quantization=quantization)
    for source in (plain, fresh):
        loaded = copy.deepcopy(model)
        loaded.load_state_dict(source.state_dict())
        assert torch.equal(logits(loaded), logits(fresh))
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(accelerate(plain, quantization="int8").state_dict())

    buffers = copy.deepcopy(dict(moe_block(model, 1).experts.named_buffers()))
    assert logits(accelerate(model.bfloat16(), batch_invariant=True)).dtype == torch.bfloat16
    assert all(torch.equal(buffers[key], tensor) for key, tensor in moe_block(model, 1).experts.named_buffers())
    with pytest.raises(ValueError, match="already"):
        accelerate(model, quantization="int8")


def test_the_routes_of_generate_replay_in_one_call():
    model, plain = pair("mixtral")
    with record_routes(model) as routes:
        tokens = model.generate(PROMPT, min_new_tokens=5, max_new_tokens=5, do_sample=False)[:, :-1]
    chosen = torch.stack(output(plain, tokens, output_router_logits=True).router_logits, 1).topk(3).indices
    assert torch.equal(routes.ids, chosen.reshape(2, 16, 2, 3).int())

    other = accelerate(copy.deepcopy(plain), quantization="int8")
    moe_block(other, 0).gate.weight.data.normal_()
    with replay_routes(other, routes.ids.to(torch.uint8)), record_routes(other) as again:
        logits(other, tokens)
        with pytest.raises(ValueError, match="at most 0"):
            logits(other, tokens)
    assert torch.equal(again.ids, routes.ids)
    with record_routes(other) as free:
        logits(other, tokens)
    assert not torch.equal(free.ids, routes.ids)


def test_replayed_experts_are_weighted_by_the_models_scores():
    model, plain = pair("qwen3_moe")
    ids = torch.rand(2, 12, 1, 16).argsort()[..., :3]

    def forced(module, args, result):
        weights = result[0].softmax(-1).gather(1, ids.reshape(-1, 3))
        return result[0], weights / weights.sum(-1, keepdim=True), ids.reshape(-1, 3)

    moe_block(plain, 1).gate.register_forward_hook(forced)
    with replay_routes(model, ids):
        assert_close(logits(model), logits(plain))
    with pytest.raises(ValueError, match=r"\[batch, positions, 1, 3\]"), replay_routes(model, ids[..., :2]):
        pass


def test_a_swapped_in_module_is_not_saved_as_if_it_would_load(tmp_path):
    model = tiny_model("qwen3_moe")
    expected = logits(reloaded(model, tmp_path))
    layers_of(model)[1].mlp = mh.MoELayer.from_pretrained(tmp_path, 1, "torch").as_module()
    assert "model.layers.1.mlp.gate_up" in model.state_dict()
    with pytest.raises(mh.UnsupportedError, match="loads without its experts"):
        model.save_pretrained(tmp_path)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path, experts_implementation="eager")), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["qwen2_moe", "glm4_moe", "gpt_oss", "llama4_text"])
def test_a_model_that_is_moved_to_the_gpu(name):
    model, plain = pair(name, 128, batch_invariant=True)
    x = torch.randn(1, 200, HIDDEN).bfloat16()
    expected = run_layer(plain.bfloat16().float(), 1, x.float())
    whole = run_layer(model.to("cuda", torch.bfloat16), 1, x.cuda())
    assert_close(whole, expected)
    assert torch.equal(run_layer(model, 1, x[:, 7:10].cuda()), whole[:, 7:10])
