"""Keeps the ops right while a framework records a graph.

Native kernels write through raw pointers, which no tracer sees. So an op reaches a graph as one opaque node,
or runs outside the graph. Most of this runs on every call, and must stay cheap.
"""

from __future__ import annotations

from typing import Any

from moe_hal._base.errors import UnsupportedError
from moe_hal._contract import OP_OF_CALL, Call, lead_tensor, tensors_of
from moe_hal._dispatch.dispatcher import forced_backend, runner_for
from moe_hal._frameworks import Framework, Tensor, adopt, framework_of
from moe_hal._frameworks.stand_in import StandIn, StandInFramework
from moe_hal._frameworks.tracing import is_traced, outside_paddle_graph


class Tracer:
    """Mixed into a framework's adapter, for the calls that are made while it records."""

    def run(self, call: Call, backend: str | None) -> Any:
        """Record one op."""
        raise NotImplementedError

    def refused(self, problem: Exception, like: Tensor) -> Tensor:
        """Raise `problem`, now or when the graph runs. In the second case it returns a tensor shaped as `like`."""
        raise NotImplementedError


def refuse_in_paddle_program(**arguments: object) -> None:
    """Raise for an argument that is given. Paddle would drop or reorder an op that acts beyond its results."""
    for name, value in arguments.items():
        if value is not None:
            raise UnsupportedError(
                f"a call with {name} cannot be part of a static Paddle program; leave it out, or use "
                "paddle.jit.to_static(full_graph=False), which runs such a call between the compiled parts"
            )


class _Describer(StandInFramework, Tracer):
    """Answers an op from its contract, so that Paddle can record it."""

    def run(self, call: Any, backend: str | None) -> Any:
        refuse_in_paddle_program(out=getattr(call, "out", None), record=getattr(call, "returns_ids", None) or None)
        op, call = OP_OF_CALL[type(call)], call._replace(fw=self)
        try:
            op.check(call)
        except ValueError:
            # A made-up size may be to blame. The real call is checked when the program runs.
            if all(tensor.is_exact for tensor in tensors_of(call).values()):
                raise
        return op.pack(*(StandIn(tuple(shape), dtype) for shape, dtype in op.results(call)))


adopt(_Describer())


def adapter_for(tensor: Tensor, argument: str) -> Framework:
    """Like `framework_of`, but the adapter is also a `Tracer` while a framework records."""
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
