"""A router and three primitives from Hygon's lightop. The composite `experts` strings the primitives together."""

from __future__ import annotations

import functools
import itertools
import os
from typing import Any

from moe_hal.plugin import (
    Device,
    GroupedGemmCall,
    KernelUnavailable,
    RouteCall,
    Routing,
    SwigluCall,
    Tensor,
    UnpermuteCall,
    aligned,
    any_count,
    chunks,
    dtype_objection,
    gemm_objection,
    host_bounds,
    in_range,
    route_by,
    router_objection,
    swiglu_objection,
    vendor_kernel,
)

_HALVES = ("bfloat16", "float16")
_VECTOR = 8  # halves in a 16-byte load
_SLOT_COUNTS = (2, 4, 8)  # ep_gather reads one of these numbers of slots, whatever a token has
_GRID_ROWS = 65535  # it gives each token a row of the launch grid, and does not check the launch
# Experts, groups, kept groups and top-k. Older builds overrun their arrays on some other shapes, and say nothing.
_GATE_SHAPE = (256, 8, 4, 8)

# The device for which each of the GEMM's code objects was loaded.
_loaded_for: dict[str, Device] = {}


def _ragged(*widths: int) -> str | None:
    odd = [width for width in widths if width % _VECTOR]
    return f"it needs widths that {_VECTOR} divides, not {odd[0]}" if odd else None


def _route_objection(call: RouteCall) -> str | None:
    config = call.config
    if (call.logits.shape[1], config.n_group, config.topk_group, config.top_k) != _GATE_SHAPE:
        return "it is known to be right only for {} experts in {} groups, with {} kept and top-{}".format(*_GATE_SHAPE)
    return router_objection(call, groups=True)


def _route(moe: Any, call: RouteCall) -> Routing:
    shared_experts, scale = 0, 1.0
    return route_by(
        call, lambda logits, bias: moe.moe_fused_gate(logits, bias, *_GATE_SHAPE[1:], shared_experts, scale)[1]
    )


def _gemm_objection(call: GroupedGemmCall) -> str | None:
    return gemm_objection(call, _HALVES) or _ragged(*call.weights.shape[1:])


def _require_assembly(call: GroupedGemmCall) -> None:
    """The GEMM is prebuilt assembly. If that does not load, lightop ends the process, with status 0."""
    dtype = "bf16" if call.fw.dtype(call.rows) == "bfloat16" else "fp16"
    name = f"groupgemm_{dtype}_MT256X256X64_{'TN' if call.layout == 'out_in' else 'NN'}.co"
    # lightop sets the variable when it is imported, and its loader joins the parts just so.
    path, device = f"{os.environ.get('LIGHTOP_ASM_DIR', '')}groupgemm/{name}", call.fw.device(call.rows)
    if not os.path.isfile(path):
        raise KernelUnavailable(f"lightop has no GEMM for this card: {path} does not exist")
    if _loaded_for.setdefault(path, device) != device:
        raise KernelUnavailable(f"lightop loads its GEMM for one device in a process, and that is {_loaded_for[path]}")


def _grouped_gemm(gemm_ops: Any, call: GroupedGemmCall) -> Tensor:
    _require_assembly(call)
    fw, rows, transposed = call.fw, aligned(call.fw, call.rows), call.layout == "out_in"
    y = fw.zeros([rows.shape[0], call.weights.shape[1 if transposed else 2]], fw.dtype(rows), rows)
    weights, spans = fw.detach(call.weights), itertools.pairwise(host_bounds(call))
    # Each expert's product is a batch of one.
    problems = [(rows[None, a:b], weights[None, expert], y[None, a:b]) for expert, (a, b) in enumerate(spans) if a < b]
    if problems:
        lefts, rights, results = map(list, zip(*problems, strict=True))
        alphas, betas = [1.0] * len(problems), [0.0] * len(problems)
        gemm_ops.grougemm_bf16_fp16(lefts, rights, results, alphas, None, betas, rows.dtype, False, transposed)
    return y


def _swiglu_objection(call: SwigluCall) -> str | None:
    return swiglu_objection(call, (*_HALVES, "float32")) or _ragged(call.x.shape[1] // 2)


def _swiglu(lightop: Any, call: SwigluCall) -> Tensor:
    y = call.fw.empty([call.x.shape[0], call.x.shape[1] // 2], call.fw.dtype(call.x), call.x)
    lightop.fuse_silu_and_mul(aligned(call.fw, call.x), y)
    return y


def _unpermute_objection(call: UnpermuteCall) -> str | None:
    top_k, most = call.row_of.shape[1], _SLOT_COUNTS[-1]
    too_many = f"it sums at most {most} slots per token, not {top_k}" if top_k > most else None
    return dtype_objection(call, _HALVES) or _ragged(call.rows.shape[1]) or too_many


def _unpermute(moe: Any, call: UnpermuteCall) -> Tensor:
    fw, rows, (tokens, top_k) = call.fw, aligned(call.fw, call.rows), call.row_of.shape
    spare = next(count for count in _SLOT_COUNTS if count >= top_k) - top_k

    def padded(slots: Tensor, dtype: str, filler: int) -> Tensor:
        slots = aligned(fw, slots, dtype)
        return fw.concat([slots, fw.full([tokens, spare], filler, dtype, rows)], 1) if spare else slots

    real = in_range(call.row_of, rows.shape[0])
    weights = padded(real if call.weights is None else fw.where(real, call.weights, 0), "float32", 0)
    # Of an expert id the op asks only whether it is negative, which skips the slot.
    ids, row_of = padded(fw.cast(real, "int64") - 1, "int64", -1), padded(fw.where(real, call.row_of, 0), "int32", 0)
    y = fw.empty([tokens, rows.shape[1]], fw.dtype(rows), rows)
    for part in chunks(tokens, 1, _GRID_ROWS):
        moe.ep_gather(rows, ids[part], weights[part], row_of[part], None, y[part])
    return y


_kernel = functools.partial(vendor_kernel, framework="torch", token_range=any_count)

# Where two packages are named, the second is the op's place before lightop's reorganisation of 2026.
KERNELS = [
    _kernel(
        "route",
        "lightop_noaux_tc",
        _route,
        _route_objection,
        package=["lightop.moe", "lightop"],
        needs=["moe_fused_gate"],
        scorings=("sigmoid",),
        only_if_forced="noaux_tc is fused by default only on CUDA",
    ),
    _kernel(
        "grouped_gemm",
        "lightop",
        _grouped_gemm,
        _gemm_objection,
        package=["lightop.gemm_ops", "lightop"],
        needs=["grougemm_bf16_fp16"],
        formats=("dense",),
        waits_for_host=True,
        only_if_forced="it leaks device memory on every call",
    ),
    _kernel(
        "swiglu",
        "lightop",
        _swiglu,
        _swiglu_objection,
        package="lightop",
        needs=["fuse_silu_and_mul"],
        activations=("silu",),
    ),
    _kernel(
        "unpermute",
        "lightop",
        _unpermute,
        _unpermute_objection,
        package=["lightop.moe", "lightop:op"],
        needs=["ep_gather"],
    ),
]
