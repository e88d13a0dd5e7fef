"""Check every kernel on the present device against the float64 reference."""

from __future__ import annotations

import argparse
import itertools
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moe_hal._contract import OPS
from moe_hal._dispatch.registry import load_errors
from moe_hal._frameworks import FRAMEWORKS

if TYPE_CHECKING:
    from moe_hal.testing import Target
    from moe_hal.testing.conformance import Result

_MARKS = {"pass": ".", "fail": "F", "unsupported": "-"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--platform", help="check this platform, and fail if it is absent (default: the best present)")
    parser.add_argument("--framework", choices=FRAMEWORKS, help="check under this framework alone")
    parser.add_argument("--backend", metavar="NAME[:KERNEL]", help="check this backend or kernel alone")
    parser.add_argument("--op", action="append", choices=OPS, help="check this op alone; may be repeated")
    parser.add_argument(
        "--report",
        type=Path,
        metavar="FILE",
        help="also write the versions, the device, every case and a short benchmark, as JSON",
    )


def _chosen_targets(platform: str | None, framework: str | None) -> list[Target]:
    from moe_hal.testing import targets

    found = targets(platform, framework)
    return [target for target in found if target.device.kind != "cpu"] or found


def _summarize(results: list[Result]) -> dict[str, Any]:
    first, counts = results[0], Counter(result.status for result in results)
    return {
        "platform": first.target.platform,
        "framework": first.target.framework,
        "device": str(first.target.device),
        "op": first.op,
        "kernel": first.kernel,
        "status": next(status for status in ("fail", "pass", "unsupported") if counts[status]),
        "counts": {status: counts[status] for status in _MARKS},
        "error": max(result.error for result in results),
        "cases": [{"name": r.case, "status": r.status, "error": r.error, "detail": r.detail} for r in results],
    }


def _run_with_progress(results: Iterable[Result]) -> Iterator[dict[str, Any]]:
    """One summary per target, op and kernel. Progress goes to stderr, so that stdout holds the report alone."""
    from moe_hal.testing import conformance

    for (target, op, kernel), group in itertools.groupby(results, lambda r: (r.target, r.op, r.kernel)):
        print(f"{target} {op} {kernel} ", end="", file=sys.stderr)
        finished = []
        # Counted, because the group's own end shows only once the next kernel has run, and that one may crash.
        for result in itertools.islice(group, len(conformance.cases(op))):
            print(_MARKS[result.status], end="", file=sys.stderr, flush=True)
            finished.append(result)
        print(file=sys.stderr)
        yield _summarize(finished)


def _problems(rows: list[dict[str, Any]]) -> list[str]:
    problems = [f"backend {name} failed to load: {reason}" for name, reason in load_errors.items()]
    for row in rows:
        where = f"{row['op']} by {row['kernel']} under {row['framework']}"
        problems += [f"{where}, {case['name']}: {case['detail']}" for case in row["cases"] if case["status"] == "fail"]
    if not problems and not any(row["status"] == "pass" for row in rows):
        problems.append("no kernel ran, so nothing was verified")
    return problems


def _print_table(rows: list[dict[str, Any]]) -> None:
    table = [["platform", "framework", "op", "kernel", "result", "passed", "failed", "unsupported", "largest error"]]
    for row in rows:
        note = row["cases"][0]["detail"] if row["status"] == "unsupported" else f"{row['error']:.1e}"
        names = [row[key] for key in ("platform", "framework", "op", "kernel", "status")]
        table.append([*names, *map(str, row["counts"].values()), note])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def run(args: argparse.Namespace) -> int:
    from moe_hal._cli._evidence import Report
    from moe_hal.testing import conformance

    report = args.report and Report(args.report)
    targets = _chosen_targets(args.platform, args.framework)
    if report:
        report.add_setup(targets, args.platform)
    known = {name for target in targets for op in OPS for name in conformance.kernels(target, op)}
    known |= {name.partition(":")[0] for name in known}
    rows = []
    for row in _run_with_progress(conformance.verify(targets, args.op, args.backend)):
        rows.append(row)
        if report:
            report.add(kernels=rows)
    if targets:
        problems = _problems(rows)
        if args.backend is not None and args.backend not in known:
            problems.append(f"--backend is {args.backend!r}; expected one of {', '.join(sorted(known))}")
    else:
        problems = [f"found no {args.platform or 'usable'} device under {args.framework or 'any installed framework'}"]
    if args.json:
        print(json.dumps({"passed": not problems, "problems": problems, "kernels": rows}, indent=2))
    else:
        if rows:
            _print_table(rows)
        print(*(f"FAIL {problem}" for problem in problems), "Failed." if problems else "Passed.", sep="\n")
    if report:
        report.add(kernels=rows, passed=not problems, problems=problems)
        print(f"Timing a small layer for {args.report}", file=sys.stderr)
        report.add_benchmark(targets, args.op)
        report.add(finished=True)
    return 1 if problems else 0
