"""Gives each layer a number that all ranks share, though every rank holds other tensors of it."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from moe_hal._frameworks import Tensor, framework_of

# Numbers travel as fp32. Those that ranks agree on lie below this, and those of named layers above.
_NUMBERS = 1 << 22
# What is remembered of tensors that may be gone.
_MOST_REMEMBERED = 4096


@dataclass(eq=False)
class Layer:
    """One rank's part of a layer.

    Attributes:
        guessed: It was recognised by an address whose earlier tensor is gone, which may since have been reused.
        experts: Those that its slots were last known to hold.
        served: It has run under expert parallelism, so a rebalance must move it.
    """

    number: int | None = None
    guessed: bool = False
    experts: tuple[int, ...] | None = None
    served: bool = False
    tensors: weakref.WeakValueDictionary[int, Tensor] = field(default_factory=weakref.WeakValueDictionary)


class Use(NamedTuple):
    """A layer in a call, with its `down` and its router, where this rank has them."""

    layer: Layer
    down: Tensor | None
    router: Tensor | None = None


class _Origin(NamedTuple):
    """What `shard` knew of a part: a digest of the whole, and the experts that it took."""

    whole: int
    experts: tuple[int, ...] | None


def number_of_name(name: str | int) -> int:
    if isinstance(name, bool) or not isinstance(name, str | int):
        raise TypeError(f"layer is {name!r}; expected a string or an integer that names the layer, or None")
    return _NUMBERS + zlib.crc32(str(name).encode()) % (3 * _NUMBERS)


def address_of(tensor: Tensor) -> int:
    """Equal for two tensors that start at the same memory. One that has none yet, or no longer, stands alone."""
    try:
        return framework_of(tensor).pointer(tensor) or id(tensor)
    except (RuntimeError, ValueError):
        return id(tensor)


def _first_rows(stack: Tensor, count: int) -> tuple[int, ...]:
    """A digest of the first row of each of the first `count` matrices. Waits for the device."""
    fw = framework_of(stack)
    stack = fw.detach(stack)
    matrices = (fw.get_rows(stack, slice(n, n + 1)).reshape(list(stack.shape[1:])) for n in range(count))
    # A copy, because PyTorch can never again resize a storage that NumPy has seen, and offloading needs to.
    return tuple(zlib.crc32(fw.to_numpy(fw.clone(fw.get_rows(matrix, slice(0, 1)))).tobytes()) for matrix in matrices)


def _stamp(down: Tensor) -> tuple[int, ...]:
    return _first_rows(down, down.shape[0])


def _remember(table: dict[Any, Any], key: Any, value: Any) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > _MOST_REMEMBERED:
        del table[next(iter(table))]


class Layers:
    """The layers that one parallel object has met. It keeps none of their tensors alive."""

    def __init__(self) -> None:
        self._next = 0
        self._by_id: dict[int, Layer] = {}
        self._by_address: dict[int, Layer] = {}
        self._number_by_stamp: dict[tuple[int, ...], int] = {}
        self._origins: dict[tuple[int, ...], _Origin] = {}

    def find(self, tensor: Tensor) -> Layer:
        """The layer that `tensor` stands for. It reads no values."""
        layer = self._by_id.get(id(tensor))
        if layer is not None and layer.tensors.get(id(tensor)) is tensor:
            return layer
        address = address_of(tensor)
        layer = self._by_address.get(address)
        if layer is None or (layer.tensors and all(address_of(other) != address for other in layer.tensors.values())):
            layer = Layer()
        elif not layer.tensors:  # as for a caller that makes a new view of its weights for each call
            layer.guessed = True
        layer.tensors[id(tensor)] = tensor
        _remember(self._by_id, id(tensor), layer)
        _remember(self._by_address, address, layer)
        return layer

    def alive(self) -> set[Layer]:
        return {layer for layer in (*self._by_id.values(), *self._by_address.values()) if layer.tensors}

    def note_shard(self, whole: Tensor, part: Tensor, experts: tuple[int, ...] | None = None) -> None:
        """Remember `part` by its values, which a move to another device or into a module leaves alone."""
        fw = framework_of(part)
        if fw.device(part).kind == "meta":
            return
        self._by_address.pop(address_of(part), None)
        stamp = _stamp(part)
        if experts is not None and len(set(stamp)) < len(set(experts)):
            experts = None  # dummy weights, which look alike under any placement
        _remember(self._origins, stamp, _Origin(_first_rows(whole, 1)[0], experts))

    def sharded_for_others(self, down: Tensor, experts: tuple[int, ...]) -> tuple[int, ...] | None:
        """The experts in `down`, if `shard` filled it with other ones than `experts`."""
        if all(origin.experts in (None, experts) for origin in self._origins.values()):
            return None  # the placement has never changed, so there is no need to wait for the device
        origin = self._origins.get(_stamp(down))
        return None if origin is None or origin.experts == experts else origin.experts

    def expected_number(self, layer: Layer) -> int:
        return self._next if layer.number is None else layer.number

    def number_unasked(self, layer: Layer) -> None:
        """Number a new layer by its turn alone, where the ranks cannot confer."""
        if layer.number is None:
            layer.number, self._next = self._next, (self._next + 1) % _NUMBERS

    def report(self, uses: Sequence[Use]) -> dict[str, Any]:
        """All that this rank can tell the others about the layers of a call. Waits for the device."""
        asked = {use.layer for use in uses}
        taken = {layer.number for layer in self.alive() - asked if layer.number is not None}
        return {
            "next": self._next,
            "taken": sorted(taken),
            "wholes": sorted({origin.whole for origin in self._origins.values()}),
            "layers": [self._describe(use, taken) for use in uses],
        }

    def _describe(self, use: Use, taken: set[int]) -> dict[str, Any]:
        layer, down, router = use
        stamp = None if down is None else _stamp(down)
        number = layer.number
        if stamp is not None and (number is None or layer.guessed):
            number = self._number_by_stamp.get(stamp)
            number = None if number in taken else number
        origin = None if stamp is None else self._origins.get(stamp)
        return {
            "number": number,
            "stamp": stamp,
            "whole": None if origin is None else origin.whole,
            "router": None if router is None else _first_rows(router.reshape([1, *router.shape]), 1)[0],
        }

    def adopt(self, uses: Sequence[Use], reports: Sequence[dict[str, Any]], rank: int) -> None:
        """Take the numbers that follow from every rank's `report`, in which `difference` has found nothing."""
        self._next = max(report["next"] for report in reports)
        for position in range(max(len(report["layers"]) for report in reports)):
            numbers = [said["number"] for _, said in _at(position, reports) if said["number"] is not None]
            if not numbers:
                numbers, self._next = [self._next], (self._next + 1) % _NUMBERS
            if uses:
                layer, stamp = uses[position].layer, reports[rank]["layers"][position]["stamp"]
                layer.number, layer.guessed = numbers[0], False
                if stamp is not None:
                    _remember(self._number_by_stamp, tuple(stamp), numbers[0])


