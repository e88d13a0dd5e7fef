"""`python -m moe_hal bench` reports what it says it does. No test here judges a speed."""

import json
from types import SimpleNamespace

import pytest

from moe_hal._cli import main
from moe_hal._cli.bench import _cases, _peers
from moe_hal._cli.bench._timing import time_in_turns
from moe_hal.testing import Target

SMALL = ["bench", "--shape", "16,2,256,128", "--rounds", "1"]


def report_of(capsys, *options):
    assert main([*SMALL, "--json", *options]) == 0
    return json.loads(capsys.readouterr().out)


def test_every_op_is_timed_beside_its_composite(target, capsys):
    report = report_of(capsys, "--tokens", "3", "--framework", target.framework, "--platform", target.platform)
    results = {result["op"]: result for result in report["results"]}
    assert list(results) == [
        "route softmax",
        "route noaux_tc",
        "permute",
        "grouped_gemm",
        "swiglu",
        "unpermute",
        "experts",
        "masked_experts",
        "router_logits",
        "layer",
    ]
    for result in results.values():
        assert min(result["seconds"].values()) > 0
        assert "composite" in result["ratios"], result["left_out"]
        assert ("moe_hal" in result["from_graph"]) == ((target.framework, target.platform) == ("torch", "cuda"))
    assert results["experts"]["ratios"]["read_rate"] > 0


def test_fp8_rows_and_a_map_reach_the_timed_calls(capsys, monkeypatch):
    timed = []

    def note(target, contenders, rounds):
        timed.append(contenders["moe_hal"][0])
        return dict.fromkeys(contenders, SimpleNamespace(seconds=1, graph=False))

    monkeypatch.setattr(_cases, "time_in_turns", note)
    options = "--framework", "numpy", "--tokens", "3", "--fp8-x", "--expert-map"
    results = report_of(capsys, *options, "--op", "experts", "masked_experts")["results"]
    assert all("composite" in result["ratios"] for result in results)
    assert [call.args[0][0].dtype for call in timed] == ["float8_e4m3fn"] * 2
    assert timed[0].keywords["expert_map"].tolist() == list(range(16))


def test_ratios_of_known_times(capsys, monkeypatch):
    pytest.importorskip("transformers")
    seconds = {"moe_hal": 2, "composite": 3, "eager": 10, "grouped_mm": 8}
    seconds |= {"fp32 eager": 7, "fp32 grouped_mm": 9, "fp32 loop": 1}

    def known_times(target, contenders, rounds):
        assert set(seconds) <= set(contenders)
        return {name: SimpleNamespace(seconds=seconds.get(name, 1), graph=False) for name in contenders}

    monkeypatch.setattr(_cases, "time_in_turns", known_times)
    options = "--framework", "torch", "--platform", "cpu", "--op", "experts", "--tokens", "3"
    ratios = report_of(capsys, *options)["results"][0]["ratios"]
    assert (ratios["composite"], ratios["best_peer"], ratios["torch_fp32"]) == (1.5, 4, 0.5)


def test_the_read_rate_counts_only_the_weights_in_use(capsys):
    options = "--framework", "numpy", "--op", "experts", "--tokens", "1", "--quantization", "int8", "--layout", "in_out"
    (result,) = report_of(capsys, *options)["results"]
    read = result["ratios"]["read_rate"] * result["read_bytes_per_second"] * result["seconds"]["moe_hal"]
    assert read == pytest.approx(2 * (3 * 256 * 128 + 4 * (256 + 256)))  # two experts, with their scales


def test_peers_that_fail_or_disagree_are_named_and_not_timed(capsys, monkeypatch):
    def broken(weights):
        raise ImportError("no such kernel")

    peers = {"broken": broken, "idle": lambda weights: lambda x, routing_weights, ids: x}
    monkeypatch.setattr(_peers, "installed_peers", lambda target: peers)
    assert main([*SMALL, "--framework", "numpy", "--op", "experts", "--tokens", "2"]) == 0
    text = capsys.readouterr().out
    assert "broken is left out of experts: ImportError: no such kernel" in text
    assert "idle is left out of experts: its result differs" in text
    assert "x composite" in text
    assert "x best peer" not in text


def test_contenders_take_turns_and_get_their_median(monkeypatch):
    clock, order = [0.0], []
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])

    def contender(name, durations):
        def call():
            order.append(name)
            clock[0] += durations.pop(0)

        return [call]

    timings = time_in_turns(Target("numpy"), {"a": contender("a", [9, 1, 8, 2]), "b": contender("b", [9, 5, 3, 4])}, 3)
    assert "".join(order) == "abababab"
    assert (timings["a"].seconds, timings["b"].seconds) == (2, 4)


@pytest.mark.parametrize(
    "options", [["--shape", "gpt-9"], ["--shape", "2,4,8,8"], ["--tokens", "0"], ["--rounds", "x"]]
)
def test_bad_options_are_named(options, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *options])
    assert repr(options[1]) in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--platform", "abacus"], "found no abacus device"), (["--shape", "4096,8,65536,65536"], "is skipped: it needs")],
)
def test_what_cannot_run_fails_and_says_why(options, message, capsys):
    assert main(["bench", "--framework", "numpy", *options]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("options", ["int4 --group-size channel --zero-point", "nvfp4"])
def test_4_bit_formats_are_timed(capsys, monkeypatch, options):
    held, real = [], _cases.Options.quantized
    monkeypatch.setattr(_cases.Options, "quantized", lambda *args: held.append(real(*args)) or held[-1])
    where = "--framework", "numpy", "--tokens", "3", "--op", "experts", "grouped_gemm"
    results = report_of(capsys, *where, "--quantization", *options.split())["results"]
    assert [result["left_out"] for result in results] == [{}, {}]
    linear = held[0].linears[0]
    expected = ("nvfp4", 16, False) if options == "nvfp4" else ("int4", 256, True)
    assert (linear.format.name, linear.group_size, linear.zero is not None) == expected


@pytest.mark.parametrize("options", ["--zero-point", "--quantization mxfp4 --layout in_out"])
def test_options_that_a_format_lacks_are_refused(capsys, options):
    assert main([*SMALL, "--framework", "numpy", *options.split()]) != 0
    assert "expected" in capsys.readouterr().err
