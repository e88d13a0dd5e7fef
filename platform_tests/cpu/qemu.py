"""Stands in for a loaded build of the CPU kernels, and runs each call of its Arm code under QEMU."""

import mmap
import subprocess
from pathlib import Path

import moe_hal

COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
ADDRESS, SIZE = 1 << 36, 1 << 28  # where the emulated process has the tensors
ITEM_SIZE = {"BFLOAT16": 2, "FLOAT16": 2, "FLOAT32": 4, "INT32": 4, "FLOAT64": 8, "INT64": 8}  # the others have 1


def structs_in(ffi, struct, name):
    """Every struct called `name` that lies within `struct`."""
    for field, kind in ffi.typeof(struct).fields:
        if kind.type.cname == name:
            yield getattr(struct, field)
        elif kind.type.kind == "struct":
            yield from structs_in(ffi, getattr(struct, field), name)


def byte_span(ffi, tensor):
    size = ITEM_SIZE.get(ffi.string(ffi.cast("Dtype", tensor.dtype)), 1)
    reaches = [max(length - 1, 0) * stride * size for length, stride in zip(tensor.shape, tensor.stride, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + size


class Emulator:
    """One process serves every call, since QEMU takes longer to translate the code than to run it."""

    def __init__(self, folder):
        self.folder, self.libraries, self.process = folder, 0, None
        include = Path(moe_hal.__file__).parent / "csrc" / "cpu"
        source = Path(__file__).with_name("replay.c")
        subprocess.run([COMPILER, f"-I{include}", source, "-o", folder / "replay", "-ldl"], check=True)
        with open(folder / "memory", "w+b") as file:
            file.truncate(SIZE)
            self.memory = mmap.mmap(file.fileno(), SIZE)

    def close(self):
        if self.process:
            self.process.communicate()
            self.process = None

    def load(self, ffi, binary):
        """Replaces the backend's loader."""
        self.libraries += 1
        (self.folder / f"{self.libraries}.so").write_bytes(binary)
        return EmulatedLibrary(self, ffi, self.libraries)

    def ask(self, library, function, threads=0, linears=()):
        command = [QEMU, "-L", "/usr/aarch64-linux-gnu", "-cpu", "max", "replay", "memory", str(ADDRESS), str(SIZE)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = self.process or subprocess.Popen(command, cwd=self.folder, **pipes)
        print(f"./{library}.so", function, threads, len(linears), *linears, file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            self.close()
            raise RuntimeError(f"{function} crashed under QEMU")
        return answer.strip()

    def call(self, ffi, library, function, arguments, team):
        end, copies = ffi.sizeof(arguments[0]), []
        for tensor in structs_in(ffi, arguments[0], "Tensor"):
            if tensor.address:
                low, high = byte_span(ffi, tensor)
                host = ffi.buffer(ffi.cast("char *", tensor.address + low), high - low)
                start = end + (tensor.address + low - end) % 64  # the same alignment
                end = start + len(host)
                self.memory[start:end] = host
                copies.append((host, slice(start, end)))
                tensor.address = ADDRESS + start - low
        self.memory[: ffi.sizeof(arguments[0])] = ffi.buffer(arguments)
        base = ffi.cast("char *", arguments)
        linears = [
            f"{ffi.cast('char *', ffi.addressof(linear, 'matmul')) - base} ./{linear.matmul}.so"
            for linear in structs_in(ffi, arguments[0], "Linear")
            if linear.matmul
        ]
        status = int(self.ask(library, function, team.threads, linears))
        # Inputs may be read-only, and may be the same memory as a result.
        for host, place in [(host, place) for host, place in copies if self.memory[place] != host[:]]:
            host[:] = self.memory[place]
        return status


class EmulatedLibrary:
    def __init__(self, emulator, ffi, index):
        self.emulator, self.ffi, self.index = emulator, ffi, index

    def moe_matmul(self):
        return self.index

    def moe_instruction_set(self):
        return self.ffi.new("char[]", self.emulator.ask(self.index, "moe_instruction_set").encode())

    def __getattr__(self, name):
        if not name.startswith("moe_"):
            return getattr(self.ffi.dlopen(None), name)  # a member of an enum
        if name.startswith("moe_multiplies_"):
            return lambda: int(self.emulator.ask(self.index, name))
        signature = f"int({name.removeprefix('moe_').title().replace('_', '')}Args *, Team *)"
        return self.ffi.callback(signature, lambda *both: self.emulator.call(self.ffi, self.index, name, *both), -1)
