"""What all of FastDeploy's ops have in common."""

from __future__ import annotations

import os

from moe_hal.plugin import Tensor, framework_of


def is_on(switch: str) -> bool:
    """Read an environment switch as FastDeploy does: now, and as an integer."""
    value = os.environ.get(switch) or "0"
    try:
        return bool(int(value))
    except ValueError:
        raise ValueError(f"{switch} is {value!r}; expected 0 or 1") from None


def untracked(name: str, tensor: Tensor | None) -> Tensor | None:
    """`tensor` outside autograd."""
    if tensor is None:
        return None
    fw = framework_of(tensor, name)
    return fw.detach(tensor) if fw.needs_grad(tensor) else tensor


def as_rows(name: str, tensor: Tensor) -> Tensor:
    """`tensor` outside autograd, and with [B,S,N] flattened to [T,N]."""
    framework_of(tensor, name)
    rows: Tensor = untracked(name, tensor)
    return rows.reshape([rows.shape[0] * rows.shape[1], rows.shape[2]]) if len(rows.shape) == 3 else rows
