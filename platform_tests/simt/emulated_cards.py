"""Makes CPU tensors pass for a GPU's, so that a backend's real host code launches its real kernels on the emulator."""

import dataclasses
import itertools
import struct

import emulator
from stand_in_driver import StandInDriver, _read
from stand_in_runtime import StandInRuntime, change_backend

from moe_hal.backends.cuda import _sm80
from moe_hal.testing import Target

_NOT_EMULATED = "the emulator has no tensor cores of NVIDIA's"


class EmulatedSm80(StandInDriver):
    machine = emulator.Machine("cuda", "cuda.h", 32)

    def __init__(self):
        super().__init__(80)
        self._seeds = itertools.count(1)

    def install(self, monkeypatch, fw):
        monkeypatch.setattr(_sm80, "MMA", dataclasses.replace(_sm80.MMA, objection=lambda *_: _NOT_EMULATED))
        change_backend(monkeypatch, "cuda")
        return super().install(monkeypatch, fw).defer_compiling(monkeypatch)

    def cuLaunchKernelEx(self, config, function, parameter_list, extra):
        super().cuLaunchKernelEx(config, function, parameter_list, extra)
        program, _, entry, _ = self.launches[-1].variant
        *grid, threads = struct.unpack("4I", _read(config, 16))
        argument = _read(*struct.unpack("P", _read(parameter_list, 8)), program.params_bytes)
        emulator.launch(self.machine, program, entry, grid, threads, argument, next(self._seeds))
        return 0


class EmulatedHip(StandInRuntime):
    def __init__(self, target):
        super().__init__(target)
        self.machine, self._seeds = emulator.Machine("hip", "hip.h", 64, target), itertools.count(1)

    def hipModuleLaunchKernel(self, *arguments):
        super().hipModuleLaunchKernel(*arguments)
        program, entry, grid, threads, *_, argument = self.launches[-1]
        emulator.launch(self.machine, program, entry, grid, threads, argument, next(self._seeds))
        return 0


def backend_of(card):
    return "cuda" if card == "sm_80" else "hip"


def install(monkeypatch, card, framework="numpy", **options):
    """Returns the target whose tensors are now on `card`, which is "sm_80" or a target of HIP's."""
    target = Target(framework)
    (EmulatedSm80() if card == "sm_80" else EmulatedHip(card)).install(monkeypatch, target.fw, **options)
    return target
