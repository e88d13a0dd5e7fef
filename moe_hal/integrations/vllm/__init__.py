"""The vLLM plugin. vLLM calls `register` in each of its processes, and `MOE_HAL_VLLM=1` makes that do something."""

from __future__ import annotations

import os

from moe_hal.integrations.vllm._hooks import changed_hook
from moe_hal.integrations.vllm._log import LOG

__all__ = ["register"]

_SWITCH = "MOE_HAL_VLLM"


def register() -> None:
    """If the switch is on, have the MoE layers that vLLM builds from now on run on moe_hal."""
    value = os.environ.get(_SWITCH, "")
    if value in ("", "0"):
        return
    if value != "1":
        raise ValueError(f"{_SWITCH} is {value!r}; expected 1 or 0")
    if change := changed_hook():
        LOG.warning("moe_hal stands aside, and vLLM runs every MoE layer: %s", change)
        return

    from vllm import envs

    from moe_hal import __version__
    from moe_hal.integrations.vllm._layers import install

    # vLLM keys its compiled graphs by this table. Those of its own kernels may pad the hidden states, and ours do not.
    envs.environment_variables[_SWITCH] = lambda: __version__
    install()
