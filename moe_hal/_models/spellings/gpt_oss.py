"""`quant_method: "mxfp4"`: gpt-oss's stacks of blocks, which have their outputs first, unlike its plain stacks."""

from __future__ import annotations

import numpy as np

from moe_hal._models.config import ModelConfig
from moe_hal._models.spellings._floats import EXPONENTS, fp4_groups
from moe_hal._models.spellings._settings import check_keys
from moe_hal._models.stored import Matrix, Reader, Stored


def reader(section: ModelConfig) -> Reader:
    check_keys(section, ("dequantize",))  # what transformers is to do after loading
    return _read


def _read(stored: Stored) -> Matrix | None:
    if "blocks" not in stored and "scales" not in stored:
        return None
    groups = (stored.outputs, fp4_groups(stored, "blocks", 32))
    parts = {
        "data": stored.view("blocks", (*groups, 16), dtypes=("uint8",)).reshape(stored.outputs, -1),
        "scale": stored.view("scales", groups, dtypes=EXPONENTS).view(np.uint8),
    }
    return Matrix(stored.path("blocks"), "mxfp4", "out_in", parts)
