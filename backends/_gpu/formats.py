"""The weight formats that the GPU kernels read, as the few parameters that csrc/gpu/linear.cuh knows them by."""

from __future__ import annotations

from typing import NamedTuple


class DeviceFormat(NamedTuple):
    """How the kernels read one format.

    Attributes:
        header: The file in csrc/gpu/formats that decodes its values.
        group_scales, block_scales, output_scales: The part of a `Linear` that has this role, if any.
        scale_type: What the bits of its group scales mean, if their dtype does not say.
        usual_zero: The zero point where none is stored.
    """

    header: str
    group_scales: str | None = None
    block_scales: str | None = None
    output_scales: str | None = None
    scale_type: str | None = None
    usual_zero: int = 0


FORMATS = {
    "dense": DeviceFormat("dense"),
    "int8": DeviceFormat("int8", output_scales="scale"),
    "int8_grouped": DeviceFormat("int8", group_scales="scale"),
    "int4": DeviceFormat("int4", group_scales="scale", usual_zero=8),
    "mxfp4": DeviceFormat("fp4", group_scales="scale", scale_type="e8m0"),
    "nvfp4": DeviceFormat("fp4", group_scales="scale", output_scales="global_scale", scale_type="float8_e4m3fn"),
    "fp8_block": DeviceFormat("fp8", block_scales="scale"),
    "fp8_channel": DeviceFormat("fp8", output_scales="scale"),
    "fp8_tensor": DeviceFormat("fp8", output_scales="scale"),
}
