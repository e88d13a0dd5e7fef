"""The CUDA kernels on a GPU, at the sizes and in the corners that the conformance suite is too small for."""

import dataclasses

import numpy as np
import pytest
from weight_kinds import KINDS

import moe_hal as mh
from moe_hal._dispatch import dispatcher
from moe_hal.backends._gpu import pipeline
from moe_hal.backends.cuda import _driver, _nvrtc
from moe_hal.testing import (
    assert_close,
    assert_routing,
    assert_same_bits,
    random_routing,
    random_weights,
    reference,
    to_numpy,
    tolerance,
)

pytestmark = pytest.mark.cuda
LAYOUTS = ["out_in", "in_out"]


def batch(gpu, tokens, weights, top_k, dtype="bfloat16", skew=0.0):
    x = gpu.tensor(np.random.default_rng(tokens).normal(size=(tokens, weights.hidden_size)), dtype)
    return x, [gpu.tensor(part) for part in random_routing(tokens, weights.num_experts, top_k, skew=skew, seed=tokens)]


def weights_of(gpu, kind, dtype="bfloat16", sizes=None, **options):
    own, *ragged = KINDS[kind]
    return gpu.weights(random_weights(16, *(sizes or ragged), dtype, **own, **options))


def check_experts(x, routing, weights, backend, dtype="bfloat16", weight_at="output"):
    if backend == "cuda:wgmma" and _driver.gpu_numbered(0).capability != 90:
        pytest.skip("needs a Hopper card")
    y = mh.experts(x, routing, weights, weight_at=weight_at, backend=backend)
    exact = reference.experts(x, routing, weights, weight_at=weight_at)
    assert_close(y, exact, tolerance(dtype, weights.linears[0].format.name, weight_at))


def serves(kernel, kind):
    """A kernel that declines anything else fails its test."""
    return kernel != "gemv" or "in_out" not in kind or "dense" in kind


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("engine", ["wgmma", "mma"])
@pytest.mark.parametrize("tokens", [40, 120, 250, 3500])
def test_every_tile_with_skewed_routing(gpu, tokens, engine, kind):
    # The skew gives jobs of many widths, and the busiest expert more than one tile group.
    weights = weights_of(gpu, kind)
    check_experts(*batch(gpu, tokens, weights, 4, skew=1.5), weights, f"cuda:{engine}")


KERNELS = [("gemv", 1), ("gemv", 3), ("wgmma", 70), ("wgmma", 700), ("mma", 70), ("simt", 70)]
SERVED = [(kernel, tokens, kind) for kernel, tokens in KERNELS for kind in KINDS if serves(kernel, kind)]
EPILOGUES = {
    "interleaved": ("bfloat16", "output", {"interleaved": True, "activation": "clamped_silu"}),
    "interleaved-fp16": ("float16", "activation", {"interleaved": True, "activation": "clamped_silu"}),
    "no-gate": ("bfloat16", "activation", {"activation": "relu2"}),
}


@pytest.mark.parametrize(("kernel", "tokens", "kind"), SERVED)
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_epilogues_with_biases(gpu, epilogue, kernel, tokens, kind):
    dtype, weight_at, options = EPILOGUES[epilogue]
    weights = weights_of(gpu, kind, dtype, (640, 384), biases=True, **options)
    x, (factors, ids) = batch(gpu, tokens, weights, 3, dtype)
    ids[0, 1], factors[0, 1] = -1, float("nan")
    check_experts(x, (factors, ids), weights, f"cuda:{kernel}", dtype, weight_at)


