"""Writes the results of hopper.py into docs/benchmarks.md, between its two markers, and draws docs/benchmarks.svg.

Needs matplotlib, and no GPU.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib
from matplotlib.figure import Figure

PAGE = Path(__file__).resolve().parents[1] / "docs/benchmarks.md"
START, END = "<!-- figures -->", "<!-- /figures -->"
CASES = 25
GAIN_COLOUR, LOSS_COLOUR = "#2a78b8", "#d9541e"
# Text stays text, which keeps the file small, and the salt fixes ids that would change with each run.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "moe_hal", "font.size": 9, "font.sans-serif": ["DejaVu Sans"]}

Row = dict[str, Any]
Results = dict[str, Any]
Measure = Callable[[Row], float]


def best_peer(row: Row) -> float:
    return min(row["vllm"], row["grouped_mm"])


def speedup(key: str) -> Measure:
    return lambda row: best_peer(row) / row[key]


def ratio(numerator: str, denominator: str) -> Measure:
    return lambda row: row[numerator] / row[denominator]


def measured(measure: Measure, row: Row) -> float | None:
    """None where the run left a figure out."""
    try:
        return measure(row)
    except KeyError:
        return None


@dataclass(frozen=True)
class Target:
    """`judged_by` is "mean", "worst", or "both" where the mean can meet a limit that single cases miss."""

    name: str
    rows: Sequence[Row]
    measure: Measure
    limit: float
    judged_by: str = "mean"
    at_most: bool = False
    unit: str = "x"
    show_worst: bool = False
    complete: bool = True

    def meets(self, value: float) -> bool:
        return value <= self.limit if self.at_most else value >= self.limit

    def figure(self, value: float) -> str:
        """A miss gets as many digits as it takes not to look like the limit."""
        digits = 0 if self.unit == " µs" else 2
        while not self.meets(value) and self.meets(round(value, digits)):
            digits += 1
        return f"{value:.{digits}f}{self.unit}"

    def cells(self) -> list[str]:
        goal = f"{'≤' if self.at_most else '≥'} {self.limit:g}{self.unit}"
        values = [value for row in self.rows if (value := measured(self.measure, row)) is not None]
        if not values:
            return [self.name, "0", goal, "", "not measured"]
        worst = max(values) if self.at_most else min(values)
        headline = worst if self.judged_by == "worst" else geometric_mean(values)
        text = self.figure(headline)
        if self.show_worst or self.judged_by == "both":
            text += f" (worst {self.figure(worst)})"
        if not self.complete or len(values) < len(self.rows):
            verdict = "incomplete"
        elif not self.meets(headline):
            verdict = "**missed**"
        else:
            verdict = "met on average only" if self.judged_by == "both" and not self.meets(worst) else "met"
        return [self.name, str(len(values)), goal, text, verdict]


def targets(results: Results) -> Iterator[Target]:
    cases, other, router, host = (results.get(section, []) for section in ("experts", "other", "router", "host"))

    def within(rows: Sequence[Row], fewest: int, most: float) -> list[Row]:
        return [row for row in rows if fewest <= row["tokens"] <= most]

    def of_cases(name: str, rows: Sequence[Row], measure: Measure, limit: float, **options: Any) -> Target:
        return Target(name, rows, measure, limit, complete=len(cases) >= CASES, **options)

    bf16, decode, prefill = speedup("bf16"), within(cases, 1, 128), within(cases, 8192, 8192)
    yield of_cases("bf16 `experts`, speed-up over the best peer", cases, bf16, 1.15)
    yield of_cases("The same, worst case", cases, bf16, 0.98, judged_by="worst")
    yield of_cases("The same, 1 token", within(cases, 1, 1), bf16, 1.2)
    yield of_cases("The same, 8,192 tokens", prefill, bf16, 1.25)
    yield Target("The same, other shapes, odd batches and skewed routing", other, bf16, 1, "both")
    for name, key in (('`"in_out"`', "in_out"), ("fp16", "fp16")):
        time = ratio(key, "bf16")
        yield of_cases(f'{name}, time against bf16 `"out_in"`', cases, time, 1.05, judged_by="both", at_most=True)
    time = ratio("invariant", "bf16")
    yield of_cases("`batch_invariant=True`, time against the default", cases, time, 1.1, at_most=True, show_worst=True)
    for name, key in (("FP8", "fp8"), ("INT8", "int8")):
        yield of_cases(f"{name}, 1 to 128 tokens, speed-up over the best bf16 peer", decode, speedup(key), 1.6)
    time = ratio("fp8", "deepgemm_fp8")
    yield of_cases("FP8 layer, 8,192 tokens, time against DeepGEMM's two GEMMs", prefill, time, 1.35, at_most=True)
    for name, rows, limit in (("up to 128", within(router, 1, 128), 1.2), ("from 8,192", within(router, 8192, 1e9), 2)):
        yield Target(f"Fused noaux_tc, {name} tokens, speed-up over vLLM", rows, ratio("vllm", "ours"), limit, "both")
    for name, key, limit, unit in (
        ("Host time of eager `route` and `experts`", "host_us", 60, " µs"),
        ("First call, empty cache", "empty_cache_s", 5, " s"),
        ("First call, full cache", "full_cache_s", 0.2, " s"),
    ):
        yield Target(f"{name}, worst case", host, lambda row, key=key: row[key], limit, "worst", True, unit)
    memory = ratio("scratch", "vllm_scratch")
    yield of_cases(
        "Scratch memory against vLLM's, worst case", cases + other, memory, 1, judged_by="worst", at_most=True
    )


def table(header: Sequence[str], rows: Iterable[Sequence[str]], alignment: str) -> str:
    rule = ["--:" if side == "r" else "---" for side in alignment]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def figures(rows: Sequence[Row], columns: dict[str, str | Measure]) -> str:
    """A column is a key of the rows, or a speed-up, which is bold where it is a loss."""

    def cell(row: Row, column: str | Measure) -> str:
        value = row.get(column) if isinstance(column, str) else measured(column, row)
        if value is None:
            return "-"
        if not isinstance(column, str):
            return f"**{value:.2f}x**" if value < 1 else f"{value:.2f}x"
        if column in ("model", "tokens", "skew"):
            return value if column == "model" else f"{value:,}"
        return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"

    alignment = "".join("l" if column == "model" else "r" for column in columns.values())
    return table(list(columns), ([cell(row, column) for column in columns.values()] for row in rows), alignment)


def report(results: Results, chart: str) -> str:
    case = {"Model": "model", "Tokens": "tokens"}
    peers = {"Floor": "floor", "vLLM": "vllm", "`_grouped_mm`": "grouped_mm", "moe_hal": "bf16"}
    peers = {**peers, "Speed-up": speedup("bf16")}
    variants = {"`in_out`": "in_out", "fp16": "fp16", "Invariant": "invariant", "FP8": "fp8", "INT8": "int8"}
    router = {"vLLM": "vllm", "moe_hal": "ours", "Speed-up": ratio("vllm", "ours")}
    each_call = {"Each call (µs)": "host_us", "Packing anew (µs)": "repacking_us", "One `add_` (µs)": "add_us"}
    first_call = {"First call, empty cache (s)": "empty_cache_s", "First call, full cache (s)": "full_cache_s"}
    sections = (
        ("experts", "`experts` (µs)", case | peers | variants | {"DeepGEMM FP8": "deepgemm_fp8"}),
        ("other", "Other shapes, odd batches and skewed routing (µs)", case | {"Skew": "skew"} | peers),
        ("router", "Fused noaux_tc (µs)", case | router),
        ("host", "Host time", {"Tokens": "tokens"} | each_call | first_call),
    )
    parts = [
        f"{results['card']}, PyTorch {results['torch']}, Triton {results['triton']}, moe_hal {results['moe_hal']}. "
        f"Measured ceilings: {results['flops'] / 1e12:.0f} TFLOP/s in bf16, "
        f"{results['bandwidth'] / 1e12:.2f} TB/s read.",
        *([f"![Speed-up of bf16 experts over the best peer, case by case]({chart})"] if results.get("experts") else []),
        "### Targets",
        "A ratio over several cases is their geometric mean, unless it is named the worst. Losses are in bold.",
        table(("Measure", "Cases", "Target", "Measured", "Result"), (t.cells() for t in targets(results)), "lrrrl"),
    ]
    for section, title, columns in sections:
        parts += [f"### {title}", figures(results[section], columns) if results.get(section) else "Not measured."]
    return "\n\n".join(parts)


def draw(results: Results) -> Figure:
    """One panel per model. The scale is logarithmic, so half the speed is as long a bar as twice the speed."""
    gain, by_model = speedup("bf16"), {}
    for row in results["experts"]:
        by_model.setdefault(row["model"], []).append(row)
    gains = list(map(gain, results["experts"]))
    low, high = min(*gains, 0.9) / 1.06, max(*gains, 1.1) * 1.06

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = figure.subplots(1, len(by_model), sharey=True, squeeze=False)[0]
    for panel, (model, rows) in zip(panels, by_model.items(), strict=True):
        values, places = list(map(gain, rows)), range(len(rows))
        colours = [LOSS_COLOUR if value < 1 else GAIN_COLOUR for value in values]
        bars = panel.bar(places, [value - 1 for value in values], bottom=1, color=colours, width=0.7)
        panel.bar_label(bars, [f"{value:.2f}" for value in values], padding=2, fontsize=8)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set(title=model, xlabel="tokens", yscale="log", ylim=(low, high))
        panel.set_xticks(places, [str(row["tokens"]) for row in rows], fontsize=8)
        panel.spines[:].set_visible(False)
        panel.tick_params(length=0)
        panel.minorticks_off()
    ticks = [tick for tick in (0.25, 0.5, 0.67, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 3, 4) if low <= tick <= high]
    panels[0].set_yticks(ticks, [f"{tick:g}x" for tick in ticks])
    figure.suptitle(f"bf16 experts: speed-up over the faster of vLLM and torch._grouped_mm ({results['card']})")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON that hopper.py wrote")
    parser.add_argument("--page", type=Path, default=PAGE, help="the Markdown page; the chart goes beside it")
    arguments = parser.parse_args()
    results, page = json.loads(arguments.results.read_text()), arguments.page
    before, start, rest = page.read_text(encoding="utf-8").partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        parser.error(f"{page} needs {START} and then {END}")

    chart = page.with_suffix(".svg")
    if results.get("experts"):
        with matplotlib.rc_context(STYLE):
            draw(results).savefig(chart, metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    page.write_text(f"{before}{START}\n\n{report(results, chart.name)}\n\n{END}{after}", encoding="utf-8")


if __name__ == "__main__":
    main()
