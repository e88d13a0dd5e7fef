"""The CUDA backend on a machine with no GPU: its host code against a stand-in driver, and its kernels through NVRTC."""

import functools
import itertools
import math
import os
import re
import struct
import warnings
from importlib import resources

import numpy as np
import pytest
from kernel_variants import (
    FORMATS,
    HOPPER_OPS,
    MODEL_LAYERS,
    NOAUX_TC,
    OTHER_OPS,
    PAIRWISE_LAYERS,
    SMALL,
    blank,
    blank_batch,
    blank_weights,
)
from stand_in_driver import PORTABLE_SHARED_BYTES, StandInDriver

import moe_hal as mh
from moe_hal._base import errors
from moe_hal._cli._shapes import SHAPES, Shape
from moe_hal._dispatch import dispatcher
from moe_hal._frameworks import ITEM_SIZE, framework_named
from moe_hal._kit.cache import cached_build
from moe_hal.backends.cuda import _driver, _experts, _nvrtc, _program
from moe_hal.plugin import KernelUnavailable
from moe_hal.testing import Target, assert_close, assert_routing, random_weights, reference

OPS = OTHER_OPS | HOPPER_OPS
OPS_ON_CARDS = [(80, name) for name in OTHER_OPS] + [(90, name) for name in OPS]


@pytest.fixture(autouse=True)
def fresh_dispatch():
    dispatcher.forget_choices()
    yield
    dispatcher.forget_choices()


@pytest.fixture
def fw(request):
    name = getattr(request, "param", "torch")
    pytest.importorskip(name)
    return framework_named(name)


@pytest.fixture
def card(monkeypatch, fw):
    return lambda capability: StandInDriver(capability).install(monkeypatch, fw).defer_compiling(monkeypatch)


@pytest.fixture(scope="module")
def nvrtc_version():
    try:
        return _nvrtc.version()
    except KernelUnavailable as error:
        reason = str(error)
    # Nothing else in CI reads the CUDA sources, so a skip there would let a broken kernel through.
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def ptxas_report(variant, nvrtc_version):
    """The compiler's whole log, and its part on this variant's entry. Workers share it through the kernel cache."""
    program, architecture = variant.program, variant.architecture
    key = [nvrtc_version, architecture, program.source, *program.files().values()]
    # Beside a driver NVRTC has a cache of its own, and a hit there prints no report.
    options = ["-Xptxas=-v", *(["--no-cache"] if int(nvrtc_version.split(".")[0]) >= 13 else [])]
    log = cached_build("ptxas-report", key, lambda: program.compile(architecture, *options)[1].encode()).decode()
    (own,) = [part for part in log.split("Compiling entry function ") if part.startswith(f"'{variant.entry}'")]
    return log, own


def assert_compiles_cleanly(variants, driver, nvrtc_version, may_spill=True):
    assert variants
    for variant in variants:
        log, own = ptxas_report(variant, nvrtc_version)
        context = f"{variant} with {dict(variant.program.constants)}\n{log}"
        # C75xx: ptxas serialised the wgmma instructions or ignored setmaxnreg. Both cost much speed and no accuracy.
        assert not re.search(r"C75\d\d", log), context
        static_bytes = sum(map(int, re.findall(r"(\d+) bytes smem", own)))
        limit = driver.shared_bytes if "wgmma" in variant.program.source else PORTABLE_SHARED_BYTES
        assert static_bytes + variant.dynamic_shared_bytes <= limit, context
        assert may_spill or set(re.findall(r"(\d+) bytes spill", own)) == {"0"}, context


@pytest.mark.parametrize("layer", PAIRWISE_LAYERS, ids=str)
def test_expert_kernels_compile(nvrtc_version, card, fw, layer):
    driver = card(layer.capability)
    assert_compiles_cleanly(layer.variants(driver, fw), driver, nvrtc_version)


@pytest.mark.parametrize("layer", MODEL_LAYERS, ids=str)
def test_real_models_kernels_do_not_spill(nvrtc_version, card, fw, layer):
    driver = card(layer.capability)
    assert_compiles_cleanly(layer.variants(driver, fw), driver, nvrtc_version, may_spill=False)


@pytest.mark.parametrize(("capability", "name"), OPS_ON_CARDS)
def test_routers_and_primitives_compile(nvrtc_version, card, fw, capability, name):
    driver = card(capability)
    variants = driver.launched_by(OPS[name], fw)
    assert_compiles_cleanly(variants, driver, nvrtc_version, may_spill="grouped_gemm" in name)


