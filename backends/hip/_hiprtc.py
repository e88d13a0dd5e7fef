"""Compiles HIP C++ with hiprtc."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Mapping
from typing import Any, cast

import cffi

from moe_hal.backends.hip._libraries import open_library, path_of
from moe_hal.plugin import KernelUnavailable

ffi = cffi.FFI()
ffi.cdef("""
int hiprtcCreateProgram(void** program, const char* source, const char* name, int count, char** texts, char** names);
int hiprtcDestroyProgram(void** program);
int hiprtcCompileProgram(void* program, int count, char** options);
int hiprtcGetProgramLogSize(void* program, size_t* size);
int hiprtcGetProgramLog(void* program, char* log);
int hiprtcGetCodeSize(void* program, size_t* size);
int hiprtcGetCode(void* program, char* code);
int amd_comgr_get_isa_count(size_t* count);
int amd_comgr_get_isa_name(size_t index, const char** name);
""")

# Contraction is off so that variants of one kernel round alike. FP4 is decoded through subnormals.
OPTIONS = ("-std=c++17", "-O3", "-ffp-contract=off", "-fno-gpu-flush-denormals-to-zero")
_INCLUDE = re.compile(r'^#include "(.+?)".*', re.MULTILINE)
_one_at_a_time = threading.Lock()  # hiprtc runs LLVM, whose options are global


@functools.cache
def _library(name: str) -> Any:
    return open_library(ffi, path_of(name))


@functools.cache
def identity() -> str:
    """hiprtcVersion gives 9.0 for every release, so the files have to tell them apart."""
    paths = [path_of(name) for name in ("hiprtc", "amd_comgr")]
    return " ".join([*(f"{path.name}:{path.stat().st_size}" for path in paths), *OPTIONS])


@functools.cache
def known_targets() -> frozenset[str]:
    """As comgr, the compiler behind hiprtc, lists them."""
    comgr, count, name = _library("amd_comgr"), ffi.new("size_t*"), ffi.new("char**")
    comgr.amd_comgr_get_isa_count(count)
    names = (ffi.string(name[0]) for index in range(count[0]) if not comgr.amd_comgr_get_isa_name(index, name))
    return frozenset(cast(bytes, triple).decode().partition("--")[2].partition(":")[0] for triple in names)


def _one_source(main: str, files: Mapping[str, str]) -> str:
    """hiprtc writes its headers to a folder, and not every release is known to make subfolders there."""
    remaining = dict(files)

    def included(line: re.Match[str]) -> str:
        return _INCLUDE.sub(included, remaining.pop(line[1], "").replace("#pragma once", ""))

    return _INCLUDE.sub(included, main)


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    size = ffi.new("size_t*")
    get_size(program, size)
    data = ffi.new("char[]", size[0] + 1)
    get(program, data)
    return bytes(ffi.buffer(data, size[0]))


def compile_source(target: str, main: str, files: Mapping[str, str]) -> bytes:
    """Compile `main`, which may include the files, to a code object."""
    hiprtc, program = _library("hiprtc"), ffi.new("void**")
    if target not in known_targets():  # hiprtc would crash the process
        raise KernelUnavailable(f"{path_of('hiprtc')} does not know {target}; a DCU needs DTK, and AMD's cards ROCm")
    options = [ffi.new("char[]", option.encode()) for option in (f"--gpu-architecture={target}", *OPTIONS)]
    with _one_at_a_time:
        source = _one_source(main, files).encode()
        if status := hiprtc.hiprtcCreateProgram(program, source, b"main.hip", 0, ffi.NULL, ffi.NULL):
            raise KernelUnavailable(f"hiprtc failed with status {status}")
        try:
            if hiprtc.hiprtcCompileProgram(program[0], len(options), options):
                log = _read(program[0], hiprtc.hiprtcGetProgramLogSize, hiprtc.hiprtcGetProgramLog)
                raise KernelUnavailable(f"hiprtc could not compile it\n{log.decode(errors='replace')[:2000]}")
            return _read(program[0], hiprtc.hiprtcGetCodeSize, hiprtc.hiprtcGetCode)
        finally:
            hiprtc.hiprtcDestroyProgram(program)
