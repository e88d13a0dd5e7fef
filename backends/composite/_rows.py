"""The ops that move or map rows: `permute`, `swiglu` and `unpermute`."""

from __future__ import annotations

import math
from collections.abc import Callable

from moe_hal.backends.composite._indexing import at_most, count_up_to, index_or, radix_order, run_of, starts_of
from moe_hal.plugin import (
    Activation,
    Framework,
    PermuteCall,
    Permuted,
    SwigluCall,
    Tensor,
    UnpermuteCall,
    chunks,
    join_chunks,
    scratch_values,
)


def permute(call: PermuteCall, sort: bool) -> Permuted:
    """Gathers only: with each slot's sorted position and its inverse at hand, nothing needs scattering."""
    fw, x, experts, alignment = call.fw, call.x, call.num_experts, call.alignment
    tokens, top_k = call.ids.shape
    # Skipped slots sort last, as one more expert.
    keys, valid = index_or(fw, call.ids.reshape([-1]), experts, experts)
    if sort:
        order = fw.argsort(keys)
        position = fw.argsort(order)
    else:
        order, position = radix_order(fw, keys, experts + 1)
    sorted_keys = fw.take(keys, order)
    offsets = count_up_to(fw, sorted_keys, fw.arange(experts + 1, x) - 1)
    is_real = sorted_keys < experts

    if alignment > 1:
        starts, sizes = offsets, offsets[1:] - offsets[:-1]
        offsets = starts_of(fw, (sizes + (alignment - 1)) // alignment * alignment)
        padding_before = offsets - starts
        position = position + fw.take(padding_before, keys)
        rows = fw.arange(call.num_rows, x)
        owner = run_of(fw, offsets, rows)
        unpadded = rows - fw.take(padding_before, owner)
        is_real = unpadded < fw.take(starts, owner + 1)
        order = fw.take(order, at_most(fw, unpadded, tokens * top_k - 1))

    x_then_zeros = fw.concat([x, fw.zeros([1, x.shape[1]], fw.dtype(x), x)])
    permuted = fw.take(x_then_zeros, fw.where(is_real, order // top_k, tokens))
    return Permuted(fw.contiguous(permuted), offsets, fw.where(valid, position, -1).reshape([tokens, top_k]))


def _silu(fw: Framework, gate: Tensor) -> Tensor:
    return gate * fw.sigmoid(gate)


def _clipped(fw: Framework, up: Tensor, activation: Activation) -> Tensor:
    return fw.clip(up, -activation.limit, activation.limit)


def _gelu_tanh(fw: Framework, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    # (1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel for negative z.
    return gate * fw.sigmoid((gate + gate * gate * gate * 0.044715) * math.sqrt(8 / math.pi)) * up


def _clamped_silu(fw: Framework, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    gate = fw.clip(gate, None, activation.limit)
    return gate * fw.sigmoid(gate * activation.alpha) * (_clipped(fw, up, activation) + 1.0)


def _relu2(fw: Framework, gate: None, up: Tensor, activation: Activation) -> Tensor:
    positive = fw.clip(up, 0.0, None)
    return positive * positive


ACTIVATIONS: dict[str, Callable[[Framework, Tensor, Tensor, Activation], Tensor]] = {
    "silu": lambda fw, gate, up, _: _silu(fw, gate) * up,
    "gelu": lambda fw, gate, up, _: gate * (fw.erf(gate * math.sqrt(0.5)) * 0.5 + 0.5) * up,
    "gelu_tanh": _gelu_tanh,
    "clamped_silu": _clamped_silu,
    "limited_silu": lambda fw, gate, up, a: _silu(fw, fw.clip(gate, None, a.limit)) * _clipped(fw, up, a),
    "capped_silu": lambda fw, gate, up, a: fw.clip(_silu(fw, gate), None, a.limit) * _clipped(fw, up, a),
    "relu2": _relu2,
}


def swiglu(call: SwigluCall) -> Tensor:
    fw, (count, width) = call.fw, call.x.shape
    pieces = []
    for part in chunks(count, width, scratch_values(fw, call.x)):
        x = fw.cast(call.x[part], "float32")
        gate, up = None, x
        if call.activation.gated:
            gate, up = (x[:, 0::2], x[:, 1::2]) if call.interleaved else (x[:, : width // 2], x[:, width // 2 :])
        result = ACTIVATIONS[call.activation.kind](fw, gate, up, call.activation)
        if call.row_scale is not None:
            result = result * fw.cast(call.row_scale[part], "float32").reshape([-1, 1])
        pieces.append(fw.cast(result, fw.dtype(call.x)))
    return join_chunks(fw, pieces)


def unpermute(call: UnpermuteCall) -> Tensor:
    fw, (tokens, top_k), (count, width) = call.fw, call.row_of.shape, call.rows.shape
    pieces = []
    for part in chunks(tokens, top_k * width, scratch_values(fw, call.rows)):
        # Slot by slot, so that each term of the sum is one contiguous block.
        index, valid = index_or(fw, fw.transpose(call.row_of[part]), count, 0)
        terms = fw.cast(fw.take(call.rows, index), "float32")
        if call.weights is not None:
            terms = terms * fw.transpose(fw.cast(call.weights[part], "float32")).reshape([top_k, -1, 1])
        # A zero weight would not cancel NaN.
        terms = fw.where(valid.reshape([top_k, -1, 1]), terms, 0.0)
        # A framework's own sum picks its order by shape.
        total = terms[0]
        for slot in range(1, top_k):
            total = total + terms[slot]
        pieces.append(fw.cast(total, fw.dtype(call.rows)))
    return join_chunks(fw, pieces)
