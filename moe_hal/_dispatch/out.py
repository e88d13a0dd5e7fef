"""The `out` argument of `experts`, `masked_experts` and `layer`."""

from __future__ import annotations

import operator
from typing import Any

from moe_hal._contract import ExpertsCall, LayerCall, MaskedExpertsCall, tensors_of
from moe_hal._dispatch.backend import Runner
from moe_hal._frameworks import ITEM_SIZE, Framework, Tensor
from moe_hal._frameworks.storage import byte_span, is_read_only, share_elements

_BY_TOKEN = ("x", "x_scale", "routing_weights", "ids", "replay_ids", "out")


def _ends(fw: Framework, name: str, tensor: Tensor) -> tuple[int, int, int, int]:
    """The start and the stop of its `byte_span`, each followed by how far one more token moves it."""
    span = byte_span(fw, tensor)
    step = fw.strides(tensor)[0] * ITEM_SIZE[fw.dtype(tensor)] if name in _BY_TOKEN else 0
    return span.start, min(step, 0), span.stop, max(step, 0)


def _too_near(fw: Framework, out: Tensor, name: str, tensor: Tensor) -> tuple[int, int, int, int]:
    """Between which distances from the address of `out` the tensor's own makes their spans meet, as in `_ends`."""
    own, other = _ends(fw, "out", out), _ends(fw, name, tensor)
    return own[0] - other[2], own[1] - other[3], own[2] - other[0], own[3] - other[1]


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
    bounds = [_too_near(fw, first_call.out, *named) for named in zip(paths, inputs_of(first_call), strict=True)]
    first_rows = first_call.x.shape[0]

    def run(call: ExpertsCall | MaskedExpertsCall | LayerCall) -> Any:
        out = call.out
        assert out is not None
        if is_read_only(out):
            raise ValueError("out is read-only; expected a writable array")
        address, more = fw.pointer(out), out.shape[0] - first_rows
        for path, tensor, (low, lower, high, higher) in zip(paths, inputs_of(call), bounds, strict=True):
            distance = fw.pointer(tensor) - address
            if low + more * lower < distance < high + more * higher and share_elements(fw, out, tensor):
                raise ValueError(f"out overlaps {path.removeprefix('weights.')}; expected separate memory")
        fw.mark_written(out)  # a native kernel writes through a bare pointer
        result, ids = runner(call) if is_layer else (runner(call), None)
        if result is not out:
            fw.copy_into(out, result)
        return (out, ids) if is_layer else out

    return run
