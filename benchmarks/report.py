"""Writes the figures of README.md and docs/benchmarks.md, and draws the GPU's chart, from benchmarks/results.

    python benchmarks/report.py               # from the stored runs
    python benchmarks/report.py results.json  # first stores the sections that hopper.py ran, in place of its card's
    python benchmarks/report.py cpu.json      # first stores a run of cpu.py, in place of the last one on that build

It needs no GPU. The chart needs matplotlib.
"""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results"
CHART = ROOT / "docs/benchmarks.svg"
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")

Row = dict[str, Any]
Run = dict[str, Any]
Runs = Mapping[str, Run]  # by card
Measure = Callable[[Row], float | None]  # None where the run left a figure out


def card_name(run: Run) -> str:
    """The short name, such as H100 for NVIDIA H100 80GB HBM3."""
    return run["card"].removeprefix("NVIDIA ").split()[0]


def stored_runs() -> dict[str, Run]:
    runs = (json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json")))
    return {card_name(run): run for run in runs}


def stored_cpu_runs() -> list[Run]:
    return [json.loads(path.read_text()) for path in sorted(RESULTS.glob("cpu/*.json"), reverse=True)]


def store(run: Run, name: str) -> None:
    """With a row on each line, so that a diff shows which cases changed."""

    def text(value: Any) -> str:
        if isinstance(value, list):
            return "[\n" + ",\n".join(f"  {json.dumps(row)}" for row in value) + "\n ]"
        return json.dumps(value)

    entries = ",\n".join(f" {json.dumps(key)}: {text(value)}" for key, value in run.items())
    (RESULTS / f"{name}.json").write_text(f"{{\n{entries}\n}}\n")


def value(key: str) -> Measure:
    return lambda row: row.get(key)


def best_peer(row: Row) -> float:
    return min(row[peer] for peer in ("vllm", "grouped_mm", "flashinfer") if peer in row)


def ratio(numerator: str | Measure, denominator: str) -> Measure:
    above = value(numerator) if isinstance(numerator, str) else numerator
    return lambda row: top / row[denominator] if (top := above(row)) and row.get(denominator) else None


def rows_of(
    run: Run, section: str, fewest: int = 1, most: float = float("inf"), format: str | None = None
) -> list[Row]:
    rows = (row for row in run.get(section, []) if fewest <= row["tokens"] <= most)
    return [row for row in rows if row.get("format") == format]


SPEEDUP, OVER_HUMMING, OVER_VLLM = ratio(best_peer, "bf16"), ratio("humming_us", "ours_us"), ratio("vllm", "ours")
OVER_FLASHINFER = ratio("flashinfer", "bf16")


@dataclass(frozen=True)
class Summary:
    """A ratio's geometric mean over some cases of a run, and its worst case if `worst` is `min` or `max`."""

    name: str
    rows: Callable[[Run], list[Row]]
    measure: Measure
    worst: Callable[[Iterable[float]], float] | None = min
    headline: bool = False

    def cell(self, run: Run) -> str:
        values = [figure for row in self.rows(run) if (figure := self.measure(row))]
        if not values:
            return "-"
        return f"{geometric_mean(values):.2f}x" + (f" ({self.worst(values):.2f}x)" if self.worst else "")


def cases(section: str, **bounds: Any) -> Callable[[Run], list[Row]]:
    return lambda run: rows_of(run, section, **bounds)


def beside(format: str, other: str) -> Callable[[Run], list[Row]]:
    """A format's rows, each with the time of the same case in the `other`."""

    def rows(run: Run) -> list[Row]:
        times = {(row["shape"], row["tokens"]): row["ours_us"] for row in rows_of(run, "formats", format=other)}
        own = rows_of(run, "formats", format=format)
        return [row | {"other_us": times.get((row["shape"], row["tokens"]))} for row in own]

    return rows


EXPERTS, DECODE, LAYERS = cases("experts"), cases("experts", most=128), cases("layers")
SPEEDUPS = (
    Summary("bf16 `experts` over the best peer, at 1 to 8,192 tokens", EXPERTS, SPEEDUP, headline=True),
    Summary("The same at 1 token", cases("experts", most=1), SPEEDUP, headline=True),
    Summary("The same at 8,192 tokens", cases("experts", fewest=8192), SPEEDUP, headline=True),
    Summary("The same on other shapes, odd batches and skewed routing", cases("other"), SPEEDUP),
    Summary("bf16 `experts` over FlashInfer, at 1 to 8,192 tokens", EXPERTS, OVER_FLASHINFER),
    Summary("bf16 `experts` over FlashInfer, at 8,192 tokens", cases("experts", fewest=8192), OVER_FLASHINFER),
    Summary("FP8 over the best bf16 peer, up to 128 tokens", DECODE, ratio(best_peer, "fp8"), headline=True),
    Summary("`mxfp4` over Humming", cases("formats", format="mxfp4"), OVER_HUMMING, headline=True),
    Summary("`int4` over Humming", cases("formats", format="int4"), OVER_HUMMING, headline=True),
    Summary("`int8` over Humming", cases("formats", format="int8"), OVER_HUMMING),
    Summary("`fp8_block` over Humming", cases("formats", format="fp8_block"), OVER_HUMMING, headline=True),
    Summary("`MoELayer` over an engine's block", LAYERS, ratio("engine", "ours"), headline=True),
    Summary("Fused noaux_tc over vLLM, up to 128 tokens", cases("router", most=128), OVER_VLLM, headline=True),
    Summary("The same from 8,192 tokens", cases("router", fewest=8192), OVER_VLLM, headline=True),
)
STREAMING = cases("experts", fewest=16, most=128)
COSTS = (
    Summary('Time with `"in_out"` against `"out_in"`', EXPERTS, ratio("in_out", "bf16"), max),
    Summary("Time in fp16 against bf16", EXPERTS, ratio("fp16", "bf16"), max),
    Summary("Time with `batch_invariant=True` against the default", EXPERTS, ratio("invariant", "bf16"), max),
    Summary("Time against the floor, at 16 to 128 tokens", STREAMING, ratio("bf16", "floor"), max),
    Summary("The best peer's time against that floor", STREAMING, ratio(best_peer, "floor"), max),
    Summary(
        "Time in `int8` against its floor, at 16 to 128 tokens",
        cases("formats", format="int8", fewest=16, most=128),
        ratio("ours_us", "floor_us"),
        max,
    ),
    *(
        Summary(f"Time in `{format}` against `{other}`", beside(format, other), ratio("ours_us", "other_us"), max)
        for format, other in (("nvfp4", "mxfp4"), ("fp8_channel", "fp8_block"))
    ),
    *(
        Summary(f"Time with `{kind}` against `silu`", cases("activations"), ratio(kind, "silu"), max)
        for kind in ("limited_silu", "capped_silu", "relu2")
    ),
    Summary("Time with `sqrtsoftplus` against `sigmoid`", cases("scorings"), ratio("sqrtsoftplus", "sigmoid"), max),
    Summary("Time of `masked_experts` against `experts`", cases("masked"), ratio("masked_us", "experts_us"), max),
    Summary("Time of a batch-invariant `MoELayer` against the default", LAYERS, ratio("invariant", "ours"), max),
    Summary("Host time of `MoELayer` against one `add_`", LAYERS, ratio("host_us", "add_us"), max),
    Summary("Time of the FP8 layer against DeepGEMM's two GEMMs alone", EXPERTS, ratio("fp8", "deepgemm_fp8"), max),
    Summary(
        "Scratch memory against vLLM's",
        lambda run: rows_of(run, "experts") + rows_of(run, "other"),
        ratio("scratch", "vllm_scratch"),
        max,
    ),
)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def summaries(title: str, measures: Iterable[Summary], runs: Runs) -> str:
    rows = ([measure.name, *map(measure.cell, runs.values())] for measure in measures)
    return table([title, *runs], (row for row in rows if set(row[1:]) != {"-"}))


def figure(number: float | None, is_ratio: bool = False) -> str:
    if number is None:
        return "-"
    if is_ratio:
        return f"**{number:.2f}x**" if number < 1 else f"{number:.2f}x"
    return f"{number:,.{0 if number >= 100 else 1 if number >= 10 else 2}f}"


def by_case(runs: Runs, section: str, labels: Sequence[str], columns: Mapping[str, Measure]) -> str:
    """A line for each case, with the columns once for each card that ran the section."""
    found = {
        card: {tuple(row[label] for label in labels): row for row in run[section]}
        for card, run in runs.items()
        if run.get(section)
    }
    first = next(iter(columns))
    header = [f"{card}: {name}" if name == first else name for card in found for name in columns]

    def line(case: tuple[Any, ...]) -> list[str]:
        cells = [part if isinstance(part, str) else f"{part:,}" for part in case]
        for rows in found.values():
            cells += [
                figure(of(rows[case]) if case in rows else None, name == "speed-up") for name, of in columns.items()
            ]
        return cells

    lines = map(line, dict.fromkeys(case for rows in found.values() for case in rows))
    return table([*map(str.capitalize, labels), *header], lines, labels.index("tokens"))


def host_time(runs: Runs) -> str:
    times = [row["host_us"] for run in runs.values() for row in run.get("host", [])]
    text = f"Outside a CUDA graph, `route` plus `experts` cost {min(times):.0f} to {max(times):.0f} µs of host time"
    text += " for a token count that has been used before."
    for card, run in runs.items():
        if counts := run.get("new_counts"):
            text += f"\nOn the {card}'s host, a new count cost {counts['unseen_us']:,.0f} µs"
            text += f" where a repeated one cost {counts['repeat_us']:,.0f} µs."
    return text


def setups(runs: Runs) -> str:
    def line(run: Run) -> list[str]:
        versions = [run[name] for name in ("moe_hal", "torch", "triton")]
        return [run["card"], *versions, f"{run['flops'] / 1e12:.0f} TFLOP/s", f"{run['bandwidth'] / 1e12:.2f} TB/s"]

    header = ("Card", "moe_hal", "PyTorch", "Triton", "Measured bf16 rate", "Measured read rate")
    return table(header, map(line, runs.values()), 4)


def details(runs: Runs) -> str:
    case = ("model", "tokens")
    peers = {"floor": value("floor"), "best peer": best_peer, "moe_hal": value("bf16"), "speed-up": SPEEDUP}
    narrow = {name: value(name.lower()) for name in ("bf16", "FP8")} | {"DeepGEMM": value("deepgemm_fp8")}
    humming = {"floor": value("floor_us"), "Humming": value("humming_us"), "moe_hal": value("ours_us")}
    router = {"vLLM": value("vllm"), "moe_hal": value("ours"), "speed-up": OVER_VLLM}
    each_call = {"each call": value("host_us"), "packing anew": value("repacking_us"), "one `add_`": value("add_us")}
    first_call = {"empty cache": value("empty_cache_s"), "full cache": value("full_cache_s")}
    layers = {"engine": value("engine"), "moe_hal": value("ours"), "speed-up": ratio("engine", "ours")}
    layers |= {"batch-invariant": value("invariant"), "router": value("router"), "in fp32": value("fp32_router")}
    sections = (
        ("bf16 `experts` (µs)", "experts", case, peers),
        ("Other shapes, odd batches and skewed routing (µs)", "other", (*case, "skew"), peers),
        ("Block FP8 weights (µs)", "experts", case, narrow),
        ("Formats beside Humming (µs)", "formats", ("format", "shape", "tokens"), humming | {"speed-up": OVER_HUMMING}),
        ("Whole layers (µs)", "layers", case, layers),
        ("Fused noaux_tc (µs)", "router", case, router),
        ("Host time (µs)", "host", ("tokens",), each_call),
        ("A shape's first call (s)", "host", ("tokens",), first_call),
    )
    return "\n\n".join(
        f"### {title}\n\n{by_case(runs, section, labels, columns)}"
        for title, section, labels, columns in sections
        if any(run.get(section) for run in runs.values())
    )


def regions(runs: Runs) -> dict[str, str]:
    headlines = summaries("Speed-up: geometric mean (worst case)", (s for s in SPEEDUPS if s.headline), runs)
    overview = (setups(runs), summaries("Speed-up", SPEEDUPS, runs), summaries("Cost", COSTS, runs), host_time(runs))
    return {"headlines": f"{headlines}\n\n{host_time(runs)}", "overview": "\n\n".join(overview), "cases": details(runs)}


CPU_PEERS = {"ggml": ("ggml",), "SGLang": ("sglang",), "transformers": ("eager", "grouped_mm")}
CPU_HEADLINES = (
    ("bf16 over ggml", "bf16", "ggml"),
    ("`int4` over ggml's Q4_0", "int4", "ggml"),
    ("`mxfp4` over ggml's MXFP4", "mxfp4", "ggml"),
    ("bf16 over SGLang", "bf16", "SGLang"),
    ("`fp8_block` over SGLang", "fp8_block", "SGLang"),
    ("bf16 over transformers", "bf16", "transformers"),
)


def cpu_speedup(row: Row, peer: str) -> float | None:
    times = [row["ms"][name] for name in CPU_PEERS[peer] if name in row["ms"]]
    return min(times) / row["ms"]["moe_hal"] if times else None


def on_all_threads(run: Run) -> list[Row]:
    most = max(row["threads"] for row in run["experts"])
    return [row for row in run["experts"] if row["threads"] == most]


def cpu_name(run: Run) -> str:
    return f"`{run['build']}`, {on_all_threads(run)[0]['threads']} threads"


def cpu_headlines(runs: Sequence[Run]) -> str:
    def cell(run: Run, format: str, peer: str) -> str:
        rows = [row for row in on_all_threads(run) if row["format"] == format]
        found = [(row["tokens"], speedup) for row in rows if (speedup := cpu_speedup(row, peer))]
        if not found:
            return "-"
        single = [speedup for tokens, speedup in found if tokens == 1]
        text = f"{geometric_mean(speedup for _, speedup in found):.2f}x"
        return f"{text} ({geometric_mean(single):.2f}x)" if single else text

    lines = ([name, *(cell(run, format, peer) for run in runs)] for name, format, peer in CPU_HEADLINES)
    header = ["Speed-up at 1 to 256 tokens (at one token)", *map(cpu_name, runs)]
    return table(header, (line for line in lines if set(line[1:]) != {"-"}))


def cpu_table(rows: Sequence[Row], across: str, peers: Sequence[str]) -> str:
    """A line for each format and shape, with the time and each peer's ratio for each value of `across`."""
    found = {(row["format"], row["shape"], row[across]): row for row in rows}
    counts = sorted({row[across] for row in rows})
    header = [name for n in counts for name in (f"{n} {across.removesuffix('s') if n == 1 else across}", *peers)]

    def cells(row: Row | None) -> list[str]:
        if row is None:
            return ["-"] * (1 + len(peers))
        return [figure(row["ms"]["moe_hal"]), *(figure(cpu_speedup(row, peer), True) for peer in peers)]

    labels = sorted({key[:2] for key in found})
    lines = ([*label, *(cell for n in counts for cell in cells(found.get((*label, n))))] for label in labels)
    return table(["Format", "Shape", *header], lines, 2)


def cpu_details(run: Run) -> str:
    rows, single = on_all_threads(run), [row for row in run["experts"] if row["tokens"] == 1]
    peers = [peer for peer in CPU_PEERS if any(cpu_speedup(row, peer) for row in rows)]
    parts = [
        f"### {cpu_name(run)} (ms)",
        f"The processor is an {run['processor']}, with moe_hal {run['moe_hal']} and PyTorch {run['torch']}.",
        cpu_table(rows, "tokens", peers),
    ]
    if len({row["threads"] for row in single}) > 1:
        parts += ["One token takes these times on fewer threads.", cpu_table(single, "threads", ())]
    return "\n\n".join(parts)


def cpu_regions(runs: Sequence[Run]) -> dict[str, str]:
    return {"cpu_headlines": cpu_headlines(runs), "cpu_cases": "\n\n".join(map(cpu_details, runs))}


def rewritten(page: str, runs: Runs) -> str:
    """`page` with fresh text between each `<!-- report.py: NAME -->` and the next `<!-- end -->`."""
    texts = regions(runs) | cpu_regions(stored_cpu_runs())
    region = r"(<!-- report\.py: (\w+) -->).*?(<!-- end -->)"
    return re.sub(region, lambda found: f"{found[1]}\n\n{texts[found[2]]}\n\n{found[3]}", page, flags=re.DOTALL)


def chart_description(runs: Runs) -> str:
    """The chart's figures in words. The SVG carries them, which shows without matplotlib whether it is current."""
    return " ".join(
        f"{card}: {', '.join(f'{SPEEDUP(row):.2f}' for row in run['experts'])}." for card, run in runs.items()
    )


def chart_title(runs: Runs) -> str:
    cards = [card for card, run in runs.items() if any("flashinfer" in row for row in run["experts"])]
    if not cards:
        return "bf16 experts: speed-up over the faster of vLLM and torch._grouped_mm"
    where = "" if len(cards) == len(runs) else f" ({' and '.join(cards)} only)"
    return f"bf16 experts: speed-up over the fastest of vLLM, torch._grouped_mm and FlashInfer{where}"


def draw(runs: Runs) -> None:
    """One panel for each model, and in it one bar for each token count and card."""
    import matplotlib
    from matplotlib.figure import Figure

    models = list(dict.fromkeys(row["model"] for run in runs.values() for row in run["experts"]))
    counts = sorted({row["tokens"] for run in runs.values() for row in run["experts"]})
    width = 0.8 / len(runs)
    # Text stays text, which keeps the file small, and the salt fixes ids that would change with each run.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "moe_hal", "font.size": 9}):
        chart = Figure(figsize=(10, 3.2), layout="constrained")
        panels = chart.subplots(1, len(models), sharey=True, squeeze=False)[0]
        for panel, model in zip(panels, models, strict=True):
            for index, (card, run) in enumerate(runs.items()):
                rows = [row for row in run["experts"] if row["model"] == model]
                places = [counts.index(row["tokens"]) + (index + 0.5) * width - 0.4 for row in rows]
                panel.bar(places, [SPEEDUP(row) - 1 for row in rows], width, bottom=1, label=card)
            panel.axhline(1, color="black", linewidth=0.8)
            panel.set(title=model, xlabel="tokens", axisbelow=True)
            panel.set_xticks(range(len(counts)), map(str, counts), fontsize=8)
            panel.grid(axis="y", color="0.9")
            panel.spines[:].set_visible(False)
            panel.tick_params(length=0)
        panels[0].yaxis.set_major_formatter("{x:.1f}x")
        panels[-1].legend(frameon=False)
        chart.suptitle(chart_title(runs))
        unstamped = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        chart.savefig(CHART, metadata={"Description": chart_description(runs), **unstamped})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, nargs="?", help="the JSON that hopper.py or cpu.py wrote")
    if results := parser.parse_args().results:
        run = json.loads(results.read_text())
        if "processor" in run:
            store(run, f"cpu/{run['build']}")
        else:
            store(stored_runs().get(card_name(run), {}) | run, card_name(run).lower())
    runs = stored_runs()
    for page in PAGES:
        page.write_text(rewritten(page.read_text(encoding="utf-8"), runs), encoding="utf-8")
    if not (results and "processor" in run):
        draw(runs)


if __name__ == "__main__":
    main()
