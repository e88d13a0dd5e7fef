"""Finds NVRTC and compiles CUDA C++ with it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import cffi

from moe_hal.plugin import KernelUnavailable

ffi = cffi.FFI()
ffi.cdef("""
int nvrtcVersion(int* major, int* minor);
int nvrtcGetNumSupportedArchs(int* count);
int nvrtcGetSupportedArchs(int* architectures);
int nvrtcCreateProgram(void** program, const char* source, const char* name, int count, char** texts, char** names);
int nvrtcDestroyProgram(void** program);
int nvrtcCompileProgram(void* program, int count, char** options);
int nvrtcGetProgramLogSize(void* program, size_t* size);
int nvrtcGetProgramLog(void* program, char* log);
int nvrtcGetCUBINSize(void* program, size_t* size);
int nvrtcGetCUBIN(void* program, char* cubin);
""")

# Contraction is off so that variants of one kernel round alike. The sources spell out each fmaf.
OPTIONS = ("-std=c++17", "-fmad=false")
INSTALL_HINT = "install moe_hal's `cuda` extra (`cuda12` for a CUDA 12 driver), which brings NVRTC"


def _locations() -> list[str]:
    system = ["libnvrtc.so.13", "libnvrtc.so.12"]
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return [load_nvidia_dynamic_lib("nvrtc").abs_path, *system]
    except (ImportError, RuntimeError):
        return system


@functools.cache
def _find() -> Any:
    for location in _locations():
        try:
            return ffi.dlopen(location)
        except OSError:
            continue
    return None


def _library() -> Any:
    if _find() is None:
        raise KernelUnavailable(f"NVRTC was not found; {INSTALL_HINT}")
    return _find()


def version() -> str:
    major, minor = ffi.new("int*"), ffi.new("int*")
    _library().nvrtcVersion(major, minor)
    if major[0] < 12:
        raise KernelUnavailable(f"NVRTC {major[0]}.{minor[0]} is older than 12; {INSTALL_HINT}")
    return f"{major[0]}.{minor[0]}"


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    size = ffi.new("size_t*")
    get_size(program, size)
    data = ffi.new("char[]", size[0])
    get(program, data)
    return bytes(ffi.buffer(data))


def _check_architecture(architecture: str) -> None:
    count = ffi.new("int*")
    _library().nvrtcGetNumSupportedArchs(count)
    known = ffi.new("int[]", count[0])
    _library().nvrtcGetSupportedArchs(known)
    if int(architecture.removeprefix("sm_").removesuffix("a")) not in list(known):
        raise KernelUnavailable(
            f"NVRTC {version()} does not know {architecture}; upgrade it (sm_100 and sm_120 need 12.8 or later)"
        )


def compile_source(architecture: str, main: str, files: Mapping[str, str], *more_options: str) -> tuple[bytes, str]:
    """Compile `main`, which may include the files. Returns the cubin and the compiler's log."""
    _check_architecture(architecture)
    nvrtc, program, options = _library(), ffi.new("void**"), (f"-arch={architecture}", *OPTIONS, *more_options)
    names, texts, flags = ([ffi.new("char[]", s.encode()) for s in group] for group in (files, files.values(), options))
    if status := nvrtc.nvrtcCreateProgram(program, main.encode(), b"main.cu", len(files), texts, names):
        raise KernelUnavailable(f"NVRTC failed with status {status}; {INSTALL_HINT}")
    try:
        status = nvrtc.nvrtcCompileProgram(program[0], len(flags), flags)
        log = _read(program[0], nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
        if status:
            raise KernelUnavailable(f"NVRTC {version()} could not compile it; {INSTALL_HINT}\n{log[:2000]}")
        return _read(program[0], nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
