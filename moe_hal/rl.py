"""For RL rollouts: record the routing for the trainer to replay, and take new weights in place."""

from __future__ import annotations

import functools
from collections.abc import Callable

from moe_hal._base.limits import MAX_EXPERTS, MAX_ROWS
from moe_hal._base.validate import check_count, check_size
from moe_hal._contract import TENSOR_FIELDS, ExpertWeights
from moe_hal._frameworks import FLOATS, INDICES, Tensor, framework_of
from moe_hal._frameworks.checks import check_tensor
from moe_hal._frameworks.writes import put_rows

__all__ = ["RoutingRecord", "update_weights"]

_LARGEST_ID = {"uint8": 255, "int16": 32767, "int32": MAX_EXPERTS, "int64": MAX_EXPERTS}


class RoutingRecord:
    """Keeps logical expert ids in the caller's contiguous `buffer` [positions, layers, K], without copying it.

    The buffer is uint8, int16, int32 or int64. A position is the caller's own name for a token, such as its
    slot in the KV cache; one outside the buffer, such as -1, marks padding. Nothing here waits for the device,
    so a captured graph records to whichever positions its tensor holds at the time.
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
        self._buffer = buffer

    @property
    def buffer(self) -> Tensor:
        return self._buffer

    def write(self, layer: int, positions: Tensor, topk_ids: Tensor) -> None:
        """`buffer[positions, layer] = topk_ids`, for distinct `positions` [T] and logical ids [T,K]."""
        fw, tokens = self._fw, self._check(layer, positions)
        check_tensor("topk_ids", topk_ids, (tokens, self._buffer.shape[2]), INDICES, ("buffer", self._buffer))
        if tokens == 0:
            return
        is_real, rows = self._locate(layer, positions)
        # Leaving out the padding would need its count on the host. So it repeats the write of the last real
        # token, or, if there is none, writes the first row back as it was.
        numbers = fw.arange(tokens, positions) + 1
        last_real = fw.cast(fw.max(fw.cast(fw.where(is_real, numbers, 0), "float32")), "int32")
        source = fw.where(is_real, numbers, last_real)
        rows = fw.concat([fw.zeros((1,), "int64", rows), rows])
        values = fw.concat([fw.cast(self._rows()[:1], "int32"), fw.cast(topk_ids, "int32")])
        put_rows(fw, self._buffer, fw.take(rows, source), fw.cast(fw.take(values, source), fw.dtype(self._buffer)))

    def recorder(self, layer: int, positions: Tensor) -> Callable[[Tensor], None]:
        """`write` as a function of the ids alone, for the `record` argument of `MoELayer` and `moe_select`."""
        self._check(layer, positions)
        return functools.partial(self.write, layer, positions)

    def read(self, layer: int, positions: Tensor) -> Tensor:
        """int32 ids [T,K] to pass as `replay_ids`. Padding gets -1, which routes nowhere."""
        fw = self._fw
        if self._check(layer, positions) == 0:
            return fw.zeros((0, self._buffer.shape[2]), "int32", positions)
        is_real, rows = self._locate(layer, positions)
        return fw.where(is_real.reshape([-1, 1]), fw.cast(fw.take(self._rows(), rows), "int32"), -1)

    def _rows(self) -> Tensor:
        return self._buffer.reshape([-1, self._buffer.shape[2]])

    def _check(self, layer: int, positions: Tensor) -> int:
        layers = self._buffer.shape[1]
        if isinstance(layer, bool | float) or layer not in range(layers):
            raise ValueError(f"layer is {layer!r}; expected 0 to {layers - 1}, an index into the buffer's second axis")
        (tokens,) = check_tensor("positions", positions, ("T",), INDICES, ("buffer", self._buffer))
        check_size("positions", "tokens", tokens, 0, 1 << 24)  # `write` numbers them in fp32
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
