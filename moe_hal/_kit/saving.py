"""Keeps a model from being saved in a form that would load with random experts."""

from __future__ import annotations

import traceback

from moe_hal._base.errors import UnsupportedError

_LIBRARIES = ("transformers", "paddleformers", "paddlenlp")


def refuse_save_pretrained(reason: str) -> None:
    """Raise if a model library's `save_pretrained` is the caller, however indirectly.

    It is for a module's state dict whose keys `from_pretrained` would drop with only a warning. A module has no link
    to the model that holds it, and those libraries have no hook for saving, so only the stack can tell.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "save_pretrained" and frame.f_globals["__name__"].split(".")[0] in _LIBRARIES:
            raise UnsupportedError(f"save_pretrained would write a model that loads without its experts: {reason}")
