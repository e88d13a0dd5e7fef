"""The file that `verify --report` writes, for a vendor or a bug report."""

from __future__ import annotations

import datetime
import importlib.metadata
import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moe_hal._base.errors import describe
from moe_hal._cli import info
from moe_hal._cli._shapes import SHAPES
from moe_hal._cli.bench import _cases, _machine
from moe_hal.testing import Target

_SHAPE, _TOKENS, _ROUNDS, _DTYPE = "granite", (1, 16, 256), 3, "bfloat16"


class Report:
    """It is rewritten at each step, so a kernel that ends the process still leaves what came before it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fields: dict[str, Any] = {}
        self.add(
            finished=False,
            started=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
            system=platform.platform(),
            variables={name: value for name, value in os.environ.items() if name.startswith("MOE_HAL_")},
            packages=dict(sorted((str(found.name), found.version) for found in importlib.metadata.distributions())),
        )

    def add(self, **fields: Any) -> None:
        self._fields |= fields
        self._path.write_text(json.dumps(self._fields, indent=2) + "\n")

    def add_setup(self, targets: Sequence[Target], wanted_platform: str | None) -> None:
        self.add(devices=[{"device": str(target.device), **_machine.describe(target)} for target in targets])
        self.add(info=info.gather(wanted_platform, _DTYPE))

    def add_benchmark(self, targets: Sequence[Target], ops: Sequence[str] | None) -> None:
        options = _cases.Options(_TOKENS, ops or ("route", "experts"), _DTYPE, "out_in", None, _ROUNDS)
        runs: list[dict[str, Any]] = []
        for target in targets:
            runs.append(
                {"framework": target.framework, "device": str(target.device), "shape": SHAPES[_SHAPE]._asdict()}
            )
            try:
                runs[-1] |= {**options._asdict(), "results": list(_cases.measure(target, SHAPES[_SHAPE], options))}
            except Exception as error:  # the report is most wanted where things are broken
                runs[-1]["error"] = describe(error)
            self.add(benchmark=runs)
