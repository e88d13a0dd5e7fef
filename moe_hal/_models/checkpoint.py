"""Gives the tensors of a single or sharded safetensors checkpoint by name, as NumPy views of its files."""

from __future__ import annotations

import json
import warnings
from pathlib import Path, PureWindowsPath
from typing import Any

import ml_dtypes  # noqa: F401  (registers the bf16 and fp8 dtypes with NumPy)
import numpy as np

from moe_hal._frameworks import Tensor
from moe_hal._models.config import ModelConfig
from moe_hal._models.files import ModelFiles, import_extra, read_json, refuse_lfs_pointer

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_DTYPES = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "U16": "bfloat16",  # Paddle's NumPy form of it
    "I8": "int8",
    "U8": "uint8",
    "I32": "int32",
    "I64": "int64",
}


class _Shard:
    """One file. safetensors validates it, but cannot hand FP8 to NumPy, so the bytes are mapped here."""

    def __init__(self, path: Path) -> None:
        refuse_lfs_pointer(path)
        safetensors = import_extra("safetensors")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                self.names = frozenset(file.keys())
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is truncated or corrupt ({error}); fetch it again") from None
        self.path = path
        content = np.asarray(np.memmap(path, np.uint8, "r"))
        start = 8 + int.from_bytes(content[:8].tobytes(), "little")
        self._header: dict[str, Any] = json.loads(content[8:start].tobytes())
        self._data = content[start:]
        self.metadata: dict[str, str] = self._header.get("__metadata__") or {}

    def view(self, name: str) -> Tensor:
        if name not in self.names:
            raise ValueError(f"tensor {name} is missing from {self.path}, where the index puts it")
        entry = self._header[name]
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"tensor {name} has dtype {entry['dtype']}; expected one of {', '.join(_DTYPES)}")
        start, stop = entry["data_offsets"]
        return self._data[start:stop].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])


def _check_inside(origin: object, name: str) -> None:
    # Windows paths split at either slash. Symlinks stay legal: the hub's cache is made of them.
    parsed = PureWindowsPath(name)
    if parsed.anchor or ".." in parsed.parts:
        raise ValueError(f"{origin} points outside its folder, to {name!r}; expected a file inside it")


def _read_index(path: Path) -> dict[str, str]:
    shard_of = read_json(path).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise ValueError(f"{path} has no valid weight_map; expected an object from tensor names to file names")
    for shard in set(shard_of.values()):
        _check_inside(path, shard)
    return shard_of


def _weights_file(files: ModelFiles, config: ModelConfig) -> str:
    """The shard or index that transformers would read. An earlier save may have left others beside it."""
    if config.has("transformers_weights"):
        name, origin = config.values["transformers_weights"], f"transformers_weights in {config.origin}"
        if not isinstance(name, str) or not name.endswith((".safetensors", ".safetensors.index.json")):
            raise ValueError(f"{origin} is {name!r}; expected the name of a safetensors file or of its index")
        _check_inside(origin, name)
        return name
    single, index = files.find(_SINGLE), files.find(_INDEX)
    if not (single or index):
        raise FileNotFoundError(
            f"{files.name} has neither {_SINGLE} nor {_INDEX}; "
            "moe_hal reads only safetensors, and never pickled weights (.bin, .pt, .pdparams)"
        )
    if single and index and set(_read_index(index).values()) != {_SINGLE}:
        warnings.warn(
            f"{files.name} has both {_SINGLE} and the shards of {_INDEX}, so one of them may be stale. Like "
            f"transformers, moe_hal reads {_SINGLE}. Remove the other, or set transformers_weights in the config",
            stacklevel=2,
        )
    return _SINGLE if single else _INDEX


class Checkpoint:
    """A shard is opened, or downloaded, only when one of its tensors is asked for."""

    def __init__(self, files: ModelFiles, config: ModelConfig) -> None:
        self.name = files.name
        self._files = files
        self._shards: dict[str, _Shard] = {}
        name = _weights_file(files, config)
        if name.endswith(".json"):
            self._shard_of = _read_index(files.require(name))
        else:
            self._shard_of = dict.fromkeys(self._open(name).names, name)
        self.names = self._shard_of.keys()

    def _open(self, shard: str) -> _Shard:
        if shard not in self._shards:
            self._shards[shard] = _Shard(self._files.require(shard))
        return self._shards[shard]

    def view(self, name: str) -> Tensor:
        """A read-only array. Only the parts that are used get read."""
        if name not in self._shard_of:
            raise ValueError(f"tensor {name} is missing from {self.name}")
        return self._open(self._shard_of[name]).view(name)

    def metadata(self, name: str) -> dict[str, str]:
        """What the writer noted in the shard that holds the tensor called `name`."""
        return self._open(self._shard_of[name]).metadata
