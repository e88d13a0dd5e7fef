"""A SIMT emulator: compiles a GPU program for this processor with g++, and runs each of its threads as a fibre.

It checks indexing, barriers and cross-lane logic. It says nothing of a GPU's compiler, memory order or speed, and
blocks run one at a time, so none may wait for another. device/scheduler.cc has the rules.
"""

import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import cffi

from moe_hal.plugin import cached_build

DEVICE = Path(__file__).with_name("device")

ffi = cffi.FFI()
ffi.cdef("""
typedef struct { unsigned x, y, z; } Dim3;
const char* simt_launch(void* entry, const char* packed, size_t packed_bytes, Dim3 grid, int threads, int lanes,
                        char* shared, size_t shared_bytes, unsigned seed);
char* shared_memory_bound(bool end);
void* entry_named(const char* name);
""")

_COMPILER = "g++ -std=c++17 -march=native -ffp-contract=off -fno-strict-aliasing -w -pipe -shared -fPIC"
# Fibres switch stacks behind the back of shadow stacks and of the checked longjmp.
_SCHEDULER_OPTIONS = "-O3 -fcf-protection=none -U_FORTIFY_SOURCE -fno-semantic-interposition"
_KERNEL_OPTIONS = "-fno-exceptions -fno-asynchronous-unwind-tables -fno-gnu-unique -nostdlib -Wl,-Bsymbolic"

_ASM = re.compile(r'\basm(?: volatile)?\(((?:"[^"]*"|[^";])*)\);')
_OPERAND = re.compile(r'"[=+]?[a-z]"\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)')
_PREDICATED = re.compile(r"\{\.reg \.pred p; setp\.ne\.b32 p, %(\d+), 0; @p (.*)\}")


class KernelFaultError(RuntimeError):
    """What would be a fault or a hang on a GPU."""


class Machine(NamedTuple):
    """`header` is the file in device/ that stands in for the vendor's compiler."""

    vendor: str
    header: str
    lanes: int
    target: str = ""  # which that compiler would define as a macro


def _as_call(statement):
    """`asm("a.b %0, %1;" : "=r"(x) : "r"(y));` becomes `ptx::a_b(x, y);`."""
    template, rest = re.fullmatch(r'((?:"[^"]*"|[^":])*)(.*)', statement[1], re.DOTALL).groups()
    instruction, operands, condition = "".join(re.findall(r'"([^"]*)"', template)), _OPERAND.findall(rest), "true"
    if predicated := _PREDICATED.fullmatch(instruction):
        condition, instruction = operands[int(predicated[1])], predicated[2]
    name, _, listed = instruction.rstrip(";").partition(" ")
    arguments = [operands[int(word[1:])] if word[0] == "%" else word for word in re.findall(r"%?\w+", listed)]
    return f"({condition}) ? ptx::{re.sub(r'[.:]+', '_', name)}({', '.join(arguments)}) : void();"


def _build(name, files, options):
    """The library of `files["main.cc"]`."""

    def run_compiler():
        with tempfile.TemporaryDirectory() as folder:
            for path, text in files.items():
                Path(folder, path).parent.mkdir(exist_ok=True)
                Path(folder, path).write_text(text)
            done = subprocess.run([*command, "-I.", "main.cc"], cwd=folder, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{name} does not compile for the emulator:\n{done.stderr[:4000]}")
            return Path(folder, "a.out").read_bytes()

    command = f"{_COMPILER} {options}".split()
    return cached_build(f"simt-{name}", [*command, *files.values()], run_compiler)


def _open(binary, flags=0):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(binary)
        file.flush()
        return ffi.dlopen(file.name, ffi.RTLD_NOW | flags)


@functools.cache
def _device_files(*names):
    return {name: (DEVICE / name).read_text() for name in ("scheduler.h", *names)}


@functools.cache
def _scheduler():
    files = {**_device_files("scheduler.cc"), "main.cc": '#include "scheduler.cc"'}
    return _open(_build("scheduler", files, _SCHEDULER_OPTIONS), ffi.RTLD_GLOBAL)


@functools.cache
def library_of(machine, program):
    _scheduler()
    files = {name: _ASM.sub(_as_call, text) for name, text in program.files(machine.vendor).items()}
    entries = re.findall(r"__global__[^{;]*?void\s+(\w+)\(", files[program.source])
    thunks = "".join(
        f'if (!__builtin_strcmp(name, "{entry}")) return +[](const void* p) {{ ::{entry}(*(const Params*)p); }};\n'
        for entry in entries
    )
    # A program that does not ask for its target is built once for all of a vendor's.
    macro = f"#define __{machine.target}__ 1\n" * any(f"__{machine.target}__" in text for text in files.values())
    main = (
        f'{macro}#include "{machine.header}"\n{program.main()}'
        f'extern "C" auto entry_named(const char* name) -> void (*)(const void*) {{ {thunks} return nullptr; }}\n'
    )
    # Compiling takes longer than running, except in the loops of a product.
    level = "-O1" if "linear.cuh" in files else "-O0"
    files |= {**_device_files("language.h", machine.header), "main.cc": main}
    return _open(_build(program.source.removesuffix(".cu"), files, f"{level} {_KERNEL_OPTIONS}"))


def launch(machine, program, entry, grid, threads, argument, seed):
    """`seed` decides in which order the threads run."""
    library = library_of(machine, program)
    function, (start, end) = library.entry_named(entry.encode()), map(library.shared_memory_bound, (False, True))
    assert function, f"{program.source} has no kernel {entry}"
    outcome = _scheduler().simt_launch(
        function, argument, len(argument), grid, threads, machine.lanes, start, end - start, seed
    )
    if failure := ffi.string(outcome).decode():
        raise KernelFaultError(f"{program.source}:{entry}: {failure}")
