"""What a quantised checkpoint's tensors stand for, in float64, straight from each format's definition.

Nothing here comes from moe_hal. test_quantized_checkpoints.py also holds these values against the source weights.
"""

import json

import ml_dtypes  # noqa: F401  (registers the bf16 and fp8 dtypes with NumPy)
import numpy as np
from made_checkpoints import DTYPE_CODES

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)  # of each nibble in a word


def read_shard(path):
    content, dtypes = path.read_bytes(), {code: name for name, code in DTYPE_CODES.items()}
    start = 8 + int.from_bytes(content[:8], "little")
    return {
        name: np.frombuffer(content[start:][slice(*e["data_offsets"])], dtypes[e["dtype"]]).reshape(e["shape"]).copy()
        for name, e in json.loads(content[8:start]).items()
        if name != "__metadata__"
    }


def fields(words, bits, order=None):
    """The unsigned fields of each word, lowest first, along the last axis."""
    count = 8 * words.itemsize // bits
    out = np.empty((*words.shape, count), np.int64)
    for field, place in enumerate(order or range(count)):
        out[..., place] = (words.astype(np.int64) >> (bits * field)) % (1 << bits)
    return out.reshape(*words.shape[:-1], -1)


def spread(grid, shape, block=None):
    """One value of `grid` for each entry of a matrix. Without `block`, the grid divides the matrix evenly."""
    grid = grid.astype(np.float64).reshape(len(grid) if grid.ndim else 1, -1)
    rows, columns = block or (shape[0] // grid.shape[0], shape[1] // grid.shape[1])
    return grid[np.arange(shape[0]) // rows][:, np.arange(shape[1]) // columns]


def fp4(packed, scale):
    values = E2M1[fields(packed, 4)]
    return values * spread(2.0 ** (scale.astype(int) - 127) if scale.dtype == np.uint8 else scale, values.shape)


def _gptq(t, shape):
    bits = 32 * len(t["qweight"]) // shape[1]
    zeros, scales = fields(t["qzeros"], bits) + 1, t["scales"].astype(np.float64)
    return (fields(t["qweight"].T, bits) - zeros[t["g_idx"]].T) * scales[t["g_idx"]].T


def _awq(t, shape):
    values, zeros = (fields(t[name], 4, AWQ_COLUMNS).T for name in ("qweight", "qzeros"))
    return (values - spread(zeros, shape)) * spread(t["scales"].T, shape)


def _packed_integers(t, shape):
    bits = 32 * t["weight_packed"].shape[1] // shape[1]
    zeros = 2 ** (bits - 1)
    if "weight_zero_point" in t:
        zeros = spread(fields(t["weight_zero_point"].T, bits).T[: shape[0]], shape)
    return (fields(t["weight_packed"], bits) - zeros) * spread(t["weight_scale"], shape)


def decode(t, shape, method):
    """One [outputs, inputs] matrix, from its tensors by their last names."""
    if "qweight" in t:
        return {"gptq": _gptq, "awq": _awq}[method](t, shape)
    data = t.get("weight_packed", t.get("weight"))
    if data.dtype == np.int32:
        return _packed_integers(t, shape)
    if data.dtype == np.uint8:
        overall = np.float64(t.get("weight_scale_2", 1)) / np.float64(t.get("weight_global_scale", 1))
        return fp4(data, t["weight_scale"]) * overall
    scale = t.get("weight_scale", np.ones(1))
    by_block = data.dtype.name == "float8_e4m3fn" and scale.ndim > 1 and len(scale) < shape[0]
    return data.astype(np.float64) * spread(scale, shape, (128, 128) if by_block else None)


def decode_module(tensors, module, shape, method):
    parts = {name.removeprefix(f"{module}."): t for name, t in tensors.items() if name.startswith(f"{module}.")}
    return decode(parts, shape, method)


def decode_stacked(tensors, name, expert, shape):
    """One expert of gpt-oss: as it is published, or as ModelOpt writes it, with the inputs first."""
    if f"{name}_blocks" in tensors:
        return fp4(tensors[f"{name}_blocks"][expert].reshape(shape[0], -1), tensors[f"{name}_scales"][expert])
    parts = {key.removeprefix(f"{name}_") if key != name else "weight": t for key, t in tensors.items() if name in key}
    return decode({key: t[expert].T if t.ndim == 3 else t for key, t in parts.items()}, shape, "modelopt")
