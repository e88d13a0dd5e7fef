"""Keeps the ops right while a framework records a graph.

Native kernels write through raw pointers, which no tracer sees. So an op reaches a PyTorch graph as one opaque
node, and runs outside a Paddle graph. All of this runs on every call, and must stay cheap.
"""

from __future__ import annotations

from typing import Any

from moe_hal._contract import Call, lead_tensor
from moe_hal._dispatch.dispatcher import forced_backend, runner_for
from moe_hal._frameworks import Framework, Tensor, framework_of
from moe_hal._frameworks.tracing import is_traced, outside_paddle_graph


class Tracer:
    """Mixed into a framework's adapter, for the calls that are made while it records."""

    def run(self, call: Call, backend: str | None) -> Any:
        """Record one op."""
        raise NotImplementedError

    def refused(self, problem: Exception, like: Tensor) -> Tensor:
        """Raise `problem`, now or when the graph runs. In the second case it returns a tensor shaped as `like`."""
        raise NotImplementedError


def adapter_for(tensor: Tensor, argument: str) -> Framework:
    """Like `framework_of`, but the adapter is also a `Tracer` while PyTorch records."""
    if is_traced(tensor):
        # torch.compile runs an import statement for real, which registers the custom ops.
        from moe_hal._dispatch.torch_ops import TORCH_TRACER

        return TORCH_TRACER
    return framework_of(tensor, argument)


def run_or_record(call: Call, backend: str | None) -> Any:
    """For a call whose adapter comes from `adapter_for`."""
    fw = call.fw
    return fw.run(call, backend) if isinstance(fw, Tracer) else runner_for(call, forced_backend(backend))(call)


def _run_as_made(lead: Tensor, call: Call, backend: str | None) -> Any:
    fw = adapter_for(lead, "the first tensor")
    return fw.run(call, backend) if isinstance(fw, Tracer) else runner_for(call, forced_backend(backend))(call)


def run_call(call: Call, backend: str | None = None) -> Any:
    """Run `call` as its public op would."""
    return outside_paddle_graph(_run_as_made, lead_tensor(call), call, backend)
