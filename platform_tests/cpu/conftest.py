import os
import platform
import shutil
from pathlib import Path

import pytest

from moe_hal._dispatch.dispatcher import forget_choices
from moe_hal.backends.cpu._library import library

# Builds for processors older than the host's: their compiler flags, and the feature that the host needs.
OLDER_BUILDS = {
    "avx512": ("-mno-avx512bf16", "avx512_bf16"),
    "avx2": ("-march=haswell", "avx2"),
    "portable": ("-U__AVX512F__ -U__AVX2__ -U__ARM_NEON", None),
}


def host_has(feature):
    cpuinfo = Path("/proc/cpuinfo")
    return platform.machine() == "x86_64" and cpuinfo.exists() and feature in cpuinfo.read_text().split()


@pytest.fixture
def compiler():
    """The C compiler's command."""
    found = os.environ.get("CC") or next(filter(shutil.which, ("cc", "gcc", "clang")), None)
    return found or pytest.skip("needs a C compiler")


# The host's own build already runs most of the AVX-512 code, on fp32 rows.
@pytest.fixture(params=["native", "avx2", "portable", pytest.param("avx512", marks=pytest.mark.full)])
def instruction_set(request, compiler, monkeypatch):
    """Runs the test on each build of the kernels that this processor can execute."""
    if request.param in OLDER_BUILDS:
        flags, feature = OLDER_BUILDS[request.param]
        if feature and not host_has(feature):
            pytest.skip(f"needs a processor with {feature}")
        monkeypatch.setenv("MOE_HAL_CFLAGS", f"{os.environ.get('MOE_HAL_CFLAGS', '')} {flags}")
        ffi, functions = library()
        assert ffi.string(functions.moe_instruction_set()).decode() == request.param
    forget_choices()
    yield
    forget_choices()
