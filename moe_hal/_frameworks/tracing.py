"""Tells when PyTorch records a graph, and steps outside Paddle's. It runs on every call, and must stay cheap."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

from moe_hal._base.errors import UnsupportedError
from moe_hal._frameworks import Tensor, framework_named

Result = TypeVar("Result")


def _in_tracing_mode(torch: Any) -> bool:
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))


def is_traced(tensor: Tensor) -> bool:
    """Whether PyTorch is recording what is done with `tensor`."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return False
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and _in_tracing_mode(torch)


def _run_untranslated(paddle: Any, function: Callable[..., Result], args: tuple[Any, ...]) -> Result:
    if not paddle.in_dynamic_mode():
        raise UnsupportedError(
            "moe_hal cannot be part of a static Paddle program, such as paddle.jit.to_static(full_graph=True) "
            "builds; use full_graph=False, which runs moe_hal's ops between the compiled parts"
        )
    hook = paddle.base.core.set_eval_frame(None)
    try:
        has_place = isinstance(args[0], paddle.Tensor) and args[0]._is_initialized()
        with framework_named("paddle").on_device_of(args[0]) if has_place else nullcontext():
            return function(*args)
    finally:
        paddle.base.core.set_eval_frame(hook)


def outside_paddle_graph(function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)`, hidden from paddle.jit.to_static and on the device of `args[0]`, if that is a Paddle tensor.

    The translator would cut our own functions into graphs too, and could free a tensor whose address a
    kernel is about to use.
    """
    if type(args[0]).__module__.startswith("paddle"):
        return _run_untranslated(sys.modules["paddle"], function, args)
    return function(*args)
