"""What the vendors' stand-ins share: reading and writing tensors strictly, and the MoE arithmetic in NumPy."""

import math

import numpy as np

from moe_hal._frameworks import framework_of

HALVES = ("bfloat16", "float16")


def read(tensor, dtypes, shape):
    """The values of an argument that must be packed and have one of `dtypes`. None in `shape` is any size."""
    fw = framework_of(tensor)
    assert fw.dtype(tensor) in ((dtypes,) if isinstance(dtypes, str) else dtypes), fw.dtype(tensor)
    assert all(want in (None, size) for want, size in zip(shape, tensor.shape, strict=True)), (tensor.shape, shape)
    assert fw.is_contiguous(tensor)
    values = fw.to_numpy(tensor)
    return values.astype(np.int64 if values.dtype.kind == "i" else np.float32)


def rounded(values, like):
    return values.astype(framework_of(like).dtype(like)).astype(np.float32)


def new(values, like, dtype=None):
    fw = framework_of(like)
    return fw.from_numpy(np.array(values, dtype or fw.dtype(like), order="C"), fw.device(like))


def write(output, values, dtypes, shape):
    read(output, dtypes, shape)
    output.copy_(new(values.reshape(shape), output))


def gated(projected, fault=None, activation="silu"):
    gate, up = np.split(projected.astype(np.float64), 2, axis=-1)
    if fault == "swapped halves":
        gate, up = up, gate
    if activation == "gelu":  # Gaudi's, which is the tanh form
        return gate * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2 * up
    assert activation == "silu"
    return gate * np.exp(-np.logaddexp(0, -gate * (1.05 if fault == "rough sigmoid" else 1))) * up


def sort_slots(x, ids, experts):
    assert ids.min() >= 0 and ids.max() < experts, "only ids in range are documented"
    order = np.argsort(ids.reshape(-1), kind="stable")
    offsets = np.cumsum([0, *np.bincount(ids.reshape(-1), minlength=experts)])
    return x[order // ids.shape[1]], np.argsort(order).reshape(ids.shape), offsets


def by_expert(rows, matrices, offsets):
    assert (offsets[0], offsets[-1]) == (0, len(rows))
    return np.concatenate([rows[offsets[e] : offsets[e + 1]] @ matrix.T for e, matrix in enumerate(matrices)])


def combined(rows, row_of, weights):
    assert row_of.min() >= 0 and row_of.max() < len(rows)
    return (rows[row_of] * weights[..., None]).sum(axis=1)


def routed(logits, bias, scoring, n_group, topk_group, top_k, fault):
    """A fused router's renormalised weights and ids, in fp32 and with no care for values that are not finite."""
    values = read(logits, "float32", (None, None))
    with np.errstate(all="ignore"):
        scores = (
            np.exp(values - values.max(axis=1, keepdims=True)) if scoring == "softmax" else 1 / (1 + np.exp(-values))
        )
        scores /= scores.sum(axis=1, keepdims=True) if scoring == "softmax" else 1
        choice = (scores + read(bias, "float32", values.shape[1:])).reshape(len(values), n_group, -1)
        assert np.isfinite(choice).all() and choice.min() > np.finfo("float32").min, "the lowest marks a spent expert"
        dropped = np.argsort(-np.sort(choice)[..., -2:].sum(axis=2), kind="stable")[:, topk_group:]
        np.put_along_axis(choice, dropped[..., None], 0 if fault == "masks with zero" else -np.inf, 1)
        ids = np.argsort(-choice.reshape(values.shape), kind="stable")[:, :top_k]
        ids = np.sort(ids) if fault == "ids by index" else ids
        weights = np.take_along_axis(scores, ids, 1)
        return new(weights / weights.sum(axis=1, keepdims=True), logits), new(ids, logits, "int32")
