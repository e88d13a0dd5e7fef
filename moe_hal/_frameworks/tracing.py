"""Tells when PyTorch records a graph, and hides ops from Paddle's translators. It is on the path of every call."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from moe_hal._frameworks import Tensor
from moe_hal._frameworks.paddle_translators import keep_source, paddle_mode, run_eagerly, run_in_program

Result = TypeVar("Result")


def _in_tracing_mode(torch: Any) -> bool:
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))


def is_traced(tensor: Tensor) -> bool:
    """Whether PyTorch is recording what is done with `tensor`."""
    torch = sys.modules.get("torch")
    # After paddle.enable_compat(), torch.Tensor is Paddle's.
    if torch is None or not isinstance(tensor, torch.Tensor) or torch.Tensor.__module__ != "torch":
        return False
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and _in_tracing_mode(torch)


def outside_paddle_graph(function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)`, hidden from paddle.jit.to_static and on the device of `args[0]`, if that is a Paddle tensor.

    The translator would cut our own functions into graphs too, and could free a tensor whose address a
    kernel is about to use. While Paddle builds a program, the call is recorded as one op of it.
    """
    mode = paddle_mode(args[0])
    if mode is None:
        return function(*args)
    return run_eagerly(function, None, args) if mode == "eager" else run_in_program(function, args)


keep_source(outside_paddle_graph)
