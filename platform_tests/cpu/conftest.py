import os
import shutil

import builds
import pytest
import qemu

from moe_hal._dispatch.dispatcher import forget_choices
from moe_hal.backends.cpu import _library


@pytest.fixture
def compiler():
    found = os.environ.get("CC") or next(filter(shutil.which, ("cc", "gcc", "clang")), None)
    return found or pytest.skip("needs a C compiler")


@pytest.fixture(scope="session")
def arm(tmp_path_factory):
    if not (shutil.which(qemu.COMPILER) and shutil.which(qemu.QEMU)):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"needs {qemu.COMPILER} and {qemu.QEMU}")
    running = qemu.Emulator(tmp_path_factory.mktemp("arm"))
    yield running
    running.close()


def loaded_instruction_set():
    ffi, functions = _library.library()
    return ffi.string(functions.moe_instruction_set()).decode()


@pytest.fixture(params=[*map(builds.parameter, builds.THOROUGH)])
def instruction_set(request, compiler, monkeypatch):
    """Runs the test on each build of the kernels, and gives the build's name."""
    build = request.param
    if build in builds.ARM:
        monkeypatch.setattr(_library, "_load", request.getfixturevalue("arm").load)
        monkeypatch.setenv("CC", qemu.COMPILER)
        monkeypatch.setenv("MOE_HAL_CFLAGS", builds.ARM[build])
    elif build in builds.X86:
        if build == loaded_instruction_set():
            pytest.skip("it is the host's own build")
        if build != "portable" and not builds.host_has("avx2 fma f16c"):
            pytest.skip("needs a processor with AVX2")
        flags = builds.model_flags(build) if builds.is_imitated(build) else builds.X86[build][0]
        monkeypatch.setenv("MOE_HAL_CFLAGS", f"{os.environ.get('MOE_HAL_CFLAGS', '')} {flags}")
    if build == "amx" and loaded_instruction_set() == "avx512_bf16":
        pytest.skip("this system refuses to let processes use AMX")
    assert build in ("native", loaded_instruction_set())
    forget_choices()
    yield build
    forget_choices()
