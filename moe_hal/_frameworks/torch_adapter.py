"""PyTorch tensors."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import ml_dtypes  # noqa: F401  (registers "bfloat16" and "float8_e4m3fn" with NumPy)
import numpy as np
import torch

from moe_hal._frameworks import torch_devices, torch_repeats
from moe_hal._frameworks.base import CPU, ITEM_SIZE, Device, Framework, RowAllocator, Tensor, reach

_DTYPES = {name: getattr(torch, name) for name in ITEM_SIZE}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# NumPy and PyTorch exchange these as integers of the same width.
_CARRIERS = {"bfloat16": "int16", "float8_e4m3fn": "uint8"}

_RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])
# How Inductor's code allocates on the current CUDA device and on the CPU. It skips argument parsing and the dispatcher.
_quick_empty = getattr(getattr(torch._C._dynamo, "guards", None), "_empty_strided_cuda", None)
_quick_host_empty = getattr(getattr(torch._C._dynamo, "guards", None), "_empty_strided_cpu", None)


@functools.cache
def _nvidia_generation(device: Device) -> int:
    """The major compute capability, or 0 for anything but an NVIDIA GPU."""
    return int(torch.cuda.get_device_capability(device.ordinal)[0]) if torch_devices.hardware(device) == "nvidia" else 0


def _shortens_float32(tensor: Tensor) -> bool:
    """Whether the caller lets fp32 matmuls on this device run in TF32 or bf16."""
    if not (tensor.is_cuda or tensor.is_cpu):
        return False
    if _RELEASE < (2, 9):
        return bool(torch.get_float32_matmul_precision() != "highest")
    # The older getter raises once the per-backend settings have been used.
    backend = torch.backends.cuda if tensor.is_cuda else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ("ieee", "none")


def _multiplies_in_float32(tensor: Tensor) -> bool:
    if tensor.dtype == torch.float16 and tensor.is_cuda:
        return bool(_RELEASE >= (2, 7) and torch.backends.cuda.matmul.allow_fp16_accumulation)
    return bool(tensor.dtype == torch.float32 or tensor.is_cpu)


def _has_float64(device: Device) -> bool:
    """Other hardware that poses as CUDA may have none."""
    return _nvidia_generation(device) > 0 or torch_devices.hardware(device) in ("cpu", "rocm")


def _bfloat16_terms(tensor: Tensor) -> list[Tensor]:
    """Three fp32 tensors that add up to `tensor`, and that neither TF32 nor bf16 would shorten."""
    terms = []
    for _ in range(3):
        terms.append((tensor.view(torch.int32) & -(1 << 16)).view(torch.float32))
        tensor = tensor - terms[-1]
    return terms


def _as_bytes(tensor: Tensor) -> Tensor:
    """Many devices have no indexing kernels for fp8."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


def _fits_storage(tensor: Tensor) -> bool:
    """A storage can be resized under its views, which keep their shapes, and may keep an address that is not null."""
    count = tensor.numel() if tensor.is_contiguous() else reach(tensor.shape, tensor.stride())
    return bool(not count or (tensor.storage_offset() + count) * tensor.itemsize <= tensor.untyped_storage().nbytes())


