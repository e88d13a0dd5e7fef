"""Which cards the kernels are written for, and what a framework says of a card.

Facts come from the framework because DTK lays out and numbers HIP's device properties differently than ROCm does.
"""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from moe_hal.plugin import Device, Framework, KernelUnavailable

# What csrc/hip/matrix_step.cuh has a step for: MFMA on AMD's, and MMAC on Hygon's.
WITH_MATRIX_STEP = ("gfx90a", "gfx942", "gfx950", "gfx928", "gfx936", "gfx938")
TARGETS = ("gfx906", "gfx908", "gfx926", *WITH_MATRIX_STEP)  # all have waves of 64 lanes

# Paddle gives a card's name and not its target. The first match counts.
_TARGET_BY_NAME = {
    r"Z100|MI[56]0\b|Device 66a1": "gfx906",
    r"K100[-_ ]?AI": "gfx928",
    r"K100\b": "gfx926",
    r"BW1101": "gfx938",
    r"BW1000\b|BW$": "gfx936",
    r"MI100": "gfx908",
    r"MI2[15]0": "gfx90a",
    r"MI3[02]\d": "gfx942",
    r"MI35\d": "gfx950",
}


class Card(NamedTuple):
    target: str  # without its features, so that the code loads whichever way they are set
    compute_units: int


def _target_named(name: str) -> str:
    for pattern, target in _TARGET_BY_NAME.items():
        if re.search(rf"\b(?:{pattern})", name, re.IGNORECASE):
            return target
    raise KernelUnavailable(
        f"the target of the card {name!r} is not known; set MOE_HAL_HIP_TARGET to the gfx name that rocminfo prints"
    )


def card_of(fw: Framework, device: Device) -> Card:
    properties = fw.gpu_properties(device)
    stated = getattr(properties, "gcnArchName", "") or os.environ.get("MOE_HAL_HIP_TARGET")
    return Card((stated or _target_named(properties.name)).partition(":")[0], properties.multi_processor_count)
