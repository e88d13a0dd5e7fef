"""Finds the libraries of the ROCm or DTK that the framework runs on.

A machine may have several, as PyTorch's wheels bring their own, and a stream means nothing to another's runtime.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import cffi

from moe_hal.plugin import KernelUnavailable

_RUNTIME = re.compile(r"\s(/.*/lib(?:amdhip64|galaxyhip)[^/\n]*)$", re.MULTILINE)  # ROCm's name, and DTK's
_MAPS = Path("/proc/self/maps")


def loaded_runtime() -> Path | None:
    found = _RUNTIME.search(_MAPS.read_text())
    return Path(found[1]) if found else None


def path_of(name: str) -> Path:
    runtime, root = loaded_runtime(), os.environ.get("ROCM_PATH")
    # DTK keeps its runtime in hip/lib, and links to all its libraries in lib.
    folders = [runtime.parent, runtime.parent.parent.parent / "lib"] if runtime else []
    for folder in [*folders, *([Path(root, "lib")] if root else [])]:
        if paths := sorted(folder.glob(f"lib{name}.so*")):
            return paths[0].resolve()
    raise KernelUnavailable(f"lib{name}.so is not beside the framework's HIP runtime; set ROCM_PATH to ROCm or DTK")


def open_library(ffi: cffi.FFI, path: Path) -> Any:
    try:
        return ffi.dlopen(str(path), os.RTLD_NOW | os.RTLD_NODELETE)  # DTK crashes at exit if it was unloaded
    except OSError as error:
        raise KernelUnavailable(f"{path} did not load: {error}") from None