@pytest.mark.parametrize("capability", [80, 90])
def test_the_compile_tests_reach_every_kernel(card, fw, capability):
    driver = card(capability)
    layers = [layer.variants(driver, fw) for layer in PAIRWISE_LAYERS if layer.capability == capability]
    others = [driver.launched_by(OPS[name], fw) for used, name in OPS_ON_CARDS if used == capability]
    reached = set().union(*layers, *others)

    written = set()
    for file in (resources.files("moe_hal.csrc") / "cuda").iterdir():
        if file.name.endswith(".cu"):
            entries = re.findall(r"__global__[^{;]*?void\s+(\w+)\(", file.read_text())
            assert entries, file.name
            written |= {f"{file.name}:{entry}" for entry in entries}
    hopper_only = {"gemm_wgmma.cu:gemm", "gemm_wgmma_upright.cu:gemm", "gemv_columns.cu:gemv", "quantize.cu:quantize"}
    assert set(map(str, reached)) == (written if capability == 90 else written - hopper_only)
    assert {variant.architecture for variant in reached} == {"sm_90a" if capability == 90 else "sm_80"}


@pytest.mark.parametrize(
    ("capability", "model", "format", "layout", "batch_invariant"),
    [
        (90, "qwen3-30b", "bf16", "out_in", False),
        (90, "mixtral-8x7b", "int8", "in_out", False),
        (90, "deepseek-v3-tp8", "fp8", "out_in", False),
        (90, "qwen3-next", "fp16", "in_out", True),
        (90, "qwen3-next", "bf16", "in_out", False),
        (90, "qwen3-30b", "bf16", "in_out", False),
        (80, "ernie-4.5-21b", "bf16", "out_in", False),
    ],
)
def test_warmup_leaves_no_batch_size_to_compile(card, fw, capability, model, format, layout, batch_invariant):
    driver, shape = card(capability), SHAPES[model]
    weights, config = blank_weights(fw, shape, format, layout), mh.RouterConfig(shape.top_k)
    options = {"batch_invariant": batch_invariant, "backend": "cuda"}
    mh.warmup(weights, config, max_tokens=8192, **options)
    warmed = list(driver.modules)

    x, logits = blank(fw, FORMATS[format][0], 8192, shape.hidden), blank(fw, "float32", 8192, shape.experts)
    for tokens in [*range(1, 200), *range(200, 8192, 37)]:
        routing = mh.route(logits[:tokens], config, backend="cuda")
        assert driver.launched_by(mh.experts, x[:tokens], routing, weights, **options)
        assert driver.modules == warmed, f"{tokens} tokens need a kernel that warmup did not load"


def scratch_bytes(monkeypatch, fw, x, routing, weights, **options):
    allocated, empty = [], type(fw).empty

    def counting_empty(self, shape, dtype, like):
        allocated.append(math.prod(shape) * ITEM_SIZE[dtype])
        return empty(self, shape, dtype, like)

    with monkeypatch.context() as patches:
        patches.setattr(type(fw), "empty", counting_empty)
        y = mh.experts(x, routing, weights, backend="cuda", **options)
    assert y.shape == x.shape
    return sum(allocated) - y.nbytes


@pytest.mark.parametrize("format", ["bf16", "fp8"])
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
    assert tokens * shape.top_k * shape.intermediate > 2 * _experts.MAX_SCRATCH_BYTES
    assert 0 < scratch_bytes(monkeypatch, fw, x, routing, weights) <= _experts.MAX_SCRATCH_BYTES
    assert driver.launches


def was_passed(driver, fw, tensor):
    return any(struct.pack("P", fw.pointer(tensor)) in launch.params for launch in driver.launches)


@pytest.mark.parametrize("fw", ["paddle", "torch"], indirect=True)
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("format", FORMATS)
def test_kernels_get_the_callers_own_memory(card, fw, format, tokens):
    if not fw.has_dtype(FORMATS[format][1]):
        pytest.skip(f"{fw.name} {fw.version} has no {format}")
    driver, weights = card(90), blank_weights(fw, SMALL, format, biases=True)
    x, logits = blank(fw, FORMATS[format][0], tokens, SMALL.hidden), blank(fw, "float32", tokens, SMALL.experts)
    bias = blank(fw, "float32", SMALL.experts)

    routing = mh.route(logits, NOAUX_TC, bias=bias, backend="cuda")
    assert all(was_passed(driver, fw, tensor) for tensor in (logits, bias, *routing))
    driver.launches.clear()
    y = mh.experts(x, routing, weights, backend="cuda")
    assert (type(y), y.shape, y.dtype) == (type(x), x.shape, x.dtype)
    assert all(was_passed(driver, fw, tensor) for tensor in (x, y, *routing, *weights.tensors().values()))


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
    broken = dict.fromkeys(_program._sources(), "#error a damaged installation\n")
    monkeypatch.setattr(_program, "_sources", lambda: broken)
    return r"could not compile \w+\.cu; install moe_hal's `cuda` extra[\s\S]*a damaged installation"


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
