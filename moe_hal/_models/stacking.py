"""Copies matrices out of a checkpoint, into `ExpertWeights` or into a plain array."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from moe_hal._contract import Activation, ExpertWeights
from moe_hal._formats import FP8_BLOCK
from moe_hal._frameworks import Tensor
from moe_hal._models.block import converted
from moe_hal._models.matrices import Matrix, Quantization


def dense_matrix(matrix: Matrix, dtype: str | None) -> Tensor:
    """A router's or a projection's values, as a new array [out, in]. None keeps the stored dtype."""
    data = matrix.parts["data"]
    if matrix.format != "dense":
        raise ValueError(f"tensor {matrix.name} has dtype {data.dtype}; expected one that is not quantised")
    return np.array(converted(matrix.name, data, dtype or data.dtype.name), order="C")


def _check_alike(matrix: Matrix, model: Matrix, dtype: str | None) -> None:
    found, expected = (each.parts["data"].dtype for each in (matrix, model))
    # With no dtype to convert to, a wider tensor among narrower ones would be rounded unasked.
    if matrix.format != model.format or (found != expected and not dtype):
        raise ValueError(f"tensor {matrix.name} has dtype {found}; expected {expected}, like {model.name}")


def _stack(experts: Sequence[Sequence[Matrix]], part: str, shape: Sequence[int], dtype: str, layout: str) -> Tensor:
    """One part of every expert. An expert's matrices are zero-padded to `shape` and joined along their outputs."""
    joined = (len(experts[0]) * shape[0], *shape[1:])
    transposed = layout == "in_out" and len(shape) == 2
    stack = np.zeros((len(experts), *(joined[::-1] if transposed else joined)), dtype)
    for slot, matrices in enumerate(experts):
        for index, matrix in enumerate(matrices):
            if part not in matrix.parts:
                raise ValueError(f"the {part} of tensor {matrix.name} is missing, though other experts have one")
            rows = (stack[slot].T if transposed else stack[slot])[index * shape[0] :]
            rows[tuple(map(slice, matrix.parts[part].shape))] = converted(matrix.name, matrix.parts[part], dtype)
    return stack


def stack_experts(
    firsts: Sequence[Sequence[Matrix]],
    downs: Sequence[Matrix],
    quantization: Quantization,
    dtype: str | None,
    activation: Activation,
    interleaved: bool = False,
) -> ExpertWeights:
    """`firsts` has each expert's gate and up, or its one matrix. `dtype` is for unquantised tensors."""
    model = firsts[0][0]
    for matrix in (*(matrix for matrices in firsts for matrix in matrices), *downs):
        _check_alike(matrix, model, dtype)
    fp8, stored = model.format == "fp8_block", model.parts["data"].dtype.name
    outputs, (hidden, width) = len(model.parts["data"]), downs[0].parts["data"].shape
    if fp8 and len(firsts[0]) == 2:
        # Gate and up are blocked separately, so one set of scales fits both only if up starts on a block's
        # edge. The zero rows and columns that put it there add nothing to the result.
        outputs = width = -(-width // FP8_BLOCK) * FP8_BLOCK

    tensors = {}
    for field, experts, shape in (
        ("gate_up", firsts, (outputs, hidden)),
        ("down", [[down] for down in downs], (hidden, width)),
    ):
        tensors[field] = _stack(experts, "data", shape, stored if fp8 else dtype or stored, model.layout)
        if fp8:
            blocks = experts[0][0].parts["scale"].shape
            tensors[f"{field}_scale"] = _stack(experts, "scale", blocks, "float32", model.layout)
        if biases := [matrix.parts["bias"] for matrices in experts for matrix in matrices if "bias" in matrix.parts]:
            tensors[f"{field}_bias"] = _stack(experts, "bias", shape[:1], dtype or biases[0].dtype.name, model.layout)
    return ExpertWeights(
        **tensors,
        layout=model.layout,
        interleaved=interleaved,
        activation=activation,
        power_of_two_scales=fp8 and quantization.power_of_two_scales,
    )
