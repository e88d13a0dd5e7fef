"""Shows that each import contract can fail, by breaking them all in a copy of the checkout. `nox -s lint` runs it.

backends/ is reached through a symlink. A linter that did not follow it would pass whatever the backends import.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]

# For each contract, a module and an import that it must not have.
FORBIDDEN = {
    "Imports go one way": ("moe_hal/_dispatch/first_use.py", "moe_hal.testing"),
    "Backends import only moe_hal.plugin": ("backends/cpu/_kernels.py", "moe_hal._contract"),
    "Backends share only backends/_gpu": ("backends/dcu/__init__.py", "moe_hal.backends.cuda"),
    "Integrations use only public names": ("moe_hal/integrations/transformers/_hook.py", "moe_hal._ops"),
}


def main():
    with tempfile.TemporaryDirectory() as folder:
        for name in ("moe_hal", "backends", "csrc"):
            shutil.copytree(ROOT / name, Path(folder, name), symlinks=True, ignore=shutil.ignore_patterns("*.pyc"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        for path, module in FORBIDDEN.values():
            with Path(folder, path).open("a") as source:
                source.write(f"import {module}\n")
        report = subprocess.run(["lint-imports", "--no-cache"], cwd=folder, capture_output=True, text=True).stdout
    if unbroken := [name for name in FORBIDDEN if f"{name} BROKEN" not in report]:
        sys.exit(f"{report}\nThese contracts missed a forbidden import: {unbroken}")


if __name__ == "__main__":
    main()