def _at(position: int, reports: Sequence[dict[str, Any]]) -> list[tuple[int, dict[str, Any]]]:
    """What the ranks say of one layer. A rank that holds no expert may have nothing to say."""
    return [(rank, report["layers"][position]) for rank, report in enumerate(reports) if report["layers"]]


def _first_ranks(said: Iterable[tuple[int, dict[str, Any]]], key: str) -> dict[int, int]:
    """Each value that ranks give for `key`, and the first rank to give it."""
    return {values[key]: rank for rank, values in reversed(list(said)) if values[key] is not None}


def difference(reports: Sequence[dict[str, Any]]) -> str | None:
    """How the ranks' reports show that they mean different layers."""
    for position in range(max(len(report["layers"]) for report in reports)):
        said = _at(position, reports)
        numbers, routers, wholes = (_first_ranks(said, key) for key in ("number", "router", "whole"))
        if len(routers) > 1:
            first, second = sorted(routers.values())[:2]
            return f"rank {second} is at a layer with another router than rank {first}"
        for rank, own in said:
            # Values that differ prove nothing, as a rank may have filled in its own experts only. But a rank that
            # knows the other's layer as another one of its own is at a different layer.
            others = [
                other
                for number, other in numbers.items()
                if number != own["number"] and (own["number"] is not None or number in reports[rank]["taken"])
            ]
            if own["whole"] is not None:
                others += [
                    r for whole, r in wholes.items() if whole != own["whole"] and whole in reports[rank]["wholes"]
                ]
            if others:
                return f"rank {max(rank, others[0])} is at another layer than rank {min(rank, others[0])}"
    return None
