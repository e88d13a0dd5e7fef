"""Copies matrices out of a checkpoint, into `ExpertWeights` or into a plain array."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from moe_hal._contract import Activation, ExpertWeights
from moe_hal._formats import FORMATS, FP8_BLOCK, Linear
from moe_hal._frameworks import Tensor
from moe_hal._models.block import converted
from moe_hal._models.matrices import Quantization
from moe_hal._models.stored import Matrix

_Experts = Sequence[Sequence[Matrix]]  # each expert's matrices of one projection, to be joined along their outputs

_FP32_SCALES = ("fp8_block", "int8")
_ONE_FOR_A_MATRIX = {"fp8_tensor": "scale", "nvfp4": "global_scale"}


def dense_matrix(matrix: Matrix, dtype: str | None) -> Tensor:
    """A router's or a projection's values, as a new array [out, in]. None keeps its dtype, or decodes to fp32."""
    data = matrix.parts["data"]
    if matrix.format != "dense":
        parts = _stack_projection([[matrix]], None, "out_in", data.shape)
        data = Linear(FORMATS[matrix.format], "out_in", **parts).decode()[0]
    return np.array(converted(matrix.name, data, dtype or data.dtype.name), order="C")


def _described(matrix: Matrix) -> str:
    return f"has dtype {matrix.parts['data'].dtype}" if matrix.format == "dense" else f"is {matrix.format}"


def _check_alike(matrix: Matrix, model: Matrix, dtype: str | None) -> None:
    if matrix.format != model.format:
        raise ValueError(
            f"tensor {matrix.name} {_described(matrix)}, but {model.name} {_described(model)}; expected one format "
            "for all the matrices of the routed experts, and one for all those of the shared expert"
        )
    found, expected = (each.parts["data"].dtype for each in (matrix, model))
    # With no dtype to convert to, a wider tensor among narrower ones would be rounded unasked.
    if found != expected and not dtype:
        raise ValueError(f"tensor {matrix.name} has dtype {found}; expected {expected}, like {model.name}")


def _by_channel(matrix: Matrix, part: str) -> Matrix:
    """The same values, with the matrix's one scale repeated for each output."""
    scale = np.broadcast_to(matrix.parts[part], len(matrix.parts["data"]))
    format = "fp8_channel" if matrix.format == "fp8_tensor" else matrix.format
    return replace(matrix, format=format, parts={**matrix.parts, part: scale})


def _share_scales(firsts: _Experts, downs: _Experts, whole: bool) -> tuple[_Experts, _Experts]:
    """Gate and up become one matrix, which can have one scale only if theirs are equal."""
    part = _ONE_FOR_A_MATRIX.get(firsts[0][0].format)
    if part is None or len(firsts[0]) == 1:
        return firsts, downs
    if whole and all(gate.parts[part] == up.parts[part] for gate, up in firsts):
        return firsts, downs
    firsts = [[_by_channel(matrix, part) for matrix in matrices] for matrices in firsts]
    return firsts, [[_by_channel(down, part)] for (down,) in downs] if part == "scale" else downs


def _stack(experts: _Experts, part: str, shape: Sequence[int], dtype: str, layout: str) -> Tensor:
    """One part of every expert. An expert's matrices are zero-padded to `shape` and joined along their outputs."""
    if not shape:
        return np.array([matrices[0].parts[part] for matrices in experts], dtype)
    joined = (len(experts[0]) * shape[0], *shape[1:])
    transposed = layout == "in_out" and len(shape) == 2
    stack = np.zeros((len(experts), *(joined[::-1] if transposed else joined)), dtype)
    for slot, matrices in enumerate(experts):
        for index, matrix in enumerate(matrices):
            rows = (stack[slot].T if transposed else stack[slot])[index * shape[0] :]
            place = rows[tuple(map(slice, matrix.parts[part].shape))]
            place[...] = converted(matrix.name, matrix.parts[part], dtype)
            if part == "data" and matrix.plus_128:
                place ^= np.int8(-128)
    return stack


def _stack_projection(experts: _Experts, dtype: str | None, layout: str, shape: Sequence[int]) -> dict[str, Tensor]:
    """Every part, by the names of `Linear`'s fields. `shape` is that of one matrix's data, with any padding."""
    matrices = [matrix for joined in experts for matrix in joined]
    stacks = {}
    for part, model in {part: matrix for matrix in reversed(matrices) for part in matrix.parts}.items():
        like = model.parts[part]
        for matrix in matrices:
            if part not in matrix.parts:
                raise ValueError(f"the {part} of tensor {matrix.name} is missing, though {model.name} has one")
            if matrix.parts[part].shape != like.shape:
                raise ValueError(f"tensor {matrix.name} has another group size than {model.name}; expected the same")
        dtypes = {matrix.parts[part].dtype.name for matrix in matrices}
        if dtype and (part == "bias" or model.format == "dense"):
            dtypes = {dtype}
        elif part == "global_scale" or (part == "scale" and model.format in _FP32_SCALES):
            dtypes = {"float32"}
        padded = {"data": shape, "bias": shape[:1]}.get(part, like.shape)
        stacks[part] = _stack(experts, part, padded, dtypes.pop() if len(dtypes) == 1 else "float32", layout)
    return stacks


def stack_experts(
    firsts: _Experts,
    downs: Sequence[Matrix],
    quantization: Quantization,
    dtype: str | None,
    activation: Activation,
    interleaved: bool = False,
    *,
    whole: bool,
) -> ExpertWeights:
    """`firsts` has each expert's gate and up, or its one matrix. `dtype` is for unquantised tensors.

    Unless these are the `whole` layer's experts, the format does not depend on their values, so that ranks agree on it.
    """
    for matrix in (*(matrix for matrices in firsts for matrix in matrices), *downs):
        _check_alike(matrix, firsts[0][0], dtype)
    firsts, lasts = _share_scales(firsts, [[down] for down in downs], whole)
    model = firsts[0][0]
    if model.weight_only:
        warnings.warn(
            "the checkpoint leaves the activations of its FP8 weights unquantised, but moe_hal rounds them to e4m3; "
            "dequantize() the layer's weights to compute as the checkpoint asks",
            stacklevel=2,
        )
    first_shape, down_shape = model.parts["data"].shape, downs[0].parts["data"].shape
    if model.format == "fp8_block" and len(firsts[0]) == 2:
        # Gate and up are blocked separately, so one set of scales fits both only if up starts on a block's
        # edge. The zero rows and columns that put it there add nothing to the result.
        width = -(-first_shape[0] // FP8_BLOCK) * FP8_BLOCK
        first_shape, down_shape = (width, first_shape[1]), (down_shape[0], width)

    tensors = {
        field if part == "data" else f"{field}_{part}": stack
        for field, experts, shape in (("gate_up", firsts, first_shape), ("down", lasts, down_shape))
        for part, stack in _stack_projection(experts, dtype, model.layout, shape).items()
    }
    return ExpertWeights(
        **tensors,
        format=None if model.format == "dense" else model.format,
        layout=model.layout,
        interleaved=interleaved,
        activation=activation,
        power_of_two_scales=model.format == "fp8_block" and quantization.power_of_two_scales,
    )
