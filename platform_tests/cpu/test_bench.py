"""`python -m moe_hal bench` reports what it says it does. No test here judges a speed."""

import importlib.util
import json

import pytest

from moe_hal._cli import main
from moe_hal._cli.bench import _peers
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
    ]
    for result in results.values():
        seconds = result["seconds"]
        assert min(seconds.values()) > 0
        assert result["ratios"]["composite"] == seconds["composite"] / seconds["moe_hal"], result["left_out"]
        assert ("moe_hal" in result["from_graph"]) == ((target.framework, target.platform) == ("torch", "cuda"))

    seconds, ratios = results["experts"]["seconds"], results["experts"]["ratios"]
    assert ratios["read_rate"] > 0
    if (target.framework, target.platform) == ("torch", "cpu") and importlib.util.find_spec("transformers"):
        assert ratios["best_peer"] == min(seconds["eager"], seconds["grouped_mm"]) / seconds["moe_hal"]
        fp32 = [seconds[f"fp32 {name}"] for name in ("eager", "grouped_mm", "loop")]
        assert ratios["torch_fp32"] == min(fp32) / seconds["moe_hal"]


def test_the_read_rate_counts_only_the_weights_in_use(capsys):
    options = "--framework", "numpy", "--op", "experts", "--tokens", "1", "--quantization", "int8", "--layout", "in_out"
    (result,) = report_of(capsys, *options)["results"]
    read = result["ratios"]["read_rate"] * result["read_bytes_per_second"] * result["seconds"]["moe_hal"]
    assert read == pytest.approx(2 * 3 * 256 * 128)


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
