"""The CUDA backend as a server uses it: graphs, streams, threads, memory pressure and long runs."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

import moe_hal as mh
from moe_hal.backends._gpu import program
from moe_hal.testing import assert_close, assert_same_bits, random_weights, reference, targets

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.cuda

EXPERTS, HIDDEN, INTER = 16, 640, 384
CONFIG = mh.RouterConfig(4, "sigmoid", 4, 2, renormalize=True, scale=2.5)


def make_weights(quantization=None, dtype="bfloat16", seed=0, inter=INTER):
    on_host = random_weights(EXPERTS, HIDDEN, inter, dtype, quantization=quantization, seed=seed)
    return targets("cuda", "torch")[0].weights(on_host)


def inputs(tokens, dtype=torch.bfloat16):
    x, logits = torch.randn(tokens, HIDDEN, device="cuda", dtype=dtype), torch.randn(tokens, EXPERTS, device="cuda")
    return x, logits, torch.randn(EXPERTS, device="cuda") / 8


def fused_layer(x, logits, bias, weights):
    return mh.experts(x, mh.route(logits, CONFIG, bias=bias), weights)


def layer_of_primitives(x, logits, bias, w):
    routing = mh.route(logits, CONFIG, bias=bias)
    p = mh.permute(x, routing.ids, EXPERTS)
    h = mh.swiglu(mh.grouped_gemm(p.rows, w.gate_up, p.offsets, scale=w.gate_up_scale, format=w.quantization))
    rows = mh.grouped_gemm(h, w.down, p.offsets, scale=w.down_scale, format=w.quantization)
    return mh.unpermute(rows, p.row_of, routing.weights)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("layer", [fused_layer, layer_of_primitives])
@pytest.mark.parametrize("tokens", [1, 33, 1500])
@pytest.mark.parametrize("kind", ["bfloat16", "float32", "int8", "fp8_block", "fp8_channel", "int4", "mxfp4"])
def test_a_graph_follows_new_routing_and_new_weights(layer, tokens, kind):
    dtype = "float32" if kind == "float32" else "bfloat16"
    weights = make_weights(None if kind == dtype else kind, dtype)
    held, graph = inputs(tokens, getattr(torch, dtype)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # with no warm-up: compiling and loading must be legal during capture
        y = layer(*held, weights)
    for step in range(3):
        for tensor, new in zip(held, inputs(tokens, getattr(torch, dtype)), strict=True):
            tensor.copy_(new)
        for name, new in make_weights(weights.quantization, dtype, seed=step + 1).tensors().items():
            getattr(weights, name).copy_(new)
        graph.replay()
        assert_same_bits(y, layer(*held, weights))


@pytest.mark.parametrize("tokens", [1, 33, 1500])
def test_work_waits_for_the_current_stream(tokens):
    weights, (x, logits, bias) = make_weights(), inputs(tokens)
    wanted, late_x, late_logits = fused_layer(x, logits, bias, weights), torch.zeros_like(x), torch.zeros_like(logits)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late_x.copy_(x)
        late_logits.copy_(logits)
        y = fused_layer(late_x, late_logits, bias, weights)
    torch.cuda.synchronize()
    assert_same_bits(y, wanted)


@pytest.mark.parametrize("tokens", [1, 33, 1500])
@pytest.mark.parametrize("quantization", [None, "fp8_block", "mxfp4"])
def test_overlapping_launches_give_the_bits_of_serial_ones(tokens, quantization):
    # Each kernel starts before the last has ended, and each layer reuses the last one's scratch.
    weights, batches = make_weights(quantization), [inputs(tokens) for _ in range(12)]

    def chain(between):
        x = batches[0][0]
        for _, logits, bias in batches:
            x = fused_layer(x, logits, bias, weights)
            between()
            x = mh.swiglu(x.new_ones(tokens, 2 * HIDDEN).index_copy_(1, up_columns, x), activation="clamped_silu")
            x = fused_layer(fused_layer(x, logits, bias, weights), logits, bias, weights)
            between()
        return x

    up_columns = torch.arange(HIDDEN, 2 * HIDDEN, device="cuda")
    wanted, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    assert wanted.isfinite().all() and wanted.abs().max() > 0
    with torch.cuda.graph(graph):
        y = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(y, wanted)


@pytest.mark.parametrize("tokens", [1, 3])
def test_overlapping_launches_with_transposed_weights(tokens):
    plain, batches = make_weights(), [inputs(tokens) for _ in range(24)]
    weights = mh.ExpertWeights(plain.gate_up.mT.contiguous(), plain.down.mT.contiguous(), layout="in_out")

    def layers(between):
        return torch.stack([(between(), fused_layer(*held, weights))[1] for held in batches])

    wanted, graph = layers(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layers(lambda: None)
    for _ in range(50):
        graph.replay()
        assert torch.equal(y, wanted)


@pytest.mark.parametrize("tokens", [16, 128, 1024])
@pytest.mark.parametrize("quantization", ["int4", "mxfp4", "int8", "fp8_block"])
def test_a_full_card_repeats_its_bits(quantization, tokens):
    # Only when every SM has a queue of jobs do loads wait long enough for a stage that is released early to show.
    draw = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    floats = mh.ExpertWeights(draw(128, 512, 7168) / 85, draw(128, 7168, 256) / 16)
    weights = floats.quantize(quantization, **{"group_size": 32} if quantization == "int4" else {})
    x, routing = draw(tokens, 7168), mh.route(draw(tokens, 128), mh.RouterConfig(8))
    first = mh.experts(x, routing, weights)
    assert all(torch.equal(mh.experts(x, routing, weights), first) for _ in range(50))
    alone = mh.experts(x[-1:], [t[-1:] for t in routing], weights, batch_invariant=True)
    assert torch.equal(alone, first[-1:])


def test_threads_on_their_own_streams():
    jobs = [(*inputs(tokens), make_weights(seed=tokens)) for tokens in (1, 2, 33, 200, 1500, 1501)]
    wanted = [fused_layer(*job) for job in jobs]
    torch.cuda.synchronize()

    def serve(job):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [fused_layer(*job) for _ in range(50)]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(len(jobs)) as pool:
        for results, y in zip(pool.map(serve, jobs), wanted, strict=True):
            assert all(torch.equal(result, y) for result in results)


@pytest.mark.parametrize("inference", [False, True])
def test_results_are_ordinary_tensors(inference):
    weights, (x, logits, bias) = make_weights(), inputs(33)
    with torch.inference_mode(inference):
        routing = mh.route(logits, CONFIG, bias=bias)
        results = [*routing, mh.experts(x, routing, weights)]
    for result in results:
        assert (type(result), result.device, result.is_inference()) == (torch.Tensor, x.device, inference)
        assert result.is_contiguous()


def test_a_new_thread_has_no_context_yet():
    job = (*inputs(33), make_weights())
    fused_layer(*job)  # leaves memory in the allocator, so that the thread makes no runtime call of its own
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(fused_layer, *job).result(), fused_layer(*job))


def test_a_device_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    weights, held = make_weights(), inputs(33)
    moved = mh.ExpertWeights(weights.gate_up.to("cuda:1"), weights.down.to("cuda:1"))
    assert_same_bits(fused_layer(*(t.to("cuda:1") for t in held), moved), fused_layer(*held, weights))
    assert torch.cuda.current_device() == 0


def test_the_call_after_running_out_of_memory_works():
    weights, large, small = make_weights(), inputs(200_000), inputs(33)
    wanted = fused_layer(*small, weights)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (400 << 20)  # room for the result, but not the scratch
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            fused_layer(*large, weights)
        assert_same_bits(fused_layer(*small, weights), wanted)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_after_warmup_ten_thousand_calls_compile_and_keep_nothing():
    weights, (x, logits, bias) = make_weights(inter=256), inputs(2000)
    mh.warmup(weights, CONFIG, max_tokens=2000, bias=bias)
    modules, memory = len(program.modules), torch.cuda.memory_allocated()
    for call in range(10_000):
        tokens = 1 + call * 37 % 2000
        fused_layer(x[:tokens], logits[:tokens], bias, weights)
    assert len(program.modules) == modules
    assert torch.cuda.memory_allocated() <= memory


@pytest.mark.parametrize("kernel", ["gemv", "wgmma", "mma", "simt"])
def test_an_expert_past_2_to_the_32_bytes(kernel):
    small = make_weights()
    stride = (1 << 31) // (EXPERTS - 1) // 64 * 64 + 64
    memory = torch.empty(EXPERTS * stride, device="cuda", dtype=torch.bfloat16)
    gate_up = memory.as_strided(small.gate_up.shape, (stride, HIDDEN, 1)).copy_(small.gate_up)
    down = memory.as_strided(small.down.shape, (stride, INTER, 1), 2 * INTER * HIDDEN).copy_(small.down)
    routing = torch.ones(1, 2, device="cuda"), torch.tensor([[EXPERTS - 1, 0]], device="cuda")
    x = inputs(1)[0]
    y = mh.experts(x, routing, mh.ExpertWeights(gate_up, down), backend=f"cuda:{kernel}")
    assert_close(y, reference.experts(x, routing, small))
    del memory, gate_up, down
    torch.cuda.empty_cache()


def test_routed_rows_past_2_to_the_31_elements():
    tokens, hidden, top_k = 37_450, 7168, 8
    weights = targets("cuda", "torch")[0].weights(random_weights(8, hidden, 64, "bfloat16"))
    x = torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16)
    routing = mh.route(torch.randn(tokens, 8, device="cuda"), mh.RouterConfig(top_k))
    exact = reference.experts(x[-2:], [t[-2:] for t in routing], weights)
    assert_close(mh.experts(x, routing, weights, backend="cuda")[-2:], exact)
    p = mh.permute(x, routing.ids, 8, backend="cuda")
    h = mh.swiglu(mh.grouped_gemm(p.rows, weights.gate_up, p.offsets, backend="cuda"))
    rows = mh.grouped_gemm(h, weights.down, p.offsets, backend="cuda")
    assert rows.numel() > 1 << 31
    assert_close(mh.unpermute(rows, p.row_of, routing.weights, backend="cuda")[-2:], exact)
    del p, rows
    torch.cuda.empty_cache()
