"""Paddle tensors, in 2.6 and 3.x."""

from __future__ import annotations

import ctypes
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import ml_dtypes  # noqa: F401  (registers "bfloat16" and "float8_e4m3fn" with NumPy)
import numpy as np
import paddle

from moe_hal._base.errors import UnsupportedError
from moe_hal._frameworks import paddle_devices, paddle_repeats
from moe_hal._frameworks.base import CPU, ITEM_SIZE, Device, Framework, Recognizer, RowAllocator, Tensor, reach

_DTYPES = {name: getattr(paddle, name) for name in ITEM_SIZE if hasattr(paddle, name)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

_HALVES = (paddle.bfloat16, paddle.float16)
_FP8 = _DTYPES.get("float8_e4m3fn")
_HAS_STABLE_SORT = "stable" in inspect.signature(paddle.argsort).parameters
_HAS_STORAGE_SIZE = hasattr(paddle.Tensor, "_holder_size")
# Paddle's CPU softmax raises every logit to within this of the row's largest.
_SOFTMAX_REACH = 64.0
_STRIDE_FLAG = "FLAGS_use_stride_kernel"


def _is_fp8(tensor: Tensor) -> bool:
    return _FP8 is not None and bool(tensor.dtype == _FP8)


def _has_views() -> bool:
    """Whether slices share memory. Devices without stride kernels switch that off, and get copies."""
    return bool(paddle.get_flags(_STRIDE_FLAG)[_STRIDE_FLAG])


def _empty(shape: Sequence[int], dtype: Any, place: Any) -> Tensor:
    if dtype is _FP8 and 0 in shape and place.is_custom_place():
        # A device that lacks the kernel has the CPU make it, and a tensor with no values is never moved back.
        tensor = paddle._C_ops.empty([1], dtype, place)
        tensor.get_tensor()._set_dims(list(shape))
        return tensor
    # paddle.empty can only allocate on the default device in 2.6.
    return paddle._C_ops.empty(list(shape), dtype, place)


def reinterpret(tensor: Tensor, dtype: Any) -> Tensor:
    """The same memory as another dtype of its width, for kernels that move values but lack their dtype."""
    if _has_views():
        return tensor.view(dtype)
    # `view` needs the flag, which is process-wide: switching it on here would hand views to other threads.
    if 0 in tensor.shape:
        return _empty(tensor.shape, dtype, tensor.place)
    alias = paddle._C_ops.empty([1], dtype, tensor.place)
    dense = alias.get_tensor()
    code = dense._dtype()
    dense._share_data_with(tensor.get_tensor())
    # This sets the dtype, and keeps memory that is large enough and in the right place.
    dense._mutable_data(paddle_devices.place_of(paddle_devices.device_of(tensor)), code)
    if alias.data_ptr() != tensor.data_ptr():
        raise UnsupportedError(f"Paddle cannot view memory in {tensor.place} as {dtype} without {_STRIDE_FLAG}")
    return alias


def _assignable(tensor: Tensor) -> Tensor:
    """A separate tensor on the same memory, outside autograd and in a dtype that item assignment takes."""
    if _is_fp8(tensor):
        return reinterpret(tensor.detach(), paddle.int8)
    # detach() shares the very object that holds the address, so moving one would move both.
    return reinterpret(tensor.detach(), tensor.dtype) if tensor.place.is_custom_place() else tensor.detach()


def _take_reinterpreted(tensor: Tensor, index: Tensor) -> Tensor:
    packed = tensor if tensor.is_contiguous() else paddle.assign(tensor)
    if ITEM_SIZE[_NAMES[tensor.dtype]] == 2:
        return reinterpret(paddle.index_select(reinterpret(packed, paddle.bfloat16), index), tensor.dtype)
    return reinterpret(paddle.gather(reinterpret(packed, paddle.uint8), index), tensor.dtype)


def _working_take(tensor: Tensor, index: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    takes: tuple[Callable[[Tensor, Tensor], Tensor], ...] = (paddle.index_select, paddle.gather)
    for take in takes:
        with suppress(RuntimeError):  # no kernel for this dtype
            take(tensor, index)
            return take
    return _take_reinterpreted


@functools.cache
def _cpu_casts_truncate() -> bool:
    """Paddle 2.6 drops the lower bits where it should round, which triples the error of half results."""
    almost_two = paddle.to_tensor([2 - 2**-20], "float32", paddle.CPUPlace())
    return any(almost_two.astype(half).astype("float32").item() != 2 for half in _HALVES)


def _allows_tf32() -> bool:
    if not paddle.is_compiled_with_cuda() or paddle.is_compiled_with_rocm():
        return False
    try:
        return bool(paddle.get_flags("FLAGS_cublas_allow_tf32")["FLAGS_cublas_allow_tf32"])
    except ValueError:  # before that flag, TF32 was on by default
        return True


@contextmanager
def _without_autocast(like: Tensor) -> Iterator[None]:
    with paddle_devices.guard_for(like), paddle.amp.auto_cast(enable=False):
        yield


def _fits_storage(tensor: Tensor) -> bool:
    """For a contiguous tensor, `data_ptr` raises if it does not. Paddle 2.6 does not tell a storage's size."""
    if tensor.is_contiguous() or not _HAS_STORAGE_SIZE:
        return True
    size = reach(tensor.shape, tensor.get_strides()) * tensor.element_size()
    return bool(not size or tensor._offset() + size <= tensor._holder_size())


def _pointer(tensor: Tensor) -> int:
    return tensor.data_ptr() or 0


def _can_copy_bytes(target: Tensor, source: Tensor) -> bool:
    """Whether `copy_`, which needs no kernel, would leave `target` with its address and strides."""
    if (target.shape, target.dtype) != (source.shape, source.dtype) or 0 in source.shape:
        return False
    are_packed = target.is_contiguous() and source.is_contiguous()
    return (are_packed and target.place._equals(source.place)) or not _has_views()


class PaddleFramework(Framework):
    name = "paddle"
    version = str(paddle.__version__)
    tensor_type = paddle.Tensor
    argsort_may_wait = True

    device = staticmethod(paddle_devices.device_of)
    pointer = staticmethod(_pointer)
    fits_storage = staticmethod(_fits_storage)
    has_kernel = staticmethod(paddle_devices.has_kernel)
    on_device_of = staticmethod(paddle_devices.guard_for)
    is_capturing = staticmethod(paddle_devices.is_capturing)
    accelerators = staticmethod(paddle_devices.accelerators)
    gpu_properties = staticmethod(paddle_devices.properties)
    _missing_kernels = staticmethod(paddle_devices.missing_kernels)
    stream = staticmethod(paddle_devices.stream)
    synchronize = staticmethod(paddle_devices.synchronize)

    def __init__(self) -> None:
        # Each gather op covers other dtypes, by version and device. This holds the first that worked.
        self._take_for: dict[tuple[str, Device], Callable[[Tensor, Tensor], Tensor]] = {}

    def has_dtype(self, dtype: str) -> bool:
        return dtype in _DTYPES

    def openmp_runtime(self) -> ctypes.CDLL:
        return ctypes.CDLL(paddle.base.libpaddle.__file__)  # it is among that module's dependencies

    def signature(self, tensor: Tensor) -> tuple[object, ...]:
        pointer = self.pointer(tensor)
        layout = tuple(tensor.shape), self.strides(tensor), pointer & 15 if pointer and _fits_storage(tensor) else None
        return type(tensor), layout, tensor.dtype, self.device(tensor), self.needs_grad(tensor)

    def split_signature(self, tensor: Tensor) -> tuple[int, tuple[object, ...]]:
        pointer, (rows, *rest) = self.pointer(tensor), tensor.shape
        layout = tuple(rest), self.strides(tensor), pointer & 15 if pointer and _fits_storage(tensor) else None
        return rows, (type(tensor), layout, tensor.dtype, self.device(tensor), self.needs_grad(tensor))

    def _recognizer(self, tensors: Sequence[Tensor | None], counted: int) -> Recognizer | None:
        return paddle_repeats.recognizer(tensors, counted, _fits_storage)

    def is_plainly_stored(self, tensor: Tensor) -> bool:
        try:
            return bool(tensor.is_dense() and tensor._is_initialized() and tensor.data_ptr() and _fits_storage(tensor))
        except (RuntimeError, ValueError):
            return False

    def dtype(self, tensor: Tensor) -> str:
        return _NAMES.get(tensor.dtype) or str(tensor.dtype).removeprefix("paddle.")

    def strides(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(tensor.get_strides())

    def is_contiguous(self, tensor: Tensor) -> bool:
        return bool(tensor.is_contiguous())

    def needs_grad(self, tensor: Tensor) -> bool:
        return bool(not tensor.stop_gradient and paddle.is_grad_enabled())

    def empty(self, shape: Sequence[int], dtype: str, like: Tensor) -> Tensor:
        return _empty(shape, _DTYPES[dtype], like.place)

    def _quick_allocator(self, row_shape: tuple[int, ...], dtype: str, like: Tensor) -> RowAllocator | None:
        empty, kind, place = paddle._C_ops.empty, _DTYPES[dtype], like.place
        if not (place.is_gpu_place() or place.is_cpu_place()):
            return None
        return lambda rows, like: empty([rows, *row_shape], kind, place)

    def zeros(self, shape: Sequence[int], dtype: str, like: Tensor) -> Tensor:
        return self.full(shape, 0, dtype, like)

    def _reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        # To Paddle 2.6, a 0 in a new shape means "as before".
        return self.empty(shape, self.dtype(tensor), tensor) if 0 in shape else paddle._C_ops.reshape(tensor, shape)

    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_contiguous() else self.clone(tensor)

    def clone(self, tensor: Tensor) -> Tensor:
        if 0 in tensor.shape:
            return self.empty(tensor.shape, self.dtype(tensor), tensor)
        with self.on_device_of(tensor):
            return paddle.assign(tensor.detach())

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        if tensor.dtype == _DTYPES[dtype]:
            return tensor
        if 0 in tensor.shape:
            return self.empty(tensor.shape, dtype, tensor)
        if _DTYPES[dtype] in _HALVES and tensor.place.is_cpu_place() and _cpu_casts_truncate():
            with np.errstate(all="ignore"):
                return self.from_numpy(self.to_numpy(tensor).astype(dtype))
        with self.on_device_of(tensor):
            return tensor.astype(_DTYPES[dtype])

    def copy_into(self, target: Tensor, source: Tensor) -> None:
        if _can_copy_bytes(target, source):
            with self.on_device_of(target):
                target.detach().copy_(source.detach(), False)
        else:
            self._assign(target, ..., source)
        self.mark_written(target)

    def mark_written(self, tensor: Tensor) -> None:
        tensor._bump_inplace_version()

    def _assign(self, target: Tensor, key: Any, source: Tensor) -> None:
        if 0 in source.shape:
            return
        alias = _assignable(target)
        with self.on_device_of(target):
            alias[key] = _assignable(source)
        if self.pointer(alias) != self.pointer(target):
            # A device that lacks the kernel leaves the result in new memory.
            if not target.is_contiguous():
                raise UnsupportedError(f"Paddle cannot write into a strided view on {self.device(target)}")
            target.detach().copy_(reinterpret(alias, target.dtype), False)

    def get_rows(self, tensor: Tensor, part: slice) -> Tensor:
        if _is_fp8(tensor) and not _has_views():
            return reinterpret(_assignable(tensor)[part], _FP8)
        return tensor[part]

    def set_rows(self, target: Tensor, start: int, source: Tensor) -> None:
        self._assign(target, slice(start, start + source.shape[0]), source)
        self.mark_written(target)

    def detach(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def from_numpy(self, array: Any, device: Device = CPU) -> Tensor:
        name, place = array.dtype.name, paddle_devices.place_of(device)
        array = np.require(array, requirements=["C"])
        if name == "float8_e4m3fn":
            return reinterpret(paddle.to_tensor(array.view("uint8"), place=place), _DTYPES[name])
        return paddle.to_tensor(array.view("uint16") if name == "bfloat16" else array, place=place)

    def to_numpy(self, tensor: Tensor) -> Any:
        return tensor.numpy().view(self.dtype(tensor))

    def plain_arithmetic(self, like: Tensor) -> AbstractContextManager[object]:
        is_on = paddle.base.framework._dygraph_tracer()._amp_level != paddle.base.core.AmpLevel.O0
        return _without_autocast(like) if is_on else paddle_devices.guard_for(like)

    def arange(self, count: int, like: Tensor) -> Tensor:
        # paddle.arange reads its bounds back from the device.
        return self.cumsum(self.full([count], 1, "int32", like)) - 1

    def full(self, shape: Sequence[int], value: float, dtype: str, like: Tensor) -> Tensor:
        if 0 in shape:  # Paddle would leave it on the CPU
            return self.empty(shape, dtype, like)
        return paddle._C_ops.full(list(shape), value, _DTYPES[dtype], like.place)

    def concat(self, tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
        return paddle.concat(list(tensors), axis)

    def transpose(self, tensor: Tensor) -> Tensor:
        return tensor.transpose([*range(tensor.ndim - 2), tensor.ndim - 1, tensor.ndim - 2])

    def take(self, tensor: Tensor, index: Tensor) -> Tensor:
        shape = [*index.shape, *tensor.shape[1:]]
        if 0 in shape:
            return self.empty(shape, self.dtype(tensor), tensor)
        key, index = (self.dtype(tensor), self.device(tensor)), index.reshape([-1])
        if key not in self._take_for:
            self._take_for[key] = _working_take(self.empty([1], key[0], tensor), self.zeros([1], "int32", tensor))
        return self._take_for[key](tensor, index).reshape(shape)

    def where(self, mask: Tensor, chosen: Tensor, otherwise: Tensor | float) -> Tensor:
        dtype = self.dtype(chosen)
        wide = "float32" if chosen.dtype in _HALVES and not chosen.place.is_gpu_place() else dtype
        if not isinstance(otherwise, paddle.Tensor):
            otherwise = self.full([1], otherwise, wide, chosen)
        # paddle.where broadcasts by adding zeros, which loses -0.0 and takes a dozen kernels.
        operands = mask, self.cast(chosen, wide), self.cast(otherwise, wide)
        shape = list(np.broadcast_shapes(*(tuple(operand.shape) for operand in operands)))
        expanded = [t if list(t.shape) == shape else paddle.expand(t, shape) for t in operands]
        return self.cast(paddle.where(*expanded), dtype)

    def abs(self, tensor: Tensor) -> Tensor:
        return paddle.abs(tensor)

    def clip(self, tensor: Tensor, low: float | None, high: float | None) -> Tensor:
        # paddle.clip would put the finite range in place of a missing bound.
        return paddle.clip(tensor, -np.inf if low is None else low, np.inf if high is None else high)

    def sum(self, tensor: Tensor, axis: int = -1) -> Tensor:
        return paddle.sum(tensor, axis, keepdim=True)

    def max(self, tensor: Tensor, axis: int = -1) -> Tensor:
        return paddle.max(tensor, axis, keepdim=True)

    def sigmoid(self, tensor: Tensor) -> Tensor:
        return paddle.nn.functional.sigmoid(tensor)

    def softmax(self, tensor: Tensor) -> Tensor:
        scores = paddle.nn.functional.softmax(tensor, -1)
        if tensor.place.is_gpu_place():
            return scores
        shifted = tensor - self.max(tensor)
        return self.where(shifted >= -_SOFTMAX_REACH, scores, paddle.exp(shifted) * self.max(scores))

    def softplus(self, tensor: Tensor) -> Tensor:
        # Paddle's own adds 1 before the logarithm, which loses the small results.
        return self.clip(tensor, 0.0, None) + paddle.log1p(paddle.exp(-paddle.abs(tensor)))

    def sqrt(self, tensor: Tensor) -> Tensor:
        return paddle.sqrt(tensor)

    def erf(self, tensor: Tensor) -> Tensor:
        return paddle.erf(tensor)

    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
        def multiply(dtype: str) -> Tensor:
            product = paddle.matmul(self.cast(a, dtype), self.cast(b, dtype), transpose_y=transpose_b)
            return self.cast(product, "float32")

        device = self.device(a)
        if a.dtype in _HALVES and device != CPU and paddle_devices.has_kernel("matmul", device, self.dtype(a)):
            # An XPU model that lacks a registered kernel hands it to the CPU, which raises.
            with suppress(RuntimeError):
                return multiply(self.dtype(a))
        # The setting is process-wide, so switching it off here would race with other threads.
        return multiply("float64" if a.place.is_gpu_place() and _allows_tf32() else "float32")

    def matmul_keeps_float32(self, a: Tensor) -> bool:
        return a.dtype not in _HALVES or self.device(a) == CPU

    def cumsum(self, tensor: Tensor) -> Tensor:
        if self.device(tensor).kind == "gpu" and 0 < tensor.size == tensor.shape[-1]:
            # Paddle 2.6 hands a single row to Thrust, which waits for the device. It scans two itself.
            return self.cumsum(paddle.stack([tensor, tensor]))[0]
        return self.cast(paddle.cumsum(tensor, -1), "int32")

    def can_sort(self, like: Tensor) -> bool:
        # On a GPU it sorts a single row with Thrust, which waits for the host.
        return _HAS_STABLE_SORT and not like.place.is_custom_place() and not self.is_capturing(self.device(like))

    def argsort(self, tensor: Tensor) -> Tensor:
        return self.cast(paddle.argsort(tensor, -1, stable=True), "int32")


ADAPTER = PaddleFramework()
