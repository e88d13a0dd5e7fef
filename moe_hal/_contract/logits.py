"""The router's linear layer."""

from __future__ import annotations

from moe_hal._base.errors import gradient_error
from moe_hal._frameworks import FLOATS, Framework, Tensor
from moe_hal._frameworks.checks import check_tensor


def logits_of(fw: Framework, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias` as fp32 [T,E]. In half precision, logits tie often enough to change the experts chosen."""
    check_tensor("x", x, ("T", weight.shape[1]), FLOATS, ("the layer", weight))
    if fw.needs_grad(x):
        raise gradient_error("x", fw.name)
    if x.shape[0] == 0:
        return fw.zeros((0, weight.shape[0]), "float32", x)
    with fw.plain_arithmetic(x):
        if x.dtype != weight.dtype or not fw.matmul_keeps_float32(x):
            x, weight = fw.cast(x, "float32"), fw.cast(weight, "float32")
        logits = fw.matmul(x, weight, transpose_b=True)
        return logits if bias is None else logits + fw.cast(bias, "float32")
