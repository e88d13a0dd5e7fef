"""A stand-in for libcuda, so that the CUDA backend's real host code runs on CPU tensors.

It runs no kernel. It records each launch, and refuses what the driver API's documented limits rule out.
"""

import functools
import itertools
import struct
from typing import NamedTuple

import moe_hal as mh
from moe_hal._dispatch import dispatcher
from moe_hal.backends.cuda import _driver, _nvrtc, _program

PORTABLE_SHARED_BYTES = 99 * 1024
_HOPPER_SHARED_BYTES = 227 * 1024
_SM_COUNT, _L2_BYTES, _MAJOR, _MINOR = 16, 38, 75, 76
_MAX_DYNAMIC_SHARED = 8

# The backend's caches are keyed by context, so a new one per stand-in keeps tests, and any real GPU, apart.
_contexts = itertools.count(1)


class Variant(NamedTuple):
    """A kernel as it is compiled and configured, whatever its grid."""

    program: _program.Program
    architecture: str
    entry: str
    dynamic_shared_bytes: int

    def __str__(self):
        return f"{self.program.source}:{self.entry}"


class Launched(NamedTuple):
    variant: Variant
    params: bytes


def _read(address, size):
    return bytes(_driver.ffi.buffer(_driver.ffi.cast("char*", address), size))


def _answer(pointer, value):
    pointer[0] = value
    return 0


class StandInDriver:
    def __init__(self, capability):
        self.capability, self.context = capability, next(_contexts)
        self.shared_bytes = _HOPPER_SHARED_BYTES if capability == 90 else PORTABLE_SHARED_BYTES
        self.launches, self.modules = [], []
        self._functions, self._allowed_shared, self._context_stack = [], {}, [0]

    def install(self, monkeypatch, fw):
        """Make `fw`'s CPU tensors pass for this card's."""
        monkeypatch.setattr(_driver, "library", lambda: self)
        monkeypatch.setattr(_driver, "gpu_numbered", functools.cache(_driver.gpu_numbered.__wrapped__))
        monkeypatch.setattr(dispatcher, "platform_of", lambda tensor: mh.Platform("cuda"))
        monkeypatch.setattr(type(fw), "stream", staticmethod(lambda device: 0))
        return self

    def defer_compiling(self, monkeypatch):
        """Note which programs are asked for, and leave it to the test to compile those it wants."""
        asked = {}

        def cubin_of(program, architecture):
            name = str(id(program)).encode()
            asked[name] = program, architecture
            return name

        def load_module(module, image):
            self.modules.append(asked[image])
            return _answer(module, len(self.modules) - 1)

        monkeypatch.setattr(_program, "cubin_of", cubin_of)
        monkeypatch.setattr(_nvrtc, "version", lambda: "deferred")
        self.cuModuleLoadData = load_module
        return self

    def launched_by(self, op, *args, **kwargs):
        self.launches = []
        op(*args, **kwargs)
        return frozenset(launch.variant for launch in self.launches)

    def cuInit(self, flags):
        return 0

    def cuDeviceGet(self, device, ordinal):
        return _answer(device, ordinal)

    def cuDeviceGetAttribute(self, value, attribute, device):
        major, minor = divmod(self.capability, 10)
        sms, l2 = (132, 50 << 20) if major == 9 else (108, 40 << 20)
        return _answer(value, {_SM_COUNT: sms, _L2_BYTES: l2, _MAJOR: major, _MINOR: minor}[attribute])

    def cuDevicePrimaryCtxRetain(self, context, device):
        return _answer(context, self.context)

    def cuCtxGetCurrent(self, context):
        return _answer(context, self._context_stack[-1])

    def cuCtxPushCurrent_v2(self, context):
        self._context_stack.append(context)
        return 0

    def cuCtxPopCurrent_v2(self, context):
        return _answer(context, self._context_stack.pop())

    def cuModuleGetFunction(self, function, module, name):
        self._functions.append((*self.modules[module], name.decode()))
        return _answer(function, len(self._functions) - 1)

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute == _MAX_DYNAMIC_SHARED:
            assert value <= self.shared_bytes
            self._allowed_shared[function] = value
        return 0

    def cuLaunchKernelEx(self, config, function, parameter_list, extra):
        assert self._context_stack[-1] == self.context
        x, y, z, threads, *_, shared = struct.unpack("7I", _read(config, 28))
        assert 0 < x < 1 << 31 and 0 < y < 1 << 16 and 0 < z < 1 << 16
        assert 0 < threads <= 1024
        assert shared <= self._allowed_shared.get(function, 48 * 1024)
        variant = Variant(*self._functions[function], shared)
        (params,) = struct.unpack("P", _read(parameter_list, 8))
        self.launches.append(Launched(variant, _read(params, dict(variant.program.constants)["PARAM_BYTES"])))
        return 0

    def cuTensorMapEncodeTiled(self, result, dtype, rank, address, sizes, strides, box, steps, _, swizzle, *rest):
        assert self.capability >= 90
        assert result % 64 == 0 and address % 16 == 0
        assert all(0 < size <= 1 << 32 for size in sizes)
        assert all(stride % 16 == 0 and stride < 1 << 40 for stride in strides)
        assert all(0 < size <= 256 for size in box)
        row_bytes = box[0] * (1, 2, 4)[dtype]
        assert row_bytes % 16 == 0 and (not swizzle or row_bytes <= 16 << swizzle)
        return _answer(_driver.ffi.cast("uintptr_t*", result), address)
