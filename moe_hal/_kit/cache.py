"""The on-disk cache of compiled kernels. It is safe to delete at any time.

Entries are published by atomic rename and take no lock, so racing or killed processes cannot block or
damage one another. Any trouble with the cache costs a compile and never the call.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import stat
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_PARTIAL = ".moe_hal-partial-"
_ABANDONED_AFTER_SECONDS = 3600

_reported: set[str] = set()


def cache_dir() -> Path:
    chosen = os.environ.get("MOE_HAL_CACHE_DIR")
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "moe_hal")
    return Path(os.path.expanduser(chosen or default))


def cached_build(name: str, key: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """The bytes that `build` returns, from the cache if `key` (source, options, compiler version) is there."""
    entry = f"{name}-{hashlib.sha256(repr(list(key)).encode()).hexdigest()[:32]}"
    path = cache_dir()
    try:
        folder = _open_private_folder(path)
    except OSError as error:
        _report(path, error)
        folder = None
    if folder is None:
        return build()
    try:
        binary = _read(folder, entry)
        if binary is None:
            binary = build()
            try:
                _remove_abandoned(folder)
                _write(folder, entry, binary)
            except FileNotFoundError:
                pass  # the cache was deleted meanwhile; the next build makes it again
            except OSError as error:
                _report(path, error)
        return binary
    finally:
        os.close(folder)


def _report(path: Path, error: OSError) -> None:
    if str(path) not in _reported:
        _reported.add(str(path))
        warnings.warn(
            f"moe_hal cannot keep compiled kernels in {path}: {error.strerror or error}. Each process will compile "
            "its own. Mend that folder, or set MOE_HAL_CACHE_DIR to one that only you can write to.",
            RuntimeWarning,
            stacklevel=3,
        )


def _why_not_private(status: os.stat_result) -> str | None:
    # Root can replace any code anyway, and trusting it lets a container image ship a filled cache.
    if status.st_uid not in (os.geteuid(), 0):
        return f"it belongs to another user (uid {status.st_uid})"
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return f"other users can write to it (mode {stat.S_IMODE(status.st_mode):o})"
    return None


def _open_private_folder(path: Path) -> int:
    """A descriptor, so that the folder that was checked is the one that is used, whatever is renamed above it."""
    if os.name != "posix":
        raise OSError("its privacy can be checked only on a POSIX system")
    if str(path).startswith("~"):
        raise OSError("this user has no home folder")
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    if reason := _why_not_private(os.fstat(folder)):
        os.close(folder)
        raise PermissionError(reason)
    return folder


def _checksum(entry: str, binary: bytes) -> bytes:
    return hashlib.sha256(entry.encode() + binary).digest()


def _read(folder: int, entry: str) -> bytes | None:
    """None unless the entry is there, private and whole."""

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)

    try:
        with open(entry, "rb", opener=opener) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or _why_not_private(status):
                return None
            checksum, binary = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return binary if checksum == _checksum(entry, binary) else None


def _write(folder: int, entry: str, binary: bytes) -> None:
    # No fsync: an entry that a power cut tears fails its checksum.
    partial = _PARTIAL + secrets.token_hex(8)
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600, dir_fd=folder)) as file:
            file.write(_checksum(entry, binary) + binary)
        os.replace(partial, entry, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial, dir_fd=folder)


def _remove_abandoned(folder: int) -> None:
    """Remove what processes left when they were killed in mid-write."""
    for name in os.listdir(folder):
        if name.startswith(_PARTIAL):
            with contextlib.suppress(OSError):
                if time.time() - os.stat(name, dir_fd=folder).st_mtime > _ABANDONED_AFTER_SECONDS:
                    os.unlink(name, dir_fd=folder)
