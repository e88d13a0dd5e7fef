"""Paddle's `moe_permute` and `moe_unpermute`, with their limits and their quirks kept in one place."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import numpy as np

from moe_hal.plugin import Call, Framework, Tensor, aligned, dtype_objection, hardware_of, lead_tensor

_MOST_SLOTS = 16
# The GPU kernel copies values and ids this many aligned bytes at a time.
_COPY_BYTES = 32
PERMUTE_VECTOR = _COPY_BYTES // 2
_ID_VECTOR = _COPY_BYTES // 4

_MOST_EXPERTS = 384
_MOST_EXPERTS_ON_XPU = {"moe_permute": 80, "moe_unpermute": 64}


def _is_on_xpu(call: Call) -> bool:
    return hardware_of(call.fw, call.fw.device(lead_tensor(call))) == "kunlunxin"


def missing_kernel(call: Call, name: str) -> str | None:
    device, dtype = call.fw.device(lead_tensor(call)), call.fw.dtype(lead_tensor(call))
    if call.fw.has_kernel(name, device, dtype):
        return None
    return f"this build of Paddle {call.fw.version} has no {name} kernel for {dtype} on {device.kind}"


def moving_objection(call: Call, name: str, experts: int, top_k: int, vector: int = 8) -> str | None:
    """For `moe_permute` or `moe_unpermute`, on rows like the call's first tensor."""
    width = lead_tensor(call).shape[1]
    most = _MOST_EXPERTS_ON_XPU[name] if _is_on_xpu(call) else _MOST_EXPERTS
    return (
        missing_kernel(call, name)
        or dtype_objection(call, ["bfloat16"])
        or (f"it takes at most {_MOST_SLOTS} slots per token, not {top_k}" if top_k > _MOST_SLOTS else None)
        or (f"it takes at most {most} experts, not {experts}" if experts > most else None)
        or (f"it needs a width that {vector} divides, not {width}" if width % vector else None)
    )


def weighting_objection(call: Call) -> str | None:
    """For `moe_unpermute` with weights, in a build that has the op."""
    import paddle

    if _is_on_xpu(call):
        return "moe_unpermute applies no weights on XPU"
    try:
        inspect.signature(paddle.nn.functional.moe_unpermute).bind_partial(using_weighted_combine=True)
    except TypeError:
        return f"moe_unpermute applies no weights in Paddle {call.fw.version}"
    return None


def upload(fw: Framework, values: Any, like: Tensor, dtype: str = "int32") -> Tensor:
    return fw.from_numpy(values.astype(dtype), fw.device(like))


def has_duplicates(ids: Any) -> bool:
    """Whether a token names an expert twice. The ops give it one row for each expert."""
    ordered = np.sort(ids, axis=1)
    return bool(((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any())


class Rows(NamedTuple):
    """What `moe_permute` hands to `moe_unpermute`: [R,H], int32 [T,E], int32 [T,slots] and fp32 [R]."""

    values: Tensor
    by_expert: Tensor
    ids: Tensor
    weights: Tensor


def moe_permute(paddle: Any, fw: Framework, x: Tensor, ids: Any, weights: Any, counts: Any, alignment: int) -> Rows:
    """For a width that `PERMUTE_VECTOR` divides. The rest is on the host, with distinct ids or -1."""
    x, spare = aligned(fw, x), [(0, 0), (0, -ids.shape[1] % _ID_VECTOR)]
    x = fw.clone(x) if fw.pointer(x) % _COPY_BYTES else x
    ids, weights = (
        upload(fw, np.pad(ids, spare, constant_values=-1), x),
        upload(fw, np.pad(weights, spare), x, "float32"),
    )
    values, by_expert, row_weights, _ = paddle.nn.functional.moe_permute(
        x, None, ids, weights, len(counts), counts.tolist(), alignment
    )
    return Rows(values, by_expert, ids, row_weights)


def split_weights(real: Any, weights: Any) -> tuple[Any, Any]:
    """A weight for each slot [T,K] and one for each token [T,1], whose product is `weights` where a slot is `real`.

    `moe_unpermute` copies a token's only row without weighting it. So that slot gets the weight 1, which stays
    right if Paddle mends this, and the token is weighted afterwards.
    """
    weights, is_alone = np.where(real, weights, 0), real.sum(axis=1, keepdims=True) == 1
    return np.where(is_alone, 1, weights), np.where(is_alone, weights.sum(axis=1, keepdims=True), 1)


def moe_unpermute(paddle: Any, fw: Framework, rows: Rows, token_weights: Any | None) -> Tensor:
    """The plain sum, or with `token_weights` from `split_weights` the weighted one."""
    weighted = {} if token_weights is None else {"using_weighted_combine": True}
    y, _ = paddle.nn.functional.moe_unpermute(*rows, *rows.by_expert.shape, **weighted)
    if token_weights is None or (token_weights == 1).all():
        return y
    return fw.cast(fw.cast(y, "float32") * upload(fw, token_weights, y, "float32"), "bfloat16")


def swiglu(paddle: Any, x: Tensor) -> Tensor:
    op = getattr(paddle.nn.functional, "swiglu", None) or paddle.incubate.nn.functional.swiglu  # moved in 3.3
    return op(x)
