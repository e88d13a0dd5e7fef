"""`router_logits` by the framework's own GEMM."""

from __future__ import annotations

from moe_hal.backends.composite._tiles import in_equal_tiles
from moe_hal.plugin import CPU, RouterLogitsCall, Tensor


def router_logits(call: RouterLogitsCall) -> Tensor:
    fw, x, weight, bias, batch_invariant = call
    is_kept = x.dtype == weight.dtype and fw.device(x) != CPU and fw.matmul_keeps_float32(x)
    dtype = fw.dtype(x) if is_kept else "float32"
    weight = fw.cast(weight, dtype)

    def product(rows: Tensor) -> list[Tensor]:
        return [fw.matmul(fw.cast(rows, dtype), weight, transpose_b=True)]

    (logits,) = in_equal_tiles(fw, product, x) if batch_invariant else product(x)
    return logits if bias is None else logits + fw.cast(bias, "float32")
