"""Invalid input raises an error that names the argument, before any kernel runs, even after a valid call."""

import dataclasses
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import moe_hal as mh
from moe_hal.testing import Target, assert_close, assert_same_bits, random_routing, random_weights, reference, targets

T, E, H, INTER, K = 4, 4, 6, 5, 2
NUMPY = Target("numpy")


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def ints(*shape):
    return np.zeros(shape, np.int32)


def valid_arguments(op):
    return {
        mh.route: dict(logits=ones(T, E), config=mh.RouterConfig(K), bias=ones(E), replay_ids=None),
        mh.permute: dict(x=ones(T, H), ids=ints(T, K), num_experts=E, alignment=1),
        mh.grouped_gemm: dict(rows=ones(T, H), weights=ones(E, INTER, H), offsets=ints(E + 1), bias=ones(E, INTER)),
        mh.swiglu: dict(x=ones(T, H), row_scale=ones(T), interleaved=True),
        mh.unpermute: dict(rows=ones(T, H), row_of=ints(T, K), weights=ones(T, K)),
        mh.experts: dict(x=ones(T, H), routing=tuple(random_routing(T, E, K)), weights=random_weights(E, H, INTER)),
    }[op]


def moved(target, value):
    if isinstance(value, dict):
        return {name: moved(target, item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(moved(target, item) for item in value)
    if isinstance(value, mh.ExpertWeights):
        return target.weights(value)
    return target.tensor(value) if isinstance(value, np.ndarray) else value


def after_a_valid_call(op, target):
    """Valid arguments, whose signature dispatch has cached."""
    arguments = moved(target, valid_arguments(op))
    op(**arguments)
    return arguments


BAD_CALLS = [
    (mh.route, "logits", [[1.0] * E], TypeError, "logits is a list"),
    (mh.route, "logits", ones(E), ValueError, r"logits has shape \[4\]; expected \[T, E\]"),
    (mh.route, "logits", ones(1, T, E), ValueError, "logits has shape"),
    (mh.route, "logits", ones(T, 0), ValueError, "logits has 0 columns"),
    (mh.route, "logits", ones(T, E, dtype="float64"), TypeError, "logits has dtype float64"),
    (mh.route, "logits", ints(T, E), TypeError, "logits has dtype int32"),
    (mh.route, "config", {"top_k": K}, TypeError, "config is a dict"),
    (mh.route, "config", mh.RouterConfig(5), ValueError, "top_k is 5; expected at most 4"),
    (mh.route, "config", mh.RouterConfig(1, n_group=3), ValueError, "n_group is 3; expected a divisor"),
    (mh.route, "config", mh.RouterConfig(3, n_group=2), ValueError, "top_k is 3; expected at most 2"),
    (mh.route, "bias", ones(E + 1), ValueError, "bias has shape"),
    (mh.route, "bias", ones(T, E), ValueError, "bias has shape"),
    (mh.route, "bias", ints(E), TypeError, "bias has dtype int32"),
    (mh.route, "bias", 0.5, TypeError, "bias is a float"),
    (mh.route, "replay_ids", ints(T, K + 1), ValueError, "replay_ids has shape"),
    (mh.route, "replay_ids", ones(T, K), TypeError, "replay_ids has dtype float32"),
    (mh.route, "backend", "abacus", ValueError, "backend is 'abacus'"),
    (mh.route, "backend", 1, TypeError, "backend is 1"),
    (mh.permute, "ids", ints(T + 1, K), ValueError, "ids has shape"),
    (mh.permute, "ids", ints(T, 0), ValueError, "ids has 0 slots per token"),
    (mh.permute, "ids", ints(T, 1025), ValueError, "ids has 1025 slots per token"),
    (mh.permute, "ids", ones(T, K, dtype="uint8"), TypeError, "ids has dtype uint8"),
    (mh.permute, "ids", None, TypeError, "ids is a NoneType"),
    (mh.permute, "num_experts", float(E), TypeError, "num_experts is 4.0"),
    (mh.permute, "num_experts", [E], TypeError, r"num_experts is \[4\]"),
    (mh.permute, "num_experts", 0, ValueError, "num_experts is 0"),
    (mh.permute, "num_experts", 10**12, ValueError, "expected 1 to 65536"),
    (mh.permute, "alignment", True, TypeError, "alignment is True"),
    (mh.permute, "alignment", -8, ValueError, "alignment is -8"),
    (mh.permute, "alignment", 2**40, ValueError, "expected 1 to 4096"),
    (mh.grouped_gemm, "rows", ones(T, H + 1), ValueError, r"rows has shape \[4, 7\]; expected \[R, 6\]"),
    (mh.grouped_gemm, "weights", ones(INTER, H), ValueError, "weights has shape"),
    (mh.grouped_gemm, "weights", ones(E, INTER, H, dtype="float16"), TypeError, "weights has dtype float16"),
    (mh.grouped_gemm, "weights", ones(E, INTER, H, dtype="int8"), ValueError, "scale is None"),
    (mh.grouped_gemm, "offsets", ints(E), ValueError, r"offsets has shape \[4\]; expected \[5\]"),
    (mh.grouped_gemm, "offsets", ones(E + 1), TypeError, "offsets has dtype float32"),
    (mh.grouped_gemm, "layout", "nk", ValueError, "layout is 'nk'"),
    (mh.grouped_gemm, "layout", "in_out", ValueError, "bias has shape"),
    (mh.grouped_gemm, "bias", ones(INTER), ValueError, "bias has shape"),
    (mh.grouped_gemm, "scale", ones(E, INTER), ValueError, "scale is given"),
    (mh.grouped_gemm, "power_of_two_scales", True, ValueError, "weights are not FP8"),
    (mh.swiglu, "x", ones(T, 7), ValueError, "x has 7 columns; expected an even number"),
    (mh.swiglu, "row_scale", ones(T, 2), ValueError, "row_scale has shape"),
    (mh.swiglu, "row_scale", ones(1), ValueError, "row_scale has shape"),
    (mh.swiglu, "activation", "relu", ValueError, "activation is 'relu'"),
    (mh.swiglu, "interleaved", 1, ValueError, "interleaved is 1"),
    (mh.unpermute, "row_of", ints(T), ValueError, "row_of has shape"),
    (mh.unpermute, "weights", ones(T, 1), ValueError, "weights has shape"),
    (mh.unpermute, "weights", ints(T, K), TypeError, "weights has dtype int32"),
    (mh.experts, "x", ones(T, H + 2), ValueError, r"x has shape \[4, 8\]; expected \[T, 6\]"),
    (mh.experts, "x", ones(1, T, H), ValueError, "x has shape"),
    (mh.experts, "x", ones(T + 1, H), ValueError, "routing ids has shape"),
    (mh.experts, "x", ones(T, H, dtype="bfloat16"), TypeError, "gate_up has dtype float32; expected bfloat16"),
    (mh.experts, "routing", ints(T, K), TypeError, "routing is a"),
    (mh.experts, "routing", (ints(T, K), ones(T, K)), TypeError, "routing ids has dtype float32"),
    (mh.experts, "routing", (ones(T, 1), ints(T, K)), ValueError, "routing weights has shape"),
    (mh.experts, "routing", (None, ints(T, K)), TypeError, "routing weights is a NoneType"),
    (mh.experts, "weights", (ones(E, 2 * INTER, H), ones(E, H, INTER)), TypeError, "expected an ExpertWeights"),
    (mh.experts, "weight_at", "gate", ValueError, "weight_at is 'gate'"),
    (mh.experts, "batch_invariant", "yes", ValueError, "batch_invariant is 'yes'"),
    (mh.experts, "out", ones(T + 1, H), ValueError, "out has shape"),
    (mh.experts, "out", ones(T, H, dtype="float16"), TypeError, "out has dtype float16"),
    (mh.experts, "out", [], TypeError, "out is a list"),
]


@pytest.mark.parametrize(
    ("op", "name", "value", "error", "message"), BAD_CALLS, ids=[f"{c[0].__name__}-{c[1]}" for c in BAD_CALLS]
)
def test_bad_argument(target, op, name, value, error, message):
    arguments = after_a_valid_call(op, target) | {name: moved(target, value)}
    for _ in range(2):  # a refusal is never cached as a choice
        with pytest.raises(error, match=message):
            op(**arguments)
    with pytest.raises(error, match=message):
        mh.explain(op, **arguments)


def test_bad_input_is_refused_with_no_tokens_too(target):
    with pytest.raises(ValueError, match="top_k is 5"):
        mh.route(target.tensor(ones(0, E)), mh.RouterConfig(5))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"top_k": 0}, ValueError),
        ({"top_k": 2.0}, TypeError),
        ({"top_k": True}, TypeError),
        ({"top_k": 1025}, ValueError),
        ({"n_group": None}, TypeError),
        ({"topk_group": 2}, ValueError),
        ({"scoring": "tanh"}, ValueError),
        ({"group_score": "sum"}, ValueError),
        ({"renormalize": "false"}, ValueError),
        ({"eps": -1e-9}, ValueError),
        ({"eps_mode": None}, ValueError),
        ({"scale": float("nan")}, ValueError),
        ({"scale": 1e39}, ValueError),
        ({"scale": 10**400}, ValueError),
        ({"scale": "2.5"}, TypeError),
        ({"topk_reduce_func": "sum"}, TypeError),
    ],
)
def test_bad_router_config(options, error):
    with pytest.raises(error, match=f"^{next(iter(options))} is "):
        mh.RouterConfig(**{"top_k": 2, **options})


