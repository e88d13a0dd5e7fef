"""The plugin inside FastDeploy's loader and FusedMoE, against float64. The same tests run on the stand-in."""

import dataclasses
import importlib
import importlib.metadata
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from fd_checkpoints import BLOCK, GATE, SOFTMAX, E, H, X, checkpoint

import moe_hal as mh
from moe_hal.integrations import fastdeploy as fd
from moe_hal.integrations.fastdeploy import _ffn, _routing
from moe_hal.parallel import Placement
from moe_hal.testing import Target, assert_close, assert_same_bits, relative_error, to_numpy, tolerance

paddle = pytest.importorskip("paddle", minversion="3.3")
PADDLE, ROOT = Target("paddle"), Path(__file__).parents[2]

TENSOR_WISE = {"quantization": "mix_quant", "moe_quant_type": "tensor_wise_fp8", "is_quantized": False}
# What --quantization says, and the format that it makes of a bf16 checkpoint.
AT_LOAD = [
    (None, None),
    ("wint8", "int8"),
    ("wint4", "int4"),
    ("block_wise_fp8", "fp8_block"),
    ("wfp8afp8", "fp8_channel"),
]


@pytest.fixture
def platform(started, monkeypatch):
    """Makes the plugin, and not the engine, take the CPU for another platform."""
    import fd_deep_ep

    def pretend(name):
        answers = {f"is_{other}": (lambda same=other == name: same) for other in ("cuda", "xpu", "intel_hpu")}
        plugin = importlib.import_module("moe_hal.integrations.fastdeploy._method")
        monkeypatch.setattr(plugin, "current_platform", SimpleNamespace(**answers, is_iluvatar=bool, is_maca=bool))
        xpu = SimpleNamespace(
            XPUEPPrefillRunner=fd_deep_ep.PrefillRunner, XPUEPDecoderRunner=fd_deep_ep.XpuDecoderRunner
        )
        monkeypatch.setitem(sys.modules, "fastdeploy.model_executor.layers.backends.xpu.moe.ep", xpu)

    return pretend


def run(layer, gate, x=X, forward_meta=None):
    return to_numpy(layer(PADDLE.tensor(x), gate, forward_meta))


def quantized(weights, format):
    return weights.quantize(format) if format else weights


def check(y, expected, format, record):
    record("error", assert_close(y, expected, tolerance("bfloat16", format)))


def shares(results):
    return sum(y.astype(np.float64) for y in results)


@pytest.mark.parametrize(
    ("family", "width", "quantization", "format"),
    [
        *(("ernie", 256, *pair) for pair in [*AT_LOAD, (TENSOR_WISE, "fp8_tensor")]),
        *(("glm", 128, *pair) for pair in AT_LOAD),
        ("ernie", 128, None, None),
        ("qwen", 256, None, None),
        ("qwen", 96, "block_wise_fp8", "fp8_block"),
        ("gpt_oss", 256, None, None),
        ("gpt_oss", 128, "wint8", "int8"),
        ("gpt_oss", 128, "mxfp4", "mxfp4"),
    ],
)
def test_a_float_checkpoint_is_served_in_each_format(engine, log, family, width, quantization, format, record_property):
    model = checkpoint(family, None, width)
    layer, gate = engine.load(model, quantization)
    expected = quantized(model.weights, format)
    for name, tensor in layer.quant_method.weights(layer).tensors().items():
        assert_same_bits(tensor, getattr(expected, name), name)
    check(run(layer, gate), model.expected(expected), format, record_property)
    assert run(layer, gate, X[:0]).shape == (0, H)
    assert (log("info"), log("warning")) == ([f"moe_hal serves MoE layer 0 in {format or 'bfloat16'}"], [])


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("family", "format", "width", "on"),
    [
        ("ernie", None, 256, "cuda"),
        ("glm", None, 256, "cuda"),
        ("gpt_oss", None, 128, "cuda"),
        ("ernie", "fp8_block", 256, "cuda"),
        ("qwen", "fp8_block", 256, "cuda"),
        ("ernie", "fp8_tensor", 256, "intel_hpu"),
        ("gpt_oss", "mxfp4", 96, "cuda"),
    ],
)
def test_stored_weights_are_split_among_ranks(engine, platform, family, format, width, on, ranks, record_property):
    platform(on)
    model = checkpoint(family, format, width)
    y = shares(run(*engine.load(model, tp=(rank, ranks))) for rank in range(ranks))
    check(y, model.expected(), format, record_property)


