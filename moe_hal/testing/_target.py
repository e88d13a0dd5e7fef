"""A framework and a device to test on."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  (registers "bfloat16" and "float8_e4m3fn" with NumPy)
import numpy as np

from moe_hal._contract import ExpertWeights
from moe_hal._dispatch.platform import devices, platform_of_device
from moe_hal._frameworks import CPU, Device, Framework, Tensor, framework_named


@dataclass(frozen=True)
class Target:
    """A framework ("numpy", "paddle" or "torch") and one of its devices."""

    framework: str
    device: Device = CPU

    @property
    def fw(self) -> Framework:
        return framework_named(self.framework)

    @property
    def platform(self) -> str:
        return platform_of_device(self.fw, self.device).name

    def tensor(self, values: Any, dtype: str | None = None) -> Tensor:
        """A copy of an array or list on this target, rounded to `dtype` if one is given."""
        return self.fw.from_numpy(np.array(np.asarray(values), dtype=dtype, order="C"), self.device)

    def weights(self, weights: ExpertWeights) -> ExpertWeights:
        """A copy of NumPy weights on this target."""
        return dataclasses.replace(weights, **{name: self.tensor(array) for name, array in weights.tensors().items()})

    def __str__(self) -> str:
        return f"{self.framework}-{self.device.kind}"


def targets(platform: str | None = None, framework: str | None = None) -> list[Target]:
    """Every installed framework on the CPU and on the first device of each other kind. Imports them all.

    Args:
        platform, framework: Keep only the targets that match.
    """
    first_of_kind = {(fw.name, device.kind): device for fw, device in reversed(devices(platform))}
    return [Target(name, device) for (name, _), device in sorted(first_of_kind.items()) if framework in (None, name)]
