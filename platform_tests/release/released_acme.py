"""The Acme accelerator, from the guide of the release, 314f0b9. It stands for others' code, so never edit it."""

import os

import numpy as np

from moe_hal.plugin import Backend, Device, Evidence, Framework, Kernel, SwigluCall, Tensor, hardware_of


def is_acme(fw: Framework, device: Device) -> bool:
    hardware = hardware_of(fw, device)
    return hardware == "acme" or (hardware == "cpu" and "ACME_SIMULATOR" in os.environ)


def objection(call: SwigluCall) -> str | None:
    if call.activation.kind != "silu":
        return f"it computes silu, not {call.activation.kind}"
    if call.interleaved or call.row_scale is not None:
        return "it takes neither interleaved columns nor a row_scale"
    return None


def swiglu(call: SwigluCall) -> Tensor:
    # A real kernel would hand fw.pointer(x) and fw.stream(device) to the vendor's library here.
    x = call.fw.to_numpy(call.x)
    gate, up = np.split(x.astype(np.float32), 2, axis=1)
    y = gate * np.exp(-np.logaddexp(0, -gate)) * up
    return call.fw.from_numpy(y.astype(x.dtype), call.fw.device(call.x))


BACKEND = Backend(
    "acme",
    kernels=lambda: [Kernel("swiglu", "simulated", swiglu, objection, waits_for_host=True)],
    detect=is_acme,
    priority=10,
    evidence={"numpy": Evidence("stand-in")},
)
