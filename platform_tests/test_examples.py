"""Runs every file in examples/, and the Python blocks of `PAGES`, each in a process of its own."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = ("README.md", "docs/ops.md", "docs/quantization.md")  # the other pages hold fragments
OPTIONAL = ("paddle", "torch", "transformers", "safetensors", "huggingface_hub")


def param(name, source):
    """Marked by what the source says that it needs, and named after the frameworks that it imports."""
    imported = [module for module in OPTIONAL if re.search(rf"^\s*(import|from) {module}\b", source, re.MULTILINE)]
    marks = [pytest.mark.skip(f"needs {module}") for module in imported if not importlib.util.find_spec(module)]
    if "Needs a download" in source or "from_pretrained(" in source:
        marks.append(pytest.mark.download)
    if "Needs a GPU" in source or re.search(r'device="cuda|\.cuda\(\)', source):
        marks.append(pytest.mark.cuda)
    return pytest.param(source, marks=marks, id="-".join([name, *imported]))


def programs_in(page):
    """A block that imports moe_hal starts a program. One that does not continues the last that did."""
    setup = ""
    for number, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)):
        starts = re.search(r"^import moe_hal", block, re.MULTILINE)
        setup = block if starts else setup
        yield param(f"{page.stem}-{number + 1}", block if starts else setup + block)


EXAMPLES = [param(path.stem, path.read_text()) for path in sorted((ROOT / "examples").glob("*.py"))]
BLOCKS = [program for page in PAGES for program in programs_in(ROOT / page)]


@pytest.mark.parametrize("source", [*EXAMPLES, *BLOCKS])
def test_runs(source, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(source)
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    command = [sys.executable, script]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
