"""Builds csrc/cpu for this processor, and loads it."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import cffi

from moe_hal.plugin import KernelUnavailable, cached_build

# Contraction is off so that results do not depend on how the compiler treats each copy of a loop.
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fPIC", "-pthread")
_TIMEOUT_SECONDS = 600


class Library(NamedTuple):
    ffi: Any
    functions: Any


def library() -> Library:
    """The loaded kernels. Raises `KernelUnavailable` if they cannot be built, without trying twice."""
    loaded = _library_or_failure(os.environ.get("CC", ""), os.environ.get("MOE_HAL_CFLAGS", ""))
    if isinstance(loaded, str):
        raise KernelUnavailable(loaded)
    return loaded


@functools.cache
def _library_or_failure(compiler: str, extra_flags: str) -> Library | str:
    folder = resources.files("moe_hal.csrc") / "cpu"
    sources = {file.name: file.read_text("utf-8") for file in folder.iterdir() if file.name.endswith((".c", ".h"))}
    try:
        command = _command(compiler, extra_flags)
        # The predefined macros name the compiler's version and every processor feature that it will use.
        macros = sorted(_run([*command, "-E", "-dM", "-x", "c", os.devnull]).splitlines())
        key = [*command[1:], *macros, *platform.libc_ver(), *(sources[name] for name in sorted(sources))]
        return _load(cached_build("cpu", key, lambda: _compile(command, sources)), sources["api.h"])
    except KernelUnavailable as error:
        return str(error)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return f"the CPU kernels could not be built or loaded: {error}"


def _command(compiler: str, extra_flags: str) -> list[str]:
    words = shlex.split(compiler) or [next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")]
    if not shutil.which(words[0]):
        raise KernelUnavailable(f"there is no C compiler called {words[0]!r}; install GCC or Clang, or set CC to one")
    flags = shlex.split(extra_flags)
    if not any(flag.startswith(("-march=", "-mcpu=")) for flag in flags):
        # Elsewhere the baseline already has every instruction that the kernels use.
        flags = ["-march=native", *flags] if platform.machine().lower() in ("x86_64", "amd64") else flags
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


def _compile(command: list[str], sources: dict[str, str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="moe_hal-") as name:
        folder = Path(name)
        for file, text in sources.items():
            (folder / file).write_text(text, "utf-8")
        _run([*command, "-shared", str(folder / "library.c"), "-o", str(folder / "library.so"), "-lm"])
        return (folder / "library.so").read_bytes()


def _load(binary: bytes, declarations: str) -> Library:
    """Load the very bytes that were checked, so that nothing done to the cache afterwards can matter."""
    ffi = cffi.FFI()
    ffi.cdef(declarations)
    flags = getattr(os, "RTLD_NODELETE", 0)  # the pool's threads outlive every reference to it
    if sys.platform == "linux":
        # From memory, since temporary folders are often mounted noexec. The descriptor stays open: the loader
        # knows libraries by path, and would mistake another library under the same number for this one.
        with contextlib.suppress(OSError, AttributeError):
            descriptor = os.memfd_create("moe_hal-cpu")
            with open(descriptor, "wb", closefd=False) as file:
                file.write(binary)
            return Library(ffi, ffi.dlopen(f"/proc/self/fd/{descriptor}", flags))
    with tempfile.TemporaryDirectory(prefix="moe_hal-") as folder:
        path = Path(folder) / "library.so"
        path.write_bytes(binary)
        return Library(ffi, ffi.dlopen(str(path), flags))