@pytest.mark.parametrize(("family", "quantization", "format"), [("ernie", "wint4", "int4"), ("glm", "wint8", "int8")])
def test_each_rank_quantises_its_own_share(engine, family, quantization, format, record_property):
    model = checkpoint(family)
    gate_up, down = model.weights.gate_up.reshape(E, 2, 2, -1, H)[:, :, 1], model.weights.down[..., 128:]
    share = dataclasses.replace(model.weights, gate_up=gate_up.reshape(E, -1, H), down=down.copy()).quantize(format)
    check(run(*engine.load(model, quantization, tp=(1, 2))), model.expected(share), format, record_property)


@pytest.mark.parametrize(("on", "shape"), [("cuda", [E, H, 192]), ("intel_hpu", [E, H, 192]), ("xpu", [E, 192, H])])
def test_floats_keep_the_shape_that_a_trainer_sends(engine, platform, on, shape):
    platform(on)
    assert engine.load(checkpoint("qwen", None, 96))[0].up_gate_proj_weight.shape == shape


@pytest.mark.parametrize(
    ("family", "quantization", "format", "on"),
    [
        *(("glm", *pair, "cuda") for pair in AT_LOAD),
        ("ernie", "wint8", "int8", "xpu"),
        ("ernie", None, None, "intel_hpu"),
        ("gpt_oss", "mxfp4", "mxfp4", "cuda"),
    ],
)
def test_expert_parallel_prefill_and_decode(engine, platform, family, quantization, format, on, record_property):
    platform(on)
    model = checkpoint(family, None, 128)
    ranks = [engine.load(model, quantization, ep=(rank, 2)) for rank in range(2)]
    expected = model.expected(quantized(model.weights, format))
    for phase in "prefill", "decode":
        for layer, _ in ranks:
            layer.fd_config.model_config.moe_phase.phase = phase
        check(shares(run(*rank) for rank in ranks), expected, format, record_property)
        assert run(*ranks[0], X[:0]).shape == (0, H)
    if on != "intel_hpu":
        buffer = ranks[1][0].quant_method.ep_decoder_runner.ep_engine.deepep_engine
        assert (buffer.sent_fp8, buffer.cleaned) == (format == "fp8_block", on == "cuda")


def test_hpu_keeps_its_batch_axis(engine, platform):
    platform("intel_hpu")
    block = engine.load(checkpoint("ernie"))
    assert_same_bits(run(*block, X.reshape(4, -1, H)), run(*block).reshape(4, -1, H))


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_shared_expert_that_is_handed_over_is_added(engine, phase):
    (layer, gate), x = engine.load(checkpoint("glm", None, 128), ep=(0, 2)), PADDLE.tensor(X)
    layer.fd_config.model_config.moe_phase.phase = phase
    y = layer.quant_method.apply(layer, x, gate, shared_experts=lambda rows: rows)
    assert_close(y, shares([run(layer, gate), X]))


