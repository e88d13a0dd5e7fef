"""The router's linear layer."""

from __future__ import annotations

from moe_hal._base.errors import gradient_error
from moe_hal._frameworks import CPU, FLOATS, Framework, Tensor
from moe_hal._frameworks.checks import check_tensor
from moe_hal._frameworks.storage import check_storage
from moe_hal._frameworks.tracing import is_traced


def router_operand(fw: Framework, x: Tensor, weight: Tensor) -> Tensor:
    """`weight` as `logits_of` would multiply by it, so that many calls need convert it only once."""
    is_kept = x.dtype == weight.dtype and fw.device(x) != CPU and (is_traced(x) or fw.matmul_keeps_float32(x))
    return weight if is_kept else fw.cast(weight, "float32")


def logits_of(fw: Framework, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias` as fp32 [T,E]. In half precision, logits tie often enough to change the experts chosen."""
    check_tensor("x", x, ("T", weight.shape[1]), FLOATS, ("the layer", weight))
    check_storage(fw, "x", x)
    check_storage(fw, "the layer's weight", weight)
    if bias is not None:
        check_storage(fw, "the layer's bias", bias)
    if fw.needs_grad(x):
        raise gradient_error("x", fw.name)
    if x.shape[0] == 0:
        return fw.zeros((0, weight.shape[0]), "float32", x)
    with fw.plain_arithmetic(x):
        if x.dtype != weight.dtype or not fw.matmul_keeps_float32(x):
            x, weight = fw.cast(x, "float32"), fw.cast(weight, "float32")
        logits = fw.matmul(x, weight, transpose_b=True)
        return logits if bias is None else logits + fw.cast(bias, "float32")
