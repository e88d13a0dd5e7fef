"""`masked_experts`, FP8 rows and expert maps, beyond the conformance cases: bad input, dispatch and the probes."""

import numpy as np
import pytest

import moe_hal as mh
from moe_hal._dispatch import dispatcher
from moe_hal._reference.inputs import random_fp8_rows
from moe_hal._reference.probe import disagreement, probes_like
from moe_hal.plugin import ExpertsCall, MaskedExpertsCall, framework_of, run_call
from moe_hal.testing import Target, assert_same_bits, random_routing, random_weights

WEIGHTS = random_weights(3, 136, 16, "bfloat16")
ROWS, SCALES = random_fp8_rows(np.random.default_rng(0), 12, 136)
X, ROUTING = (ROWS.astype("float32") / 74).astype("bfloat16"), random_routing(12, 3, 2)
BLOCKS, PAIR = X.reshape(3, 4, 136), (ROWS.reshape(3, 4, 136), SCALES.reshape(3, 4, 2))
COUNTS, MAP = np.array([4, 0, 2], np.int32), np.array([2, -1, 0], np.int32)
FW = framework_of(X)


def experts(x=X, weights=WEIGHTS, **options):
    return mh.experts(x, ROUTING, weights, **options)


def masked(x=BLOCKS, counts=COUNTS, weights=WEIGHTS, **options):
    return mh.masked_experts(x, counts, weights, **options)


BAD = {
    "x has dtype float8_e4m3fn": lambda: experts(ROWS),
    "x has dtype bfloat16; expected float8_e4m3fn": lambda: experts((X, SCALES)),
    "x is a tuple; expected a tensor, or a pair": lambda: experts((ROWS, SCALES, SCALES)),
    "x is a list; expected a tensor, or a pair": lambda: masked([PAIR[0], None]),
    r"x's scales has shape \[12, 1\]; expected \[12, 2\]": lambda: experts((ROWS, SCALES[:, :1])),
    r"x's scales has shape \[11, 2\]": lambda: experts((ROWS, SCALES[:11])),
    r"x's scales has shape \[3, 3, 2\]": lambda: masked((PAIR[0], PAIR[1][:, :3])),
    "x's scales has dtype int32": lambda: experts((ROWS, SCALES.view("int32"))),
    "gate_up has dtype bfloat16; expected float32": lambda: experts((ROWS, SCALES), out=np.empty(X.shape, "float32")),
    "gate_up has dtype float16; expected bfloat16": lambda: masked(PAIR, weights=WEIGHTS.dequantize("float16")),
    "out has dtype float8_e4m3fn": lambda: experts((ROWS, SCALES), out=ROWS.copy()),
    "out has dtype float16": lambda: masked(out=np.empty(BLOCKS.shape, "float16")),
    "expert_map has dtype float32": lambda: experts(expert_map=MAP.astype("float32")),
    r"expert_map has shape \[1, 3\]": lambda: experts(expert_map=MAP[None]),
    "expert_map has 0 entries": lambda: experts(expert_map=MAP[:0]),
    "expert_map is a list": lambda: experts(expert_map=[0, 1, 2]),
    r"x has shape \[12, 136\]": lambda: masked(X),
    r"x has shape \[2, 4, 136\]": lambda: masked(BLOCKS[:2], COUNTS[:2]),
    r"counts has shape \[2\]": lambda: masked(counts=COUNTS[:2]),
    "counts has dtype float32": lambda: masked(counts=COUNTS.astype("float32")),
    "weights is a ndarray": lambda: masked(weights=WEIGHTS.down),
    "out overlaps x": lambda: masked(out=BLOCKS),
    "its axes overlap": lambda: masked(out=np.lib.stride_tricks.as_strided(X.copy(), BLOCKS.shape, (272, 272, 2))),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_raises_even_after_a_good_call(message):
    experts((ROWS, SCALES)), experts(expert_map=MAP), masked(), masked(PAIR)
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message]()


def test_out_may_not_overlap_the_scales():
    memory = np.ones((12, 136), "float32")
    with pytest.raises(ValueError, match="out overlaps x_scale"):
        experts((ROWS, memory[:, :2]), WEIGHTS.quantize("int8"), out=memory)


