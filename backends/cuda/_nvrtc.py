"""Finds NVRTC and compiles CUDA C++ with it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import cffi

from moe_hal.plugin import KernelUnavailable

ffi = cffi.FFI()
ffi.cdef("""
int nvrtcVersion(int* major, int* minor);
int nvrtcCreateProgram(void** program, const char* source, const char* name, int count, char** texts, char** names);
int nvrtcDestroyProgram(void** program);
int nvrtcCompileProgram(void* program, int count, char** options);
int nvrtcGetProgramLogSize(void* program, size_t* size);
int nvrtcGetProgramLog(void* program, char* log);
int nvrtcGetCUBINSize(void* program, size_t* size);
int nvrtcGetCUBIN(void* program, char* cubin);
""")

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


def compile_source(name: str, files: Mapping[str, str], options: Sequence[str]) -> tuple[bytes, str]:
    """Compile `files[name]`, which may include the other files. Returns the cubin and the compiler's log."""
    nvrtc, program = _library(), ffi.new("void**")
    names, texts, flags = ([ffi.new("char[]", s.encode()) for s in group] for group in (files, files.values(), options))
    if status := nvrtc.nvrtcCreateProgram(program, files[name].encode(), b"main.cu", len(files), texts, names):
        raise KernelUnavailable(f"NVRTC failed with status {status}; {INSTALL_HINT}")
    try:
        status = nvrtc.nvrtcCompileProgram(program[0], len(flags), flags)
        log = _read(program[0], nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
        if status:
            raise KernelUnavailable(f"NVRTC {version()} could not compile {name}; {INSTALL_HINT}\n{log[:2000]}")
        return _read(program[0], nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
