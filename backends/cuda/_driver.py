"""The few calls of the CUDA driver API that the backend needs. It knows no framework: only pointers and streams."""

from __future__ import annotations

import functools
import struct
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias, cast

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

_SM_COUNT, _L2_BYTES, _MAJOR, _MINOR = 16, 38, 75, 76  # CUdevice_attribute
_MAX_DYNAMIC_SHARED = 8  # CUfunction_attribute
_OVERLAP_WITH_PREVIOUS = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_OUT_OF_MEMORY = 2
_MAP_DTYPES = {1: 0, 2: 1}  # by item size: a copy needs to know no more
_MAP_SWIZZLES = {64: 2, 128: 3}  # by the box's row, in bytes
_L2_PROMOTION_128 = 2  # 256 gains up to 5% for FP8 on an H100, but loses up to 10% on an H200
TENSOR_MAP_BYTES = 128


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90
    sm_count: int
    l2_bytes: int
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

    def attribute(number: int) -> int:
        return _fetch("int", cuda.cuDeviceGetAttribute, doing, number, device)

    return Gpu(
        capability=10 * attribute(_MAJOR) + attribute(_MINOR),
        sm_count=attribute(_SM_COUNT),
        l2_bytes=attribute(_L2_BYTES),
        context=_fetch("uintptr_t", cuda.cuDevicePrimaryCtxRetain, doing, device),
    )


def _address(memory: Any) -> int:
    return int(ffi.cast("uintptr_t", memory))


# A launch with its parameters, ready for any stream: the function, and the bytes before and after the stream's handle
# in a CUlaunchConfig that the parameters follow.
Step: TypeAlias = tuple[int, bytes, bytes]
_PARAMS_AT, _MAX_PARAM_BYTES = 64, 448
_pack_step = struct.Struct(f"32sP{_PARAMS_AT - 40 + _MAX_PARAM_BYTES}s").pack_into


class _Workspace(threading.local):
    """Argument memory, per thread because cffi releases the GIL while the driver reads it."""

    def __init__(self) -> None:
        self.memory = ffi.new("char[]", _PARAMS_AT + _MAX_PARAM_BYTES)
        self.parameter_list = ffi.new("uintptr_t*", _address(self.memory) + _PARAMS_AT)
        self.parts = (
            memoryview(ffi.buffer(self.memory)),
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


def step_maker(gpu: Gpu, function: int, shape: tuple[int, ...], params: struct.Struct) -> Callable[..., Step]:
    """A function of the kernel's parameters.

    `shape` is the grid's three sizes, the block's three, and the bytes of dynamic shared memory.
    """
    assert params.size <= _MAX_PARAM_BYTES
    sizes, pack = struct.pack("7I4x", *shape), params.pack
    attributes = struct.pack("PI", _address(_launch_attribute), gpu.capability >= 90).ljust(_PARAMS_AT - 40, b"\0")
    return lambda *fields: (function, sizes, attributes + pack(*fields))


def enqueue(gpu: Gpu, stream: int, steps: Iterable[Step]) -> None:
    cuda, (buffer, current, config, parameter_list) = library(), _workspace.parts
    cuda.cuCtxGetCurrent(current)
    launch = cuda.cuLaunchKernelEx
    if current[0] != gpu.context:
        launch = functools.partial(_in_context, gpu, launch)
    for function, before, after in steps:
        _pack_step(buffer, 0, before, stream, after)
        if status := launch(config, function, parameter_list, 0):
            _check(status, "launching a kernel")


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
