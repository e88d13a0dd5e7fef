"""The command line. Each module here whose name has no leading underscore is a command.

A command exposes `add_arguments(parser)` and `run(args) -> int`, and its docstring's first line is its help.
"""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

import moe_hal

FAILED, BAD_USAGE = 1, 2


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


def _explained(error: Exception) -> str:
    """The library's errors name an argument, whose value may have come from a variable."""
    text = str(error) or type(error).__name__
    names = [name for name, value in os.environ.items() if name.startswith("MOE_HAL_") and repr(value) in text]
    return "".join([*(f"{name}: " for name in sorted(names) if name not in text), text])


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`. Python would fail once more when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except (ValueError, TypeError, ImportError, RuntimeError, MemoryError, OSError) as error:
        if sys.flags.dev_mode:
            raise
        print(f"{args.command}: {_explained(error)}", file=sys.stderr)
        return BAD_USAGE if isinstance(error, ValueError | TypeError | ImportError) else FAILED
    return status
