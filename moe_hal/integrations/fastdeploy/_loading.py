"""Fills a layer's parameters from what FastDeploy's loaders read, one expert at a time.

The parameters have their final format from the start. So none is ever replaced.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from typing import Any

import paddle
from fastdeploy.model_executor.layers.utils import get_tensor

from moe_hal import ExpertWeights
from moe_hal.integrations.fastdeploy._storage import E4M3, STACKS, Part, Storage
from moe_hal.plugin import FLOATS, Tensor, framework_of


def _dtype(tensor: Tensor) -> str:
    return framework_of(tensor).dtype(tensor)


def _as_bytes(tensor: Tensor) -> Tensor:
    """FP8 as uint8, for which every device can slice and transpose. Paddle checkpoints store FP8 as int8."""
    return tensor.contiguous().view("uint8") if _dtype(tensor) in (E4M3, "int8") else tensor


def _share(tensor: Tensor, axis: int, rank: int, size: int) -> Tensor:
    """One rank's `size` entries along `axis`, on the device, with zeros for those past the end."""
    start, stop = (min(n * size, tensor.shape[axis]) for n in (rank, rank + 1))
    shape = list(tensor.shape)
    shape[axis] = size - (stop - start)
    if start == stop:
        return paddle.zeros(shape, tensor.dtype)
    share = get_tensor((tensor[:, start:stop] if axis else tensor[start:stop]).contiguous())
    return paddle.concat([share, paddle.zeros(shape, tensor.dtype)], axis) if shape[axis] else share


