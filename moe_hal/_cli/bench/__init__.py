"""Time the ops on the present device, beside the composites and the peers that are installed."""

from __future__ import annotations

import argparse
import json
import sys
from typing import TYPE_CHECKING, Any

from moe_hal._base.limits import MAX_EXPERTS, MAX_ROWS, MAX_TOP_K, MAX_WIDTH
from moe_hal._base.validate import check_count
from moe_hal._cli._shapes import SHAPES, Shape
from moe_hal._contract import LAYOUTS, OPS
from moe_hal._formats import QUANTIZATIONS, format_named
from moe_hal._frameworks import FLOATS, FRAMEWORKS, framework_named, installed_frameworks

if TYPE_CHECKING:
    from moe_hal.testing import Target

_DEFAULT_SHAPES = ("granite", "qwen3-30b")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _group_size(text: str) -> int | str:
    return text if text == "channel" else _count(text)


def _shape(text: str) -> tuple[str, Shape]:
    if text in SHAPES:
        return text, SHAPES[text]
    if text.count(",") != 3:
        raise argparse.ArgumentTypeError(f"{text!r} is neither E,K,H,I nor one of {', '.join(SHAPES)}")
    shape = Shape(*map(_count, text.split(",")))
    for letter, size, most in zip("EKHI", shape, (MAX_EXPERTS, MAX_TOP_K, MAX_WIDTH, MAX_WIDTH // 2), strict=True):
        if size > most:
            raise argparse.ArgumentTypeError(f"{text!r} has {letter} = {size}; expected 1 to {most}")
    if shape.top_k > shape.experts:
        raise argparse.ArgumentTypeError(f"{text!r} chooses {shape.top_k} of only {shape.experts} experts")
    return text, shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shapes = f"{', '.join(SHAPES)}, or E,K,H,I (default: {' '.join(_DEFAULT_SHAPES)})"
    add("--shape", nargs="+", action="extend", type=_shape, help=shapes)
    add("--tokens", nargs="+", action="extend", type=_count, help="default: 1 16 256, and 4096 on an accelerator")
    add("--op", nargs="+", action="extend", choices=OPS, help="default: all")
    add("--dtype", choices=FLOATS, default="bfloat16")
    add("--layout", choices=LAYOUTS, default="out_in", help="of moe_hal's weights; peers keep their own")
    add("--quantization", choices=QUANTIZATIONS, help="of moe_hal's weights; peers stay unquantised")
    add("--group-size", type=_group_size, help="for int4 and int8: 32, 64, 128 or channel (default: quantize's)")
    add("--zero-point", action="store_true", help="for int4")
    add("--fp8-x", action="store_true", help="give moe_hal's experts and masked_experts FP8 rows; peers keep floats")
    add("--expert-map", action="store_true", help="give moe_hal's experts a map, in which every expert is present")
    add("--platform", help="fail if this platform is absent (default: the best present)")
    add("--framework", choices=FRAMEWORKS, help="default: PyTorch, which has the peers, then Paddle, then NumPy")
    add("--rounds", type=_count, default=5, help="each figure is the median of this many (default: 5)")
    add("--json", action="store_true", help="print the report as JSON, with times in seconds")


def _chosen_target(platform: str | None, framework: str | None) -> Target | None:
    from moe_hal._dispatch.platform import platform_of_device
    from moe_hal._frameworks import CPU
    from moe_hal.testing import Target

    names = [n for n in ("torch", "paddle", "numpy") if n in installed_frameworks() and framework in (None, n)]
    # One framework at a time, so that none is imported without need.
    for name in names if platform != "cpu" else ():
        fw = framework_named(name)
        if name == "torch":
            sys.modules[name].get_num_threads()  # settles the count, before importing Paddle can lower it to 1
        for device in fw.accelerators():
            if platform in (None, platform_of_device(fw, device).name):
                return Target(name, device)
    return Target(names[0], CPU) if names and platform in (None, "cpu") else None


def run(args: argparse.Namespace) -> int:
    from moe_hal._cli.bench import _cases, _machine, _report

    target = _chosen_target(args.platform, args.framework)
    if target is None:
        framework = args.framework or "any installed framework"
        print(f"found no {args.platform or 'usable'} device under {framework}", file=sys.stderr)
        return 1
    tokens = args.tokens or ([1, 16, 256] if target.device.kind == "cpu" else [1, 16, 256, 4096])
    shapes = args.shape or [_shape(name) for name in _DEFAULT_SHAPES]
    check_count("--tokens", max(tokens), MAX_ROWS // max(shape.top_k for _, shape in shapes))
    if args.quantization is None and (args.group_size or args.zero_point):
        raise ValueError("--group-size or --zero-point is given; expected --quantization with it")
    if args.fp8_x and args.dtype != "bfloat16":
        raise ValueError(f"--dtype is {args.dtype}; expected bfloat16 with --fp8-x")
    weights = args.dtype, args.layout, args.quantization
    options = _cases.Options(tokens, args.op or OPS, *weights, args.rounds, args.group_size, args.zero_point)
    options = options._replace(fp8_x=args.fp8_x, expert_map=args.expert_map)
    if (
        args.quantization
        and args.layout not in format_named(args.quantization, isinstance(args.group_size, int)).layouts
    ):
        raise ValueError(f"--layout is {args.layout}, which {args.quantization} in groups lacks; expected out_in")
    report: dict[str, Any] = {**_machine.describe(target), **options._asdict(), "results": [], "skipped": {}}
    if not args.json:
        print(_report.heading(report), flush=True)
    for name, shape in shapes:
        try:
            results = [{"shape": name, **result} for result in _cases.measure(target, shape, options)]
        except MemoryError as error:
            report["skipped"][name] = str(error)
            print(f"{name} is skipped: {error}", file=sys.stderr)
            continue
        report["results"] += results
        if not args.json:
            print(_report.tables(name, shape, results), flush=True)
    if args.json:
        print(json.dumps(report, indent=2))
    return 1 if not report["results"] or (args.shape and report["skipped"]) else 0
