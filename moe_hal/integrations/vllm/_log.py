"""How the plugin says what it serves, and what it does not."""

import logging

LOG = logging.getLogger("vllm.moe_hal")  # a child of vLLM's logger, so that it prints where and as vLLM does


class LeftToVllm(Exception):
    """The reason why moe_hal cannot compute exactly what a layer asks for."""


def leave_if(condition: object, reason: str) -> None:
    if condition:
        raise LeftToVllm(reason)
