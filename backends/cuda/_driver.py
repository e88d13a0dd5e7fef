"""The CUDA runtime: the few calls of the driver API that it needs. It knows only pointers and streams."""

from __future__ import annotations

import functools
import struct
import threading
from collections.abc import Callable, Iterable
from typing import Any, cast

import cffi

from moe_hal.backends._gpu.runtime import Geometry, Gpu, Launch, Runtime
from moe_hal.backends.cuda import _nvrtc
from moe_hal.plugin import KernelUnavailable

ffi = cffi.FFI()
# Handles and pointers are declared as integers, which cffi passes fastest.
ffi.cdef("""
int cuInit(unsigned flags);
int cuDriverGetVersion(int* version);
int cuGetErrorString(int status, const char** text);
int cuDeviceGet(int* device, int ordinal);
int cuDeviceGetAttribute(int* value, int attribute, int device);
int cuDevicePrimaryCtxRetain(uintptr_t* context, int device);
int cuCtxGetCurrent(uintptr_t* context);
int cuCtxPushCurrent_v2(uintptr_t context);
int cuCtxPopCurrent_v2(uintptr_t* context);
int cuModuleLoadData(uintptr_t* module, const char* image);
int cuModuleGetFunction(uintptr_t* function, uintptr_t module, const char* name);
int cuFuncSetAttribute(uintptr_t function, int attribute, int value);
int cuLaunchKernelEx(uintptr_t config, uintptr_t function, uintptr_t params, uintptr_t extra);
int cuTensorMapEncodeTiled(uintptr_t map, int dtype, uint32_t rank, uintptr_t address, uint64_t* sizes,
                           uint64_t* strides, uint32_t* box, uint32_t* steps, int interleave, int swizzle,
                           int l2_promotion, int fill);
int cuTensorMapReplaceAddress(uintptr_t map, uintptr_t address);
""")

_SM_COUNT, _L2_BYTES, _MAJOR, _MINOR, _SHARED_BYTES = 16, 38, 75, 76, 97  # CUdevice_attribute
_MAX_DYNAMIC_SHARED = 8  # CUfunction_attribute
_OVERLAP_WITH_PREVIOUS = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_CAPTURES_OVERLAP_FROM = 12030  # the first driver whose graphs have an edge for it
# CUresult
_INVALID_VALUE, _OUT_OF_MEMORY = 1, 2
_FOREIGN_BINARY = (200, 209, 222)  # an invalid image, no binary for this GPU, an unsupported PTX version


