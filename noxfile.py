"""Every check, as nox sessions. Plain `nox` runs those that need no accelerator, and `nox -l` lists all.

Arguments after `--` go to pytest, except `--require-hardware`, which turns a platform's skip into a failure.
"""

from __future__ import annotations

import os
import re
import site
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "venv"

ROOT = Path(__file__).parent
PYPROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
REQUIRE_HARDWARE = "--require-hardware"


def accelerator_platforms() -> list[str]:
    """The backend folders that detect a platform. They are read as text: nox's own Python may lack NumPy."""
    sources = sorted((ROOT / "backends").glob("[!_]*/__init__.py"))
    names = [source.parent.name for source in sources if re.search(r"\bdetect=(?!None)", source.read_text())]
    return [name for name in names if name != "cpu"]


def group(*names: str) -> list[str]:
    return nox.project.dependency_groups(PYPROJECT, *names)


def install(session: nox.Session, *requirements: str) -> None:
    """Install moe_hal's dependencies and `requirements`. moe_hal itself is imported from the checkout."""
    session.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    if session.venv_backend != "none":
        # Byte-compiling all of PyTorch takes far longer than compiling what is imported, as long as that is kept.
        session.env["PYTHONDONTWRITEBYTECODE"] = ""
        session.install("--no-compile", *PYPROJECT["project"]["dependencies"], *requirements)


def pytest(session: nox.Session, *arguments: str, env: dict[str, str] | None = None) -> None:
    extra = [argument for argument in session.posargs if argument != REQUIRE_HARDWARE]
    session.run("python", "-m", "pytest", "-q", *arguments, *extra, env=env)


IN_PARALLEL = ("--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal")


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all Python."""
    session.install(*group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    """Run strict mypy on the source."""
    install(session, *group("types"))
    session.run("mypy")


@nox.session
def cpu(session: nox.Session) -> None:
    """Run every test that needs no accelerator, under NumPy, Paddle and PyTorch."""
    install(session, *group("test", "frameworks"), *EXTRAS["hf"], *EXTRAS["cuda"])
    pytest(session, *IN_PARALLEL, "--durations=10")


@nox.session
@nox.parametrize("version", ["2.6.2", "3.3.1"], ids=["2.6.2", "3.3.1"])
def paddle(session: nox.Session, version: str) -> None:
    """Run the Paddle tests with no PyTorch installed."""
    install(session, *group("test", "paddle"), f"paddlepaddle=={version}")
    pytest(session, *IN_PARALLEL, "-k", "paddle", "-m", "not download")


@nox.session(name="paddle-gpu", default=False)
def paddle_gpu(session: nox.Session) -> None:
    """Run the Paddle tests on PyPI's paddlepaddle-gpu (3 GB). It needs no GPU, and uses one if it can."""
    install(session, *group("test", "paddle"), "paddlepaddle-gpu==2.6.2", *EXTRAS["cuda12"])
    session.run("python", "-m", "moe_hal", "info")
    pytest(session, *IN_PARALLEL, "-k", "paddle", "-m", "not download")


@nox.session
def transformers(session: nox.Session) -> None:
    """Run the transformers tests on the oldest release that is supported."""
    install(session, *group("test", "torch"), "transformers==5.17.*")
    files = [str(path) for path in sorted((ROOT / "platform_tests").rglob("test*transformers*.py"))]
    if not files:
        session.error("found no transformers tests")
    pytest(session, *files, "-m", "not download")


@nox.session
def sanitize(session: nox.Session) -> None:
    """Run the CPU kernels under AddressSanitizer and UndefinedBehaviorSanitizer."""
    install(session, *group("test"))
    session.run("python", "platform_tests/cpu/sanitize.py", *IN_PARALLEL, *session.posargs)


@nox.session
def packaging(session: nox.Session) -> None:
    """Install from the sdist's wheel, from a git URL and in place, and run the demo elsewhere."""
    install(session, *group("test", "packaging"))
    pytest(session, "platform_tests/check_packaging.py")


def expose_preinstalled_packages(session: nox.Session) -> None:
    """Let the session see the packages beside nox: a vendor's framework is not on any public index.

    --system-site-packages would not do, because it skips a virtual environment that nox runs in.
    """
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    (own,) = Path(session.virtualenv.location).glob("lib/*/site-packages")
    (own / "preinstalled.pth").write_text("".join(f"import site; site.addsitedir({path!r})\n" for path in folders))


def add_platform_session(platform: str) -> None:
    def run(session: nox.Session) -> None:
        if session.venv_backend != "none":
            expose_preinstalled_packages(session)
        install(session, *group("test"))
        info = ("python", "-m", "moe_hal", "info", "--platform", platform)
        report = str(session.run(*info, silent=True, success_codes=(0, 3)) or "")
        if absent := re.search(rf"^found no {platform} device.*", report, re.MULTILINE):
            (session.error if REQUIRE_HARDWARE in session.posargs else session.skip)(absent[0])
        print(report)
        session.run("python", "-m", "moe_hal", "verify", "--platform", platform)
        pytest(session, "--platform", platform)

    run.__doc__ = f"Verify and test on {platform} hardware, with the framework that is installed beside nox."
    nox.session(name=platform, default=False)(run)


for name in accelerator_platforms():
    add_platform_session(name)
