"""Kernels with one deliberate fault each. The suite must catch it, and pass the same kernel without it."""

import dataclasses
import json

import numpy as np
import pytest

from moe_hal._cli import main
from moe_hal._dispatch import registry
from moe_hal._dispatch.dispatcher import forget_choices, runner_for
from moe_hal._reference.accuracy import to_numpy
from moe_hal._reference.ops import _through_fp8
from moe_hal.plugin import Backend, Kernel, KernelUnavailable, scores_and_choice
from moe_hal.testing import Target, conformance
from moe_hal.testing._memory import guarded_allocations

NUMPY = Target("numpy")


def honest(call):
    return runner_for(call, "composite")(call)


@pytest.fixture
def install(monkeypatch):
    def install_kernel(op, run=None, **options):
        backend = Backend("faulty", lambda: [Kernel(op, "kernel", run, **options)], trusted=True)
        monkeypatch.setitem(registry.backends(), "faulty", backend)
        forget_choices()

    yield install_kernel
    forget_choices()


def run_case(op, name):
    case = next(case for case in conformance.cases(op) if name in case.name)
    return conformance.run(case, NUMPY, "faulty:kernel")


def changed(**changes):
    """A kernel that changes some fields of the call, each by a function of its value."""
    return lambda call: honest(call._replace(**{name: f(getattr(call, name)) for name, f in changes.items()}))


def with_config(**changes):
    return changed(config=lambda config: dataclasses.replace(config, **changes))


def with_weights(**changes):
    return changed(weights=lambda weights: dataclasses.replace(weights, **changes))


def ties_to_the_higher_index(call):
    weights, ids = honest(call._replace(logits=call.logits[:, ::-1]))
    return type(honest(call))(weights, call.logits.shape[1] - 1 - ids)


def dropped_groups_masked_with_zero(call):
    scores, choice = scores_and_choice(call)
    groups = np.arange(choice.shape[1]) // (choice.shape[1] // call.config.n_group)
    kept = np.isin(groups, groups[honest(call).ids])
    ungrouped = dataclasses.replace(call.config, n_group=1, topk_group=1)
    return honest(call._replace(logits=scores, bias=None, choice=choice * kept, config=ungrouped))


def nan_rows_repeat_expert_zero(call):
    routing = honest(call)
    routing.ids[np.isnan(call.logits).all(axis=1)] = 0
    return routing


def unsorted_ids(call):
    routing = honest(call)
    return routing._make(part[:, ::-1].copy() for part in routing)


def padding_left_unwritten(call):
    permuted = honest(call)
    rows = call.fw.empty(permuted.rows.shape, call.x.dtype.name, call.x)
    used = permuted.row_of[permuted.row_of >= 0]
    rows[used] = permuted.rows[used]
    return permuted._replace(rows=rows)


def padding_is_not_zero(call):
    permuted = honest(call)
    permuted.rows[-1] += 1
    return permuted


def writes_past_its_scratch(call):
    scratch = call.fw.empty((8,), "float32", call.x)
    scratch.base[8] = 0  # a view's base keeps this within real memory
    return honest(call)


def writes_past_out(call):
    call.out[...] = honest(call._replace(out=None))
    call.out.base.reshape(-1)[-1] = 0
    return call.out


def modifies_its_input(call):
    result = honest(call)
    call.x[0, 0] = 0
    return result


def reuses_its_result(call, kept={}):  # noqa: B006
    result = honest(call)
    kept.setdefault((result.shape, result.dtype), result)[...] = result
    return kept[result.shape, result.dtype]


def varies_from_call_to_call(call, calls=[]):  # noqa: B006
    calls.append(None)
    return honest(call) * np.float32(1 + len(calls) % 2 * 2e-7)


def keeps_a_repacked_copy(call, kept={}):  # noqa: B006
    _, copy = kept.setdefault(id(call.weights), (call.weights, NUMPY.weights(call.weights)))
    return honest(call._replace(weights=copy))


def ignores_strides(call):
    if call.x.base is None:
        return honest(call)
    return honest(call._replace(x=call.x.base.reshape(-1)[: call.x.size].reshape(call.x.shape)))