@pytest.fixture
def as_sm_80(monkeypatch, fresh_dispatch):
    """Runs the code that an A100 gets on this card: PTX for compute_80, which the driver compiles as it loads."""
    _nvrtc.ffi.cdef("int nvrtcGetPTXSize(void*, size_t*); int nvrtcGetPTX(void*, char*);", override=True)
    nvrtc = _nvrtc._library()

    class PtxCompiler:
        nvrtcGetCUBINSize, nvrtcGetCUBIN = nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX

        def __getattr__(self, name):
            return getattr(nvrtc, name)

    older = dataclasses.replace(_driver.gpu_numbered(0), architecture="compute_80", capability=80)
    monkeypatch.setattr(_nvrtc, "_library", PtxCompiler)
    monkeypatch.setattr(_nvrtc, "_check_architecture", lambda architecture: None)
    monkeypatch.setattr(_driver, "gpu_numbered", lambda ordinal: older)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("kernel", "tokens"), [("gemv", 2), ("mma", 250)])
def test_the_code_for_sm_80(gpu, as_sm_80, kernel, tokens, kind):
    weights = weights_of(gpu, kind, sizes=(640, 384))
    x, routing = batch(gpu, tokens, weights, 3)
    assert mh.explain(mh.experts, x, routing, weights).kernel == ("mma" if "in_out" in kind else kernel)
    check_experts(x, routing, weights, "cuda")


def test_sm_80_rounds_to_fp8_as_the_instruction_does(gpu, request):
    # Every bf16 value up to 448 passes through an identity matrix, under a scale of 1. NaN must stay NaN.
    values = np.arange(1 << 16, dtype=np.uint16).view("bfloat16").astype(np.float32)
    rows = np.resize(values[np.abs(values) <= 448], (300, 128))
    rows[:, 0], rows[-1, 5] = 448, np.nan
    identity, scale = gpu.tensor(np.eye(128)[None], "float8_e4m3fn"), gpu.tensor(np.ones((1, 1, 1)), "float32")
    arguments = gpu.tensor(rows, "bfloat16"), identity, gpu.tensor([0, len(rows)], "int32")
    request.getfixturevalue("as_sm_80")
    rounded = to_numpy(mh.grouped_gemm(*arguments, scale=scale, backend="cuda:mma")).astype(np.float32)
    np.testing.assert_array_equal(rounded[:-1], rows[:-1].astype("float8_e4m3fn").astype(np.float32))
    assert np.isnan(rounded[-1]).all()


@pytest.mark.parametrize("kind", ["dense", "fp8_block", "int8", "mxfp4"])
@pytest.mark.parametrize("capacity", [24, 300])
def test_masked_experts_gives_the_bits_of_experts(gpu, capacity, kind):
    weights, rng = weights_of(gpu, kind, sizes=(640, 384)), np.random.default_rng(capacity)
    counts = np.array([0, capacity, *rng.integers(0, capacity, 14)])
    live = np.arange(capacity) < counts[:, None]
    x = np.where(live[..., None], rng.normal(size=(16, capacity, 640)), np.nan)
    y = mh.masked_experts(gpu.tensor(x, "bfloat16"), gpu.tensor(counts, "int32"), weights, backend="cuda")
    routing = gpu.tensor(np.ones((counts.sum(), 1)), "float32"), gpu.tensor(np.nonzero(live)[0][:, None], "int32")
    assert_same_bits(to_numpy(y)[live], mh.experts(gpu.tensor(x[live], "bfloat16"), routing, weights, backend="cuda"))


@pytest.mark.parametrize("tokens", [1, 40, 3500])
def test_a_map_gives_the_bits_of_local_ids(gpu, tokens):
    weights, rng = weights_of(gpu, "dense"), np.random.default_rng(tokens)
    x, (factors, _) = batch(gpu, tokens, weights, 4)
    table, ids = np.append(rng.permutation(24) - 4, -1), rng.integers(0, 25, (tokens, 4))  # 24 is outside the map
    mapped = mh.experts(x, (factors, gpu.tensor(ids, "int32")), weights, expert_map=gpu.tensor(table[:24], "int64"))
    assert_same_bits(mapped, mh.experts(x, (factors, gpu.tensor(table[ids], "int32")), weights))


def in_parts(size, x, routing, weights, **options):
    parts = [slice(first, first + size) for first in range(0, x.shape[0], size)]
    return [mh.experts(x[part], [t[part] for t in routing], weights, **options) for part in parts]


