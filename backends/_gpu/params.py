"""Packs each kernel's argument by field name, from the structs that csrc/gpu/params.h declares."""

from __future__ import annotations

import struct
from collections.abc import Callable
from importlib import resources
from typing import Any, NamedTuple

import cffi

_CODES = {"int": "i", "unsigned int": "I", "long long": "q", "float": "f"}


class Struct(NamedTuple):
    """`pack(**fields)` gives the struct's bytes. Pointers are integers, and a nested struct is its own bytes."""

    name: str
    ctype: Any
    pack: Callable[..., bytes]


class Header:
    """A C header in csrc, and `prelude`, which declares what the header takes from the device's own."""

    def __init__(self, path: str, prelude: str, includes: Header | None = None) -> None:
        self.ffi: Any = cffi.FFI()
        if includes is not None:
            self.ffi.include(includes.ffi)
        self.ffi.cdef(prelude + (resources.files("moe_hal.csrc") / path).read_text())

    def enum(self, name: str) -> dict[str, int]:
        return dict(self.ffi.typeof(f"enum {name}").relements)

    def struct(self, name: str) -> Struct:
        """Filling a cffi struct takes several times as long as `struct.pack`, so cffi gives only the layout."""
        ctype = self.ffi.typeof(f"struct {name}")
        layout, defaults, end = "=", {}, 0
        for field_name, field in ctype.fields:
            kind, size = field.type.kind, self.ffi.sizeof(field.type)
            code = {"struct": f"{size}s", "pointer": "Q", "enum": "i"}.get(kind) or _CODES[field.type.cname]
            layout += f"{field.offset - end}x{code}"
            defaults[field_name], end = b"" if kind == "struct" else 0, field.offset + size
        layout += f"{self.ffi.sizeof(ctype) - end}x"
        # As namedtuple does: only a real signature makes keyword arguments cheap.
        keywords = ", ".join(f"{field_name}={default!r}" for field_name, default in defaults.items())
        pack = eval(f"lambda *, {keywords}: pack({', '.join(defaults)})", {"pack": struct.Struct(layout).pack})
        return Struct(name, ctype, pack)


HEADER = Header("gpu/params.h", "typedef struct T T;")

FLOAT_DTYPES = {name.lower(): value for name, value in HEADER.enum("FloatDtype").items()}
DIVISORS = HEADER.enum("Divisor")

FLOATS = HEADER.struct("Floats")
INDICES = HEADER.struct("Indices")
STACK = HEADER.struct("Stack")
LINEAR = HEADER.struct("Linear")
ROUTE = HEADER.struct("RouteParams")
ROUTER_GEMM = HEADER.struct("RouterGemmParams")
LAYER_ROUTER = HEADER.struct("LayerRouterParams")
SORT = HEADER.struct("SortParams")
PERMUTE = HEADER.struct("PermuteParams")
SWIGLU = HEADER.struct("SwigluParams")
UNPERMUTE = HEADER.struct("UnpermuteParams")
STAGE_INPUT = HEADER.struct("StageInputParams")
GEMV = HEADER.struct("GemvParams")
GEMM = HEADER.struct("GemmParams")
