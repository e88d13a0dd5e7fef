"""Finds a checkpoint's files, in a folder or on the Hugging Face hub, and reads the JSON ones."""

from __future__ import annotations

import functools
import importlib
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

CONFIG = "config.json"

_MAX_JSON_BYTES = 256 << 20  # the index of a trillion-parameter model is about 15 MiB
_REPO_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def import_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"reading a checkpoint needs {name}, from moe_hal's 'hf' extra: pip install {name}"
        ) from error


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if b"version https://git-lfs" in file.read(32):
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")


def _object(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    for key, value in pairs if len(content) < len(pairs) else ():
        if value != content[key]:
            warnings.warn(f"{path} gives {key} twice, as {value!r} and {content[key]!r}; the last counts", stacklevel=1)
    return content


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing, or is not a regular file")
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise ValueError(f"{path} has {path.stat().st_size} bytes; expected at most {_MAX_JSON_BYTES}")
    refuse_lfs_pointer(path)
    raw = path.read_bytes()
    try:
        # Every value that matters is ASCII, so a path saved in a Windows code page need not stop the load.
        text = raw.decode(json.detect_encoding(raw), "replace")
        content = json.loads(text, object_pairs_hook=functools.partial(_object, path))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}; expected a JSON object")
    return content


class ModelFiles:
    """A local folder, or a hub repository whose files are downloaded one at a time as they are asked for."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"the checkpoint is {source!r}; expected a folder or a hub repository's name")
        self.name = os.fspath(source)
        self._repo: str | None = None
        self._folder = Path(source).expanduser()
        if self._folder.is_dir():
            if revision is not None:
                raise ValueError(f"revision is {revision!r}, but {self.name} is a local folder; expected None")
        elif self._folder.exists():
            raise NotADirectoryError(f"{self.name} is a file; expected the folder that holds {CONFIG} and the weights")
        elif isinstance(source, str) and _REPO_ID.fullmatch(source):
            self._repo = source
            self._folder = self._download_config(revision).parent
        else:
            raise FileNotFoundError(f"{self.name} is neither a folder nor a hub repository's name")

    def _download_config(self, revision: str | None) -> Path:
        hub = import_extra("huggingface_hub")
        try:
            return Path(hub.hf_hub_download(self._repo, CONFIG, revision=revision))
        except (OSError, hub.utils.EntryNotFoundError) as error:
            raise FileNotFoundError(
                f"{self.name} is not a folder, and the hub gave no {CONFIG} for it: {error}"
            ) from error

    def find(self, name: str) -> Path | None:
        """The local path of the file called `name`, or None if the checkpoint has none."""
        path = self._folder / name
        if self._repo is None or path.is_file():
            return path if path.is_file() else None
        hub = import_extra("huggingface_hub")
        try:
            # A snapshot folder is named after its commit, so every file comes from the config's own revision.
            return Path(hub.hf_hub_download(self._repo, name, revision=self._folder.name))
        except hub.utils.EntryNotFoundError:
            return None

    def require(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            where = "" if self._repo is None else " (or it is not cached, and the hub is out of reach)"
            raise FileNotFoundError(f"{self.name} has no file {name}{where}")
        return path
