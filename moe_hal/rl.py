"""For RL rollouts: record the routing for the trainer to replay, and take new weights in place."""

from __future__ import annotations

import functools
from collections.abc import Callable

from moe_hal._base.limits import MAX_EXPERTS, MAX_ROWS
from moe_hal._base.validate import check_count, check_size
from moe_hal._contract import TENSOR_FIELDS, ExpertWeights
from moe_hal._frameworks import FLOATS, INDICES, Framework, Tensor, framework_of
from moe_hal._frameworks.checks import check_tensor
from moe_hal._frameworks.storage import check_all_stored
from moe_hal._frameworks.writes import lasting, put_rows

__all__ = ["RoutingRecord", "update_weights"]

_LARGEST_ID = {"uint8": 255, "int16": 32767, "int32": MAX_EXPERTS, "int64": MAX_EXPERTS}


class _Skips:
    """A bit for each slot of a buffer whose every value is an expert's id, to say that the slot was skipped."""

    def __init__(self, fw: Framework, buffer: Tensor) -> None:
        self._fw, (positions, layers, self._top_k) = fw, buffer.shape
        with lasting(fw):
            self.bits = fw.zeros((positions * layers, -(-self._top_k // 8)), "uint8", buffer)
        self._powers = fw.concat([fw.full((1, 1, 1), 1 << bit, "int32", buffer) for bit in range(8)], 2)

    def packed(self, is_skipped: Tensor) -> Tensor:
        """From a mask [T,K] to int32 rows of `bits`."""
        fw, tokens = self._fw, is_skipped.shape[0]
        flags = fw.cast(is_skipped, "int32")
        if self._top_k % 8:
            flags = fw.concat([flags, fw.zeros((tokens, -self._top_k % 8), "int32", flags)], 1)
        sums = fw.sum(fw.cast(flags.reshape([tokens, -1, 8]) * self._powers, "float32"))
        return fw.cast(sums, "int32").reshape([tokens, -1])

    def at(self, rows: Tensor) -> Tensor:
        """The mask [T,K] of these rows."""
        fw, tokens = self._fw, rows.shape[0]
        flags = fw.cast(fw.take(self.bits, rows), "int32").reshape([tokens, -1, 1]) // self._powers % 2
        return flags.reshape([tokens, -1])[:, : self._top_k] > 0


class RoutingRecord:
    """Keeps logical expert ids in the caller's contiguous `buffer` [positions, layers, K], without copying it.

    The buffer is uint8, int16, int32 or int64. A position is the caller's own name for a token, such as its
    slot in the KV cache; one outside the buffer, such as -1, marks padding. Nothing here waits for the device,
    so a captured graph records to whichever positions its tensor holds at the time.

    A skipped slot, whose id is out of range, is stored as -1, or 255 in uint8, and reads back as -1. With 256 experts
    in uint8 only this object can tell it from expert 255, by a bit that it keeps for each slot.
    """

    def __init__(self, buffer: Tensor, num_experts: int) -> None:
        positions, layers, top_k = check_tensor("buffer", buffer, ("positions", "layers", "K"), (*_LARGEST_ID,), None)
        check_size("buffer", "rows", positions * layers, 1, MAX_ROWS)
        check_size("buffer", "slots per token", top_k, 1, MAX_ROWS)
        self._fw = fw = framework_of(buffer)
        if check_count("num_experts", num_experts, MAX_EXPERTS) - 1 > _LARGEST_ID[fw.dtype(buffer)]:
            raise ValueError(
                f"buffer has dtype {fw.dtype(buffer)}; expected one that holds ids up to {num_experts - 1}"
            )
        if not fw.is_contiguous(buffer):
            raise ValueError(f"buffer has strides {list(fw.strides(buffer))}; expected a contiguous tensor")
        self._buffer, self._num_experts = buffer, int(num_experts)
        with fw.on_device_of(buffer):
            self._skips = _Skips(fw, buffer) if (fw.dtype(buffer), num_experts) == ("uint8", 256) else None

    @property
    def buffer(self) -> Tensor:
        return self._buffer

    def write(self, layer: int, positions: Tensor, topk_ids: Tensor) -> None:
        """`buffer[positions, layer] = topk_ids`, for distinct `positions` [T] and logical ids [T,K]."""
        fw, tokens = self._fw, self._check(layer, positions)
        check_tensor("topk_ids", topk_ids, (tokens, self._buffer.shape[2]), INDICES, ("buffer", self._buffer))
        check_all_stored({"topk_ids": topk_ids})
        if tokens:
            with fw.on_device_of(self._buffer):
                self._write(layer, positions, topk_ids)

    def _write(self, layer: int, positions: Tensor, topk_ids: Tensor) -> None:
        fw, tokens = self._fw, positions.shape[0]
        is_real, rows = self._locate(layer, positions)
        # Leaving out the padding would need its count on the host. So it repeats the write of the last real
        # token, or, if there is none, writes the first row back as it was.
        numbers = fw.arange(tokens, positions) + 1
        last_real = fw.cast(fw.max(fw.cast(fw.where(is_real, numbers, 0), "float32")), "int32")
        source = fw.where(is_real, numbers, last_real)
        rows = fw.take(fw.concat([fw.zeros((1,), "int64", rows), rows]), source)

        def put(target: Tensor, values: Tensor) -> None:
            values = fw.concat([fw.cast(target.reshape([-1, values.shape[1]])[:1], "int32"), values])
            put_rows(fw, target, rows, fw.cast(fw.take(values, source), fw.dtype(target)))

        is_live = (topk_ids >= 0) & (topk_ids < self._num_experts)
        skipped = 255 if fw.dtype(self._buffer) == "uint8" else -1
        put(self._buffer, fw.cast(fw.where(is_live, topk_ids, skipped), "int32"))
        if self._skips is not None:
            put(self._skips.bits, self._skips.packed(~is_live))

    def recorder(self, layer: int, positions: Tensor) -> Callable[[Tensor], None]:
        """`write` as a function of the ids alone, for the `record` argument of `MoELayer` and `moe_select`."""
        self._check(layer, positions)
        return functools.partial(self.write, layer, positions)

    def read(self, layer: int, positions: Tensor) -> Tensor:
        """int32 ids [T,K] to pass as `replay_ids`. Padding and skipped slots get -1, which routes nowhere."""
        fw = self._fw
        if self._check(layer, positions) == 0:
            return fw.zeros((0, self._buffer.shape[2]), "int32", positions)
        with fw.on_device_of(self._buffer):
            return self._read(layer, positions)

    def _read(self, layer: int, positions: Tensor) -> Tensor:
        fw, (is_real, rows) = self._fw, self._locate(layer, positions)
        ids = fw.take(self._buffer.reshape([-1, self._buffer.shape[2]]), rows)
        ids = ids if fw.dtype(ids) in INDICES else fw.cast(ids, "int32")
        if self._skips is not None:  # the caller may since have written to the buffer itself
            ids = fw.where(self._skips.at(rows) & (ids == 255), ids - 256, ids)
        ids = fw.where((ids >= 0) & (ids < self._num_experts), ids, -1)
        return fw.where(is_real.reshape([-1, 1]), fw.cast(ids, "int32"), -1)

    def _check(self, layer: int, positions: Tensor) -> int:
        layers = self._buffer.shape[1]
        if isinstance(layer, bool | float) or layer not in range(layers):
            raise ValueError(f"layer is {layer!r}; expected 0 to {layers - 1}, an index into the buffer's second axis")
        (tokens,) = check_tensor("positions", positions, ("T",), INDICES, ("buffer", self._buffer))
        check_size("positions", "tokens", tokens, 0, 1 << 24)  # `write` numbers them in fp32
        check_size("positions", "slots", tokens * self._buffer.shape[2], 0, MAX_ROWS)
        check_all_stored({"buffer": self._buffer, "positions": positions})
        return tokens

    def _locate(self, layer: int, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Which tokens are real, and their int64 rows in the flattened buffer, in range for padding too."""
        count, layers, _ = self._buffer.shape
        is_real = (positions >= 0) & (positions < count)
        return is_real, self._fw.cast(self._fw.where(is_real, positions, 0), "int64") * layers + int(layer)


def update_weights(weights: ExpertWeights, new: ExpertWeights) -> None:
    """Overwrite `weights` with `new`, scales and biases included. No address changes, so captured graphs follow.

    `new` is on the same device, in the same layout. Float weights are cast, or quantised if `weights` is.
    If the two do not match, nothing is written.
    """
    for name, value in (("weights", weights), ("new", new)):
        if not isinstance(value, ExpertWeights):
            raise TypeError(f"{name} is a {type(value).__name__}; expected an ExpertWeights")
    for option in ("layout", "interleaved", "activation"):
        if getattr(new, option) != getattr(weights, option):
            raise ValueError(f"new.{option} is {getattr(new, option)!r}; expected {getattr(weights, option)!r}")
    check_all_stored(weights.tensors(), "weights.")
    check_all_stored(new.tensors(), "new.")
    if weights.quantization is not None and new.quantization is None:
        new = new.quantize(weights.quantization, power_of_two_scales=weights.power_of_two_scales)
    if new.quantization != weights.quantization:
        raise ValueError(f"new is {new.quantization}; expected {weights.quantization or 'floats'}, like weights")

    fw, targets, sources = framework_of(weights.down), weights.tensors(), new.tensors()
    for name in TENSOR_FIELDS:
        if (name in targets) != (name in sources):
            raise ValueError(f"only one of weights and new has {name}; expected both or neither")
    for name, target in targets.items():
        dtypes = FLOATS if fw.dtype(target) in FLOATS else (fw.dtype(target),)
        check_tensor(f"new.{name}", sources[name], target.shape, dtypes, (f"weights.{name}", target))
    for name, target in targets.items():
        fw.copy_into(target, fw.cast(fw.detach(sources[name]), fw.dtype(target)))