@pytest.mark.parametrize("options", [{"alpha": 1.0}, {"kind": "clamped_silu", "limit": -1}, {"kind": np.tanh}])
def test_bad_activation(options):
    with pytest.raises(ValueError, match=r"(alpha|limit|activation) is "):
        mh.Activation(**options)


@pytest.mark.parametrize(
    ("quantization", "changes", "error", "message"),
    [
        (None, {"layout": "in_out"}, ValueError, "down has shape"),
        (None, {"gate_up": ones(E, 9, H)}, ValueError, "gate_up has 9 outputs"),
        (None, {"gate_up": ones(0, 2 * INTER, H)}, ValueError, "gate_up has 0 experts"),
        (None, {"down": ones(E + 1, H, INTER)}, ValueError, "down has shape"),
        (None, {"down": ones(E, H, INTER, dtype="float16")}, TypeError, "down has dtype float16"),
        (None, {"gate_up_bias": ones(E, INTER)}, ValueError, "gate_up_bias has shape"),
        (None, {"down_scale": ones(E, H)}, ValueError, "down_scale is given"),
        ("int8", {"down_scale": None}, ValueError, "down_scale is None"),
        ("int8", {"down_scale": ones(E, H, dtype="float16")}, TypeError, "down_scale has dtype float16"),
        ("int8", {"power_of_two_scales": True}, ValueError, "not FP8"),
        ("fp8_block", {"gate_up_scale": ones(E)}, ValueError, r"expected \[4, 1, 1\]"),
    ],
)
def test_bad_expert_weights(quantization, changes, error, message):
    with pytest.raises(error, match=message):
        dataclasses.replace(random_weights(E, H, INTER, quantization=quantization), **changes)


