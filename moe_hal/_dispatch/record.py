"""The `record` argument of a layer."""

from __future__ import annotations

from typing import Any

from moe_hal._dispatch.tracing import Tracer
from moe_hal._frameworks import CPU, INDICES, Framework, Tensor
from moe_hal._frameworks.storage import check_all_stored

_LARGEST_ID = {"int8": 127, "uint8": 255, "int16": 32767} | dict.fromkeys(INDICES, 2**31 - 1)


def record_ids(fw: Framework, record: Any, ids: Tensor, num_experts: int, may_skip: bool) -> None:
    if not issubclass(type(record), fw.tensor_type):
        if not callable(record):
            raise TypeError(f"record is a {type(record).__name__}; expected a {fw.name} tensor or a function")
        record(ids)
        return
    if tuple(record.shape) != tuple(ids.shape):
        raise ValueError(f"record has shape {list(record.shape)}; expected [T, K], {list(ids.shape)}")
    if _LARGEST_ID.get(fw.dtype(record), -1) < num_experts - 1:
        raise TypeError(f"record has dtype {fw.dtype(record)}; expected an integer type that holds {num_experts - 1}")
    check_all_stored({"record": record})
    if ids.shape[0] == 0:
        return
    if may_skip and fw.dtype(record) not in INDICES:  # a cast could turn a skipped id into an expert's
        ids = fw.where((ids >= 0) & (ids < num_experts), ids, -1)
        if (fw.dtype(record), num_experts) == ("uint8", 256) and _may_be_negative(fw, ids):
            raise TypeError(
                "record has dtype uint8, in which 256 experts leave no value for a slot that the given ids skip; "
                "expected a wider type, or a RoutingRecord"
            )
    fw.copy_into(record, fw.cast(ids, fw.dtype(record)))


def _may_be_negative(fw: Framework, ids: Tensor) -> bool:
    """Only the host's own values can be read without a wait."""
    return isinstance(fw, Tracer) or fw.device(ids) != CPU or bool((fw.to_numpy(ids) < 0).any())
