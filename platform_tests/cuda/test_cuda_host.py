"""The CUDA backend's host code, against a stand-in driver. No GPU is needed."""

import functools
import itertools
import math
import random
import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kernel_variants import FORMATS, NOAUX_TC, OTHER_OPS, SMALL, Format, blank, blank_batch, blank_layer, blank_weights
from stand_in_driver import StandInDriver

import moe_hal as mh
from moe_hal._base import errors
from moe_hal._cli._shapes import SHAPES, Shape
from moe_hal._frameworks import ITEM_SIZE
from moe_hal.backends._gpu import pipeline, program
from moe_hal.backends.cuda import _driver, _nvrtc
from moe_hal.testing import Target, assert_close, assert_routing, random_weights, reference

pytestmark = pytest.mark.usefixtures("fresh_dispatch")


@pytest.mark.parametrize(
    ("capability", "model", "format", "layout", "batch_invariant"),
    [
        (90, "qwen3-30b", "bf16", "out_in", False),
        (90, "mixtral-8x7b", "int8", "in_out", False),
        (90, "deepseek-v3-tp8", "fp8", "out_in", False),
        (90, "qwen3-next", "fp16", "in_out", True),
        (90, "qwen3-next", "bf16", "in_out", False),
        (90, "qwen3-30b", "bf16", "in_out", False),
        (90, "gpt-oss-20b", "mxfp4", "out_in", False),
        (80, "ernie-4.5-21b", "bf16", "out_in", False),
    ],
)
def test_warmup_leaves_no_batch_size_to_compile(card, fw, capability, model, format, layout, batch_invariant):
    driver, shape = card(capability), SHAPES[model]
    weights, config = blank_weights(fw, shape, format, layout), mh.RouterConfig(shape.top_k)
    options = {"batch_invariant": batch_invariant, "backend": "cuda"}
    mh.warmup(weights, config, max_tokens=8192, **options)
    warmed = list(driver.modules)

    x, logits = blank(fw, FORMATS[format].dtype, 8192, shape.hidden), blank(fw, "float32", 8192, shape.experts)
    for tokens in [*range(1, 200), *range(200, 8192, 37)]:
        routing = mh.route(logits[:tokens], config, backend="cuda")
        assert driver.launched_by(mh.experts, x[:tokens], routing, weights, **options)
        assert driver.modules == warmed, f"{tokens} tokens need a kernel that warmup did not load"


def scratch_bytes(monkeypatch, fw, x, routing, weights, **options):
    allocated, empty = [], fw.empty

    def counting_empty(shape, dtype, like):
        allocated.append(math.prod(shape) * ITEM_SIZE[dtype])
        return empty(shape, dtype, like)

    with monkeypatch.context() as patches:
        patches.setitem(vars(fw), "empty", counting_empty)
        y = mh.experts(x, routing, weights, backend="cuda", **options)
    assert y.shape == x.shape
    return sum(allocated) - y.nbytes


@pytest.mark.parametrize("format", ["bf16", "fp8", "fp8_channel", "int4_zeros", "mxfp4"])
@pytest.mark.parametrize("model", SHAPES)
def test_scratch_holds_only_each_slots_two_rows(card, fw, monkeypatch, model, format):
    # vLLM's pipeline holds these too, and at a few tokens nothing else.
    card(90)
    shape = SHAPES[model]
    weights = blank_weights(fw, shape, format)
    for tokens in (1, 2, 3, 5, 12, 77, 3001):
        used = scratch_bytes(monkeypatch, fw, *blank_batch(fw, shape, format, tokens), weights, batch_invariant=True)
        assert 0 < used <= 2 * tokens * shape.top_k * (shape.hidden + shape.intermediate), f"{tokens} tokens"


@pytest.mark.parametrize(("capability", "format"), [(90, "bf16"), (90, "fp8"), (80, "int8"), (80, "fp32")])
def test_scratch_stays_under_the_cap_for_a_million_tokens(card, fw, monkeypatch, capability, format):
    driver, shape, tokens = card(capability), Shape(64, 8, 128, 1024), 1_000_003
    (x, routing), weights = blank_batch(fw, shape, format, tokens), blank_weights(fw, shape, format)
    assert tokens * shape.top_k * shape.intermediate > 2 * pipeline.MAX_SCRATCH_BYTES
    assert 0 < scratch_bytes(monkeypatch, fw, x, routing, weights) <= pipeline.MAX_SCRATCH_BYTES
    assert driver.launches


