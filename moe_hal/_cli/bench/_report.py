"""The benchmark's results as text."""

from __future__ import annotations

from typing import Any

from moe_hal._cli._shapes import Shape

_RATIOS = {"composite": "x composite", "best_peer": "x best peer", "torch_fp32": "x torch fp32"}


def heading(report: dict[str, Any]) -> str:
    threads = f", {report['torch_threads']} thread(s)" if report["torch_threads"] else ""
    groups = report["group_size"] and f"group size {report['group_size']}", report["zero_point"] and "zero points"
    weights = ", ".join(filter(None, (report["dtype"], report["layout"], report["quantization"], *groups)))
    return (
        f"{report['platform']}: {report['hardware']}{threads}\n"
        f"{', '.join(f'{name} {version}' for name, version in report['versions'].items())}\n"
        f"{weights}. Microseconds per call, the median of {report['rounds']} round(s). "
        "A ratio above 1 means that moe_hal is faster."
    )


def _cells(result: dict[str, Any]) -> dict[str, str]:
    cells = {"op": result["op"], "tokens": str(result["tokens"]), "kernel": result["kernel"]}
    for name, seconds in result["seconds"].items():
        cells[name] = f"{seconds * 1e6:,.{1 if seconds < 1e-3 else 0}f}" + "g" * (name in result["from_graph"])
    cells |= {title: f"{result['ratios'][name]:.2f}" for name, title in _RATIOS.items() if name in result["ratios"]}
    if "read_rate" in result["ratios"]:
        cells["of read rate"] = (
            f"{result['ratios']['read_rate']:.0%} of {result['read_bytes_per_second'] / 1e9:,.1f} GB/s"
        )
    return cells


def _table(results: list[dict[str, Any]]) -> str:
    rows = [_cells(result) for result in sorted(results, key=lambda result: result["op"])]
    titles = list(dict.fromkeys(title for row in sorted(rows, key=len, reverse=True) for title in row))
    lines = [titles, *([row.get(title, "-") for title in titles] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = ["<" if title in ("op", "kernel") else ">" for title in titles]
    return "\n".join(
        "  ".join(f"{cell:{align}{width}}" for cell, align, width in zip(line, aligns, widths, strict=True))
        for line in lines
    )


def tables(name: str, shape: Shape, results: list[dict[str, Any]]) -> str:
    groups = [r for r in results if r["op"] != "experts"], [r for r in results if r["op"] == "experts"]
    notes = [f"{who} is left out of {r['op']}: {why}" for r in results for who, why in r["left_out"].items()]
    if any(result["from_graph"] for result in results):
        notes.append("g: replayed from a CUDA graph. The rest wait for the device, so their times include the host's.")
    title = f"\n{name}: E={shape.experts}, K={shape.top_k}, H={shape.hidden}, I={shape.intermediate}"
    return "\n".join([title, "\n\n".join(_table(group) for group in groups if group), *dict.fromkeys(notes)])
