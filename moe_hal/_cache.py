"""The on-disk cache of compiled kernels. It is safe to delete at any time."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moe_hal"
    return Path(os.environ.get("MOE_HAL_CACHE_DIR") or default)


def cached_build(name: str, key: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """The bytes that `build` returns, from the cache if `key` (source, options, compiler version) is there."""
    path = cache_dir() / f"{name}-{hashlib.sha256(repr(list(key)).encode()).hexdigest()[:32]}"
    if path.exists():
        return path.read_bytes()
    binary = build()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
        partial.write(binary)
    os.replace(partial.name, path)
    return binary
