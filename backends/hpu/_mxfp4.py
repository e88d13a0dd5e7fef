"""`experts` from the MXFP4 overloads of Gaudi's `mixture_of_experts`, which read our packed layout as it is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from moe_hal.backends.hpu._operands import ACTIVATIONS, distinct_slots, per_expert
from moe_hal.plugin import ExpertsCall, KernelUnavailable, Tensor, aligned, any_count, experts_objection, vendor_kernel


def _objection(call: ExpertsCall, gpt_oss: bool) -> str | None:
    fw, (gate_up, down) = call.fw, call.weights.linears
    if reason := experts_objection(call, ["bfloat16"], interleaved=gpt_oss, biased=gpt_oss):
        return reason
    if not all(map(fw.is_contiguous, call.weights.tensors().values())):
        return "the scales or biases are strided, and a repacked copy would miss in-place updates"
    if gpt_oss and {fw.dtype(gate_up.bias), fw.dtype(down.bias)} != {"bfloat16"}:
        return "it needs bfloat16 biases"
    return None


@functools.cache
def _runnable(op: Callable[..., Tensor], is_lazy: bool) -> Callable[..., Tensor]:
    """These overloads run only as part of a graph: lazy mode's, or else a compiled one."""
    import torch

    def run(*tensors: Any, **options: Any) -> Tensor:
        return op(*tensors, **options)

    # With `fullgraph`, too many compiles raise. They would otherwise leave the op to eager mode.
    return run if is_lazy else torch.compile(run, backend="hpu_backend", fullgraph=True)


def _run(bridge: Any, call: ExpertsCall, overload: str, parts: list[str], **options: Any) -> Tensor:
    import torch

    op, lists = getattr(torch.ops.hpu.mixture_of_experts, overload, None), per_expert(call)
    if op is None:
        raise KernelUnavailable(f"this Gaudi software has no mixture_of_experts.{overload}; install a newer release")
    return _runnable(op, bridge.is_lazy())(
        aligned(call.fw, call.x),
        *distinct_slots(call, "int32"),
        *(lists[projection + part] for part in parts for projection in ("gate_up", "down")),
        block_size=call.weights.linears[0].group_size,
        permuted_weights=True,
        experts_min=0,
        experts_max=call.weights.num_experts - 1,
        is_fp4=True,
        **options,
    )


def _plain(bridge: Any, call: ExpertsCall) -> Tensor:
    return _run(bridge, call, "mxfp4_fused_weights", ["", "_scale"], activation=ACTIVATIONS[call.activation.kind])


def _gpt_oss(bridge: Any, call: ExpertsCall) -> Tensor:
    options = {"alpha": float(call.activation.alpha), "limit": float(call.activation.limit)}
    return _run(bridge, call, "bias_mxfp4_fused_weights", ["", "_bias", "_scale"], **options)


_kernel = functools.partial(
    vendor_kernel,
    "experts",
    framework="torch",
    package="habana_frameworks.torch.utils.internal",
    needs=["is_lazy"],
    formats=("mxfp4",),
    token_range=any_count,
)

KERNELS = [
    _kernel("habana_mxfp4", _plain, functools.partial(_objection, gpt_oss=False), activations=tuple(ACTIVATIONS)),
    _kernel("habana_gpt_oss", _gpt_oss, functools.partial(_objection, gpt_oss=True), activations=("clamped_silu",)),
]
