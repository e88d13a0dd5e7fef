"""The `out` argument of `experts`, `masked_experts` and `layer`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from moe_hal._contract import ExpertsCall, LayerCall, MaskedExpertsCall, tensors_of
from moe_hal._dispatch.backend import Runner
from moe_hal._frameworks import Framework, Tensor
from moe_hal._frameworks.storage import byte_span, is_read_only, share_elements


def _too_near(fw: Framework, out: Tensor, inputs: Sequence[Tensor]) -> list[range]:
    """For each input, the distances from the address of `out` at which its own would make their spans meet."""
    own, spans = byte_span(fw, out), [byte_span(fw, tensor) for tensor in inputs]
    return [range(own.start - span.stop + 1, own.stop - span.start) if own and span else range(0) for span in spans]


def filling_out(runner: Runner, first_call: ExpertsCall | MaskedExpertsCall | LayerCall) -> Runner:
    """Has `runner` return its result in `out`, for every call with the signature of `first_call`.

    Addresses and writability are no part of a signature, so they are checked on each call.
    """
    fw, is_layer = first_call.fw, isinstance(first_call, LayerCall)
    paths = [
        name if name.partition(".")[0] in first_call._fields else f"weights.{name}"
        for name in tensors_of(first_call)
        if name != "out"
    ]
    inputs_of = operator.attrgetter(*paths)
    latest: tuple[int, list[range]] = -1, []  # spans follow the token count, which the layers of one step share

    def run(call: ExpertsCall | MaskedExpertsCall | LayerCall) -> Any:
        nonlocal latest
        out, inputs, (tokens, too_near) = call.out, inputs_of(call), latest
        assert out is not None
        if is_read_only(out):
            raise ValueError("out is read-only; expected a writable array")
        if out.shape[0] != tokens:
            too_near = _too_near(fw, out, inputs)
            latest = out.shape[0], too_near
        address = fw.pointer(out)
        for path, tensor, distances in zip(paths, inputs, too_near, strict=True):
            if fw.pointer(tensor) - address in distances and share_elements(fw, out, tensor):
                raise ValueError(f"out overlaps {path.removeprefix('weights.')}; expected separate memory")
        fw.mark_written(out)  # a native kernel writes through a bare pointer
        result, ids = runner(call) if is_layer else (runner(call), None)
        if result is not out:
            fw.copy_into(out, result)
        return (out, ids) if is_layer else out

    return run
