"""The figures in the README and the docs are those of the stored runs."""

import pytest

from benchmarks import report

STALE = "run: python benchmarks/report.py"


@pytest.mark.parametrize("path", report.PAGES, ids=lambda path: path.name)
def test_the_figures_are_current(path):
    page, runs = path.read_text(encoding="utf-8"), report.stored_runs()
    assert page == report.rewritten(page, runs), STALE
    for row in runs["H100"]["experts"]:
        row["bf16"] *= 1.1
    assert page != report.rewritten(page, runs), "the page has lost its markers"


def test_the_chart_is_current():
    chart, runs = report.CHART.read_text(encoding="utf-8"), report.stored_runs()
    assert report.chart_description(runs) in chart, STALE
    assert f">{report.chart_title(runs)}<" in chart, STALE


def test_flashinfer_is_a_peer_in_the_runs_that_timed_it():
    runs = report.stored_runs()
    for run in runs.values():
        run["experts"] = [{"model": "tiny", "tokens": n, "bf16": 10, "vllm": 30, "grouped_mm": 20} for n in (1, 8192)]
    assert "FlashInfer" not in report.regions(runs)["overview"] + report.chart_title(runs)

    for row, us in zip(runs["H200"]["experts"], (80, 5), strict=True):
        row["flashinfer"] = us
    overview = report.regions(runs)["overview"]
    assert "| bf16 `experts` over the best peer, at 1 to 8,192 tokens | 2.00x (2.00x) | 1.00x (0.50x) |" in overview
    assert "| bf16 `experts` over FlashInfer, at 1 to 8,192 tokens | - | 2.00x (0.50x) |" in overview
    assert "| bf16 `experts` over FlashInfer, at 8,192 tokens | - | 0.50x (0.50x) |" in overview
    assert report.chart_title(runs).endswith("and FlashInfer (H200 only)")
    assert report.chart_title({"H200": runs["H200"]}).endswith("and FlashInfer")


def test_a_section_that_one_card_ran_is_summed_up_for_that_card():
    runs = report.stored_runs()
    for run in runs.values():
        run.pop("formats", None)
    case = {"format": "int4", "shape": "tiny", "floor_us": 5, "ours_us": 10}
    runs["H200"]["formats"] = [{**case, "tokens": n, "humming_us": us} for n, us in ((1, 80), (2, 5), (3, None))]
    runs["H200"]["new_counts"] = {"repeat_us": 40, "unseen_us": 50}
    regions = report.regions(runs)
    assert "| `int4` over Humming | - | 2.00x (0.50x) |" in regions["headlines"]
    assert "mxfp4" not in regions["headlines"]
    assert "a new count cost 50 µs where a repeated one cost 40 µs" in regions["headlines"]
    assert "| int4 | tiny | 2 | 5.00 | 5.00 | 10.0 | **0.50x** |" in regions["cases"]
    assert "| int4 | tiny | 3 | 5.00 | - | 10.0 | - |" in regions["cases"]


def test_a_cpu_run_is_summed_up_on_all_its_threads_against_each_peer_s_best():
    def row(tokens, threads, **ms):
        return {"shape": "tiny", "format": "bf16", "tokens": tokens, "threads": threads, "ms": ms}

    rows = [
        row(1, 1, moe_hal=8, ggml=800),
        row(1, 4, moe_hal=2, ggml=1),
        row(16, 4, moe_hal=3, ggml=24, eager=9, grouped_mm=6),
    ]
    regions = report.cpu_regions([{"processor": "X", "build": "avx2", "moe_hal": "1", "torch": "2", "experts": rows}])
    assert "| bf16 over ggml | 2.00x (0.50x) |\n| bf16 over transformers | 2.00x |" in regions["cpu_headlines"]
    assert "| bf16 | tiny | 2.00 | **0.50x** | - | 3.00 | 8.00x | 2.00x |" in regions["cpu_cases"]
    assert "| bf16 | tiny | 8.00 | 2.00 |" in regions["cpu_cases"]