@pytest.mark.parametrize(
    ("stored", "quantization", "format"), [(None, "wint8", "int8"), ("fp8_block", None, "fp8_block")]
)
def test_redundant_experts_serve_and_are_rearranged(engine, stored, quantization, format, record_property):
    model = checkpoint("ernie", stored)
    expected = model.expected(model.weights if stored else model.weights.quantize(format))
    ranks = [engine.load(model, quantization, ep=(rank, 2), redundant=4) for rank in range(2)]
    state = {name.replace("model", "ernie"): PADDLE.tensor(array) for name, array in model.tensors.items()}
    for phase in "prefill", "decode":
        for layer, _ in ranks:
            layer.fd_config.model_config.moe_phase.phase = phase
            assert layer.down_proj_weight.shape[0] == (E + 4) // 2
        check(shares(run(*rank) for rank in ranks), expected, format, record_property)
        stats = ranks[0][0].redundant_table_manger.get_ep_rank_to_expert_id_list_by_layer(0)[3]
        # FastDeploy starts them at 1, and a rearrangement clears them.
        assert (to_numpy(stats) - (phase == "prefill")).tolist() == np.bincount(model.routing.ids.ravel()).tolist()
        for layer, _ in ranks:
            engine.place_experts(layer, Placement([7, 3, 3, 5, 0, 1, 2, 3, 4, 6, 7, 0], 2))
            layer.load_state_dict(dict(state), True)


@pytest.mark.parametrize("phase", [None, "prefill", "decode"])
def test_the_replay_hook_gets_logical_ids(engine, moe, monkeypatch, phase):
    def save(device_routing_buffer, topk_ids, layer_idx, **others):
        device_routing_buffer[layer_idx] = to_numpy(topk_ids)

    monkeypatch.setattr(moe, "save_routing_to_buffer_v2", save)
    model = checkpoint("ernie")
    layer, gate = engine.load(model, **({"ep": (1, 2), "redundant": 4} if phase else {}))
    layer.enable_routing_replay, layer.fd_config.model_config.moe_phase.phase = True, phase or "prefill"
    meta = SimpleNamespace(device_routing_buffer={}, batch_id_per_token=X, position_ids=None)
    run(layer, gate, forward_meta=meta)
    assert meta.device_routing_buffer[0].tolist() == model.routing.ids.tolist()


@pytest.mark.parametrize(("quantization", "format"), [AT_LOAD[0], *AT_LOAD[3:]])
def test_rl_frees_the_weights_and_refills_them(engine, platform, quantization, format, record_property):
    platform("cuda")
    (layer, _), (_, gate) = engine.load(checkpoint("qwen"), quantization, rl=True), engine.load(checkpoint("qwen"))
    scale = "weight_scale_inv" if format == "fp8_block" else "weight_scale"
    for seed in 0, 1:
        model = checkpoint("qwen", seed=seed)
        weights, sent = quantized(model.weights, format), {}
        for name, linear in zip(("up_gate_proj", "down_proj"), weights.linears, strict=True):
            sent[f"{name}_weight"] = linear.data if format else linear.data.transpose(0, 2, 1)
            if format:
                sent[f"{name}_{scale}"] = np.atleast_3d(linear.scale)
        assert {name: tuple(p.shape) for name, p in layer.state_dict().items()} == {n: a.shape for n, a in sent.items()}
        for name, param in layer.state_dict().items():
            PADDLE.tensor(sent[name])._share_buffer_to(param)
        check(run(layer, gate), model.expected(weights), format, record_property)
        for param in layer.state_dict().values():
            param._clear_data()
        with pytest.raises((ValueError, RuntimeError), match=r"memory|storage|initiali"):
            run(layer, gate)