@pytest.mark.parametrize("weight_at", ["output", "activation", "input"])
@pytest.mark.parametrize(("dtype", "power_of_two"), [("bfloat16", False), ("float16", True)])
def test_fp8_prefill_gives_the_bits_of_decode(gpu, dtype, power_of_two, weight_at):
    # I is in whole blocks, so both GEMMs of the long batch have tokens as rows. Those of the short ones never do.
    floats = gpu.weights(random_weights(16, 656, 384, dtype, activation="clamped_silu", biases=True))
    weights = floats.quantize("fp8_block", power_of_two_scales=power_of_two)
    x, routing = batch(gpu, 3500, weights, 4, dtype, skew=1.5)
    options = {"weight_at": weight_at, "batch_invariant": True, "backend": "cuda:wgmma"}
    whole = mh.experts(x, routing, weights, **options)
    assert_close(whole, reference.experts(x, routing, weights, weight_at=weight_at), tolerance(dtype, "fp8_block"))
    assert_same_bits(whole, gpu.fw.concat(in_parts(100, x, routing, weights, **options)))


@pytest.mark.parametrize("kind", ["dense", "fp8_block"])
def test_pairs_of_blocks_keep_in_step_over_many_short_jobs(gpu, kind):
    # The second GEMM's jobs take two steps and then store much, so one block of a pair can run a whole claim ahead.
    inter = 128 if kind == "dense" else 256
    weights = gpu.weights(random_weights(8, 7168, inter, "bfloat16", **KINDS[kind][0]))
    x, routing = batch(gpu, 8192, weights, 8)
    expected = gpu.fw.concat(in_parts(32, x, routing, weights))
    assert all(bool((mh.experts(x, routing, weights) == expected).all()) for _ in range(100))


@pytest.mark.parametrize(("kernel", "tokens"), [("gemv", 2), ("wgmma", 64)])
def test_a_weighted_input_gets_its_own_power_of_two_scales(gpu, kernel, tokens):
    # Quantising first and weighting afterwards is as accurate, but lands 4% from the trainer's arithmetic.
    weights = gpu.weights(random_weights(16, 640, 384, "float16")).quantize("fp8_block", power_of_two_scales=True)
    x, (factors, ids) = batch(gpu, 64, weights, 3, "float16")
    ids[0, 1], factors[0, 1] = -1, float("nan")
    y = gpu.fw.concat(in_parts(tokens, x, (factors, ids), weights, weight_at="input", backend=f"cuda:{kernel}"))
    assert_close(y, reference.experts(x, (factors, ids), weights, weight_at="input"), tolerance("float16", "fp8_block"))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("hidden", "inter"), [(72, 40), (7176, 136), (264, 9000)])
def test_one_token_with_long_and_ragged_rows(gpu, hidden, inter, layout):
    weights = gpu.weights(random_weights(4, hidden, inter, "bfloat16", layout=layout))
    check_experts(*batch(gpu, 1, weights, 3), weights, "cuda:gemv", weight_at="input")


@pytest.mark.parametrize("quantization", ["fp8_block", "fp8_channel"])
@pytest.mark.parametrize(("hidden", "inter"), [(256, 3712), (11264, 128)])
def test_one_token_with_long_fp8_rows(gpu, hidden, inter, quantization):
    weights = gpu.weights(random_weights(4, hidden, inter, "bfloat16", quantization=quantization))
    check_experts(*batch(gpu, 1, weights, 3), weights, "cuda:gemv")


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "in_out" not in kind])
def test_a_token_has_the_same_bits_at_every_batch_size(gpu, kind):
    weights = weights_of(gpu, kind)
    x, routing = batch(gpu, 8192, weights, 4)
    whole = mh.experts(x, routing, weights, batch_invariant=True)
    sizes, same = range(1, 8192, 1 if kind == "dense" else 7), []
    for tokens in sizes:
        # The last tokens, so that each one's place in its tile changes too.
        part = mh.experts(x[-tokens:], [t[-tokens:] for t in routing], weights, batch_invariant=True)
        same.append((part == whole[-tokens:]).all().reshape([1]))
    # Read back once, since a wait per size would be most of the test's time.
    assert [size for size, ok in zip(sizes, to_numpy(gpu.fw.concat(same)), strict=True) if not ok] == []