class TorchFramework(Framework):
    name = "torch"
    version = str(torch.__version__)
    tensor_type = torch.Tensor

    device = staticmethod(torch_devices.device_of)
    is_capturing = staticmethod(torch_devices.is_capturing)
    _recognizer = staticmethod(torch_repeats.recognizer)
    _least_size = staticmethod(torch.sym_min)
    fits_storage = staticmethod(_fits_storage)
    is_negated = staticmethod(torch.Tensor.is_neg)
    mark_written = staticmethod(torch.autograd.graph.increment_version)
    pointer = staticmethod(torch.Tensor.data_ptr)
    accelerators = staticmethod(torch_devices.accelerators)
    gpu_properties = staticmethod(torch_devices.properties)
    stream = staticmethod(torch_devices.stream)
    synchronize = staticmethod(torch_devices.synchronize)

    def cpu_threads(self) -> int:
        return int(torch.get_num_threads())  # which weighs OMP_NUM_THREADS, the affinity and set_num_threads

    def openmp_runtime(self) -> ctypes.CDLL:
        return ctypes.CDLL(None)  # PyTorch puts it in the global scope

    def signature(self, tensor: Tensor) -> tuple[object, ...]:
        grad = tensor.requires_grad and torch.is_grad_enabled()
        pointer = tensor.data_ptr()
        alignment = pointer & 15 if pointer else None
        # With no offset, the storage's size settles whether the tensor fits, and is quicker to get than the answer.
        room = (_fits_storage(tensor),) if tensor.storage_offset() else tensor.untyped_storage().nbytes()
        return (
            type(tensor),
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.device,
            alignment,
            grad,
            room,
            tensor.is_neg(),
        )

    def split_signature(self, tensor: Tensor) -> tuple[int, tuple[object, ...]]:
        grad = tensor.requires_grad and torch.is_grad_enabled()
        pointer, shape = tensor.data_ptr(), tensor.shape
        alignment = pointer & 15 if pointer else None
        # Slicing a shape is slow. The strides tell how many axes there are, and no call with more than two is valid.
        strides = tensor.stride()
        is_whole = not tensor.storage_offset() and tensor.is_contiguous()
        return shape[0], (
            type(tensor),
            len(strides) > 1 and shape[1],
            strides,
            tensor.dtype,
            tensor.device,
            alignment,
            grad,
            tensor.nbytes <= tensor.untyped_storage().nbytes() if is_whole else _fits_storage(tensor),
            tensor.is_neg(),
        )

    def dtype(self, tensor: Tensor) -> str:
        return _NAMES.get(tensor.dtype) or str(tensor.dtype).removeprefix("torch.")

    def strides(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(tensor.stride())

    def has_address(self, tensor: Tensor) -> bool:
        return bool(tensor.untyped_storage().data_ptr()) or torch_devices.hardware(self.device(tensor)) != "gaudi"

    def is_plainly_stored(self, tensor: Tensor) -> bool:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta or tensor.is_nested:
            return False
        try:
            return bool(tensor.data_ptr()) and _fits_storage(tensor)
        except RuntimeError:  # it has no storage
            return False

    def is_contiguous(self, tensor: Tensor) -> bool:
        return bool(tensor.is_contiguous())

    def needs_grad(self, tensor: Tensor) -> bool:
        return bool(tensor.requires_grad and torch.is_grad_enabled())

    def empty(self, shape: Sequence[int], dtype: str, like: Tensor) -> Tensor:
        # PyTorch parses separate sizes faster than a sequence of them.
        return like.new_empty(*shape, dtype=_DTYPES[dtype]) if shape else like.new_empty((), dtype=_DTYPES[dtype])

    def _quick_allocator(self, row_shape: tuple[int, ...], dtype: str, like: Tensor) -> RowAllocator | None:
        if type(like) is not torch.Tensor:
            return None
        strides, kind = tuple(math.prod(row_shape[axis:]) for axis in range(len(row_shape) + 1)), _DTYPES[dtype]
        if _quick_host_empty is not None and like.is_cpu:
            return lambda rows, like: _quick_host_empty((rows, *row_shape), strides, kind)
        if _quick_empty is None or not like.is_cuda:
            return None
        ordinal, current = like.device.index, torch._C._cuda_getDevice
        return lambda rows, like: (
            _quick_empty((rows, *row_shape), strides, kind)
            if current() == ordinal
            else self.empty((rows, *row_shape), dtype, like)
        )

    def zeros(self, shape: Sequence[int], dtype: str, like: Tensor) -> Tensor:
        return like.new_zeros(shape, dtype=_DTYPES[dtype])

    def _reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return tensor.reshape(*shape)  # as in `empty`

    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous()

    def clone(self, tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(_DTYPES[dtype])

    def copy_into(self, target: Tensor, source: Tensor) -> None:
        target.detach().copy_(source)

    def detach(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def from_numpy(self, array: Any, device: Device = CPU) -> Tensor:
        name = array.dtype.name
        array = np.require(array, requirements=["C", "W"])
        return torch.from_numpy(array.view(_CARRIERS.get(name, name))).view(_DTYPES[name]).to(str(device))

    def to_numpy(self, tensor: Tensor) -> Any:
        name = self.dtype(tensor)
        return tensor.detach().cpu().resolve_neg().view(_DTYPES[_CARRIERS.get(name, name)]).numpy().view(name)

    def plain_arithmetic(self, like: Tensor) -> AbstractContextManager[object]:
        kind = like.device.type
        # torch.compile cannot trace the general question in PyTorch 2.11.
        has_autocast = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
        is_on = has_autocast and torch.is_autocast_enabled(kind)
        return torch.autocast(kind, enabled=False) if is_on else nullcontext()

    def arange(self, count: int, like: Tensor) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=like.device)

    def full(self, shape: Sequence[int], value: float, dtype: str, like: Tensor) -> Tensor:
        return like.new_full(shape, value, dtype=_DTYPES[dtype])

    def concat(self, tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
        return torch.cat([_as_bytes(tensor) for tensor in tensors], axis).view(tensors[0].dtype)

    def transpose(self, tensor: Tensor) -> Tensor:
        return tensor.mT

    def take(self, tensor: Tensor, index: Tensor) -> Tensor:
        taken = _as_bytes(tensor).index_select(0, index.reshape(-1))
        return taken.view(tensor.dtype).reshape(*index.shape, *tensor.shape[1:])

    def where(self, mask: Tensor, chosen: Tensor, otherwise: Tensor | float) -> Tensor:
        if not isinstance(otherwise, torch.Tensor):
            otherwise = chosen.new_full((), otherwise)
        return torch.where(mask, chosen, otherwise)

    def clip(self, tensor: Tensor, low: float | None, high: float | None) -> Tensor:
        return tensor.clamp(low, high)

    def sum(self, tensor: Tensor, axis: int = -1) -> Tensor:
        return tensor.sum(axis, keepdim=True)

    def max(self, tensor: Tensor, axis: int = -1) -> Tensor:
        return tensor.amax(axis, keepdim=True)

    def sigmoid(self, tensor: Tensor) -> Tensor:
        return tensor.sigmoid()

    def softmax(self, tensor: Tensor) -> Tensor:
        return tensor.softmax(-1)

    def softplus(self, tensor: Tensor) -> Tensor:
        return torch.nn.functional.softplus(tensor)

    def sqrt(self, tensor: Tensor) -> Tensor:
        return tensor.sqrt()

    def erf(self, tensor: Tensor) -> Tensor:
        return tensor.erf()

    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
        multiply, b = torch.mm if a.ndim == 2 else torch.bmm, b.mT if transpose_b else b
        if _multiplies_in_float32(a):
            if not _shortens_float32(a):
                return multiply(a.float(), b.float())
            # The setting is process-wide, so switching it off here would race with other threads.
            if _has_float64(self.device(a)):
                return multiply(a.double(), b.double()).float()
            left, right = _bfloat16_terms(a.float()), _bfloat16_terms(b.float())
            # Smallest first. The three products that are left out are as small as fp32's rounding.
            return sum(multiply(left[i], right[order - i]) for order in (2, 1, 0) for i in range(order + 1))
        if self.matmul_keeps_float32(a):
            # With a half result, cuBLAS may also add its partial sums in half.
            return multiply(a, b, out_dtype=torch.float32)
        return multiply(a, b).float()

    def matmul_keeps_float32(self, a: Tensor) -> bool:
        if _multiplies_in_float32(a):
            return True
        return _RELEASE >= (2, 8) and _nvidia_generation(self.device(a)) >= 8

    def cumsum(self, tensor: Tensor) -> Tensor:
        return tensor.cumsum(-1, dtype=torch.int32)

    def can_sort(self, like: Tensor) -> bool:
        return like.device.type in ("cpu", "cuda", "xpu")

    def argsort(self, tensor: Tensor) -> Tensor:
        return tensor.argsort(dim=-1, stable=True).int()

    def can_grouped_matmul(self, weights: Tensor) -> bool:
        # Anywhere else torch._grouped_mm is a loop that reads the offsets on the host.
        if _RELEASE < (2, 9) or weights.dtype != torch.bfloat16:
            return False
        experts, height, width = weights.shape
        is_packed = weights.stride() == (height * width, width, 1) and weights.data_ptr() % 16 == 0
        fits = experts < 1024 and height % 8 == 0 and width % 8 == 0
        return bool(is_packed and fits and _nvidia_generation(self.device(weights)) in (9, 10))

    def grouped_matmul(self, rows: Tensor, weights: Tensor, ends: Tensor, transpose_b: bool) -> Tensor:
        if rows.stride() != (rows.shape[1], 1) or rows.data_ptr() % 16:
            rows = self.clone(rows)
        return torch._grouped_mm(rows, weights.mT if transpose_b else weights, offs=self.clone(ends))


ADAPTER = TorchFramework()
