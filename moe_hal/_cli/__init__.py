"""The command line. Each module here whose name has no leading underscore is a command.

A command exposes `add_arguments(parser)` and `run(args) -> int`, and its docstring's first line is its help.
"""

from __future__ import annotations

import argparse
import importlib
import pkgutil
from collections.abc import Sequence

import moe_hal


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m moe_hal", description=moe_hal.__doc__)
    parser.add_argument("--version", action="version", version=f"moe_hal {moe_hal.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")
    for found in pkgutil.iter_modules(__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{found.name}")
            summary = (module.__doc__ or "").partition("\n")[0]
            command = commands.add_parser(found.name, help=summary, description=summary)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    args = _parser().parse_args(argv)
    status: int = args.run(args)
    return status
