"""The weight formats that the GPU kernels read, as the few parameters that csrc/gpu/linear.cuh knows them by."""

from __future__ import annotations

from typing import NamedTuple


class DeviceFormat(NamedTuple):
    """`header` in csrc/gpu/formats decodes the values. The other fields name the part of a `Linear` in that role."""

    header: str
    block_scales: str | None = None
    output_scales: str | None = None


FORMATS = {
    "dense": DeviceFormat("dense"),
    "int8": DeviceFormat("int8", output_scales="scale"),
    "fp8_block": DeviceFormat("fp8", block_scales="scale"),
}
WITHOUT_FP8 = tuple(name for name, format in FORMATS.items() if format.header != "fp8")
