"""What a vendor's driver and compiler must offer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from moe_hal.plugin import Device, Framework

# A loaded function's handle, the blocks along the grid's first axis, and the kernel's packed argument.
Launch: TypeAlias = tuple[Any, int, bytes]


class Geometry(NamedTuple):
    """All of a launch's shape that does not depend on the batch."""

    threads: int
    shared_bytes: int = 0  # dynamic
    grid_y: int = 1
    grid_z: int = 1


@dataclass(frozen=True, eq=False)
class Gpu:
    """One device. A runtime makes each only once, so it compares by identity."""

    runtime: Runtime
    architecture: str  # as the compiler names it
    capability: int  # 90 for sm_90
    sm_count: int
    l2_bytes: int
    shared_bytes: int  # the most that one block may have
    context: int


@dataclass(frozen=True)
class Runtime:
    """Whatever cannot be opened, compiled or loaded raises `KernelUnavailable`.

    Attributes:
        name: Also the folder of csrc that holds the vendor's arch.cuh and kernels.
        lanes: Of a warp. That header calls it WARP_SIZE.
        gpu: Opens a framework's device.
        objection: Why no kernel can run on a device, or None.
        compiler: Names the compiler and its options, for the kernel cache.
        compile: Takes an architecture, the main source and the files that it may include. Returns a module's bytes.
        load_module: Returns a handle, which stays valid for the life of the process.
        load_function: Takes a module, a kernel's name and its geometry. Returns the handle for a `Launch`.
        enqueue: Puts launches on a stream, in order, and waits for nothing.
    """

    name: str
    lanes: int
    gpu: Callable[[Framework, Device], Gpu]
    objection: Callable[[Gpu], str | None]
    compiler: Callable[[], str]
    compile: Callable[[str, str, Mapping[str, str]], bytes]
    load_module: Callable[[Gpu, bytes], int]
    load_function: Callable[[Gpu, int, str, Geometry], Any]
    enqueue: Callable[[Gpu, int, Iterable[Launch]], None]
