"""The checks that several ops share."""

from __future__ import annotations

from moe_hal._base.limits import MAX_ROWS, MAX_TOP_K, MAX_WIDTH
from moe_hal._base.validate import check_size
from moe_hal._formats import Linear
from moe_hal._frameworks import FLOATS, INDICES, Framework, Tensor, framework_of
from moe_hal._frameworks.checks import check_tensor
from moe_hal._frameworks.storage import distinct_rows

ANY_FLOAT = (*FLOATS, "float64")


def check_rows(name: str, tensor: Tensor, letters: tuple[str, str]) -> tuple[int, int]:
    rows, width = check_tensor(name, tensor, letters, FLOATS, None)
    check_size(name, "rows", rows, 0, MAX_ROWS)
    check_size(name, "columns", width, 1, MAX_WIDTH)
    return rows, width


def check_slots(name: str, tensor: Tensor, tokens: int | str, beside: tuple[str, Tensor]) -> tuple[int, int]:
    count, top_k = check_tensor(name, tensor, (tokens, "K"), INDICES, beside)
    check_size(name, "slots per token", top_k, 1, MAX_TOP_K)
    check_size(name, "slots", count * top_k, 0, MAX_ROWS)
    return count, top_k


def check_selection_bias(name: str, bias: Tensor, experts: int, beside: tuple[str, Tensor]) -> None:
    shape = (1, experts) if len(getattr(bias, "shape", ())) == 2 else (experts,)
    check_tensor(name, bias, shape, FLOATS, beside)


def check_operand(name: str, rows: Tensor, weights_name: str, linear: Linear) -> None:
    """Check that `linear` lies beside `rows`, and has their dtype unless it is quantised."""
    model = linear.data if linear.format.bits else rows
    check_tensor(weights_name, linear.data, "EMN", (framework_of(model).dtype(model),), (name, rows))


def check_distinct_rows(fw: Framework, out: Tensor) -> None:
    if out.shape[0] > distinct_rows(fw, out):
        strides = list(fw.strides(out))
        raise ValueError(f"out has strides {strides}, so it overlaps itself; expected an address for each element")
