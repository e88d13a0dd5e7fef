"""Installs the project in three ways, and runs it outside the checkout. `nox -s packaging` runs this file.

It needs git and a package index, so its name keeps it out of a plain pytest run.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path
from subprocess import PIPE, STDOUT

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, stdout=PIPE, stderr=STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def sources():
    """The project's files, committed or not, by their path in the checkout."""
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    return [name for name in listed if os.path.lexists(ROOT / name)]


@pytest.fixture(scope="module")
def package_files(sources):
    """What an install must hold, by path within site-packages."""
    inside = {name for name in sources if name.startswith("moe_hal/")} - {"moe_hal/backends", "moe_hal/csrc"}
    return inside | {f"moe_hal/{name}" for name in sources if name.startswith(("backends/", "csrc/"))}


@pytest.fixture
def checkout(sources, tmp_path):
    """A committed copy, with the litter that a working checkout gathers."""
    folder = tmp_path / "checkout"
    for name in sources:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    run("git", "init", "--quiet", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Copy", cwd=folder)
    run(sys.executable, "-m", "compileall", "-q", "moe_hal", "backends", cwd=folder)
    return folder


def install_and_use(tmp_path, sources, *requirement):
    """Returns the folder that `moe_hal` is imported from."""
    python, elsewhere = tmp_path / "venv" / "bin" / "python", tmp_path / "elsewhere"
    elsewhere.mkdir()
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *requirement, cwd=elsewhere)

    assert "experts" in run(python, "-m", "moe_hal", "demo", cwd=elsewhere)
    report = json.loads(run(python, "-m", "moe_hal", "info", "--json", cwd=elsewhere))
    folders = {name.split("/")[1] for name in sources if re.match(r"backends/[^_/][^/]*/", name)}
    assert (set(report["backends"]), report["backend_errors"]) == (folders, {})
    assert report["targets"][0]["ops"]["experts"]["backend"] == "cpu"  # so its C sources were found and built
    return Path(run(python, "-c", "import moe_hal; print(moe_hal.__path__[0])", cwd=elsewhere).strip())


def files_in(package):
    found = (Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names)
    return {str(path.relative_to(package.parent)) for path in found if "__pycache__" not in path.parts}


def test_wheel_built_from_the_sdist(checkout, tmp_path, sources, package_files):
    assert "would be ignored" not in run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=checkout)
    (sdist,), (wheel,) = tmp_path.glob("*.tar.gz"), tmp_path.glob("*-py3-none-any.whl")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if "__pycache__" in name]
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert sorted(name for name in names if ".dist-info/" not in name) == sorted(package_files)
    assert any(name.endswith("/LICENSE") for name in names)
    assert files_in(install_and_use(tmp_path, sources, wheel)) == package_files


@pytest.mark.full
def test_git_url(checkout, tmp_path, sources, package_files):
    package = install_and_use(tmp_path, sources, f"git+{checkout.as_uri()}")
    assert files_in(package) == package_files and checkout not in package.parents


@pytest.mark.full
def test_editable(checkout, tmp_path, sources, package_files):
    package = install_and_use(tmp_path, sources, "--editable", checkout)
    assert files_in(package) == package_files and package == checkout / "moe_hal"
    assert run("git", "status", "--porcelain", cwd=checkout) == ""


@pytest.mark.full
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="NumPy 1 has no wheel for this Python")
def test_a_platforms_nox_session_keeps_the_numpy_of_a_vendors_image(checkout, tmp_path):
    python = tmp_path / "image" / "bin" / "python"
    run(sys.executable, "-m", "venv", "--without-pip", "image", cwd=tmp_path)
    run(sys.executable, "-m", "pip", "--python", python, "install", "numpy==1.26.4", "nox", cwd=tmp_path)
    run(python, "-m", "nox", "-s", "xpu", "--install-only", cwd=checkout)
    version = "import ml_dtypes, numpy; print(numpy.__version__)"
    assert run(checkout / ".nox" / "xpu" / "bin" / "python", "-c", version, cwd=tmp_path).strip() == "1.26.4"
