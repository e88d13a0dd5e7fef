"""The small models that write_quantized.py has other tools quantise. Their weights are seeded, so none are stored."""

import zlib
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

BLOCK = "model.layers.0.mlp."
KEPT = Path(__file__).with_name("quantized")


class Size(NamedTuple):
    experts: int
    hidden: int
    width: int
    group: int


SIZES = {"small": Size(2, 128, 64, 32), "large": Size(8, 256, 384, 128)}


def source_tensor(name, shape):
    """Tensors, rows and runs of 16 columns all differ in size, so that a scale in the wrong place shows."""
    rng = np.random.RandomState(zlib.crc32(name.encode()))  # its stream is the same in every NumPy
    rows, runs = rng.uniform(0.5, 1.5, (*shape[:-1], 1)), rng.uniform(0.5, 1.5, shape[-1]).repeat(16)[: shape[-1]]
    return (rng.normal(0.01, rng.uniform(0.04, 0.12), shape) * rows * runs).astype(ml_dtypes.bfloat16)