def offsets_wrap_at_31_bits(call):
    stride = call.fw.strides(call.x)[0]
    return honest(call._replace(x=call.x[np.arange(len(call.x)) * stride % 2**31 // stride]))


def sums_in_half(call):
    total = 0
    for slot in range(call.row_of.shape[1]):
        weights = None if call.weights is None else call.weights[:, slot : slot + 1]
        total = total + honest(call._replace(row_of=call.row_of[:, slot : slot + 1], weights=weights))
    return total


def one_row_slightly_off(call):
    result = honest(call)
    if len(result) > 300:
        result[-1] *= result.dtype.type(1.04)
    return result


def depends_on_batch_size(call):
    return honest(call) * np.float32(1 + (len(call.x) > 16) * 2e-7)


def activations_left_unquantised(call):
    return honest(call._replace(weights=call.weights.dequantize(call.x.dtype.name)))


def second_input_left_unquantised(call):
    x = _through_fp8(call.x.astype(np.float64), False).astype(np.float32)
    return honest(call._replace(x=x, weights=call.weights.dequantize("float32"))).astype(call.x.dtype)


def one_fp8_scale_for_the_batch(rows):
    scale = np.nanmax(np.abs(rows.astype(np.float32))) / 448
    return ((rows.astype(np.float32) / scale).astype("float8_e4m3fn").astype(np.float32) * scale).astype(rows.dtype)


def crashes(call):
    raise IndexError("out of bounds")


def to_int32(indices):
    return indices.astype(np.int32)


FAULTS = {
    "ties to the higher index": ("route", "Mixtral", ties_to_the_higher_index, "has ids"),
    "dropped groups masked with zero": ("route", "dropped group", dropped_groups_masked_with_zero, "has ids"),
    "NaN rows repeat an id": ("route", "Mixtral", nan_rows_repeat_expert_zero, "has ids"),
    "ids not best first": ("route", "DeepSeek-V3", unsorted_ids, "has ids"),
    "wrong group score": ("route", "DeepSeek-V3", with_config(group_score="max"), "has ids"),
    "one group too many": ("route", "DeepSeek-V3", with_config(topk_group=5), "has ids"),
    "one group too few": ("route", "DeepSeek-V3", with_config(topk_group=3), "has ids"),
    "bias rounded": ("route", "bias stays", changed(bias=lambda bias: bias.astype("bfloat16")), "has ids"),
    "no epsilon": ("route", "underflow", with_config(eps=0.0), "has weights"),
    "scale skipped": ("route", "exactly once", with_config(scale=1.0), "has weights"),
    "scale slightly off": ("route", "DeepSeek-V3", with_config(scale=2.50002), "has weights"),
    "replay ids truncated": ("route", "replayed int64", changed(replay_ids=to_int32), "came back as"),
    "padding unwritten": ("permute", "alignment=16", padding_left_unwritten, "1 tokens"),
    "padding not zero": ("permute", "alignment=16", padding_is_not_zero, "zeros for padding"),
    "ids truncated": ("permute", "E=8", changed(ids=to_int32), "int64 ids"),
    "offsets truncated": ("grouped_gemm", "bad offsets", changed(offsets=to_int32), "int64 offsets"),
    "one FP8 scale": ("grouped_gemm", "FP8 scales", changed(rows=one_fp8_scale_for_the_batch), "rows are wrong"),
    "first expert's scale": ("grouped_gemm", "int8", changed(scale=lambda s: s[[0] * len(s)]), "rows are wrong"),
    "scales not 2^n": ("grouped_gemm", "2^n", changed(power_of_two_scales=lambda _: False), "rows are wrong"),
    "approximate GELU": ("swiglu", "gelu float32", changed(activation=lambda a: type(a)("gelu_tanh")), "error"),
    "strides ignored": ("swiglu", "views", ignores_strides, "guard bands"),
    "32-bit addresses": ("swiglu", "past 2^31", offsets_wrap_at_31_bits, "row 7"),
    "input modified": ("swiglu", "silu float32", modifies_its_input, "x before and after"),
    "scratch overrun": ("swiglu", "silu float32", writes_past_its_scratch, "behind a result or scratch"),
    "result reused": ("swiglu", "silu float32", reuses_its_result, "the same memory"),
    "not deterministic": ("swiglu", "silu float32", varies_from_call_to_call, "two equal calls"),
    "wrong dtype": ("swiglu", "silu bfloat16", changed(x=lambda x: x.astype("float32")), "expected bfloat16"),
    "crash": ("swiglu", "silu float32", crashes, "IndexError: out of bounds"),
    "sum in half": ("unpermute", "fp32 sums", sums_in_half, "cancel"),
    "row map clamped": ("unpermute", "K=2", changed(row_of=lambda row_of: row_of.clip(0, 49)), "out of range"),
    "skipped ids wrap round": ("experts", "skipped slots", changed(ids=lambda ids: ids % 8), "rows are wrong"),
    "activation parameters dropped": ("experts", "clamped", with_weights(activation="clamped_silu"), "wrong"),
    "weight in the wrong place": ("experts", "at input", changed(weight_at=lambda _: "output"), "rows are wrong"),
    "one row off by 4%": ("experts", "E=8", one_row_slightly_off, "1 of 330 rows"),
    "depends on the batch": ("experts", "batch invariance, float32", depends_on_batch_size, "alone and among"),
    "stale weights": ("experts", "updates in place", keeps_a_repacked_copy, "rows are wrong"),
    "out overrun": ("experts", "out, float32", writes_past_out, "guard bands round out"),
    "no FP8 activations": ("experts", "bfloat16 fp8_block", activations_left_unquantised, "error"),
    "no FP8 requantisation": ("experts", "float16 fp8_block in_out", second_input_left_unquantised, "error"),
}


@pytest.mark.parametrize(("op", "case", "kernel", "symptom"), FAULTS.values(), ids=FAULTS)
def test_fault_is_caught(install, op, case, kernel, symptom):
    install(op, kernel)
    result = run_case(op, case)
    assert result.status == "fail"
    assert symptom in result.detail


@pytest.mark.parametrize(("op", "case"), sorted({fault[:2] for fault in FAULTS.values() if "batch" not in fault[1]}))
def test_kernel_without_the_fault_passes(install, op, case):
    install(op, honest)
    assert run_case(op, case).status == "pass"


def test_an_allocator_that_a_plan_already_holds_hands_out_guarded_memory(target):
    fw, like = target.fw, target.tensor([0.0], "float32")
    whole, by_rows = fw.allocator((3, 5), "float32", like), fw.row_allocator(5, "float32", like)
    with guarded_allocations(target):
        made = [whole(like), by_rows(3, like)]
    assert [np.isnan(to_numpy(tensor)).sum() for tensor in made] == [15, 15]


@pytest.mark.parametrize("shape", [(), (7,), (3, 5), (2, 3, 5)], ids=str)
def test_an_allocator_makes_what_empty_makes(target, shape):
    fw, like = target.fw, target.tensor([0.0], "float32")
    assert fw.signature(fw.allocator(shape, "int32", like)(like)) == fw.signature(fw.empty(shape, "int32", like))


def test_an_objection_is_neither_a_pass_nor_a_failure(install):
    # The case's empty call succeeds without reaching the kernel, which must not count as a pass.
    install("swiglu", crashes, objection=lambda call: "it takes no rows" if len(call.x) else None)
    result = run_case("swiglu", "silu float32")
    assert (result.status, result.detail) == ("unsupported", "not faulty:kernel: it takes no rows")


def test_an_objection_to_one_call_does_not_excuse_the_others(install):
    install("swiglu", crashes, objection=lambda call: "too few rows" if len(call.x) < 64 else None)
    assert run_case("swiglu", "silu float32").status == "fail"


def test_a_kernel_that_does_not_build_fails(install):
    def prepare(call):
        raise KernelUnavailable("syntax error")

    install("swiglu", prepare=prepare)
    assert run_case("swiglu", "silu float32").status == "fail"


def verify(capsys, *arguments):
    status = main(["verify", "--framework", "numpy", "--op", "unpermute", *arguments])
    return status, capsys.readouterr()


def test_verify_reports_each_kernel_with_its_error(capsys):
    status, output = verify(capsys, "--json")
    report = json.loads(output.out)
    assert (status, report["passed"]) == (0, True)
    assert [row["kernel"] for row in report["kernels"]] == conformance.kernels(NUMPY, "unpermute")
    assert all(row["status"] == "pass" and 0 < row["error"] < 6e-3 for row in report["kernels"])
    assert "unpermute composite:static ....." in output.err


def test_verify_fails_for_a_wrong_kernel(install, capsys):
    install("unpermute", sums_in_half)
    status, output = verify(capsys, "--backend", "faulty")
    assert status == 1
    assert "FAIL unpermute by faulty:kernel under numpy" in output.out


def test_verify_never_passes_without_running_anything(install, capsys):
    install("unpermute", honest, objection=lambda call: "never")
    for arguments, message in (
        (["--platform", "hpu"], "found no hpu device"),
        (["--backend", "abacus"], "no kernel ran"),
        (["--backend", "faulty"], "no kernel ran"),
    ):
        status, output = verify(capsys, *arguments)
        assert status == 1
        assert message in output.out
