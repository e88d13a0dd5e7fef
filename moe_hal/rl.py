"""For RL rollouts: record the routing for the trainer to replay, and take new weights in place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

from moe_hal._base.limits import MAX_EXPERTS, MAX_ROWS
from moe_hal._base.validate import check_count, check_size
from moe_hal._contract import TENSOR_FIELDS, ExpertWeights, quantize_like
from moe_hal._frameworks import FLOATS, INDICES, Framework, Tensor, framework_of
from moe_hal._frameworks.checks import check_tensor
from moe_hal._frameworks.chunking import chunks, scratch_values
from moe_hal._frameworks.storage import check_all_stored, is_read_only, share_elements
from moe_hal._frameworks.writes import lasting, put_rows

__all__ = ["RoutingRecord", "update_weights"]

_LARGEST_ID = {"uint8": 255, "int16": 32767, "int32": MAX_EXPERTS, "int64": MAX_EXPERTS}
# The least size that rounds to infinity.
_OVERFLOWS_AT = {"float16": 65520.0, "bfloat16": (2 - 2**-8) * 2.0**127}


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
        check_all_stored({"buffer": buffer})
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
    If the two do not match, or a value is too large for its new dtype, nothing is written.
    """
    for name, value in (("weights", weights), ("new", new)):
        if not isinstance(value, ExpertWeights):
            raise TypeError(f"{name} is a {type(value).__name__}; expected an ExpertWeights")
        check_all_stored(value.tensors(), f"{name}.")
    fw, targets = framework_of(weights.down), weights.tensors()
    check_tensor("new.down", new.down, "EMN", (framework_of(new.down).dtype(new.down),), ("weights.down", weights.down))
    with fw.plain_arithmetic(weights.down):
        sources = _in_format_of(weights, new).tensors()
        for name in TENSOR_FIELDS:
            if (name in targets) != (name in sources):
                raise ValueError(f"only one of weights and new has {name}; expected both or neither")
        for name, target in targets.items():
            # A rounded scale would no longer be the one that its values were quantised with.
            may_cast = fw.dtype(target) in FLOATS and not name.endswith("scale")
            dtypes = FLOATS if may_cast else (fw.dtype(target),)
            check_tensor(f"new.{name}", sources[name], target.shape, dtypes, (f"weights.{name}", target))
            if is_read_only(target):
                raise ValueError(f"weights.{name} is read-only; expected a writable array")
            _check_range(fw, name, sources[name], fw.dtype(target))
        # A source that shares memory with a target would be overwritten before it is read.
        sources = {
            name: fw.clone(fw.detach(source)) if _is_among(fw, source, targets.values()) else fw.detach(source)
            for name, source in sources.items()
            if source is not targets[name]
        }
        for name, source in sources.items():
            fw.copy_into(targets[name], fw.cast(source, fw.dtype(targets[name])))


def _in_format_of(weights: ExpertWeights, new: ExpertWeights) -> ExpertWeights:
    format = weights.linears[0].format
    quantizes = weights.quantization is not None and new.quantization is None
    if not quantizes and new.linears[0].format is not format:
        wanted = "floats" if weights.quantization is None else format.name
        raise ValueError(f"new is {new.linears[0].format.name}; expected {wanted}, like weights")
    options = ["interleaved", "activation"]
    options += [] if quantizes else ["power_of_two_scales"]
    options += [] if quantizes and new.layout not in format.layouts else ["layout"]  # quantising then transposes
    for option in options:
        if getattr(new, option) != getattr(weights, option):
            raise ValueError(f"new.{option} is {getattr(new, option)!r}; expected {getattr(weights, option)!r}")
    if not quantizes:
        return new
    fw, quantized = framework_of(new.down), quantize_like(new, weights)
    for name, linear in zip(("gate_up", "down"), quantized.linears, strict=True):
        if fw.dtype(linear.scale) == "float16" and not fw.is_capturing(fw.device(new.down)):
            is_infinite = fw.cast(linear.scale, "float32").reshape([-1]) >= math.inf
            if fw.to_numpy(fw.max(fw.cast(is_infinite, "float32"))).item():
                raise ValueError(f"new.{name} holds a value too large for the float16 scales of weights")
    return quantized


def _is_among(fw: Framework, tensor: Tensor, others: Iterable[Tensor]) -> bool:
    return any(share_elements(fw, tensor, other) for other in others)


def _check_range(fw: Framework, name: str, source: Tensor, dtype: str) -> None:
    """Refuse a finite value that a cast to `dtype` would make infinite. That waits for the device."""
    limit = _OVERFLOWS_AT.get(dtype, math.inf)
    if _OVERFLOWS_AT.get(fw.dtype(source), math.inf) <= limit or fw.is_capturing(fw.device(source)):
        return
    largest = []
    for part in chunks(source.shape[0], math.prod(source.shape[1:]), scratch_values(fw, source)):
        sizes = fw.abs(fw.cast(fw.detach(source)[part], "float32")).reshape([-1])
        largest.append(fw.max(fw.where(sizes < math.inf, sizes, 0.0)))
    if (size := float(fw.to_numpy(fw.concat(largest)).max())) >= limit:
        raise ValueError(f"new.{name} holds a value of size {size:g}; expected less than {limit:g}, to fit {dtype}")
