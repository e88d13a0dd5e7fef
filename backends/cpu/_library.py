"""Builds csrc/cpu for this processor, and loads it."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import cffi

from moe_hal.plugin import KernelUnavailable, cached_build

# Contraction is off so that results do not depend on how the compiler treats each copy of a loop.
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fPIC", "-pthread")
# On other machines the baseline already has every instruction that the kernels use.
_NATIVE = dict.fromkeys(("x86_64", "amd64"), ("-march=native",)) | dict.fromkeys(
    ("aarch64", "arm64"), ("-mcpu=native",)
)
_TIMEOUT_SECONDS = 600


class Library(NamedTuple):
    ffi: Any
    functions: Any


class _Toolchain(NamedTuple):
    command: list[str]
    sources: dict[str, str]  # by their paths within csrc/cpu
    key: list[str]  # all that a build depends on, besides its file and macros
    ffi: Any


# One for each build, so that threads share a compile and never wait for one that they do not need.
_locks: dict[tuple[str, ...], threading.Lock] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)


def library(source: str = "library.c", *macros: str) -> Library:
    """One file of csrc/cpu, built with `macros`. Raises `KernelUnavailable` if that fails, without trying twice."""
    build = (os.environ.get("CC", ""), os.environ.get("MOE_HAL_CFLAGS", ""), source, *macros)
    with _locks.setdefault(build, threading.Lock()):
        loaded = _library_or_failure(*build)
    if isinstance(loaded, str):
        raise KernelUnavailable(loaded)
    return loaded


@functools.cache
def _library_or_failure(compiler: str, extra_flags: str, source: str, *macros: str) -> Library | str:
    try:
        tools = _toolchain(compiler, extra_flags)
        binary = cached_build("cpu", [source, *macros, *tools.key], lambda: _compile(tools, source, macros))
        return Library(tools.ffi, _load(tools.ffi, binary))
    except KernelUnavailable as error:
        return str(error)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return f"the CPU kernels could not be built or loaded: {error}"


@functools.cache
def _toolchain(compiler: str, extra_flags: str) -> _Toolchain:
    command, sources = _command(compiler, extra_flags), dict(_read_sources(resources.files("moe_hal.csrc") / "cpu"))
    # The predefined macros name the compiler's version and every processor feature that it will use.
    features = sorted(_run([*command, "-E", "-dM", "-x", "c", os.devnull]).splitlines())
    key = [*command[1:], *features, *platform.libc_ver(), *(sources[name] for name in sorted(sources))]
    ffi = cffi.FFI()
    ffi.cdef(sources["api.h"])
    return _Toolchain(command, sources, key, ffi)


def _read_sources(folder: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    for file in folder.iterdir():
        if file.is_dir():
            yield from _read_sources(file, f"{prefix}{file.name}/")
        elif file.name.endswith((".c", ".h")):
            yield prefix + file.name, file.read_text("utf-8")


def _command(compiler: str, extra_flags: str) -> list[str]:
    words = shlex.split(compiler) or [next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")]
    if not shutil.which(words[0]):
        raise KernelUnavailable(f"there is no C compiler called {words[0]!r}; install GCC or Clang, or set CC to one")
    flags = shlex.split(extra_flags)
    if not any(flag.startswith(("-march=", "-mcpu=")) for flag in flags):
        flags = [*_NATIVE.get(platform.machine().lower(), ()), *flags]
    return [*words, *_FLAGS, *flags]


def _run(command: list[str]) -> str:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS
    )
    if done.returncode:
        raise KernelUnavailable(
            f"`{shlex.join(command)}` failed with status {done.returncode}; install GCC 9 or Clang 10 or later with "
            f"the C library's headers, or set CC to one. It said: {done.stderr.strip()[-1000:]}"
        )
    return done.stdout


def _compile(tools: _Toolchain, source: str, macros: Sequence[str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="moe_hal-") as name:
        folder = Path(name)
        for file, text in tools.sources.items():
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_text(text, "utf-8")
        defines = [f"-D{macro}" for macro in macros]
        _run([*tools.command, *defines, "-shared", str(folder / source), "-o", str(folder / "library.so"), "-lm"])
        return (folder / "library.so").read_bytes()


def _load(ffi: Any, binary: bytes) -> Any:
    """Load the very bytes that were checked, so that nothing done to the cache afterwards can matter."""
    flags = os.RTLD_NODELETE  # the pool's threads outlive every reference to it
    # From memory, since temporary folders are often mounted noexec. The descriptor stays open: the loader
    # knows libraries by path, and would mistake another library under the same number for this one.
    with contextlib.suppress(OSError, AttributeError):
        descriptor = os.memfd_create("moe_hal-cpu")
        with open(descriptor, "wb", closefd=False) as file:
            file.write(binary)
        return ffi.dlopen(f"/proc/self/fd/{descriptor}", flags)
    # Some sandboxes forbid that.
    with tempfile.TemporaryDirectory(prefix="moe_hal-") as folder:
        path = Path(folder) / "library.so"
        path.write_bytes(binary)
        return ffi.dlopen(str(path), flags)