def test_numpy_integers_count_as_integers(target):
    x, ids = ones(300, H), random_routing(300, 200, K).ids
    permuted = mh.permute(target.tensor(x), target.tensor(ids), np.uint8(200), np.uint8(16))
    assert_same_bits(permuted.row_of, reference.permute(x, ids, 200, 16).row_of)


@pytest.mark.parametrize("op", [mh.route, mh.permute, mh.grouped_gemm, mh.swiglu, mh.unpermute, mh.experts])
def test_every_tensor_must_share_the_framework_and_device(target, op):
    arguments = after_a_valid_call(op, target)
    _, *others = [name for name, value in valid_arguments(op).items() if value is not moved(NUMPY, value)]
    for stranger in set(targets()) - {target}:
        error = ValueError if stranger.framework == target.framework else TypeError
        for name in others:
            with pytest.raises(error, match=r"expected .*, like (x|rows|logits|weights|bias)$"):
                op(**arguments | {name: moved(stranger, valid_arguments(op)[name])})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda big: mh.route(big(1, 2**16 + 1), mh.RouterConfig(1)), "logits has 65537 experts"),
        (lambda big: mh.route(big(2**31, 8), mh.RouterConfig(1)), "logits has 2147483648 rows"),
        (lambda big: mh.swiglu(big(2**20, 2**21)), "x has 2097152 columns"),
        (lambda big: mh.permute(big(2**28, 8), big(2**28, 8, dtype="int32"), 8), "ids has 2147483648 slots"),
        (lambda big: mh.permute(big(2**30, 8), big(2**30, 1, dtype="int32"), 8, 128), "the result has .* rows"),
        (lambda big: mh.ExpertWeights(big(2**17, 128, 64), big(2**17, 64, 64)), "gate_up has 131072 experts"),
    ],
)
def test_sizes_beyond_the_limits_are_refused_before_allocating(call, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            call(lambda *shape, dtype="float32": np.broadcast_to(np.zeros((), dtype), shape))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_out_must_not_overlap_an_input(target):
    arguments = after_a_valid_call(mh.experts, target)
    mh.experts(**arguments, out=target.tensor(ones(T, H)))
    buffer = target.tensor(ones(2 * T, H))
    for name, changes in (
        ("x", {"out": arguments["x"]}),
        ("x", {"x": buffer[:T], "out": buffer[T - 1 : -1]}),
        ("gate_up", {"out": arguments["weights"].gate_up[1, :T]}),
        ("routing_weights", {"routing": (buffer[:T, :K], arguments["routing"][1]), "out": buffer[:T]}),
    ):
        with pytest.raises(ValueError, match=f"out overlaps {name}"):
            mh.experts(**arguments | changes)


def test_one_shared_element_is_an_overlap(target):
    arguments, flat = after_a_valid_call(mh.experts, target), target.tensor(ones(2 * T * H))
    first, touching, apart = (flat[start : start + T * H].reshape([T, H]) for start in (0, T * H - 1, T * H))
    for order in (1, -1):
        mh.experts(**arguments | dict(zip(("x", "out"), (first, apart)[::order], strict=True)))
        with pytest.raises(ValueError, match="out overlaps x"):
            mh.experts(**arguments | dict(zip(("x", "out"), (first, touching)[::order], strict=True)))


def test_out_may_share_a_buffer_with_x(target):
    arguments = after_a_valid_call(mh.experts, target)
    expected = reference.experts(**arguments)
    tall, wide = target.tensor(ones(2 * T, H)), target.tensor(ones(T, 2 * H))
    assert_close(mh.experts(**arguments | {"x": tall[:T], "out": tall[T:]}), expected)
    assert_close(mh.experts(**arguments | {"x": wide[:, :H], "out": wide[:, H:]}), expected)


@pytest.mark.parametrize("strides", [(0, 1), (1, 0), (H - 1, 1), (1, 1), (4, 2)])
def test_out_must_not_overlap_itself(target, strides):
    buffer = target.tensor(ones(T * H))
    if target.framework == "numpy":
        out = np.lib.stride_tricks.as_strided(buffer, (T, H), [4 * stride for stride in strides])
    else:
        out = buffer.as_strided([T, H], list(strides))
    with pytest.raises(ValueError, match="overlaps itself"):
        mh.experts(**after_a_valid_call(mh.experts, target), out=out)


def test_out_must_be_writable():
    arguments = valid_arguments(mh.experts) | {"out": ones(T, H)}
    mh.experts(**arguments)
    arguments["out"].flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        mh.experts(**arguments)


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize(
    ("disguise", "message"),
    [
        (np.ma.masked_array, "x is a MaskedArray"),
        (np.asmatrix, "x is a matrix"),
        (lambda x: x.astype(x.dtype.newbyteorder()), "x has dtype .f4"),
        (lambda x: x.astype(object), "x has dtype object"),
        (lambda x: np.zeros(x.shape, "f4,u1")["f0"], "strides of .* bytes"),
    ],
)
def test_numpy_arrays_that_are_not_plain(disguise, message):
    arguments = after_a_valid_call(mh.swiglu, NUMPY)
    with pytest.raises(TypeError, match=message):
        mh.swiglu(**arguments | {"x": disguise(arguments["x"])})


def freed(x):
    x.untyped_storage().resize_(0)
    return x


def wrapped(x):
    torch = sys.modules["torch"]
    wrapper = type("Wrapper", (torch.Tensor,), {"__torch_dispatch__": classmethod(lambda *args: NotImplemented)})
    return torch.Tensor._make_wrapper_subclass(wrapper, x.shape)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("framework", "disguise", "error", "message"),
    [
        ("torch", lambda x: x.to_sparse(), TypeError, "x is a torch.sparse_coo tensor"),
        ("torch", lambda x: x.to_sparse_csr(), TypeError, "x is a torch.sparse_csr tensor"),
        ("torch", lambda x: sys.modules["torch"].nested.nested_tensor(list(x)), TypeError, "x is a nested tensor"),
        ("torch", lambda x: x.to("meta"), ValueError, "x .* holds no data"),
        ("torch", lambda x: x.to("meta")[1:], ValueError, "x .* holds no data"),
        ("torch", lambda x: freed(x.clone()), ValueError, "x .* holds no data"),
        ("torch", wrapped, ValueError, "x is a Wrapper .* holds no data"),
        ("paddle", lambda x: x.to_sparse_coo(2), TypeError, "x is a sparse tensor"),
        ("paddle", lambda x: x._clear_dataptr() or x, ValueError, "x .* holds no data"),
    ],
)
def test_tensors_that_are_not_plain(framework, disguise, error, message):
    pytest.importorskip(framework)
    arguments = after_a_valid_call(mh.swiglu, Target(framework))
    x = disguise(arguments["x"])
    with pytest.raises(error, match=message):
        mh.swiglu(**arguments | {"x": x})


