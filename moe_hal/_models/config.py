"""Typed access to a model's config, however its values were spelled."""

from __future__ import annotations

import contextlib
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from moe_hal._base.validate import check_finite
from moe_hal._models.files import CONFIG, read_json

_MAX_COUNT = 1 << 20
_FLAGS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}


def _unquoted(value: Any) -> Any:
    """Tools that go through YAML save numbers such as 1e-12 as strings."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(value)
    return value


@dataclass(frozen=True)
class ModelConfig:
    """A config's values over its family's defaults. A key with no default is required.

    Null stands for the default, except where a getter takes `null=`: there it switches a feature off,
    as it does in transformers.
    """

    origin: str
    values: Mapping[str, Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    overruled: Mapping[str, Any] = field(default_factory=dict)  # outer values that text_config replaces

    def _lookup(self, keys: tuple[str, ...], null: Any) -> tuple[str, Any]:
        for key in keys:
            if self.values.get(key) is not None:
                return f"{key} in {self.origin}", self.values[key]
        if null is not None and any(key in self.values for key in keys):
            return keys[0], null
        if keys[0] not in self.defaults:
            raise ValueError(f"{self.origin} gives no {' or '.join(keys)}, which this model_type needs")
        return keys[0], self.defaults[keys[0]]

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def count(self, *keys: str, least: int = 1, most: int = _MAX_COUNT, null: int | None = None) -> int:
        """The first of `keys` that has a value, as a whole number."""
        return _whole_number(*self._lookup(keys, null), least, most)

    def counts(self, key: str) -> list[int]:
        name, values = self._lookup((key,), [])
        if isinstance(values, str):  # Step's are separated by commas
            values = [value for value in values.split(",") if value.strip()]
        if not isinstance(values, list | tuple):
            raise ValueError(f"{name} is {values!r}; expected a list of whole numbers")
        return [_whole_number(f"an entry of {name}", value, 0, _MAX_COUNT) for value in values]

    def entries(self, key: str) -> Sequence[Any]:
        """A list with an entry for each layer, or a string with a letter for each."""
        name, values = self._lookup((key,), None)
        if not isinstance(values, list | tuple | str):
            raise ValueError(f"{name} is {values!r}; expected a list with an entry for each layer")
        return values

    def entry(self, key: str, layer: int) -> ModelConfig:
        """This config, with one layer's entry in place of the list at `key`."""
        values = self.entries(key)
        if layer >= len(values):
            raise ValueError(f"{key} in {self.origin} has {len(values)} entries; expected one for layer {layer} too")
        return replace(self, values={**self.values, key: values[layer]})

    def number(self, key: str, null: float | None = None) -> float:
        name, value = self._lookup((key,), null)
        try:
            return check_finite(name, _unquoted(value), 0.0)
        except (TypeError, OverflowError):
            raise ValueError(f"{name} is {value!r}; expected a finite number") from None

    def flag(self, key: str) -> bool:
        name, value = self._lookup((key,), False)
        if str(value).lower() not in _FLAGS:
            raise ValueError(f"{name} is {value!r}; expected true or false")
        return _FLAGS[str(value).lower()]

    def choice(self, key: str, choices: Mapping[str, Any]) -> Any:
        """The entry of `choices` that the key's value names."""
        name, value = self._lookup((key,), None)
        spelled = value.strip().lower() if isinstance(value, str) else ""
        if spelled not in choices:
            raise ValueError(f"{name} is {value!r}, which moe_hal does not support; expected {', '.join(choices)}")
        return choices[spelled]

    def section(self, key: str) -> Mapping[str, Any]:
        value = self.values[key] if self.has(key) else {}
        if not isinstance(value, Mapping):
            raise ValueError(f"{key} in {self.origin} is {value!r}; expected an object")
        return value


def _whole_number(name: str, value: Any, least: int, most: int) -> int:
    number = _unquoted(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise ValueError(f"{name} is {value!r}; expected a whole number")
    if not (number <= most and not number < least and number == int(number)):  # type: ignore[call-overload]
        raise ValueError(f"{name} is {value!r}; expected a whole number from {least} to {most}")
    return int(float(number))


def read_config(source: Any) -> ModelConfig:
    """From a mapping, a transformers config, or the path of a config.json or its folder."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        path = path / CONFIG if path.is_dir() else path
        config = ModelConfig(str(path), read_json(path))
    elif isinstance(source, Mapping):
        config = ModelConfig("the config", source)
    elif hasattr(source, "to_dict"):
        config = ModelConfig("the config", source.to_dict())
    else:
        raise TypeError(f"config is a {type(source).__name__}; expected a dict, a transformers config or a path")
    # A multimodal model nests its language model's keys, and leaves a few, such as the quantisation, outside.
    nested = config.section("text_config")
    kept = {key: value for key, value in nested.items() if value not in (None, "") or key not in config.values}
    overruled = {key: config.values[key] for key in kept if config.has(key) and config.values[key] != kept[key]}
    return ModelConfig(config.origin, {**config.values, **kept}, overruled=overruled)