def test_long_batches_are_chunked_under_the_cap(gpu, monkeypatch):
    weights = gpu.weights(random_weights(16, 656, 336, "bfloat16"))
    x, routing = batch(gpu, 3500, weights, 4)
    whole, sizes, row_allocator = mh.experts(x, routing, weights), [], gpu.fw.row_allocator

    def recording_allocator(columns, dtype, like):
        allocate = row_allocator(columns, dtype, like)
        return allocate if dtype != "uint8" else lambda size, like: (sizes.append(size), allocate(size, like))[1]

    monkeypatch.setattr(pipeline, "MAX_SCRATCH_BYTES", 10 << 20)
    monkeypatch.setattr(gpu.fw, "row_allocator", recording_allocator)
    dispatcher.DISPATCHER.reset()
    assert_same_bits(mh.experts(x, routing, weights), whole)
    dispatcher.DISPATCHER.reset()
    assert 0 < max(sizes) <= 10 << 20


@pytest.mark.parametrize(
    ("experts", "tokens", "alignment"), [(3, 40001, 1), (600, 9000, 16), (1024, 100, 3), (50, 2457, 4), (700, 2458, 1)]
)
@pytest.mark.parametrize("ids_dtype", ["int32", "int64"])
def test_permute_is_stable_across_blocks(gpu, ids_dtype, experts, tokens, alignment):
    rng = np.random.default_rng(0)
    x = gpu.tensor(rng.normal(size=(tokens, 8)), "float16")
    ids = gpu.tensor(rng.integers(-1, experts + 1, (tokens, 5)), ids_dtype)
    permuted = mh.permute(x, ids, experts, alignment, backend="cuda")
    for got, wanted in zip(permuted, reference.permute(x, ids, experts, alignment), strict=True):
        np.testing.assert_array_equal(to_numpy(got).astype(np.float64), wanted)


@pytest.mark.parametrize(
    ("experts", "groups", "kept", "top_k"),
    [(1, 1, 1, 1), (33, 11, 4, 12), (1024, 1, 1, 32), (1024, 512, 30, 32), (1020, 17, 3, 16), (990, 33, 2, 7)],
)
@pytest.mark.parametrize("scoring", ["sigmoid", "softmax", "sqrtsoftplus"])
def test_routing_with_any_grouping(gpu, scoring, experts, groups, kept, top_k):
    rng = np.random.default_rng(experts)
    logits = gpu.tensor(rng.integers(-12, 12, (67, experts)) / 4, "bfloat16")  # full of ties
    bias = gpu.tensor(rng.integers(-2, 2, experts) / 8, "float32")
    config = mh.RouterConfig(top_k, scoring, groups, kept, renormalize=True, scale=2.5)
    assert_routing(mh.route(logits, config, bias=bias, backend="cuda"), logits, config, bias=bias)


def test_fused_and_unfused_noaux_tc_give_the_same_bits(gpu):
    rng = np.random.default_rng(0)
    logits, bias = gpu.tensor(4 * rng.normal(size=(8192, 256)), "float32"), gpu.tensor(rng.normal(size=256), "float32")
    configs = [mh.RouterConfig(8, "sigmoid", 8, 4, renormalize=True, scale=2.5, fused=fused) for fused in (True, False)]
    assert [mh.explain(mh.route, logits, config, bias=bias).kernel for config in configs] == [
        "fused_noaux_tc",
        "select",
    ]
    for fused, unfused in zip(*(mh.route(logits, config, bias=bias) for config in configs), strict=True):
        assert_same_bits(fused, unfused)
