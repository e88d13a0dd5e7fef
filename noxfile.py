"""Every check, as nox sessions. Plain `nox` runs the quick ones that need no accelerator, and `nox -t full` adds the
slow extras. `nox -l` lists all.

Arguments after `--` go to pytest, except `--require-hardware`, which turns a platform's skip into a failure.
"""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import os
import re
import site
from pathlib import Path

import nox

nox.needs_version = ">=2026.10.20"
# Sessions start in the order of this list, or under a tag in that of the file. The longest come first, so that no core
# idles at the end. `-j 1` shows output as it comes.
nox.options.sessions = ["cpu", "paddle(2.6.2)", "sanitize", "types", "packaging", "lint"]
nox.options.parallel = 2

ROOT = Path(__file__).parent
PYPROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
REQUIRE_HARDWARE = "--require-hardware"
NOT_ACCELERATORS = ("composite", "cpu", "paddle_native")
PLATFORM_OF_FOLDER = {"hip": "rocm"}  # its other platform has a folder of its own

QUICK = ("-m", "not (full or download)")
ON_ALL_CORES = ("--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal", "--durations=10")

without_accelerator = functools.partial(nox.session, allow_parallel=True)
in_full_run = functools.partial(without_accelerator, tags=["full"])


def group(*names: str) -> list[str]:
    return nox.project.dependency_groups(PYPROJECT, *names)


def install(session: nox.Session, *requirements: str) -> None:
    """Install moe_hal's dependencies and `requirements`. moe_hal itself is imported from the checkout."""
    session.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # An entry's key holds its sources, options and compiler, so sessions and runs can share what they compile.
    session.env["MOE_HAL_CACHE_DIR"] = str(session.cache_dir.resolve() / "kernels")
    session.env["CI"] = "true"  # a test that lacks NVRTC or a download then fails, and does not skip
    session.env["OMP_NUM_THREADS"] = "1"  # the sessions already fill the cores, and idle threads spin
    if session.venv_backend != "none":
        # Byte-compiling all of PyTorch takes far longer than compiling what is imported, as long as that is kept.
        session.env["PYTHONDONTWRITEBYTECODE"] = ""
        session.install("--no-compile", *PYPROJECT["project"]["dependencies"], *requirements)


def pytest_arguments(session: nox.Session) -> list[str]:
    return [argument for argument in session.posargs if argument != REQUIRE_HARDWARE]


def pytest(session: nox.Session, *arguments: str) -> None:
    session.run("python", "-m", "pytest", "-q", *arguments, *pytest_arguments(session))


@without_accelerator
def cpu(session: nox.Session) -> None:
    """Run the quick tests that need no accelerator, under NumPy, Paddle and PyTorch."""
    install(session, *group("test", "frameworks"), *EXTRAS["hf"], *EXTRAS["cuda"])
    pytest(session, *ON_ALL_CORES, *QUICK)


@in_full_run(name="cpu-full")
def cpu_full(session: nox.Session) -> None:
    """Run the tests of `cpu` and `packaging`, and the slow ones that they leave out. Those download a 2.5 GB model."""
    install(session, *group("test", "frameworks", "packaging"), *EXTRAS["hf"], *EXTRAS["cuda"])
    pytest(session, *ON_ALL_CORES, "--override-ini=python_files=test_*.py check_packaging.py")


@in_full_run
def vllm(session: nox.Session) -> None:
    """Run the plugin in the real vLLM on the CPU, without the gigabytes of CUDA packages that vLLM asks for."""
    install(session, *group("torch", "vllm"))
    session.install("--no-compile", "--no-deps", *group("vllm-no-deps"))
    pytest(session, "platform_tests/vllm_engine")


@in_full_run
def simt(session: nox.Session) -> None:
    """Run the GPU kernels' source on the emulator. `-- -m exhaustive` runs the pairs that this leaves out."""
    install(session, "pytest")
    pytest(session, "--override-ini=python_files=check_*.py", "platform_tests/simt", "-m", "not exhaustive")


@without_accelerator
@nox.parametrize("version", [nox.param("2.6.2", id="2.6.2", tags=["full"]), nox.param("3.3.1", id="3.3.1")])
def paddle(session: nox.Session, version: str) -> None:
    """Run the quick Paddle tests with no PyTorch installed."""
    install(session, *group("test", "paddle"), f"paddlepaddle=={version}")
    pytest(session, "-k", "paddle", *QUICK)


@without_accelerator
def sanitize(session: nox.Session) -> None:
    """Run the CPU kernels, as they are built for this processor, under AddressSanitizer and UBSan."""
    install(session, *group("test"))
    session.run("python", "platform_tests/cpu/sanitize.py", "-k", "native", *QUICK, *pytest_arguments(session))


@in_full_run(name="sanitize-full")
def sanitize_full(session: nox.Session) -> None:
    """Run every build of the CPU kernels that this processor can execute under AddressSanitizer and UBSan."""
    install(session, *group("test"))
    session.run("python", "platform_tests/cpu/sanitize.py", *pytest_arguments(session))


