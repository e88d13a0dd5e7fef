"""Calls a function of api.h."""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable
from typing import Any

from moe_hal.backends.cpu._arguments import Stored, constant
from moe_hal.backends.cpu._library import library
from moe_hal.backends.cpu._threads import team
from moe_hal.plugin import Call, Framework, Tensor

_AXES = 3
_write_address = struct.Struct("P").pack_into


def _no_memory(name: str) -> ValueError:
    return ValueError(f"{name} has a shape but no memory; expected a tensor that holds values")


class Function:
    """One C function, for the calls of one signature. `fields` are those of its struct that they share.

    The weights of one call evict Python from the caches, so each line that the next call runs is slow. That is why the
    struct is filled once, and a call only writes its own tensors into a copy.
    """

    def __init__(self, name: str, fw: Framework, **fields: Any) -> None:
        self.name, self.fw = name, fw
        self.ffi, functions = library()
        self.function = getattr(functions, f"moe_{name}")
        self.arguments_type, team_type = self.ffi.typeof(self.function).args
        self.team = functools.cache(functools.partial(self.ffi.new, team_type))
        self.stored: list[tuple[int, Callable[[Call], Tensor], str]] = []
        self.template = bytes(self.ffi.buffer(self.ffi.new(self.arguments_type, self._without_addresses(fields))))
        self.writers: dict[str, tuple[Callable[..., None], int, int]] = {}

    def _without_addresses(self, value: Any, *path: str) -> Any:
        """`value` as cffi takes it. Notes where in the struct each stored tensor's address goes."""
        if isinstance(value, dict):
            return {name: self._without_addresses(field, *path, name) for name, field in value.items()}
        if not isinstance(value, Stored):
            return value
        offset = self.ffi.offsetof(self.arguments_type.item, *path, "address")
        self.stored.append((offset, operator.attrgetter(value.attribute), value.attribute.rpartition(".")[2]))
        return 0, value.dtype, value.shape, value.strides

    def _writer(self, name: str, tensor: Tensor) -> tuple[Callable[..., None], int, int]:
        """What packs a Tensor of api.h, where it goes, and its dtype. Only its lengths and strides change."""
        axes = len(tensor.shape)
        pack_into = struct.Struct(f"Pi{axes}q{8 * (_AXES - axes)}x{axes}q").pack_into
        offset = self.ffi.offsetof(self.arguments_type.item, name)
        return self.writers.setdefault(name, (pack_into, offset, constant(self.fw.dtype(tensor))))

    def __call__(self, call: Call, **tensors: Tensor | None) -> None:
        """`tensors` are the struct's other fields. cffi releases the GIL."""
        fw, memory = self.fw, bytearray(self.template)
        for offset, tensor_of, name in self.stored:
            if not (address := fw.pointer(tensor_of(call))):
                raise _no_memory(name)
            _write_address(memory, offset, address)
        for name, tensor in tensors.items():
            if tensor is not None:
                if not (address := fw.pointer(tensor)):
                    raise _no_memory(name)
                pack_into, offset, dtype = self.writers.get(name) or self._writer(name, tensor)
                pack_into(memory, offset, address, dtype, *tensor.shape, *fw.strides(tensor))
        if self.function(self.ffi.from_buffer(self.arguments_type, memory), self.team(team(fw))):
            raise MemoryError(f"moe_hal could not allocate scratch memory for {self.name}")
