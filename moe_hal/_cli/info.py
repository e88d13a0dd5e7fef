"""Show frameworks, devices, the kernel that serves each op, and why any backend is out of use."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import platform
import sys
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import moe_hal as mh
from moe_hal._base.errors import describe
from moe_hal._cli._support import support_page
from moe_hal._dispatch.platform import devices, framework_errors, platform_of_device
from moe_hal._dispatch.registry import backends, kernels_of, load_errors
from moe_hal._frameworks import FLOATS, Device, Framework, framework_named, installed_frameworks
from moe_hal._kit.cache import cache_dir

if TYPE_CHECKING:
    from moe_hal.testing import Target

PLATFORM_ABSENT = 3  # 1 and 2 would not tell it from a crash or a usage error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--support-table", action="store_true", help="print every platform's kernels, in Markdown")
    parser.add_argument("--platform", help=f"show this platform alone, and exit with {PLATFORM_ABSENT} if it is absent")
    parser.add_argument("--dtype", choices=FLOATS, default="bfloat16", help="of the sample calls (default: bfloat16)")


def _sample_calls(target: Target, dtype: str) -> Iterator[tuple[Any, tuple[Any, ...], dict[str, Any]]]:
    """Each op with arguments for a small DeepSeek-style layer."""
    import numpy as np

    from moe_hal.testing import random_routing, random_weights

    def zeros(*shape: int, dtype: str = dtype) -> Any:
        return target.tensor(np.zeros(shape), dtype)

    tokens, experts, top_k, width = 16, 16, 4, 256
    router = mh.RouterConfig(top_k, "sigmoid", n_group=4, topk_group=2, renormalize=True, scale=2.5)
    weights = target.weights(random_weights(experts, width, width, dtype))
    routing = tuple(map(target.tensor, random_routing(tokens, experts, top_k)))
    x, rows = zeros(tokens, width), zeros(tokens * top_k, width)
    yield mh.route, (zeros(tokens, experts), router), {"bias": zeros(experts, dtype="float32")}
    yield mh.permute, (x, routing[1], experts), {}
    yield mh.grouped_gemm, (rows, weights.gate_up, zeros(experts + 1, dtype="int32")), {}
    yield mh.swiglu, (zeros(tokens * top_k, 2 * width),), {}
    yield mh.unpermute, (rows, routing[1], routing[0]), {}
    yield mh.experts, (x, routing, weights), {}
    yield mh.router_logits, (x, zeros(experts, width)), {}
    yield mh.layer, (x, zeros(experts, width), router, weights), {"selection_bias": zeros(experts, dtype="float32")}


def _kernels(fw: Framework, device: Device, dtype: str) -> dict[str, Any]:
    from moe_hal.testing import Target

    chosen: dict[str, Any] = {}
    for op, args, kwargs in _sample_calls(Target(fw.name, device), dtype):
        try:
            explanation = dataclasses.asdict(mh.explain(op, *args, **kwargs))
            chosen[op.__name__] = {key: explanation[key] for key in ("backend", "kernel", "rejected")}
        except Exception as error:  # this command is how a user finds out what is broken
            chosen[op.__name__] = {"error": describe(error)}
    return chosen


def _device_reports(wanted: str | None, dtype: str) -> list[dict[str, Any]]:
    """One for each framework's kind of device, since asking every GPU would make a context on each."""
    reports: dict[tuple[str, str], dict[str, Any]] = {}
    for fw, device in devices(wanted):
        name = platform_of_device(fw, device).name
        if (fw.name, name) not in reports:
            report = reports[fw.name, name] = {"platform": name, "framework": fw.name, "devices": []}
            try:
                report.update(ops=_kernels(fw, device, dtype), left_to_the_host=fw._missing_kernels(device))
            except Exception as error:
                report.update(ops={}, error=describe(error))
        reports[fw.name, name]["devices"].append(str(device))
    return list(reports.values())


def gather(wanted: str | None, dtype: str) -> dict[str, Any]:
    targets = _device_reports(wanted, dtype)
    counts = {name: len(kernels_of(backend)) for name, backend in backends().items()}
    return {
        "version": mh.__version__,
        "python": platform.python_version(),
        "platform": mh.current_platform().name,
        "forced_backend": os.environ.get("MOE_HAL_BACKEND") or None,
        "cache_dir": str(cache_dir()),
        "frameworks": {
            name: framework_named(name).version for name in installed_frameworks() if name not in framework_errors
        },
        "framework_errors": dict(framework_errors),
        "backends": [name for name in counts if name not in load_errors],
        "backend_errors": dict(load_errors),
        "dtype": dtype,
        "targets": targets,
    }


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"moe_hal {report['version']} on Python {report['python']}"
    yield f"platform:   {report['platform']}"
    yield f"frameworks: {', '.join(f'{name} {version}' for name, version in report['frameworks'].items())}"
    yield from (f"  {name} failed to load: {error}" for name, error in report["framework_errors"].items())
    yield f"backends:   {', '.join(report['backends'])}"
    yield from (f"  {name} failed to load: {error}" for name, error in report["backend_errors"].items())
    if report["forced_backend"]:
        yield f"forced:     {report['forced_backend']} (MOE_HAL_BACKEND)"
    yield f"cache:      {report['cache_dir']}"
    for target in report["targets"]:
        yield f"\n{target['platform']} under {target['framework']} ({', '.join(target['devices'])}), {report['dtype']}"
        if "error" in target:
            yield f"  unusable: {target['error']}"
        if missing := target.get("left_to_the_host"):
            yield f"  Paddle has no kernels here for {', '.join(missing)}, so composites run those on the host"
        for op, choice in target["ops"].items():
            yield f"  {op:<15}{choice.get('error') or ':'.join((choice['backend'], choice['kernel']))}"
            for name, reason in choice.get("rejected", {}).items():
                yield textwrap.indent(f"not {name}: {reason}", " " * 19)


def run(args: argparse.Namespace) -> int:
    if args.support_table:
        print(support_page(), end="")
        return 0
    report = gather(args.platform, args.dtype)
    print(json.dumps(report, indent=2) if args.json else "\n".join(_lines(report)))
    if report["targets"]:
        return 0
    present = dict.fromkeys(platform_of_device(*pair).name for pair in devices())
    print(
        f"found no {args.platform} device: the installed frameworks ({', '.join(report['frameworks'])}) "
        f"see only {', '.join(present)}",
        file=sys.stderr,
    )
    return PLATFORM_ABSENT
