"""The few calls of the CUDA driver API that the backend needs. It knows no framework: only pointers and streams."""

from __future__ import annotations

import functools
import struct
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import cffi

from moe_hal.plugin import KernelUnavailable

ffi = cffi.FFI()
# Handles and pointers are declared as integers, which cffi passes fastest.
ffi.cdef("""
int cuInit(unsigned flags);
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
""")

_SM_COUNT, _MAJOR, _MINOR = 16, 75, 76  # CUdevice_attribute
_MAX_DYNAMIC_SHARED = 8  # CUfunction_attribute
_OVERLAP_WITH_PREVIOUS = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_OUT_OF_MEMORY = 2
_MAP_DTYPES = {1: 0, 2: 1}  # by item size: a copy needs to know no more
_MAP_SWIZZLES = {64: 2, 128: 3}  # by the box's row, in bytes
_L2_PROMOTION_128 = 2
TENSOR_MAP_BYTES = 128


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90
    sm_count: int
    context: int

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def architecture(self) -> str:
        return "sm_90a" if self.is_hopper else f"sm_{self.capability}"


@functools.cache
def library() -> Any:
    try:
        return ffi.dlopen("libcuda.so.1")
    except OSError as error:
        raise KernelUnavailable(f"the NVIDIA driver did not load ({error}); install one for CUDA 12 or later") from None


def _check(status: int, doing: str) -> None:
    if status:
        text = ffi.new("char**")
        known = library().cuGetErrorString(status, text) == 0
        reason = cast(bytes, ffi.string(text[0])).decode() if known else "unknown"
        message = f"CUDA error {status} while {doing}: {reason}"
        raise MemoryError(message) if status == _OUT_OF_MEMORY else RuntimeError(message)


def _fetch(ctype: str, function: Callable[..., int], doing: str, *args: Any) -> int:
    result = ffi.new(f"{ctype}*")
    _check(function(result, *args), doing)
    return int(result[0])


@functools.cache
def gpu_numbered(ordinal: int) -> Gpu:
    cuda, doing = library(), f"opening GPU {ordinal}"
    if not hasattr(cuda, "cuTensorMapEncodeTiled"):
        raise KernelUnavailable("the NVIDIA driver is too old; install one for CUDA 12 or later")
    _check(cuda.cuInit(0), doing)
    device = _fetch("int", cuda.cuDeviceGet, doing, ordinal)
    major, minor, sms = (
        _fetch("int", cuda.cuDeviceGetAttribute, doing, a, device) for a in (_MAJOR, _MINOR, _SM_COUNT)
    )
    return Gpu(10 * major + minor, sms, _fetch("uintptr_t", cuda.cuDevicePrimaryCtxRetain, doing, device))


def _address(memory: Any) -> int:
    return int(ffi.cast("uintptr_t", memory))


class _Workspace(threading.local):
    """Argument memory, per thread because cffi releases the GIL while the driver reads it."""

    PARAMS_AT = 64  # the launch config comes first

    def __init__(self) -> None:
        self.memory = ffi.new("char[]", 1024)
        self.parameter_list = ffi.new("uintptr_t*", _address(self.memory) + self.PARAMS_AT)
        self.parts = (
            ffi.buffer(self.memory),
            ffi.new("uintptr_t*"),
            _address(self.memory),
            _address(self.parameter_list),
        )


_workspace = _Workspace()
_launch_attribute = ffi.new("char[]", struct.pack("i4xi60x", _OVERLAP_WITH_PREVIOUS, 1))


def _in_context(gpu: Gpu, function: Callable[..., int], *args: Any) -> int:
    """The tensors' device need not be the thread's current one, and a new thread has none."""
    cuda, current = library(), ffi.new("uintptr_t*")
    cuda.cuCtxGetCurrent(current)
    if current[0] == gpu.context:
        return function(*args)
    _check(cuda.cuCtxPushCurrent_v2(gpu.context), "switching devices")
    try:
        return function(*args)
    finally:
        cuda.cuCtxPopCurrent_v2(current)


def load_module(gpu: Gpu, cubin: bytes) -> int:
    try:
        return _fetch("uintptr_t", functools.partial(_in_context, gpu, library().cuModuleLoadData), "loading", cubin)
    except RuntimeError as error:
        raise KernelUnavailable(
            f"{error}; if the driver is older than NVRTC, install moe_hal's `cuda12` extra in place of `cuda`"
        ) from None


def find_function(gpu: Gpu, module: int, name: str, shared_bytes: int) -> int:
    cuda, doing = library(), f"loading {name}"
    function = _fetch(
        "uintptr_t", functools.partial(_in_context, gpu, cuda.cuModuleGetFunction), doing, module, name.encode()
    )
    if shared_bytes:
        _check(_in_context(gpu, cuda.cuFuncSetAttribute, function, _MAX_DYNAMIC_SHARED, shared_bytes), doing)
    return function


def launcher(gpu: Gpu, function: int, shape: tuple[int, ...], params: struct.Struct) -> Callable[..., None]:
    """A function of a stream and the kernel's parameters. It is flat, because an op's host time is mostly here.

    `shape` is the grid's three sizes, the block's three, and the bytes of dynamic shared memory.
    """
    # The parameters follow the launch config in memory, so one pack writes both.
    fixed = struct.pack("7I4x", *shape)
    pack = struct.Struct(f"32sP{_Workspace.PARAMS_AT - 40}s{params.format}").pack_into
    rest_of_config = struct.pack("PI", _address(_launch_attribute), gpu.capability >= 90)
    get_context, launch_kernel, context = library().cuCtxGetCurrent, library().cuLaunchKernelEx, gpu.context

    def launch(stream: int, *values: Any) -> None:
        buffer, current, config, parameter_list = _workspace.parts
        pack(buffer, 0, fixed, stream, rest_of_config, *values)
        get_context(current)
        if current[0] == context:
            status = launch_kernel(config, function, parameter_list, 0)
        else:
            status = _in_context(gpu, launch_kernel, config, function, parameter_list, 0)
        if status:
            _check(status, "launching a kernel")

    return launch


class TensorLayout(NamedTuple):
    """A 3-D tensor as TMA reads it. Axes run from the innermost, and strides, of the outer two, are in bytes."""

    item_size: int
    sizes: tuple[int, int, int]
    strides: tuple[int, int]
    box: tuple[int, int]


@functools.lru_cache(maxsize=4096)
def tensor_map(gpu: Gpu, layout: TensorLayout, address: int) -> bytes:
    """A map holds nothing but its arguments, so it stays right for whatever next lives at `address`."""
    memory = ffi.new("char[]", 2 * TENSOR_MAP_BYTES)
    start = _address(memory)
    padding = -start % TENSOR_MAP_BYTES
    status = _in_context(
        gpu,
        library().cuTensorMapEncodeTiled,
        *(start + padding, _MAP_DTYPES[layout.item_size], 3, address),
        *(layout.sizes, layout.strides, (*layout.box, 1), (1, 1, 1)),
        *(0, _MAP_SWIZZLES[layout.box[0] * layout.item_size], _L2_PROMOTION_128, 0),
    )
    _check(status, f"describing {layout}")
    return bytes(ffi.buffer(memory + padding, TENSOR_MAP_BYTES))