@pytest.mark.parametrize("switch", ["FD_USE_PHI_MOE_TOPK", "FD_USE_PHI_MOE_PERMUTE", "FD_MOE_PROB_IN_ADVANCE"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_switches_reach_the_layer(engine, monkeypatch, switch, ranks, record_property):
    model = checkpoint("glm", None, 128)
    blocks = [engine.load(model, ep=(rank, ranks)) for rank in range(ranks)]
    for layer, _ in blocks:
        layer.topk_reduce_func = lambda weights: 2 * weights.sum(axis=-1, keepdim=True)
    before = shares(run(*block) for block in blocks)
    monkeypatch.setenv(switch, "1")
    after = shares(run(*block) for block in blocks)
    check(after * (2 if switch == "FD_USE_PHI_MOE_TOPK" else 1), model.expected(), None, record_property)
    assert relative_error(after, before) > 0


@pytest.mark.parametrize(
    ("phase", "quantization", "format"), [(None, *AT_LOAD[0]), ("prefill", *AT_LOAD[1]), ("decode", *AT_LOAD[3])]
)
def test_deterministic_mode_asks_for_batch_invariance(
    engine, monkeypatch, phase, quantization, format, record_property
):
    model = checkpoint("glm", None, 128)
    ranks = [engine.load(model, quantization, ep=(rank, 2 if phase else 1)) for rank in range(2 if phase else 1)]
    for layer, _ in ranks:
        layer.fd_config.model_config.moe_phase.phase = phase or "prefill"
    monkeypatch.setenv("FD_DETERMINISTIC_MODE", "1")
    monkeypatch.setenv("FD_USE_PHI_MOE_PERMUTE", "1")
    monkeypatch.setattr(_ffn, "experts", experts := mock.Mock(wraps=mh.experts))
    monkeypatch.setattr(_routing, "route", route := mock.Mock(wraps=mh.route))
    check(
        shares(run(*rank) for rank in ranks), model.expected(quantized(model.weights, format)), format, record_property
    )
    for op in route, experts:
        assert [call.kwargs["batch_invariant"] for call in op.call_args_list] == [True] * len(ranks)


@pytest.mark.full
def test_paddles_proxy_is_not_taken_for_pytorch():
    """FastDeploy's deterministic mode turns it on for the whole process."""
    program = """if True:
        import numpy, paddle, moe_hal as mh
        from moe_hal.testing import targets
        paddle.enable_compat()
        assert {target.framework for target in targets()} == {"numpy", "paddle"}
        import torch
        for logits in paddle.eye(2), numpy.eye(2, dtype="float32"):
            assert mh.route(logits, mh.RouterConfig(1)).ids.tolist() == [[0], [1]]
    """
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_power_of_two_scales_follow_their_switch(engine, monkeypatch, record_property):
    monkeypatch.setenv("FD_FP8_QUANT_WITH_POW2SCALE", "1")
    model = checkpoint("glm", None, 128)
    expected = model.expected(model.weights.quantize("fp8_block", power_of_two_scales=True))
    check(run(*engine.load(model, "block_wise_fp8")), expected, "fp8_block", record_property)


@pytest.mark.parametrize(
    ("family", "stored", "options", "variable", "reason"),
    [
        ("ernie", "int8", {}, None, "its weights arrive already quantised"),
        ("qwen", None, {"quantization": "wint8", "rl": True}, None, "its weights arrive already quantised"),
        ("qwen", None, {"quantization": "wint4"}, "FD_ENABLE_MODEL_LOAD_CACHE", "FD_ENABLE_MODEL_LOAD_CACHE keeps"),
        ("ernie", "fp8_tensor", {}, None, "outside HPU, a tensor-wise FP8 checkpoint expects"),
        ("qwen", "fp8_block", {"tp": (0, 4)}, None, "its intermediate size on this rank, 64, cuts through a block"),
        ("qwen", None, {"quantization": "w4afp8"}, None, "moe_hal has no format for w4afp8"),
    ],
)
def test_what_cannot_be_served_exactly_is_left_to_the_engine(
    engine, log, monkeypatch, family, stored, options, variable, reason
):
    if variable:
        monkeypatch.setenv(variable, "1")
    layer, _ = engine.load(checkpoint(family, stored), **options, fill=False)
    assert not type(layer.quant_method).__module__.startswith("moe_hal")
    (line,) = log("warning")
    assert line.startswith(f"moe_hal leaves MoE layer 0 to FastDeploy: {reason}")


def test_tensors_that_are_not_what_the_config_says_are_refused(engine):
    layer, gate = engine.load(checkpoint("glm"), "wint8")
    param, floats = layer.down_proj_weight, checkpoint("glm").tensors[f"{BLOCK}.experts.0.down_proj.weight"]
    with pytest.raises(TypeError, match="for down_proj_weight of layer 0"):
        param.weight_loader(param, paddle.zeros([H, 256], "int8"), expert_id=0, shard_id="down")
    with pytest.raises(ValueError, match=r"has \[256, 64\] for down_proj_weight"):
        param.weight_loader(param, floats[:, :64].astype(np.float32), expert_id=0, shard_id="down")
    param.weight_loader(param, PADDLE.tensor(floats), expert_id=5, shard_id="down")
    with pytest.raises(RuntimeError, match=r"local expert 5 of layer 0 has been given only \['down'\]"):
        run(layer, gate)


def test_a_tensor_that_the_loader_never_saw_is_an_error(engine):
    model = checkpoint("qwen", "fp8_block")
    tensors = {
        name: array for name, array in model.tensors.items() if not name.endswith("3.down_proj.weight_scale_inv")
    }
    with pytest.raises(RuntimeError, match="had no down_proj_weight_scale_inv for local expert 3 of layer 0"):
        run(*engine.load(dataclasses.replace(model, tensors=tensors)))


@pytest.fixture
def compile(engine):
    from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache
    from paddle.jit.sot.utils import min_graph_size_guard

    OpcodeExecutorCache().clear()  # FastDeploy allows one translation of a function in a process
    with min_graph_size_guard(0):  # Paddle runs a small graph eagerly, which would hide a break
        yield engine.without_graph_breaks


@pytest.mark.parametrize(("family", "quantization"), [("glm", None), ("ernie", "wint4")])
def test_the_layer_compiles_without_a_graph_break(engine, compile, family, quantization):
    layer, gate = engine.load(checkpoint(family), quantization)
    compiled = compile(lambda x: layer(x, gate))
    for x in X, X[:5], X[:1]:
        assert_same_bits(compiled(PADDLE.tensor(x)), run(layer, gate, x))


def test_the_ops_alone_compile_without_a_graph_break(compile):
    model, gate = checkpoint("qwen"), PADDLE.tensor(GATE)
    # Paddle cannot translate a function that reads a global here, where there is a bf16 NumPy array.
    weights, ops, config = PADDLE.weights(model.weights), mh, SOFTMAX
    compiled = compile(lambda x: ops.experts(x, ops.route(ops.router_logits(x, gate), config), weights))
    for tokens in len(X), 5:
        assert_close(compiled(PADDLE.tensor(X[:tokens])), model.expected()[:tokens])


def test_a_graph_break_would_be_noticed(compile):
    with pytest.raises(RuntimeError, match="Model has breakgraph"):
        compile(lambda x: x + x if x.sum() > 0 else x)(paddle.ones([2], "float32"))


def test_the_entry_point_is_register():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    value = project["entry-points"][group := "fastdeploy.model_register_plugins"]["moe_hal"]
    assert importlib.metadata.EntryPoint("moe_hal", value, group).load() is fd.register


def test_registering_twice_changes_nothing_and_other_hooks_are_left_alone(moe, log, monkeypatch):
    hooks = moe.get_moe_method, moe.FusedMoE.__init__
    fd.register()
    assert (moe.get_moe_method, moe.FusedMoE.__init__) == hooks

    base = sys.modules["fastdeploy.model_executor.layers.moe.fused_moe_backend_base"].MoEMethodBase
    monkeypatch.setattr(base, "apply", lambda self, layer, x, gate, fc1_latent_proj: None)
    monkeypatch.setattr(moe, "get_moe_method", stock := moe.get_moe_method.__wrapped__)
    fd.register()
    assert moe.get_moe_method is stock
    assert "leaves every MoE layer to FastDeploy" in log("warning")[0]
