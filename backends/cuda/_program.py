"""A kernel source with its compile-time constants, and a launch of it."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import resources

from moe_hal.backends.cuda import _driver, _nvrtc
from moe_hal.backends.cuda._driver import Gpu, Step
from moe_hal.plugin import KernelUnavailable, cached_build

Constants = Mapping[str, int | float | str]

_C_TYPES = {"float32": "float", "bfloat16": "bf16", "float16": "f16", "int8": "i8", "float8_e4m3fn": "e4m3"}
# Contraction is off so that variants of one kernel round alike. The sources spell out each fmaf.
_OPTIONS = ("-std=c++17", "-fmad=false")


@dataclass(frozen=True)
class Program:
    """`constants` become `config.cuh`: a dtype's name gives a type, and any other string is C++."""

    source: str
    constants: tuple[tuple[str, int | float | str], ...]
    generated: tuple[tuple[str, str], ...] = ()

    def files(self) -> dict[str, str]:
        config = "".join(_declaration(name, value) for name, value in self.constants)
        return {**_sources(), **dict(self.generated), "config.cuh": config}

    def compile(self, architecture: str, *more_options: str) -> tuple[bytes, str]:
        return _nvrtc.compile_source(self.source, self.files(), (f"-arch={architecture}", *_OPTIONS, *more_options))


def _declaration(name: str, value: int | float | str) -> str:
    if isinstance(value, str):
        return f"using {name} = {_C_TYPES[value]};\n" if value in _C_TYPES else f"constexpr auto {name} = {value};\n"
    if isinstance(value, float):
        return f"constexpr float {name} = {value!r};\n"
    return f"constexpr auto {name} = {str(value).lower()};\n"


@functools.cache
def _sources() -> dict[str, str]:
    folder = resources.files("moe_hal.csrc") / "cuda"
    return {file.name: file.read_text() for file in sorted(folder.iterdir(), key=str) if ".cu" in file.name}


class Launch:
    """One kernel on one grid. After `load`, `step` takes the fields of its `Params`."""

    step: Callable[..., Step]

    def __init__(
        self,
        gpu: Gpu,
        entry: str,
        params: str,
        constants: Constants,
        grid: int | tuple[int, int, int],
        threads: int,
        shared_bytes: int = 0,
        generated: Mapping[str, str] | None = None,
    ) -> None:
        """`entry` is "file.cu:kernel", and `params` the `struct` format of the kernel's argument."""
        source, self.name = entry.split(":")
        self.gpu, self.params = gpu, struct.Struct(params)
        self.program = Program(
            source, (*constants.items(), ("PARAM_BYTES", self.params.size)), tuple((generated or {}).items())
        )
        self.shape = (*(grid if isinstance(grid, tuple) else (grid, 1, 1)), threads, 1, 1, shared_bytes)


# Modules stay loaded for the life of the process, since captured graphs point into them. A failure is kept
# too, or every new batch size would pay for the same compile.
_modules: dict[tuple[Gpu, Program], int | str] = {}
_find_function = functools.cache(_driver.find_function)


def cubin_of(program: Program, architecture: str) -> bytes:
    key = [_nvrtc.version(), architecture, *_OPTIONS, program.source, *program.files().values()]
    return cached_build(f"cuda-{program.source.removesuffix('.cu')}", key, lambda: program.compile(architecture)[0])


def load(launches: Iterable[Launch]) -> None:
    """Make `launches` ready for use. Whatever is not yet compiled is compiled side by side."""
    launches = list(launches)
    missing = {(launch.gpu, launch.program) for launch in launches} - _modules.keys()
    if missing:
        _nvrtc.version()  # finds the library before several threads look for it
        with ThreadPoolExecutor(len(missing)) as pool:
            cubins = {(gpu, program): pool.submit(cubin_of, program, gpu.architecture) for gpu, program in missing}
        for (gpu, program), cubin in cubins.items():
            try:
                _modules[gpu, program] = _driver.load_module(gpu, cubin.result())
            except KernelUnavailable as error:
                _modules[gpu, program] = str(error)
    for launch in launches:
        module = _modules[launch.gpu, launch.program]
        if isinstance(module, str):
            raise KernelUnavailable(module)
        function = _find_function(launch.gpu, module, launch.name, launch.shape[-1])
        launch.step = _driver.step_maker(launch.gpu, function, launch.shape, launch.params)


def forget_modules() -> None:
    """Makes the next `load` go to the disk cache again. Launches that are already loaded keep working."""
    _modules.clear()
