"""Keeps the ops right while a framework records a graph.

Native kernels write through raw pointers, which no tracer sees. So an op reaches a PyTorch graph as one opaque
node, and runs outside a Paddle graph. All of this runs on every call, and must stay cheap.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from moe_hal._errors import UnsupportedError
from moe_hal._frameworks import Framework, Tensor, framework_of

if TYPE_CHECKING:
    from moe_hal._calls import Call

Result = TypeVar("Result")


class Tracer:
    """Mixed into a framework's adapter, for the calls that are made while it records."""

    def run(self, call: Call, backend: str | None) -> Any:
        """Record one op."""
        raise NotImplementedError

    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Record `logits_of`."""
        raise NotImplementedError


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


def adapter_for(tensor: Tensor, argument: str) -> Framework:
    """Like `framework_of`, but the adapter is also a `Tracer` while PyTorch records."""
    if is_traced(tensor):
        # torch.compile runs an import statement for real, which registers the custom ops.
        from moe_hal._torch_ops import TORCH_TRACER

        return TORCH_TRACER
    return framework_of(tensor, argument)


def _run_untranslated(paddle: Any, function: Callable[..., Result], args: tuple[Any, ...]) -> Result:
    if not paddle.in_dynamic_mode():
        raise UnsupportedError(
            "moe_hal cannot be part of a static Paddle program, such as paddle.jit.to_static(full_graph=True) "
            "builds; use full_graph=False, which runs moe_hal's ops between the compiled parts"
        )
    hook = paddle.base.core.set_eval_frame(None)
    try:
        return function(*args)
    finally:
        paddle.base.core.set_eval_frame(hook)


def outside_paddle_graph(function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)`, hidden from paddle.jit.to_static if `args[0]` is a Paddle tensor.

    Its translator would cut our own functions into graphs too, and could free a tensor whose address a
    kernel is about to use.
    """
    if type(args[0]).__module__.startswith("paddle"):
        return _run_untranslated(sys.modules["paddle"], function, args)
    return function(*args)
