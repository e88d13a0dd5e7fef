"""What every op's contract declares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from moe_hal._frameworks import Tensor

Operands = Callable[[Any], tuple[object, tuple[Tensor | None, ...]]]


class Result(NamedTuple):
    shape: tuple[Any, ...]
    dtype: str


def _no_needs(call: Any) -> list[tuple[str, str]]:
    return []


def _fields(call: Any) -> dict[str, Tensor]:
    values: dict[str, Tensor] = call._asdict()
    return values


@dataclass(frozen=True, eq=False)
class Op:
    """Each function takes the op's call.

    Attributes:
        check: Raises if the call is invalid.
        signature: A key, and the count of tokens or rows. Two calls with one key differ in their count alone, and
            pass the same checks up to `most_tokens`. So the key says whether the tensors agree on the count.
            It runs on every call, and may raise for an invalid one.
        most_tokens: For a valid call, a count up to which the others with its key are valid too.
        results: Their shapes and dtypes. While PyTorch traces, sizes are symbols and the call is unchecked.
        pack: Makes the op's result from those tensors.
        needs: What a kernel must list to be offered the call, each after the name of the `Kernel` field.
        operands: For an op whose host time matters: the options and the tensors that make up its signature.
        counted: How many of those tensors, from the first, have a row per token. With none, the key fixes the count.
        arguments: By name, the call's arguments, with every tensor among them.
        is_optional: Whether the composite may serve the call for a forced backend that has no kernel for it. The ops
            that the composite then calls are still forced.
    """

    name: str
    call_type: type
    check: Callable[[Any], None]
    signature: Callable[[Any], tuple[object, int]]
    most_tokens: Callable[[Any], int]
    results: Callable[[Any], list[Result]]
    pack: Callable[..., Any] = lambda tensor: tensor
    needs: Callable[[Any], list[tuple[str, str]]] = _no_needs
    arguments: Callable[[Any], dict[str, Tensor]] = _fields
    operands: Operands | None = None
    counted: int = 0
    is_optional: Callable[[Any], bool] = lambda call: False


def signature_by(operands: Operands, counted: int) -> Callable[[Any], tuple[object, int]]:
    """An op's `signature`, if the first `counted` of its tensors have a row per token."""

    def signature(call: Any) -> tuple[object, int]:
        (options, tensors), fw = operands(call), call.fw
        tokens, first = fw.split_signature(tensors[0])
        key = [options, first]
        for tensor in tensors[1:counted]:
            rows, rest = (tokens, None) if tensor is None else fw.split_signature(tensor)
            key.append(rows == tokens and rest)
        for tensor in tensors[counted:]:
            key.append(None if tensor is None else fw.signature(tensor))
        return tuple(key), tokens

    return signature
