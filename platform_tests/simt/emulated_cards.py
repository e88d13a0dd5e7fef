"""Makes CPU tensors pass for a GPU's, so that a backend's real host code launches its real kernels on the emulator."""

import dataclasses
import struct

import emulator
from stand_in_driver import StandInDriver, _read

from moe_hal._dispatch import registry
from moe_hal._frameworks import FRAMEWORKS
from moe_hal.backends.cuda import _sm80
from moe_hal.testing import Target

_NOT_EMULATED = "the emulator has no tensor cores of NVIDIA's"


class EmulatedSm80(StandInDriver):
    machine = emulator.Machine("cuda", "cuda.h", 32)

    def __init__(self):
        super().__init__(80)
        self.launch_count = 0

    def install(self, monkeypatch, fw):
        monkeypatch.setattr(_sm80, "MMA", dataclasses.replace(_sm80.MMA, objection=lambda *_: _NOT_EMULATED))
        return super().install(monkeypatch, fw).defer_compiling(monkeypatch)

    def cuLaunchKernelEx(self, config, function, parameter_list, extra):
        super().cuLaunchKernelEx(config, function, parameter_list, extra)
        program, _, entry, _ = self.launches[-1].variant
        *grid, threads = struct.unpack("4I", _read(config, 16))
        argument = _read(*struct.unpack("P", _read(parameter_list, 8)), program.params_bytes)
        self.launch_count += 1
        emulator.launch(self.machine, program, entry, grid, threads, argument, self.launch_count)
        return 0


# Each card's backend, and what stands in for its driver.
CARDS = {"sm_80": ("cuda", EmulatedSm80)}


def install(monkeypatch, card, framework="numpy"):
    """Returns the target whose tensors are now on `card`.

    The kernels are made to take NumPy's arrays too, so that these tests need no framework installed.
    """
    (name, driver), target = CARDS[card], Target(framework)
    driver().install(monkeypatch, target.fw)
    backend = registry.backends()[name]
    kernels = [dataclasses.replace(kernel, frameworks=FRAMEWORKS) for kernel in backend.kernels()]
    monkeypatch.setitem(registry.backends(), name, dataclasses.replace(backend, kernels=lambda: kernels))
    return target
