"""The `out` argument of `experts`."""

from __future__ import annotations

import operator

from moe_hal._contract import ExpertsCall
from moe_hal._dispatch.backend import Runner
from moe_hal._frameworks import Tensor
from moe_hal._frameworks.storage import byte_span, share_elements


def filling_out(runner: Runner, first_call: ExpertsCall) -> Runner:
    """Has `runner` return its result in `out`, for every call with the signature of `first_call`.

    Addresses and writability are no part of a signature, so they are checked on each call.
    """
    fw = first_call.fw
    paths = ["x", "routing_weights", "ids", *(f"weights.{name}" for name in first_call.weights.tensors())]
    inputs_of, own = operator.attrgetter(*paths), byte_span(fw, first_call.out)
    # For each input, the distances from the address of `out` at which its own would make their spans meet.
    spans = [byte_span(fw, tensor) for tensor in inputs_of(first_call)]
    too_near = [range(own.start - span.stop + 1, own.stop - span.start) if own and span else () for span in spans]

    def run(call: ExpertsCall) -> Tensor:
        out = call.out
        assert out is not None
        if fw.name == "numpy" and not out.flags.writeable:
            raise ValueError("out is read-only; expected a writable array")
        address = fw.pointer(out)
        for path, tensor, distances in zip(paths, inputs_of(call), too_near, strict=True):
            if fw.pointer(tensor) - address in distances and share_elements(fw, out, tensor):
                raise ValueError(f"out overlaps {path.removeprefix('weights.')}; expected separate memory")
        result = runner(call)
        if result is not out:
            fw.copy_into(out, result)
        return out

    return run
