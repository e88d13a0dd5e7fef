"""AWQ's GEMM packing: words along the outputs, each holding its eight in the order 0, 2, 4, 6, 1, 3, 5, 7."""

from __future__ import annotations

from moe_hal._frameworks import Tensor, framework_of


def _by_output(low: Tensor, high: Tensor) -> Tensor:
    """From a value for each low and each high nibble [rows, N/2], to [N, rows] in the order of the outputs."""
    rows = low.shape[0]
    # Output 4a + 2b + c of a word is nibble b of its byte 2c + a.
    by_place = framework_of(low).concat([low, high]).reshape(2, rows, -1, 2, 2)  # b, row, word, c, a
    return by_place.swapaxes(0, 2).swapaxes(1, 4).reshape(-1, rows)  # word, a, b, c, row


def int4_from_awq(qweight: Tensor, qzeros: Tensor) -> tuple[Tensor, Tensor]:
    """One matrix's "int4" data [N,K/2] and zero points [N,G], on its own device, in NumPy or PyTorch.

    `qweight` [K,N/2] and `qzeros` [G,N/2] are AWQ's words, viewed as uint8.
    """
    # A byte holds two outputs of one input, and is to hold two inputs of one output.
    even, odd = qweight[0::2], qweight[1::2]
    return _by_output((even & 15) | (odd << 4), (even >> 4) | (odd & 240)), _by_output(qzeros & 15, qzeros >> 4)