def test_explain_takes_the_new_arguments():
    assert mh.explain(mh.masked_experts, PAIR, COUNTS, WEIGHTS).op == "masked_experts"
    assert mh.explain(mh.experts, (ROWS, SCALES), ROUTING, WEIGHTS, expert_map=MAP).op == "experts"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_warmup_prepares_them(target, dtype, monkeypatch):
    if not target.fw.has_dtype("float8_e4m3fn"):
        pytest.skip("this version has no FP8")
    weights, config = target.weights(WEIGHTS.dequantize(dtype)), mh.RouterConfig(2)
    rows, scales, expert_map = map(target.tensor, (ROWS, SCALES, np.array([-1, -1, 2, 0, 1], np.int32)))
    mh.warmup(weights, config, max_tokens=16, expert_map=expert_map, fp8_x=True, capacity=4)
    monkeypatch.setattr(dispatcher, "choose", lambda call, forced: pytest.fail(f"{type(call).__name__} was planned"))

    def out(shape):
        return None if dtype == "bfloat16" else target.tensor(np.zeros(shape), dtype)

    routing = mh.route(target.tensor(np.zeros((12, 5)), "float32"), config)
    mh.experts((rows, scales), routing, weights, expert_map=expert_map, out=out(X.shape))
    mh.masked_experts(tuple(map(target.tensor, PAIR)), target.tensor(COUNTS), weights, out=out(BLOCKS.shape))


def test_pytorch_records_them_with_true_fakes():
    torch = pytest.importorskip("torch")
    from torch.fx.experimental.proxy_tensor import make_fx

    target = Target("torch")
    weights = target.weights(WEIGHTS.quantize("fp8_block"))

    def run(rows, scales, factors, ids, expert_map, counts, out):
        blocks = rows.view(3, 4, -1), scales.view(3, 4, -1)
        mapped = mh.experts((rows, scales), (factors, ids), weights, expert_map=expert_map)
        return mapped, mh.masked_experts(blocks, counts, weights), mh.masked_experts(blocks, counts, weights, out=out)

    arrays = ROWS, SCALES, *ROUTING, MAP, np.full(3, 4), np.zeros(BLOCKS.shape, "float16")
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")(*map(target.tensor, arrays))
    for result, expected in zip(compiled, run(*(target.tensor(array.copy()) for array in arrays)), strict=True):
        assert_same_bits(result, expected)

    checked = []

    class Checker(torch.fx.Interpreter):
        def call_function(self, op, args, kwargs):
            if getattr(op, "namespace", "") == "moe_hal":
                checked.append(torch.library.opcheck(op, args, kwargs, test_utils="test_faketensor"))
            return op(*args, **kwargs)

    Checker(make_fx(run)(*map(target.tensor, arrays))).run(*map(target.tensor, arrays))
    assert len(checked) == 3


def _with_counts(call, counts):
    return call._replace(counts=counts.astype(call.counts.dtype))


FP8_WEIGHTS = WEIGHTS.quantize("fp8_block")
MAPPED = ExpertsCall(FW, X, *ROUTING, WEIGHTS, expert_map=MAP)
FP8_ROWS = ExpertsCall(FW, ROWS, *ROUTING, FP8_WEIGHTS, out=np.empty(X.shape, "float16"), x_scale=SCALES)
MASKED = MaskedExpertsCall(FW, PAIR[0], COUNTS, FP8_WEIGHTS, PAIR[1])
FAULTS = {
    "ignores the map": (MAPPED, lambda call: call._replace(expert_map=None)),
    "wraps ids round the map": (MAPPED, lambda call: call._replace(ids=call.ids % len(call.expert_map))),
    "reads one scale a row": (FP8_ROWS, lambda call: call._replace(x_scale=call.x_scale[:, [0, 0]])),
    "drops the last live row": (MASKED, lambda call: _with_counts(call, call.counts - 1)),
    "drops a count above the capacity": (MASKED, lambda call: _with_counts(call, call.counts % (call.x.shape[1] + 1))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_first_use_probe_passes_a_right_kernel_and_catches_one_that(fault):
    call, spoil = FAULTS[fault]
    probe, junk = list(probes_like(call))[1], iter(range(9))

    def run(call):
        if isinstance(call, ExpertsCall):
            return run_call(call, "composite")
        result = run_call(call, "composite").copy()
        result[np.arange(result.shape[1]) >= call.counts[:, None]] = next(junk)  # dead rows need not repeat
        return result

    assert disagreement(run, probe) is None
    assert "error" in disagreement(lambda call: run(spoil(call)), probe)