@pytest.mark.parametrize("mapped", [False, True])
def test_each_chunk_gets_its_own_rows_of_every_operand(card, fw, monkeypatch, mapped):
    monkeypatch.setattr(pipeline, "MAX_SCRATCH_BYTES", 1 << 20)
    driver, weights, (_, (factors, ids)) = card(90), blank_weights(fw, SMALL, "fp8"), blank_batch(fw, SMALL, "fp8", 500)
    x, scales = blank(fw, "float8_e4m3fn", 500, SMALL.hidden), blank(fw, "float32", 500, SMALL.hidden // 128)
    table = blank(fw, "int64", SMALL.experts) if mapped else None
    y, done = mh.experts((x, scales), (factors, ids), weights, expert_map=table, backend="cuda"), 0
    assert len(driver.launches) > 4
    for at in range(0, len(driver.launches), 4):
        sort, first, _, combine = (launch.fields for launch in driver.launches[at : at + 4])
        given = (
            first["gemm.input"],
            first["gemm.input_scales"],
            sort["ids.data"],
            combine["weights.data"],
            combine["out"],
        )
        assert given == tuple(tensor[done:].data_ptr() for tensor in (x, scales, ids, factors, y))
        assert sort["expert_map.data"] == (table.data_ptr() if mapped else 0)
        assert first["weight_map"] == weights.gate_up.data_ptr()
        done += combine["tokens"]
    assert done == 500


@pytest.mark.parametrize("sm_count", [132, 77])
def test_the_widest_tile_is_launched_in_whole_pairs(card, fw, sm_count):
    driver = card(90, sm_count)
    mh.experts(*blank_batch(fw, SMALL, "bf16", 1000), blank_weights(fw, SMALL, "bf16"), backend="cuda")
    _, first, second, _ = driver.launches
    assert first.blocks == second.blocks == sm_count // 2 * 2
    assert dict(second.variant.program.constants)["SIGNALS"] == 2 * first.blocks
    assert second.fields["input_map"] == second.fields["gemm.input"]


def was_passed(driver, fw, tensor):
    return any(fw.pointer(tensor) in launch.fields.values() for launch in driver.launches)


@pytest.mark.parametrize("fw", ["paddle", "torch"], indirect=True)
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("format", FORMATS)
def test_kernels_get_the_callers_own_memory(card, fw, format, tokens):
    if not fw.has_dtype(FORMATS[format].stored):
        pytest.skip(f"{fw.name} {fw.version} has no {format}")
    driver, weights = card(90), blank_weights(fw, SMALL, format, biases=True)
    x, logits = blank(fw, FORMATS[format].dtype, tokens, SMALL.hidden), blank(fw, "float32", tokens, SMALL.experts)
    bias = blank(fw, "float32", SMALL.experts)

    routing = mh.route(logits, NOAUX_TC, bias=bias, backend="cuda")
    assert all(was_passed(driver, fw, tensor) for tensor in (logits, bias, *routing))
    driver.launches.clear()
    y = mh.experts(x, routing, weights, backend="cuda")
    assert (type(y), y.shape, y.dtype) == (type(x), x.shape, x.dtype)
    assert all(was_passed(driver, fw, tensor) for tensor in (x, y, *routing, *weights.tensors().values()))


def test_each_field_of_a_layers_launches_points_where_it_should(card, fw):
    driver, weights = card(90), blank_weights(fw, SMALL, "int8", biases=True)
    x, (factors, ids) = blank_batch(fw, SMALL, "int8", 300)
    y = mh.experts(x, (factors, ids), weights, weight_at="activation", backend="cuda")
    sort, first, second, combine = (launch.fields for launch in driver.launches)

    assert (sort["ids.data"], sort["weights.data"], sort["slots"]) == (ids.data_ptr(), factors.data_ptr(), 1200)
    for gemm, linear in zip((first, second), weights.linears, strict=True):
        assert gemm["weight_map"] == gemm["gemm.linear.routed.data"] == linear.data.data_ptr()
        assert gemm["gemm.linear.routed.output_scales"] == linear.scale.data_ptr()
        assert gemm["gemm.linear.routed.biases.data"] == linear.bias.data_ptr()
        assert (gemm["gemm.schedule"], gemm["gemm.slot_of_row"]) == (sort["schedule"], sort["slot_of_row"])
    assert (first["gemm.input"], first["gemm.row_weights"]) == (x.data_ptr(), sort["row_weights"])
    assert second["gemm.input"] == first["gemm.output"] != second["gemm.output"] == combine["rows"]
    assert (combine["indices.data"], combine["out"], combine["tokens"]) == (ids.data_ptr(), y.data_ptr(), 300)
    assert len({sort[name] for name in ("schedule", "slot_of_row", "row_weights")}) == 3


@pytest.mark.parametrize(("tokens", "launches"), [(1, 3), (4, 5), (30, 6), (8192, 6)])
def test_a_layer_with_a_shared_expert_has_few_launches_and_one_scratch(card, fw, monkeypatch, tokens, launches):
    driver, shape, made, row_allocator = card(90), Shape(64, 6, 2560, 1536), [], fw.row_allocator

    def recording_allocator(columns, dtype, like):
        return lambda rows, like: (made.append(dtype), row_allocator(columns, dtype, like)(rows, like))[1]

    monkeypatch.setattr(fw, "row_allocator", recording_allocator)
    parts = blank_layer(fw, shape, "bf16", shared_width=3072)
    y = mh.MoELayer(**parts)(blank(fw, "bfloat16", tokens, shape.hidden))
    assert (len(driver.launches), made) == (launches, ["bfloat16", "uint8"])
    tensors = y, parts["router_weight"], parts["shared_gate"], parts["shared"].gate_up, parts["shared"].down
    assert all(was_passed(driver, fw, tensor) for tensor in tensors)


def test_a_shared_expert_joins_the_routed_ones_only_in_their_own_format(card, fw, monkeypatch):
    # FP8's formats differ only in how their scales are indexed, and INT4's in their groups.
    formats = {name: format._replace(dtype="bfloat16") for name, format in FORMATS.items() if name[:2] != "fp"}
    formats |= {name: Format("bfloat16", "float8_e4m3fn", name) for name in ("fp8_block", "fp8_channel", "fp8_tensor")}
    for name, format in formats.items():
        monkeypatch.setitem(FORMATS, name, format)
    driver, x = card(90), blank(fw, "bfloat16", 30, SMALL.hidden)
    for routed, shared in itertools.product(formats, repeat=2):
        launched = driver.launched_by(mh.layer, x, **blank_layer(fw, SMALL, routed, shared), backend="cuda:wgmma")
        pieces = {dict(variant.program.constants).get("PIECES", 0) for variant in launched}
        assert max(pieces) == (routed == shared), (routed, shared)


@pytest.mark.parametrize("format", ["bf16", "fp8", "int4_g32"])
def test_a_new_token_count_is_bound_and_not_planned(card, fw, monkeypatch, format):
    driver, shape = card(90), SHAPES["qwen3-30b"]
    weights, config, planned = blank_weights(fw, shape, format), mh.RouterConfig(shape.top_k), []
    mh.warmup(weights, config, max_tokens=4096, backend="cuda")
    monkeypatch.setattr(program.Function, "__init__", lambda *args: planned.append(args))

    x, logits = blank(fw, "bfloat16", 4096, shape.hidden), blank(fw, "float32", 4096, shape.experts)
    for tokens in [*random.Random(0).sample(range(5, 4097), 1200), 1, 2]:
        driver.launches.clear()
        mh.experts(x[:tokens], mh.route(logits[:tokens], config, backend="cuda"), weights, backend="cuda")
        router, *_, last = driver.launches
        assert router.fields["tokens"] == tokens <= 4 * router.blocks
        assert tokens <= 2 or last.fields["tokens"] == tokens == last.blocks  # a block holds one row of 2,048
    assert not planned


def test_no_ready_call_waits_for_another_threads_compile(card, fw, monkeypatch):
    driver, weights = card(90), blank_weights(fw, SMALL, "bf16")
    mh.experts(*blank_batch(fw, SMALL, "bf16", 30), weights, backend="cuda")
    compiling, finish, binary_of = threading.Event(), threading.Event(), program.binary_of
    monkeypatch.setattr(program, "binary_of", lambda *args: (compiling.set(), finish.wait(60), binary_of(*args))[-1])
    driver.cuCtxGetCurrent = lambda context: context.__setitem__(0, driver.context)
    driver.cuCtxPushCurrent_v2(driver.context)

    with ThreadPoolExecutor(2) as pool:
        slow = pool.submit(mh.experts, *blank_batch(fw, SMALL, "bf16", 3000), weights, backend="cuda")
        assert compiling.wait(60)
        x, (factors, ids) = blank_batch(fw, SMALL, "bf16", 31)
        try:  # a new count, and then a new signature whose programs are loaded
            for routing in ((factors, ids), (factors, ids.long())):
                pool.submit(mh.experts, x, routing, weights, backend="cuda").result(20)
            assert not slow.done()
        finally:
            finish.set()
        slow.result()


@pytest.mark.parametrize(
    ("capability", "version", "overlaps"), [(90, 12030, True), (90, 12020, False), (89, 13000, False)]
)
def test_launches_overlap_only_where_a_graph_can_hold_that(card, fw, capability, version, overlaps):
    driver = card(capability, version=version)
    OTHER_OPS["softmax"](fw)
    assert [launch.overlaps for launch in driver.launches] == [overlaps]


@pytest.mark.parametrize("tokens", [1, 300])
def test_a_repeated_call_follows_each_tensor_that_moves(card, fw, tokens):
    driver, weights = card(90), blank_weights(fw, SMALL, "fp8", biases=True)
    x, routing = blank_batch(fw, SMALL, "fp8", tokens)
    out, former = x.clone(), []
    for tensor in (x, out, *routing, *weights.tensors().values()):
        mh.experts(x, routing, weights, out=out, backend="cuda")
        former.append(tensor.data)
        tensor.data = tensor.clone()
        driver.launched_by(mh.experts, x, routing, weights, out=out, backend="cuda")
        assert was_passed(driver, fw, tensor) and not was_passed(driver, fw, former[-1])


@pytest.mark.parametrize("fw", ["paddle", "torch"], indirect=True)
@pytest.mark.parametrize("name", OTHER_OPS)
def test_routers_and_primitives_write_to_the_tensors_they_return(card, fw, name):
    driver = card(90)
    result = OTHER_OPS[name](fw)
    for tensor in result if isinstance(result, tuple) else [result]:
        assert isinstance(tensor, fw.tensor_type) and was_passed(driver, fw, tensor)


def remove_nvrtc(request, monkeypatch):
    monkeypatch.setattr(_nvrtc, "_locations", lambda: ["libnvrtc-that-is-not-installed.so"])
    monkeypatch.setattr(_nvrtc, "_find", _nvrtc._find.__wrapped__)
    return r"NVRTC was not found; install moe_hal's `cuda` extra"


def break_the_sources(request, monkeypatch):
    request.getfixturevalue("nvrtc_version")
    broken = dict.fromkeys(program.sources("cuda"), "#error a damaged installation\n")
    monkeypatch.setattr(program, "sources", lambda vendor: broken)
    return r"\w+\.cu: NVRTC \S+ could not compile it; install moe_hal's `cuda` extra[\s\S]*a damaged installation"


def remove_the_driver(request, monkeypatch, load_library=_driver.library.__wrapped__):
    missing = functools.partial(_driver.ffi.dlopen, "libcuda-that-is-not-installed.so")
    monkeypatch.setattr(_driver.ffi, "dlopen", lambda name: missing())
    monkeypatch.setattr(_driver, "library", load_library)
    return r"the NVIDIA driver did not load .* install one for CUDA 12"


@pytest.mark.parametrize(
    ("fw", "damage"),
    [*itertools.product(["paddle", "torch"], [remove_nvrtc, remove_the_driver]), ("torch", break_the_sources)],
    indirect=["fw"],
)
def test_composites_serve_with_one_warning_that_says_what_to_install(request, monkeypatch, fw, damage):
    StandInDriver(90).install(monkeypatch, fw)
    monkeypatch.setattr(errors, "_warned", {})
    advice = damage(request, monkeypatch)
    target, rng, config = Target(fw.name), np.random.default_rng(0), mh.RouterConfig(2)
    weights = target.weights(random_weights(4, 32, 16))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tokens in (1, 9):
            x, logits = (target.tensor(rng.standard_normal((tokens, width), np.float32)) for width in (32, 4))
            routing = mh.route(logits, config)
            assert_routing(routing, logits, config)
            assert_close(mh.experts(x, routing, weights), reference.experts(x, routing, weights))
        explanation = mh.explain(mh.experts, x, routing, weights)
    (warning,) = [warning for warning in caught if warning.category is mh.FallbackWarning]
    assert re.search(advice, str(warning.message))
    assert (explanation.platform, explanation.backend) == ("cuda", "composite")
    assert re.search(advice, explanation.rejected["cuda:simt"])
    with pytest.raises(mh.UnsupportedError, match=advice):
        mh.experts(x, routing, weights, backend="cuda")


@pytest.mark.parametrize("call", ["cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute"])
@pytest.mark.parametrize(("status", "passes"), [(1, False), (209, False), (999, True)])
def test_a_kernel_that_fails_to_load_falls_back_with_the_reason(card, fw, monkeypatch, call, status, passes):
    driver, target = card(90), Target(fw.name)
    monkeypatch.setattr(errors, "_warned", {})
    weights, x = target.weights(random_weights(4, 32, 16, "bfloat16")), target.tensor(np.ones((9, 32)), "bfloat16")
    routing = target.tensor(np.ones((9, 1)), "float32"), target.tensor(np.zeros((9, 1)), "int32")
    with monkeypatch.context() as broken:
        broken.setattr(driver, call, lambda *args: status)
        with pytest.warns(mh.FallbackWarning, match=f"CUDA error {status}"):
            explanation = mh.explain(mh.experts, x, routing, weights)
    assert f"CUDA error {status}" in explanation.rejected["cuda:wgmma"]
    assert ("older than NVRTC" in explanation.rejected["cuda:wgmma"]) == (status == 209)
    kept_for_good = call == "cuModuleLoadData" and not passes
    assert (mh.explain(mh.experts, x, routing, weights).kernel != "wgmma") == kept_for_good
