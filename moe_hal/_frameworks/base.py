"""What the library needs from a tensor framework."""

from __future__ import annotations

import ctypes
import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from moe_hal._frameworks.arrays import ArrayOps
from moe_hal._frameworks.arrays import Tensor as Tensor

# Dtypes go by their NumPy and ml_dtypes names in every framework.
FLOATS = ("bfloat16", "float16", "float32")
INDICES = ("int32", "int64")
ITEM_SIZE = {
    "bool": 1,
    "uint8": 1,
    "int8": 1,
    "float8_e4m3fn": 1,
    "int16": 2,
    "bfloat16": 2,
    "float16": 2,
    "int32": 4,
    "float32": 4,
    "int64": 8,
    "float64": 8,
}


class Device(NamedTuple):
    """A device as its framework names it: "cuda" in PyTorch is "gpu" in Paddle. It does not identify a vendor."""

    kind: str
    ordinal: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.ordinal}"


CPU = Device("cpu")
Recognizer = Callable[[Sequence[Tensor | None]], int]
RowAllocator = Callable[[int, Tensor], Tensor]


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last, both included, for strides that are not negative."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class Framework(ArrayOps):
    """One framework's tensors, behind one set of names."""

    name: str
    version: str
    tensor_type: type
    # Whether a function's last bit on a CPU can depend on where in the tensor its argument lies.
    _rounds_by_position = True
    # `min` for sizes, which are symbols while PyTorch traces.
    _least_size: Callable[[Any, Any], Any] = staticmethod(min)

    def has_dtype(self, dtype: str) -> bool:
        """Whether this version has tensors of `dtype`."""
        return dtype in ITEM_SIZE

    def has_kernel(self, name: str, device: Device, dtype: str) -> bool:
        """Whether this build registers the framework's own kernel `name`. Only Paddle keeps such a list."""
        return False

    def _missing_kernels(self, device: Device) -> list[str]:
        """The ops that the composites use, and that the framework would quietly run on the host."""
        return []

    def cpu_threads(self) -> int | None:
        """How many threads the framework's own CPU ops use, if it has a setting for that."""
        return None

    def openmp_runtime(self) -> ctypes.CDLL | None:
        """A library through which to find the symbols of the framework's OpenMP runtime, if it may have one."""
        return None

    # Metadata

    @abstractmethod
    def signature(self, tensor: Tensor) -> tuple[object, ...]:
        """All that checks and dispatch may depend on: type, shape, strides, dtype, device, whether the
        address is a multiple of 16 or null, `fits_storage`, `is_negated` and `needs_grad`. It runs on every call,
        so it must be quick."""

    @abstractmethod
    def split_signature(self, tensor: Tensor) -> tuple[int, tuple[object, ...]]:
        """The size of the first axis, and `signature` without it. It is for tensors of one or two axes."""

    def _recognizer(self, tensors: Sequence[Tensor | None], counted: int) -> Recognizer | None:
        """For the tensors of a valid call, a quick test that passes only for others with their signatures, if any.

        The first `counted` may have any one number of rows above 0. The test gives that number, 1 if `counted` is 0,
        and 0 if it fails.
        """
        return None

    @abstractmethod
    def dtype(self, tensor: Tensor) -> str: ...

    @abstractmethod
    def device(self, tensor: Tensor) -> Device: ...

    @abstractmethod
    def strides(self, tensor: Tensor) -> tuple[int, ...]:
        """In elements."""

    @abstractmethod
    def pointer(self, tensor: Tensor) -> int:
        """The address of the first element."""

    def has_address(self, tensor: Tensor) -> bool:
        """Whether `pointer` means anything. A lazy tensor on Gaudi has no memory until its graph has run."""
        return True

    def fits_storage(self, tensor: Tensor) -> bool:
        """Whether every element lies within the memory that the tensor owns, as far as the framework can tell."""
        return True

    def is_plainly_stored(self, tensor: Tensor) -> bool:
        """A quick yes for the usual tensor, which `check_storage` would pass. A no proves nothing."""
        return False

    def is_negated(self, tensor: Tensor) -> bool:
        """Whether the values are minus what the memory holds, as in PyTorch's `z.conj().imag`. `clone` undoes that."""
        return False

    @abstractmethod
    def is_contiguous(self, tensor: Tensor) -> bool: ...

    @abstractmethod
    def needs_grad(self, tensor: Tensor) -> bool:
        """Whether autograd is recording and would track this tensor."""

    # Devices

    @abstractmethod
    def accelerators(self) -> list[Device]:
        """Every visible device other than the CPU."""

    def gpu_properties(self, device: Device) -> Any:
        """For a CUDA or ROCm device: its `name`, its `multi_processor_count`, and in PyTorch its `gcnArchName`."""
        raise NotImplementedError

    @abstractmethod
    def stream(self, device: Device) -> int:
        """The raw handle of the current stream on `device`."""

    @abstractmethod
    def synchronize(self, device: Device) -> None: ...

    def on_device_of(self, tensor: Tensor) -> AbstractContextManager[object]:
        """A context in which the framework's own ops run on `tensor`'s device. Only Paddle needs telling."""
        return nullcontext()

    def is_capturing(self, device: Device) -> bool:
        """Whether work on `device` is being recorded into a graph, and so cannot be waited for."""
        return False

    # Memory

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: str, like: Tensor) -> Tensor:
        """Uninitialised and contiguous, on `like`'s device."""

    def allocator(self, shape: Sequence[int], dtype: str, like: Tensor) -> Callable[[Tensor], Tensor]:
        """`empty` as a function of `like` alone, for tensors with this one's signature."""
        if not shape:
            return lambda like: self.empty(shape, dtype, like)
        return functools.partial(self._allocator(shape[1:], dtype, like), int(shape[0]))

    def row_allocator(self, columns: int | None, dtype: str, like: Tensor) -> RowAllocator:
        """`allocator` with the number of rows as the first argument. With no `columns` it makes vectors."""
        return self._allocator(() if columns is None else (columns,), dtype, like)

    def _allocator(self, row_shape: Sequence[int], dtype: str, like: Tensor) -> RowAllocator:
        def general(rows: int, like: Tensor) -> Tensor:
            return self.empty((rows, *row_shape), dtype, like)

        quick, replaced = self._quick_allocator(tuple(map(int, row_shape)), dtype, like), vars(self)
        if quick is None:
            return general
        # The conformance suite replaces `empty` to guard what kernels write, also under plans that it did not make.
        return lambda rows, like: (general if "empty" in replaced else quick)(rows, like)

    def _quick_allocator(self, row_shape: tuple[int, ...], dtype: str, like: Tensor) -> RowAllocator | None:
        """A way to allocate beside `like` that takes less time than `empty`, if the framework has one."""
        return None

    @abstractmethod
    def zeros(self, shape: Sequence[int], dtype: str, like: Tensor) -> Tensor: ...

    def _reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """`tensor.reshape(shape)` for one axis or more, by the framework's quickest way."""
        return tensor.reshape(shape)

    @abstractmethod
    def contiguous(self, tensor: Tensor) -> Tensor:
        """`tensor` itself if it is contiguous, else a copy."""

    @abstractmethod
    def clone(self, tensor: Tensor) -> Tensor:
        """A contiguous copy in fresh, aligned memory."""

    @abstractmethod
    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """`tensor` itself if it already has `dtype`."""

    @abstractmethod
    def copy_into(self, target: Tensor, source: Tensor) -> None:
        """Overwrite `target`, which may be a strided view, keeping its address. Autograd sees the write."""

    def mark_written(self, tensor: Tensor) -> None:
        """Tell autograd that the tensor's memory has changed, so that a backward pass that saved it raises."""
        return None

    def get_rows(self, tensor: Tensor, part: slice) -> Tensor:
        """`tensor[part]`, for a tensor that may be fp8, which Paddle cannot always slice."""
        return tensor[part]

    def set_rows(self, target: Tensor, start: int, source: Tensor) -> None:
        """Overwrite `target[start : start + len(source)]`, keeping its address."""
        self.copy_into(target[start : start + source.shape[0]], source)

    @abstractmethod
    def detach(self, tensor: Tensor) -> Tensor:
        """The same memory, outside autograd."""

    @abstractmethod
    def from_numpy(self, array: Any, device: Device = CPU) -> Tensor:
        """A tensor with the array's values, bf16 and fp8 included. It may share the array's memory."""

    @abstractmethod
    def to_numpy(self, tensor: Tensor) -> Any:
        """The values on the host, with ml_dtypes for bf16 and fp8. Waits for the device."""