@pytest.mark.parametrize("framework", ["torch", "paddle"])
@pytest.mark.parametrize("name", ["x", "routing_weights", "down", "out"])
def test_gradients_are_refused_only_while_recording(framework, name):
    module, target = pytest.importorskip(framework), Target(framework)
    arguments = after_a_valid_call(mh.experts, target) | {"out": target.tensor(ones(T, H))}
    expected = reference.experts(arguments["x"], arguments["routing"], arguments["weights"])
    tensor = (arguments | {"routing_weights": arguments["routing"][0], "down": arguments["weights"].down})[name]
    setattr(tensor, *{"torch": ("requires_grad", True), "paddle": ("stop_gradient", False)}[framework])
    with module.no_grad():
        assert_close(mh.experts(**arguments), expected)
    with pytest.raises(RuntimeError, match=f"{name} needs a gradient"):
        mh.experts(**arguments)


def test_weights_resized_under_their_holder():
    torch = pytest.importorskip("torch")
    arguments = after_a_valid_call(mh.experts, Target("torch"))
    arguments["weights"].down.data = torch.ones(E - 1, H, INTER)
    with pytest.raises(ValueError, match="down has shape"):
        mh.experts(**arguments)


def test_import_loads_no_framework_and_no_backend(pytestconfig):
    script = "import sys, moe_hal, moe_hal.testing.conformance; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath, text=True)
    loaded = set(output.split())
    assert "moe_hal._ops" in loaded
    assert not loaded & {"torch", "paddle", "transformers", "cuda", "cffi", "pytest", "moe_hal.backends"}