class DriverError(RuntimeError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@functools.cache
def library() -> Any:
    try:
        return ffi.dlopen("libcuda.so.1")
    except OSError as error:
        raise KernelUnavailable(f"the NVIDIA driver did not load ({error}); install one for CUDA 12 or later") from None


def check(status: int, doing: str) -> None:
    if status:
        text = ffi.new("char**")
        known = library().cuGetErrorString(status, text) == 0
        reason = cast(bytes, ffi.string(text[0])).decode() if known else "unknown"
        message = f"CUDA error {status} while {doing}: {reason}"
        raise MemoryError(message) if status == _OUT_OF_MEMORY else DriverError(message, status)


def _fetch(ctype: str, function: Callable[..., int], doing: str, *args: Any) -> int:
    result = ffi.new(f"{ctype}*")
    check(function(result, *args), doing)
    return int(result[0])


def _unavailable(error: DriverError) -> KernelUnavailable:
    """Only a binary or a request that the driver refuses is sure to fail again."""
    if error.status in _FOREIGN_BINARY:
        advice = "if the driver is older than NVRTC, install moe_hal's `cuda12` extra in place of `cuda`"
        return KernelUnavailable(f"{error}; {advice}")
    return KernelUnavailable(str(error), passing=error.status != _INVALID_VALUE)


@functools.cache
def gpu_numbered(ordinal: int) -> Gpu:
    cuda, doing = library(), f"opening GPU {ordinal}"
    if not hasattr(cuda, "cuTensorMapEncodeTiled"):
        raise KernelUnavailable("the NVIDIA driver is too old; install one for CUDA 12 or later")
    try:
        check(cuda.cuInit(0), doing)
        device = _fetch("int", cuda.cuDeviceGet, doing, ordinal)
        major, minor, sm_count, l2_bytes, shared_bytes = (
            _fetch("int", cuda.cuDeviceGetAttribute, doing, attribute, device)
            for attribute in (_MAJOR, _MINOR, _SM_COUNT, _L2_BYTES, _SHARED_BYTES)
        )
        context = _fetch("uintptr_t", cuda.cuDevicePrimaryCtxRetain, doing, device)
    except DriverError as error:
        raise _unavailable(error) from None
    capability = 10 * major + minor
    architecture = "sm_90a" if capability == 90 else f"sm_{capability}"
    return Gpu(RUNTIME, architecture, capability, sm_count, l2_bytes, shared_bytes, context)


def address_of(memory: Any) -> int:
    return int(ffi.cast("uintptr_t", memory))


# A CUlaunchConfig, and behind it the kernel's argument: the grid's first size, the rest of the launch's shape, the
# stream, and the attributes.
_PARAMS_AT, MAX_PARAM_BYTES = 64, 640
_pack_launch = struct.Struct(f"I28sP{_PARAMS_AT - 40}s{MAX_PARAM_BYTES}s").pack_into


class _Workspace(threading.local):
    """Argument memory, per thread because cffi releases the GIL while the driver reads it."""

    def __init__(self) -> None:
        self.memory = ffi.new("char[]", _PARAMS_AT + MAX_PARAM_BYTES)
        self.parameter_list = ffi.new("uintptr_t*", address_of(self.memory) + _PARAMS_AT)
        self.parts = (
            memoryview(ffi.buffer(self.memory)),
            ffi.new("uintptr_t*"),
            address_of(self.memory),
            address_of(self.parameter_list),
        )


_workspace = _Workspace()
_launch_attribute = ffi.new("char[]", struct.pack("i4xi60x", _OVERLAP_WITH_PREVIOUS, 1))


def in_context(gpu: Gpu, function: Callable[..., int], *args: Any) -> int:
    """The tensors' device need not be the thread's current one, and a new thread has none."""
    cuda, current = library(), _workspace.parts[1]
    cuda.cuCtxGetCurrent(current)
    if current[0] == gpu.context:
        return function(*args)
    check(cuda.cuCtxPushCurrent_v2(gpu.context), "switching devices")
    try:
        return function(*args)
    finally:
        cuda.cuCtxPopCurrent_v2(current)


def _load_module(gpu: Gpu, cubin: bytes) -> int:
    try:
        return _fetch("uintptr_t", functools.partial(in_context, gpu, library().cuModuleLoadData), "loading", cubin)
    except DriverError as error:
        raise _unavailable(error) from None


@functools.cache
def _load_function(gpu: Gpu, module: int, name: str, geometry: Geometry) -> tuple[int, bytes, bytes]:
    """The function, and the parts of its CUlaunchConfig that never change."""
    cuda, doing = library(), f"loading {name}, with {geometry.shared_bytes} bytes of dynamic shared memory"
    try:
        find = functools.partial(in_context, gpu, cuda.cuModuleGetFunction)
        function = _fetch("uintptr_t", find, doing, module, name.encode())
        if geometry.shared_bytes:
            check(in_context(gpu, cuda.cuFuncSetAttribute, function, _MAX_DYNAMIC_SHARED, geometry.shared_bytes), doing)
        overlaps = gpu.capability >= 90 and _fetch("int", cuda.cuDriverGetVersion, doing) >= _CAPTURES_OVERLAP_FROM
    except DriverError as error:
        raise _unavailable(error) from None
    shape = struct.pack("6I", geometry.grid_y, geometry.grid_z, geometry.threads, 1, 1, geometry.shared_bytes)
    return function, shape, struct.pack("PI", address_of(_launch_attribute), overlaps)


def _enqueue(gpu: Gpu, stream: int, launches: Iterable[Launch]) -> None:
    cuda, (buffer, current, config, parameter_list) = library(), _workspace.parts
    cuda.cuCtxGetCurrent(current)
    launch = cuda.cuLaunchKernelEx
    if current[0] != gpu.context:
        launch = functools.partial(in_context, gpu, launch)
    for (function, shape, attributes), blocks, argument in launches:
        _pack_launch(buffer, 0, blocks, shape, stream, attributes, argument)
        if status := launch(config, function, parameter_list, 0):
            check(status, "launching a kernel")


RUNTIME = Runtime(
    name="cuda",
    lanes=32,
    gpu=lambda fw, device: gpu_numbered(device.ordinal),  # looked up on each use, so that a test can stand in for it
    objection=lambda gpu: f"the GPU is sm_{gpu.capability}, older than sm_80" if gpu.capability < 80 else None,
    compiler=lambda: " ".join(["NVRTC", _nvrtc.version(), *_nvrtc.OPTIONS]),
    compile=lambda architecture, main, files: _nvrtc.compile_source(architecture, main, files)[0],
    load_module=_load_module,
    load_function=_load_function,
    enqueue=_enqueue,
)
