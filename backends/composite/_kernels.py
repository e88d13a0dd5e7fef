"""Which form of each op suits which device.

Every op but `layer` has a "static" kernel, which is last and never objects. Its shapes depend on the call's shapes
alone, it never waits for the device, and it needs no sort, scatter or integer sum.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from moe_hal.backends.composite import _extras, _gemm, _logits, _route, _rows
from moe_hal.plugin import (
    FORMATS,
    SCORINGS,
    Call,
    ExpertsCall,
    GroupedGemmCall,
    Kernel,
    MaskedExpertsCall,
    PermuteCall,
    RouteCall,
    RouterLogitsCall,
    Runner,
    SwigluCall,
    Tensor,
    UnpermuteCall,
    any_count,
    layer_from_parts,
    lead_tensor,
    platform_of,
    run_primitive,
)

# Other devices may compile per shape, as Gaudi does, so they get the form that assumes least.
_EAGER_DEVICES = ("cpu", "cuda", "gpu", "xpu")


def _wants_static_shapes(call: Call) -> str | None:
    kind = call.fw.device(lead_tensor(call)).kind
    return None if kind in _EAGER_DEVICES else f"{kind} devices get static shapes"


def _cannot_sort(call: Call) -> str | None:
    lead = lead_tensor(call)
    if call.fw.argsort_may_wait and platform_of(lead).is_cuda():
        return "Paddle's argsort may wait for the host, and nothing waits for the host on CUDA"
    if not call.fw.can_sort(lead):
        return f"{call.fw.name} {call.fw.version} has no stable argsort on {call.fw.device(lead).kind}"
    return None


def _cannot_read_offsets(call: GroupedGemmCall) -> str | None:
    # Keeping to one form on CUDA is also what gives a graph's replay the bits of the eager call.
    if platform_of(call.rows).is_cuda():
        return "it reads the offsets on the host, and nothing waits for the host on CUDA"
    return _wants_static_shapes(call)


def _no_grouped_matmul(call: GroupedGemmCall) -> str | None:
    if call.fw.can_grouped_matmul(call.weights):
        return None
    return "it needs PyTorch 2.9 on Hopper or later, and under 1,024 packed bf16 matrices with sides that 8 divides"


def _plainly(run: Runner) -> Runner:
    def run_plainly(call: Call) -> Any:
        with call.fw.plain_arithmetic(lead_tensor(call)):
            return run(call)

    return run_plainly


def _run_static(call: Call) -> Any:
    return _STATIC[type(call)][1](call)


def _run_within_static(call: Call) -> Any:
    # Where every composite is static anyway, dispatch adds the platform's native kernels.
    return run_primitive(call) if _wants_static_shapes(call) else _run_static(call)


def _unrounded_by_tiles(call: GroupedGemmCall) -> Tensor:
    return _gemm.by_tiles(_gemm.Unrounded(*call))


def _unrounded(call: GroupedGemmCall) -> Tensor:
    if _cannot_read_offsets(call) or call.fw.is_capturing(call.fw.device(call.rows)):
        return _unrounded_by_tiles(call)
    return _gemm.by_slices(_gemm.Unrounded(*call))


_STATIC: dict[type, tuple[str, Runner]] = {
    RouteCall: ("route", functools.partial(_route.route, best=_route.best_by_rounds)),
    PermuteCall: ("permute", functools.partial(_rows.permute, sort=False)),
    GroupedGemmCall: ("grouped_gemm", _gemm.by_tiles),
    SwigluCall: ("swiglu", _rows.swiglu),
    UnpermuteCall: ("unpermute", _rows.unpermute),
    ExpertsCall: ("experts", functools.partial(_extras.experts, run=_run_within_static, unrounded=_unrounded_by_tiles)),
    MaskedExpertsCall: ("masked_experts", functools.partial(_extras.masked_experts, run=_run_within_static)),
    RouterLogitsCall: ("router_logits", _logits.router_logits),
}


_EXTRAS = {
    "route": ("invariant_routing",),
    "experts": ("fp8_x", "expert_map"),
    "masked_experts": ("fp8_x",),
    "layer": ("topk_reduce_func",),
}


def _kernel(op: str, *args: Any, **options: Any) -> Kernel:
    lists: dict[str, Any] = {"formats": tuple(FORMATS), "activations": tuple(_rows.ACTIVATIONS), "scorings": SCORINGS}
    options |= lists | {"token_range": any_count, "extras": _EXTRAS.get(op, ())}
    return Kernel(op, *args, **options)


def _sorting(op: str, run: Runner) -> Kernel:
    # Graph capture can take a sort away after dispatch has chosen. Both forms give the same bits.
    def run_if_possible(call: Call) -> Any:
        return run(call) if call.fw.can_sort(lead_tensor(call)) else _run_static(call)

    return _kernel(op, "sorted", _plainly(run_if_possible), _cannot_sort)


def _dispatching(op: str, name: str, run: Callable[..., Any]) -> Kernel:
    return _kernel(op, name, _plainly(functools.partial(run, run=run_primitive)), _wants_static_shapes)


KERNELS = [
    _sorting("route", functools.partial(_route.route, best=_route.best_by_sorting)),
    _sorting("permute", functools.partial(_rows.permute, sort=True)),
    _kernel("grouped_gemm", "grouped_mm", _plainly(_gemm.by_framework), _no_grouped_matmul, frameworks=("torch",)),
    _kernel("grouped_gemm", "sliced", _plainly(_gemm.by_slices), _cannot_read_offsets, waits_for_host=True),
    _dispatching("experts", "primitives", functools.partial(_extras.experts, unrounded=_unrounded)),
    _dispatching("masked_experts", "experts", _extras.masked_experts),
    *(_kernel(op, "static", _plainly(run)) for op, run in _STATIC.values()),
    _kernel("layer", "parts", functools.partial(layer_from_parts, run=run_primitive)),
]
