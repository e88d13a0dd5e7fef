"""The guide's example backend, added as a folder and as an entry-point package, with no edit to the core."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs" / "adding-a-backend.md").read_text()
EXAMPLE = re.search(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1]

USE_IT = """
import json, numpy as np, moe_hal as mh
from moe_hal.testing import Target, assert_close, conformance, random_routing, random_weights, reference
from moe_hal._cli._support import support_page

x = np.random.default_rng(0).standard_normal((5, 16)).astype("float32")
layer = x, random_routing(5, 4, 2), random_weights(4, 16, 8)
assert_close(mh.experts(*layer), reference.experts(*layer))
results = conformance.verify([Target("numpy")], ["swiglu"], "acme")
print(json.dumps({
    "platform": mh.platform_of(x).name,
    "chosen": mh.explain(mh.swiglu, x).backend,
    "rejected": mh.explain(mh.swiglu, x, activation="gelu").rejected,
    "statuses": sorted({result.status for result in results}),
    "in_table": "## acme" in support_page(),
}))
"""


def run(folder, *arguments, path=(), check=True, **variables):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [folder, *path])), **variables}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture
def checkout(tmp_path):
    """A copy of the project with the example's folder in it."""
    for name in ("moe_hal", "backends", "csrc"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    for name in ("noxfile.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    for folder in ("backends", "moe_hal/backends"):  # one and the same, unless the checkout lost its symlinks
        (tmp_path / folder / "acme").mkdir(exist_ok=True)
        (tmp_path / folder / "acme" / "__init__.py").write_text(EXAMPLE)
    return tmp_path


def assert_picked_up(folder, path=()):
    report = json.loads(run(folder, "-c", USE_IT, path=path, ACME_SIMULATOR="1").stdout)
    assert report.pop("rejected")["acme:simulated"] == "it computes silu, not gelu"
    assert report == {"platform": "acme", "chosen": "acme", "statuses": ["pass", "unsupported"], "in_table": True}


def test_folder(checkout):
    assert_picked_up(checkout)


def test_entry_point_package(tmp_path):
    (tmp_path / "moe_hal_acme.py").write_text(EXAMPLE)
    group, entry = re.search(r'\[project.entry-points."(.*)"\]\n(.*)', GUIDE).groups()
    metadata = tmp_path / "moe_hal_acme-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: moe_hal_acme\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\n{entry.replace(chr(34), '')}\n")
    assert_picked_up(tmp_path, [ROOT])


def test_every_platform_folder_has_a_nox_session(checkout):
    pytest.importorskip("nox")
    sessions = re.findall(r"^[*-] (\S+)", run(checkout, "-m", "nox", "--list").stdout, re.MULTILINE)
    assert {"acme", "cpu", "cuda", "dcu", "hpu", "rocm", "xpu"} <= set(sessions)
    assert not {"composite", "hip", "paddle_native"} & set(sessions)


@pytest.mark.parametrize(
    ("flags", "outcome", "code"),
    [((), "skipped", 0), pytest.param(("--require-hardware",), "aborted", 1, marks=pytest.mark.full)],
)
def test_nox_session_without_its_hardware(checkout, flags, outcome, code):
    pytest.importorskip("nox")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = run(checkout, "-m", "nox", "--no-venv", "-s", "acme", "--", *flags, check=False, PATH=path)
    assert done.returncode == code
    assert f"Session acme {outcome}: found no acme device" in done.stderr
    assert "verify" not in done.stderr
