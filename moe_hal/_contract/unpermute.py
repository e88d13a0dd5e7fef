"""The contract of `unpermute`."""

from __future__ import annotations

from typing import NamedTuple

from moe_hal._base.limits import MAX_ROWS
from moe_hal._contract.base import Op, Result
from moe_hal._contract.checks import ANY_FLOAT, check_rows, check_slots
from moe_hal._frameworks import Framework, Tensor
from moe_hal._frameworks.checks import check_tensor


class UnpermuteCall(NamedTuple):
    """Returns [T,H] in the dtype of `rows`.

    Its count is T. While `rows` has one row for each slot, their number follows T. Any other number of rows is
    part of the signature.
    """

    fw: Framework
    rows: Tensor
    row_of: Tensor
    weights: Tensor | None


def _check(call: UnpermuteCall) -> None:
    check_rows("rows", call.rows, ("R", "H"))
    slots = check_slots("row_of", call.row_of, "T", ("rows", call.rows))
    if call.weights is not None:
        check_tensor("weights", call.weights, slots, ANY_FLOAT, ("rows", call.rows))


def _signature(call: UnpermuteCall) -> tuple[object, int]:
    fw, rows, row_of, weights = call
    (count, of_rows), (tokens, of_slots) = fw.split_signature(rows), fw.split_signature(row_of)
    of_weights = weights is None or (fw.split_signature(weights)[1], weights.shape[0] == tokens)
    return ("unpermute", of_rows, None if count == tokens * row_of.shape[1] else count, of_slots, of_weights), tokens


def _results(call: UnpermuteCall) -> list[Result]:
    return [Result((call.row_of.shape[0], call.rows.shape[-1]), call.fw.dtype(call.rows))]


OP = Op("unpermute", UnpermuteCall, _check, _signature, lambda call: MAX_ROWS // call.row_of.shape[1], _results)
