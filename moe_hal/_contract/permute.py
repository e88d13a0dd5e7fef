"""The contract of `permute`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from moe_hal._base.limits import MAX_ALIGNMENT, MAX_EXPERTS, MAX_ROWS
from moe_hal._base.validate import check_count, check_size
from moe_hal._contract.base import Op, Result
from moe_hal._contract.checks import check_rows, check_slots
from moe_hal._contract.config import Permuted
from moe_hal._frameworks import Framework, Tensor


class PermuteCall(NamedTuple):
    """Returns `Permuted`, with `num_rows` rows."""

    fw: Framework
    x: Tensor
    ids: Tensor
    num_experts: int
    alignment: int

    @property
    def num_rows(self) -> int:
        """The most rows that any ids of this shape can need."""
        return int(_rows(self, min))


def _rows(call: PermuteCall, least: Callable[[Any, Any], Any]) -> Any:
    slots, alignment = call.ids.shape[0] * call.ids.shape[-1], int(call.alignment)
    return (slots + least(slots, int(call.num_experts)) * (alignment - 1)) // alignment * alignment


def _check(call: PermuteCall) -> None:
    tokens, _ = check_rows("x", call.x, ("T", "H"))
    check_slots("ids", call.ids, tokens, ("x", call.x))
    check_count("num_experts", call.num_experts, MAX_EXPERTS)
    check_count("alignment", call.alignment, MAX_ALIGNMENT)
    check_size("the result", "rows", call.num_rows, 0, MAX_ROWS)


def _signature(call: PermuteCall) -> tuple[object, int]:
    fw, x, ids, experts, alignment = call
    (tokens, of_x), (count, of_ids) = fw.split_signature(x), fw.split_signature(ids)
    # With types, because 8.0 == 8 and only one of them is valid.
    return ("permute", of_x, of_ids, count == tokens, experts, type(experts), alignment, type(alignment)), tokens


def _most_tokens(call: PermuteCall) -> int:
    return (MAX_ROWS - int(call.num_experts) * (int(call.alignment) - 1)) // int(call.ids.shape[1])


def _results(call: PermuteCall) -> list[Result]:
    return [
        Result((_rows(call, call.fw._least_size), call.x.shape[-1]), call.fw.dtype(call.x)),
        Result((call.num_experts + 1,), "int32"),
        Result(tuple(call.ids.shape), "int32"),
    ]


OP = Op("permute", PermuteCall, _check, _signature, _most_tokens, _results, pack=Permuted)
