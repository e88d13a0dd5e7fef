"""The builds of the CPU kernels that the tests run, and how each runs on this machine."""

import platform
from pathlib import Path

import pytest

# For x86-64: the flags of each build, and the features that a processor needs for it.
X86 = {
    "amx": ("-march=sapphirerapids", "avx512f avx512bw avx512vbmi avx512_vnni avx512_bf16 amx_tile amx_bf16"),
    "avx512_bf16": ("-march=icelake-server -mavx512bf16", "avx512f avx512bw avx512vbmi avx512_vnni avx512_bf16"),
    "avx512": ("-march=skylake-avx512", "avx512f avx512bw"),
    "avx2_vnni": ("-march=haswell -mavxvnni", "avx2 fma f16c avx_vnni"),
    "avx2": ("-march=haswell", "avx2 fma f16c"),
    "portable": ("-march=x86-64", ""),
}
ARM = {"neon": "-march=armv8-a", "neon_bf16": "-march=armv8.4-a+bf16"}


def host_has(features):
    cpuinfo = Path("/proc/cpuinfo")
    return set(features.split()) <= set(cpuinfo.read_text().split() if cpuinfo.exists() else ())


def is_imitated(build):
    """Whether it runs under QEMU, or on a C model of the intrinsics that the host lacks."""
    return build in ARM or (build in X86 and not host_has(X86[build][1]))


def model_flags(build):
    """The macros that the build's features would define, and the header that stands in for them."""
    if build == "avx2_vnni":
        return f"-march=haswell -include {Path(__file__).with_name('avx_vnni_model.h')}"
    macros = [f"-D__{feature.replace('avx512_', 'avx512').upper()}__" for feature in X86[build][1].split()]
    # The model is slow whatever is done, and unoptimised code is the quickest to build.
    return " ".join(["-march=haswell -O0 -Wno-psabi", f"-I{Path(__file__).with_name('avx512_model')}", *macros])


def parameter(build):
    name = f"{build}_imitated" if is_imitated(build) else build
    return pytest.param(build, id=name, marks=() if build in ("native", "avx2", "portable") else pytest.mark.full)


OTHERS = [*X86, *ARM] if platform.machine() == "x86_64" else []
# avx2_vnni has avx2's vectors and avx512_bf16's integer tiles, and only one instruction of its own.
REAL = ["native", *(build for build in OTHERS if not is_imitated(build) and build != "avx2_vnni")]
# Imitation is slow, so most tests get only each family's richest build. With fp32 rows that runs the others' code too.
THOROUGH = [*REAL, *(build for build in OTHERS if is_imitated(build) and build in ("amx", "neon_bf16"))]
THE_REST = [build for build in OTHERS if build not in THOROUGH]


def on(builds):
    """Runs a test on these builds, in place of the thorough ones."""
    return pytest.mark.parametrize("instruction_set", [*map(parameter, builds)], indirect=True)