class Loader:
    """Collects the pieces of each expert, and writes them once they can be converted."""

    def __init__(self, layer: Any, storage: Storage, outputs_first: bool) -> None:
        self.layer, self.storage, self.outputs_first = layer, storage, outputs_first
        self.parts = {part.field: part for part in storage.parts()}
        self.waiting: dict[int, dict[str, Tensor]] = defaultdict(dict)
        self.written: set[tuple[int, str]] = set()

    def load(
        self, field: str, param: Tensor, loaded_weight: Any, expert_id: int | None = None, shard_id: str | None = None
    ) -> None:
        """FastDeploy's `weight_loader` for the parameter that holds `field`. With no expert, it gets all of them."""
        whole = expert_id is None
        experts = range(self.layer.num_experts) if expert_id is None else [expert_id]
        held = self._held_experts()
        if not any(expert in held for expert in experts):
            return
        tensor = loaded_weight if isinstance(loaded_weight, paddle.Tensor) else get_tensor(loaded_weight)
        tensor, sliced = _as_bytes(tensor), self.layer.fd_config.load_config.is_pre_sharded
        # gpt-oss has its floats inputs first, and its MXFP4 blocks outputs first.
        outputs_first = self.outputs_first or (self.storage.format == "mxfp4" and _dtype(tensor) not in FLOATS)
        for slot, expert in enumerate(held):
            if expert in experts:
                self._take(slot, field, tensor[expert] if whole else tensor, shard_id, outputs_first, sliced)

    def load_state_dict(self, state_dict: Any) -> None:
        """Load from the dict of FastDeploy's older loader, or of a rearrangement. It is [in,out], and this rank's."""
        layer, state_dict = self.layer, dict(state_dict) if isinstance(state_dict, list) else state_dict
        *stacks, experts, _ = layer.extract_moe_ffn_weights(state_dict)
        matrices = dict(zip(STACKS, stacks, strict=True))
        for slot, expert in enumerate(experts):
            quantized = _dtype(matrices["down"][slot]) not in FLOATS
            for field, part in self.parts.items():
                if part.kind == "data":
                    tensor = matrices[field][slot]
                elif part.kind == "bias" or quantized:
                    kind = "bias" if part.kind == "bias" else "weight_scale"
                    key = layer.weight_key_map[f"{STACKS[part.stack]}_expert_{kind}_key"].format(int(expert))
                    tensor = get_tensor(state_dict.get(key, key), layer.fd_config.model_config.model)
                else:
                    continue
                self._take(slot, field, _as_bytes(tensor), None, outputs_first=False, sliced=True)

    def check_complete(self) -> None:
        """Raise if a load has left zeros. FastDeploy's loaders drop a tensor whose name they do not know."""
        if self.waiting:
            slot, pieces = next(iter(self.waiting.items()))
            raise RuntimeError(
                f"local expert {slot} of layer {self.layer.layer_idx} has been given only {sorted(pieces)}; "
                "expected its gate, up and down together"
            )
        # A trainer's weights and cached ones do not come through here at all.
        if 0 < len(self.written) < self.layer.num_local_experts * len(self.parts):
            slots = range(self.layer.num_local_experts)
            slot, field = min(set(itertools.product(slots, self.parts)) - self.written)
            raise RuntimeError(
                f"the checkpoint had no {self.parts[field].name} for local expert {slot} of layer "
                f"{self.layer.layer_idx}; expected every expert's"
            )

    def _held_experts(self) -> list[int]:
        """The checkpoint's expert for each local slot."""
        layer = self.layer
        start, stop = layer.expert_id_offset, layer.expert_id_offset + layer.num_local_experts
        if layer.redundant_table_manger is None:
            return list(range(start, stop))
        placement, *_ = layer.redundant_table_manger.get_ep_rank_to_expert_id_list_by_layer(layer.layer_idx)
        return list(placement.tolist()[start:stop])

    def _take(self, slot: int, field: str, tensor: Tensor, half: str | None, outputs_first: bool, sliced: bool) -> None:
        part = self._as_given(self.parts[field], tensor)
        halved = part.stack == "gate_up" and half is not None
        shape = (part.shape[0] // 2, *part.shape[1:]) if halved else part.shape
        tensor = self._cut(part, tensor, shape, halved, outputs_first, sliced)
        if halved:
            self.waiting[slot][f"{field} ({half})"] = tensor
            if (halves := self._pop(slot, f"{field} (gate)", f"{field} (up)")) is None:
                return
            tensor = paddle.stack(halves, 1 if self.storage.interleaved else 0).reshape(part.shape)
        if part == self.parts[field]:
            self._write(slot, part, tensor)
            return
        self.waiting[slot][field] = tensor
        if (floats := self._pop(slot, *STACKS)) is not None:
            self._quantize(slot, *floats)

    def _pop(self, slot: int, *names: str) -> list[Tensor] | None:
        """These pieces of an expert, once all have come."""
        pieces = self.waiting[slot]
        if not all(name in pieces for name in names):
            return None
        found = [pieces.pop(name) for name in names]
        if not pieces:
            del self.waiting[slot]
        return found

    def _as_given(self, part: Part, tensor: Tensor) -> Part:
        """`part`, or the floats that it is to be made from if `tensor` holds those."""
        storage, floats = self.storage, _dtype(tensor) in FLOATS
        if part.kind == "data" and storage.format is not None and floats:
            inputs = storage.hidden if part.stack == "gate_up" else storage.width
            return part._replace(shape=(part.shape[0], inputs), dtype=storage.dtype)
        # The integers of wint8 and wint4 would have the right size, and the wrong order.
        if floats != (part.dtype in FLOATS) or (storage.format in ("int8", "int4") and part.kind != "bias"):
            raise TypeError(
                f"the checkpoint has {_dtype(tensor)} for {part.name} of layer {self.layer.layer_idx}; "
                f"expected what the quantisation config says, to be stored as {storage}"
            )
        return part

    def _cut(
        self, part: Part, tensor: Tensor, shape: tuple[int, ...], halved: bool, outputs_first: bool, sliced: bool
    ) -> Tensor:
        """This rank's share of `tensor`, in `shape`."""
        layer, storage = self.layer, self.storage
        axis = 0 if part.stack == "gate_up" else 1
        split = not sliced and layer.tp_size > 1 and axis < len(shape)
        # Padding makes the ranks' shares larger than the whole.
        ratio = layer.moe_intermediate_size * layer.tp_size if split else storage.width
        expected = [n * ratio // storage.width if index == axis else n for index, n in enumerate(shape)]
        given = list(tensor.shape)
        if len(shape) == 1:
            one_scale = part.kind == "scale" and math.prod(given) == 1
            tensor = tensor.reshape([-1]).expand(expected) if one_scale else tensor.reshape([-1])
        elif len(given) == 3:  # MXFP4's blocks
            tensor = tensor.reshape([given[0], -1])
        elif len(given) == 2 and (given != expected or (given == given[::-1] and not outputs_first)):
            # As in FastDeploy, the checkpoint's format decides only where the shape cannot.
            tensor = tensor.transpose([1, 0])
        if list(tensor.shape) != expected:
            raise ValueError(
                f"the checkpoint has {given} for {part.name} of layer {layer.layer_idx}; expected {expected}"
            )

        if part.field == "down_bias" and layer.tp_rank > 0:
            return paddle.zeros(shape, tensor.dtype)  # the ranks' results are summed
        if not split:
            return get_tensor(tensor.contiguous())
        if axis == 0 and not halved and not storage.interleaved:
            halves = tensor[: expected[0] // 2], tensor[expected[0] // 2 :]
            return paddle.concat([_share(half, 0, layer.tp_rank, shape[0] // 2) for half in halves])
        return _share(tensor, axis, layer.tp_rank, shape[axis])

    def _quantize(self, slot: int, gate_up: Tensor, down: Tensor) -> None:
        storage = self.storage
        floats = ExpertWeights(*(matrix.cast(storage.dtype).unsqueeze(0) for matrix in (gate_up, down)))
        groups: dict[str, Any] = {"group_size": storage.group_size} if storage.format == "int4" else {}
        quantized = floats.quantize(str(storage.format), power_of_two_scales=storage.power_of_two_scales, **groups)
        for field, tensor in quantized.tensors().items():
            self._write_rows(slot, self.parts[field], tensor)

    def _write(self, slot: int, part: Part, tensor: Tensor) -> None:
        if self.storage.layout == "in_out" and part.kind == "data":
            tensor = tensor.transpose([1, 0])
        rows = tensor.unsqueeze(0).contiguous()
        self._write_rows(slot, part, rows.view(E4M3) if part.dtype == E4M3 else rows.cast(part.dtype))

    def _write_rows(self, slot: int, part: Part, rows: Tensor) -> None:
        param = getattr(self.layer, part.name)
        if not param._is_initialized():
            param.initialize()  # the loader builds the model under LazyGuard
        if part.kind == "scale" and self.storage.column_scales:
            rows = rows.unsqueeze(-1)
        framework_of(param).set_rows(param, slot, rows)
        self.written.add((slot, part.field))
