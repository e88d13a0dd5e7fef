"""A stand-in for libcuda, so that the CUDA backend's real host code runs on CPU tensors.

It runs no kernel. It records each launch, and refuses what the driver API's documented limits rule out.
"""

import functools
import itertools
import struct
from typing import NamedTuple

import moe_hal as mh
from moe_hal._dispatch import dispatcher
from moe_hal.backends._gpu import program
from moe_hal.backends.cuda import _driver, _nvrtc, _tma

# SMs, L2 and a block's shared memory, by compute capability: an A100, L40S, H100, B200 and RTX 5090.
CARDS = {
    80: (108, 40 << 20, 163 << 10),
    89: (142, 96 << 20, 99 << 10),
    90: (132, 50 << 20, 227 << 10),
    100: (148, 126 << 20, 227 << 10),
    120: (170, 96 << 20, 99 << 10),
}
_SM_COUNT, _L2_BYTES, _MAJOR, _MINOR, _SHARED_BYTES = 16, 38, 75, 76, 97
_MAX_DYNAMIC_SHARED = 8

_contexts = itertools.count(1)


class Variant(NamedTuple):
    """A kernel as it is compiled and configured, whatever its grid."""

    program: program.Program
    architecture: str
    entry: str
    dynamic_shared_bytes: int

    def __str__(self):
        return f"{self.program.source}:{self.entry}"


class Launched(NamedTuple):
    variant: Variant
    blocks: int
    overlaps: bool
    fields: dict  # of its argument, by dotted name. A tensor map gives its address.


def _fields(struct, prefix=""):
    """Read by cffi, and so apart from the code that packed them."""
    for name, field in _driver.ffi.typeof(struct).fields:
        value = getattr(struct, name)
        if field.type.cname == "struct TensorMap":
            yield prefix + name, int.from_bytes(_driver.ffi.buffer(value.opaque)[:8], "little")
        elif field.type.kind == "struct":
            yield from _fields(value, f"{prefix}{name}.")
        else:
            yield prefix + name, _driver.address_of(value) if field.type.kind == "pointer" else value


def _pointer_to(params):
    return _tma.HEADER.ffi.typeof(f"struct {params.name}*")


def _read(address, size):
    return bytes(_driver.ffi.buffer(_driver.ffi.cast("char*", address), size))


def _answer(pointer, value):
    pointer[0] = value
    return 0


class StandInDriver:
    def __init__(self, capability, sm_count=None, version=13000):
        self.capability, self.context, self.version = capability, next(_contexts), version
        usual_sm_count, self.l2_bytes, self.shared_bytes = CARDS[capability]
        self.sm_count = sm_count or usual_sm_count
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

        def binary_of(runtime, wanted, architecture):
            name = str(id(wanted)).encode()
            asked[name] = wanted, architecture
            return name

        def load_module(module, image):
            self.modules.append(asked[image])
            return _answer(module, len(self.modules) - 1)

        monkeypatch.setattr(program, "binary_of", binary_of)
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
        sizes = {_SM_COUNT: self.sm_count, _L2_BYTES: self.l2_bytes, _SHARED_BYTES: self.shared_bytes}
        return _answer(value, {**sizes, _MAJOR: major, _MINOR: minor}[attribute])

    def cuDriverGetVersion(self, version):
        return _answer(version, self.version)

    def cuGetErrorString(self, status, text):
        return 1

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
        assert variant.program.params_bytes <= _driver.MAX_PARAM_BYTES, "packing would cut the argument short"
        (params,) = struct.unpack("P", _read(parameter_list, 8))
        argument = _driver.ffi.cast(_pointer_to(variant.program.params), params)[0]
        (attributes,) = struct.unpack("I", _read(config + 48, 4))
        self.launches.append(Launched(variant, x, attributes == 1, dict(_fields(argument))))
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

    def cuTensorMapReplaceAddress(self, result, address):
        assert result % 64 == 0 and address % 16 == 0
        return _answer(_driver.ffi.cast("uintptr_t*", result), address)
