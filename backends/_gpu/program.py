"""A kernel source with its compile-time constants, and compiling and loading it."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import resources
from typing import Any

from moe_hal.backends._gpu.params import Struct
from moe_hal.backends._gpu.runtime import Geometry, Gpu, Runtime
from moe_hal.plugin import KernelUnavailable, cached_build

Constants = Mapping[str, int | float | str]

_C_TYPES = {
    "float32": "float",
    "bfloat16": "bf16",
    "float16": "f16",
    "int8": "i8",
    "float8_e4m3fn": "e4m3",
    "e8m0": "e8m0",
    "nibbles": "nibbles",
}
_INCLUDE = re.compile(r'^#include "(.+?)"', re.MULTILINE)


@dataclass(frozen=True)
class Program:
    """`constants` become `config.cuh`: a dtype's name gives a type, and any other string is C++."""

    source: str
    params: Struct
    constants: tuple[tuple[str, int | float | str], ...]
    generated: tuple[tuple[str, str], ...] = ()

    def main(self) -> str:
        agreed = f"same<Params, {self.params.name}> && sizeof(Params) <= {self.params_bytes}"
        return f'#include "{self.source}"\nstatic_assert({agreed}, "host and kernel disagree");\n'

    @property
    def params_bytes(self) -> int:
        """The most that the device's alignment can round the argument up to."""
        return -(-len(self.params.pack()) // 64) * 64

    def files(self, vendor: str) -> dict[str, str]:
        """Only those that it includes, so that a change to one kernel leaves the others in the cache."""
        config = "".join(_declaration(name, value) for name, value in self.constants)
        known, found = {**sources(vendor), **dict(self.generated), "config.cuh": config}, {}
        wanted = [self.source]
        for name in wanted:
            if name not in found:
                found[name] = known[name]
                wanted += _INCLUDE.findall(known[name])
        return found


def _declaration(name: str, value: int | float | str) -> str:
    if isinstance(value, str):
        return f"using {name} = {_C_TYPES[value]};\n" if value in _C_TYPES else f"constexpr auto {name} = {value};\n"
    if isinstance(value, float):
        return f"constexpr float {name} = {value!r};\n"
    return f"constexpr auto {name} = {str(value).lower()};\n"


def _files_under(folder: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    for file in folder.iterdir():
        if file.is_dir():
            yield from _files_under(file, f"{prefix}{file.name}/")
        else:
            yield prefix + file.name, file.read_text()


@functools.cache
def sources(vendor: str) -> dict[str, str]:
    """The portable files and the vendor's, by the names that they are included under."""
    root = resources.files("moe_hal.csrc")
    return {**dict(_files_under(root / "gpu")), **dict(_files_under(root / vendor))}


class Function:
    """One kernel of a program. `load` gives it the `handle` that a launch needs."""

    handle: Any

    def __init__(
        self,
        gpu: Gpu,
        entry: str,
        params: Struct,
        constants: Constants,
        geometry: Geometry,
        generated: Mapping[str, str] | None = None,
    ) -> None:
        """`entry` is "file.cu:kernel"."""
        source, self.name = entry.split(":")
        self.gpu, self.geometry = gpu, geometry
        # params.h names T, so even a kernel with no activations has one.
        all_constants = {"T": "float32", **constants}
        self.program = Program(source, params, tuple(all_constants.items()), tuple((generated or {}).items()))


# Modules stay loaded for the life of the process, since captured graphs point into them. A lasting failure is kept
# too, or every new signature would pay for the same compile. There is no lock, so no thread ever waits for
# another's compile: at worst two build the same program.
modules: dict[tuple[Gpu, Program], int | str] = {}


def binary_of(runtime: Runtime, program: Program, architecture: str) -> bytes:
    main, files = program.main(), program.files(runtime.name)
    name = f"{runtime.name}-{program.source.removesuffix('.cu')}"
    key = [runtime.compiler(), architecture, main, *files.values()]
    return cached_build(name, key, lambda: runtime.compile(architecture, main, files))


def _load_modules(gpu: Gpu, programs: set[Program]) -> None:
    runtime = gpu.runtime
    runtime.compiler()  # finds the library before several threads look for it
    with ThreadPoolExecutor(len(programs)) as pool:
        binaries = {program: pool.submit(binary_of, runtime, program, gpu.architecture) for program in programs}
    for program, binary in binaries.items():
        try:
            modules.setdefault((gpu, program), runtime.load_module(gpu, binary.result()))
        except KernelUnavailable as error:
            if error.passing:
                raise
            modules[gpu, program] = f"{program.source}: {error}"


def load(gpu: Gpu, functions: Iterable[Function]) -> None:
    """Make `functions` ready for use. Whatever is not yet compiled is compiled side by side."""
    functions = list(functions)
    if missing := {function.program for function in functions if (gpu, function.program) not in modules}:
        _load_modules(gpu, missing)
    for function in functions:
        module = modules[gpu, function.program]
        if isinstance(module, str):
            raise KernelUnavailable(module)
        function.handle = gpu.runtime.load_function(gpu, module, function.name, function.geometry)
