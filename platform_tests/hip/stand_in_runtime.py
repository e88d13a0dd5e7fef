"""A stand-in for the HIP runtime, so that the backend's real host code runs on CPU tensors.

It runs no kernel. It records each launch, and refuses what the runtime's documented limits rule out. It has no call
that waits, allocates or copies, so host code that made one would fail.
"""

import dataclasses
import functools
from typing import NamedTuple

import moe_hal as mh
from moe_hal._dispatch import dispatcher, registry
from moe_hal._frameworks import FRAMEWORKS
from moe_hal.backends._gpu import program
from moe_hal.backends.hip import _hiprtc, _runtime, _targets


class Launched(NamedTuple):
    program: program.Program
    entry: str
    grid: tuple[int, int, int]
    threads: int
    device: int
    stream: int
    argument: bytes

    def __str__(self):
        return f"{self.program.source}:{self.entry}"


def _answer(pointer, value):
    pointer[0] = value
    return 0


def change_backend(monkeypatch, name, **changes):
    """Its kernels are made to take NumPy's arrays too, so that tests need no framework installed."""
    backend = registry.backends()[name]
    kernels = [dataclasses.replace(kernel, frameworks=FRAMEWORKS) for kernel in backend.kernels()]
    monkeypatch.setitem(registry.backends(), name, dataclasses.replace(backend, kernels=lambda: kernels, **changes))


class StandInRuntime:
    def __init__(self, target):
        self.target, self.current_device, self.last_error = target, 0, 0
        self.launches, self.programs, self._modules, self._functions = [], [], [], []

    def install(self, monkeypatch, fw, platform="rocm", trusted=True):
        """Make `fw`'s CPU tensors pass for this card's. Programs are noted, and not compiled."""

        def binary_of(runtime, wanted, target):
            assert target == self.target
            self.programs.append(wanted)
            return str(self.programs.index(wanted)).encode()

        monkeypatch.setattr(_runtime, "library", lambda: self)
        monkeypatch.setattr(_runtime, "gpu_of", functools.cache(_runtime.gpu_of.__wrapped__))
        monkeypatch.setattr(_targets, "card_of", lambda fw, device: _targets.Card(self.target, 120))
        monkeypatch.setattr(_hiprtc, "identity", lambda: "deferred")
        monkeypatch.setattr(program, "binary_of", binary_of)
        monkeypatch.setattr(dispatcher, "platform_of", lambda tensor: mh.Platform(platform))
        monkeypatch.setattr(type(fw), "stream", staticmethod(lambda device: 0))
        change_backend(monkeypatch, "hip", trusted=trusted)
        return self

    def launched_by(self, op, *args, **kwargs):
        self.launches = []
        op(*args, **kwargs)
        return self.launches

    def hipGetDevice(self, ordinal):
        return _answer(ordinal, self.current_device)

    def hipSetDevice(self, ordinal):
        self.current_device = ordinal
        return 0

    def hipGetLastError(self):
        error, self.last_error = self.last_error, 0
        return error

    def hipGetErrorString(self, status):
        return _runtime.ffi.new("char[]", b"the stand-in's error")

    def hipModuleLoadData(self, module, image):
        self._modules.append((self.programs[int(image)], self.current_device))
        return _answer(module, len(self._modules) - 1)

    def hipModuleGetFunction(self, function, module, name):
        self._functions.append((*self._modules[module], name.decode()))
        return _answer(function, len(self._functions) - 1)

    def hipModuleLaunchKernel(self, function, x, y, z, threads, block_y, block_z, shared_bytes, stream, params, extra):
        launched, device, entry = self._functions[function]
        assert device == self.current_device
        assert 0 < threads <= 1024 and (block_y, block_z, shared_bytes, extra) == (1, 1, 0, 0)
        assert 0 < x * threads < 1 << 32 and 0 < y < 1 << 16 and 0 < z < 1 << 16
        (argument,) = params
        packed = _runtime.ffi.buffer(argument)[:]
        self.launches.append(Launched(launched, entry, (x, y, z), threads, device, stream, packed))
        return 0