@in_full_run
def hiprtc(session: nox.Session) -> None:
    """Compile the kernels for AMD's cards, with hiprtc from conda-forge. It needs micromamba."""
    install(session, "pytest")
    rocm = session.cache_dir.resolve() / "rocm-6.3.3"
    if not (rocm / "lib/libhiprtc.so").exists():
        create = ("micromamba", "create", "--yes", "--quiet", "--prefix", str(rocm), "--channel", "conda-forge")
        session.run(*create, "hip-runtime-amd=6.3.3", external=True)
    # NumPy would load the system's C++ library first, which may be too old for these.
    session.env.update(ROCM_PATH=str(rocm), LD_PRELOAD=str(rocm / "lib/libstdc++.so.6"))
    pytest(session, "platform_tests/hip/check_compiles.py")


@in_full_run
def paddleformers(session: nox.Session) -> None:
    """Run `accelerate` on the real PaddleFormers, without the packages that only its trainers use."""
    install(session, *group("test", "paddleformers"))
    session.install("--no-compile", "--no-deps", "paddleformers==1.2.0")
    pytest(session, "platform_tests/paddleformers/check_paddleformers.py")


@in_full_run
def transformers(session: nox.Session) -> None:
    """Run the transformers tests on the oldest release that is supported."""
    install(session, *group("test", "torch"), "transformers==5.17.*")
    files = [str(path) for path in sorted((ROOT / "platform_tests").rglob("test*transformers*.py"))]
    if not files:
        session.error("found no transformers tests")
    pytest(session, *files, "-m", "not download")


@in_full_run
def types(session: nox.Session) -> None:
    """Run strict mypy on the source."""
    install(session, *group("types"))
    session.run("mypy")


@without_accelerator
def packaging(session: nox.Session) -> None:
    """Install from the sdist's wheel, and run the demo elsewhere."""
    install(session, *group("test", "packaging"))
    pytest(session, "platform_tests/check_packaging.py", *QUICK)


@in_full_run
def lint(session: nox.Session) -> None:
    """Run ruff on all Python, and hold the imports to the contracts in pyproject.toml."""
    session.install(*group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache")
    session.run("python", "platform_tests/check_import_contracts.py")


@nox.session(name="paddle-gpu")
def paddle_gpu(session: nox.Session) -> None:
    """Run the Paddle tests on PyPI's paddlepaddle-gpu (3 GB). It needs no GPU, and uses one if it can."""
    install(session, *group("test", "paddle"), "paddlepaddle-gpu==2.6.2", *EXTRAS["cuda12"])
    session.run("python", "-m", "moe_hal", "info")
    pytest(session, *ON_ALL_CORES, "-k", "paddle", "-m", "not download")


def expose_preinstalled_packages(session: nox.Session) -> None:
    """Let the session see the packages beside nox: a vendor's framework is not on any public index.

    --system-site-packages would not do, because it skips a virtual environment that nox runs in.
    """
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    (own,) = Path(session.virtualenv.location).glob("lib/*/site-packages")
    (own / "preinstalled.pth").write_text("".join(f"import site; site.addsitedir({path!r})\n" for path in folders))


def preinstalled_numpy() -> list[str]:
    """A pin. The newest ml_dtypes would bring NumPy 2, which a framework that was built against NumPy 1 cannot use."""
    return [f"numpy=={numpy.version}" for numpy in importlib.metadata.distributions(name="numpy")][:1]


@nox.session
def fastdeploy(session: nox.Session) -> None:
    """Test the plugin on the CPU in the FastDeploy 2.6 that is installed beside nox, and run its operator tests."""
    if not importlib.util.find_spec("fastdeploy"):
        session.skip("FastDeploy is not installed beside nox")
    session.env["CUDA_VISIBLE_DEVICES"] = ""
    if session.venv_backend != "none":
        expose_preinstalled_packages(session)
        session.install("--no-deps", ".")  # for the entry point
    install(session, *group("test"), *preinstalled_numpy())
    pytest(session, "platform_tests/fastdeploy_plugin", "--real-fastdeploy")
    session.run("python", "platform_tests/fastdeploy_plugin/run_operator_tests.py")


def add_platform_session(platform: str) -> None:
    def run(session: nox.Session) -> None:
        if session.venv_backend != "none":
            expose_preinstalled_packages(session)
        install(session, *group("test"), *preinstalled_numpy())
        del session.env["OMP_NUM_THREADS"]  # it runs alone
        info = ("python", "-m", "moe_hal", "info", "--platform", platform)
        report = str(session.run(*info, silent=True, success_codes=(0, 3)) or "")
        if absent := re.search(rf"^found no {platform} device.*", report, re.MULTILINE):
            (session.error if REQUIRE_HARDWARE in session.posargs else session.skip)(absent[0])
        print(report)
        session.run("python", "-m", "moe_hal", "verify", "--platform", platform)
        pytest(session, "--platform", platform)

    run.__doc__ = f"Verify and test on {platform} hardware, with the framework that is installed beside nox."
    nox.session(name=platform)(run)


for backend in sorted((ROOT / "backends").glob("[!_]*/__init__.py")):
    if backend.parent.name not in NOT_ACCELERATORS:
        add_platform_session(PLATFORM_OF_FOLDER.get(backend.parent.name, backend.parent.name))
