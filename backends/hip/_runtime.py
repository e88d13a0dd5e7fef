"""The few calls of the HIP runtime that launch a kernel. None takes a struct or an enum, where ROCm and DTK differ."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import cffi

from moe_hal.backends._gpu.runtime import Geometry, Gpu, Launch, Runtime
from moe_hal.backends.hip import _hiprtc, _libraries, _targets
from moe_hal.plugin import Device, Framework, KernelUnavailable

ffi = cffi.FFI()
# Handles are declared as integers, which cffi passes fastest.
ffi.cdef("""
int hipGetDevice(int* ordinal);
int hipSetDevice(int ordinal);
int hipGetLastError(void);
const char* hipGetErrorString(int status);
int hipModuleLoadData(uintptr_t* module, const char* image);
int hipModuleGetFunction(uintptr_t* function, uintptr_t module, const char* name);
int hipModuleLaunchKernel(uintptr_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned shared_bytes, uintptr_t stream, char** params,
                          uintptr_t extra);
""")

_OUT_OF_MEMORY = 2
_LDS_BYTES = 64 << 10
_Result = TypeVar("_Result")

_images: list[bytes] = []  # HIP may read a module's image after it has been loaded


@functools.cache
def library() -> Any:
    path = _libraries.loaded_runtime()
    if path is None:
        raise KernelUnavailable("the framework has loaded no HIP runtime (libamdhip64 or libgalaxyhip)")
    return _libraries.open_library(ffi, path)


def _check(status: int, doing: str, error: type[Exception] = RuntimeError) -> None:
    if status:
        library().hipGetLastError()  # or the framework would take it for its own next kernel's
        reason = cast(bytes, ffi.string(library().hipGetErrorString(status))).decode()
        raise (MemoryError if status == _OUT_OF_MEMORY else error)(f"HIP error {status} while {doing}: {reason}")


@functools.cache
def gpu_of(fw: Framework, device: Device) -> Gpu:
    library()
    card = _targets.card_of(fw, device)
    return Gpu(RUNTIME, card.target, 0, card.compute_units, 0, _LDS_BYTES, context=device.ordinal)


def _objection(gpu: Gpu) -> str | None:
    if gpu.architecture in _targets.TARGETS:
        return None
    return f"the card is {gpu.architecture}, and the kernels are for {', '.join(sorted(_targets.TARGETS))}"


def _on_device(gpu: Gpu, function: Callable[..., _Result], *args: Any) -> _Result:
    """The tensors' device need not be the thread's current one."""
    hip, current = library(), ffi.new("int*")
    hip.hipGetDevice(current)
    if current[0] == gpu.context:
        return function(*args)
    _check(hip.hipSetDevice(gpu.context), "switching devices")
    try:
        return function(*args)
    finally:
        hip.hipSetDevice(current[0])


def _handle_from(gpu: Gpu, function: Callable[..., int], doing: str, *args: Any) -> int:
    handle = ffi.new("uintptr_t*")
    _check(_on_device(gpu, function, handle, *args), doing, KernelUnavailable)
    return int(handle[0])


def _load_module(gpu: Gpu, image: bytes) -> int:
    _images.append(image)
    return _handle_from(gpu, library().hipModuleLoadData, f"loading code for {gpu.architecture}", image)


@functools.cache
def _load_function(gpu: Gpu, module: int, name: str, geometry: Geometry) -> tuple[int, Geometry]:
    return _handle_from(gpu, library().hipModuleGetFunction, f"loading {name}", module, name.encode()), geometry


def _launch_all(stream: int, launches: Iterable[Launch]) -> None:
    launch = library().hipModuleLaunchKernel
    for (function, (threads, shared_bytes, grid_y, grid_z)), blocks, argument in launches:
        if blocks * threads >> 32:  # the card counts a grid's threads in 32 bits, and not every runtime checks
            raise OverflowError(f"the launch has {blocks * threads} threads; HIP takes fewer than 2^32")
        params = [ffi.from_buffer(argument)]
        if status := launch(function, blocks, grid_y, grid_z, threads, 1, 1, shared_bytes, stream, params, 0):
            _check(status, "launching a kernel")


RUNTIME = Runtime(
    name="hip",
    lanes=64,
    gpu=lambda fw, device: gpu_of(fw, device),  # looked up on each use, so that a test can stand in for the card
    objection=_objection,
    compiler=lambda: _hiprtc.identity(),
    compile=_hiprtc.compile_source,
    load_module=_load_module,
    load_function=_load_function,
    enqueue=lambda gpu, stream, launches: _on_device(gpu, _launch_all, stream, launches),
)
