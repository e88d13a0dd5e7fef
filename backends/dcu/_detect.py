"""Tells a Hygon DCU from an AMD GPU. Both run ROCm builds of the frameworks."""

from __future__ import annotations

import os
import re
import shutil

from moe_hal.plugin import Device, Framework, hardware_of

# gfx906 is in neither list: it is both Hygon's Z100 and AMD's MI50.
_HYGON = re.compile(r"\bgfx9(26|28|2a|36|38|46)\b|\b(Z100|K100|BW\d|DCU|Hygon)", re.IGNORECASE)
_AMD = re.compile(r"\bgfx(908|90a|94[0-2]|950|1\w{3})\b|\b(AMD|Instinct|Radeon)\b", re.IGNORECASE)


def _description(fw: Framework, device: Device) -> str:
    properties = fw.gpu_properties(device)
    return f"{properties.name} {getattr(properties, 'gcnArchName', '')}"


def _has_hygon_toolkit(fw: Framework) -> bool:
    roots = [os.path.realpath(root) for name in ("ROCM_PATH", "ROCM_HOME") if (root := os.environ.get(name))]
    return shutil.which("hy-smi") is not None or any("dtk" in text.lower() for text in (fw.version, *roots))


def is_hygon(fw: Framework, device: Device) -> bool:
    """The device's own name decides where it can, and otherwise the toolkit, which Hygon calls DTK."""
    if hardware_of(fw, device) != "rocm":
        return False
    description = _description(fw, device)
    return bool(_HYGON.search(description)) or (not _AMD.search(description) and _has_hygon_toolkit(fw))
