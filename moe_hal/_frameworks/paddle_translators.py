"""What Paddle's two translators need in order to reach `paddle_graph.record`. It does not import Paddle.

`to_static(full_graph=True)` rewrites a function's source, and runs it with the values of a static program. The
default translator, which FastDeploy uses too, simulates the bytecode. So it follows the code here step by step, and
breaks its graph at anything that it does not know.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any, TypeVar

from moe_hal._base.errors import UnsupportedError
from moe_hal._frameworks import Tensor, framework_named

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)

_holders: tuple[Any, ...] = ()


def _has_python_ops() -> bool:
    return hasattr(sys.modules["paddle"].static, "register_op")  # from Paddle 3.3


@dataclass(frozen=True)
class _Mark:
    """What `paddle.jit.marker.unified` leaves on a function that these translators are to call as it is."""

    translators: tuple[str, ...]

    def need_transform(self, mode: Any) -> bool:
        return mode.name not in self.translators or not _has_python_ops()

    def need_capture_control_flow(self) -> bool:
        return False

    def attach(self, function: Callable[..., Any]) -> None:
        setattr(function, "___jit_transform_options___", self)  # noqa: B010


def keep_source(*functions: Callable[..., Any]) -> None:
    for function in functions:
        _Mark(("AST",)).attach(function)


def described_by(describe: Callable[..., Any]) -> Callable[[Function], Function]:
    """For a function that does more than run an op. `describe` takes the same arguments and gives the same results,
    with `StandIn`s for tensors. It raises for a call that cannot be part of a program."""

    def attach(function: Function) -> Function:
        setattr(function, "describe", describe)  # noqa: B010
        return function

    return attach


def paddle_mode(tensor: Tensor) -> str | None:
    """It is "eager", or "static" while Paddle builds or simulates a program, or None for other frameworks."""
    if not type(tensor).__module__.startswith("paddle"):
        return None
    if sys.modules["paddle"].in_dynamic_mode():
        return "eager"
    if not _has_python_ops():
        raise UnsupportedError(
            "before Paddle 3.3, moe_hal cannot be part of a static program, such as to_static(full_graph=True) "
            "builds; use full_graph=False, which runs moe_hal's ops between the compiled parts"
        )
    return "static"


class WeakSelf:
    """The attribute `_weak_self` of a class whose methods become ops. The simulation cannot call `weakref.ref`."""

    def __get__(self, instance: object, _: object = None) -> Any:
        return self if instance is None else weakref.ref(instance)


def is_same_place(current: Any, of_tensor: Any) -> bool:
    """Paddle 2.6 spends microseconds on each overload of `_equals` that does not fit, and the first takes a tensor's
    kind of place. Its custom places lack the method."""
    is_same: bool = current._equals(of_tensor) if hasattr(current, "_equals") else of_tensor._equals(current)
    return is_same


def run_eagerly(function: Callable[..., Result], owner: Any, args: tuple[Any, ...]) -> Result:
    """With the bytecode translator switched off, and on the device of `args[0]`."""
    paddle = sys.modules["paddle"]
    hook = paddle.base.core.set_eval_frame(None)
    try:
        lead, function = args[0], function if owner is None else MethodType(function, owner())
        is_placed = isinstance(lead, paddle.Tensor) and lead._is_initialized()
        if is_placed and not is_same_place(paddle.base.framework._current_expected_place_(), lead.place):
            with framework_named("paddle").on_device_of(lead):
                return function(*args)
        return function(*args)
    finally:
        if hook is not None:
            paddle.base.core.set_eval_frame(hook)


def _statement(function: Any, owner: Any, args: tuple[Any, ...], held: list[Any]) -> Any:
    if sys.modules["paddle"].in_dynamic_mode():  # the simulation broke its graph here
        return run_eagerly(function, owner, args)
    from moe_hal._frameworks.paddle_graph import record

    return record(function, owner, args)


_Mark(("AST", "SOT")).attach(paddle_mode)
_Mark(("AST", "SOT")).attach(_statement)


def _held_in(value: Any) -> list[Any]:
    """The fields of the holders in `value`, where the simulation would not look for a graph's inputs."""
    held = []
    if isinstance(value, _holders):
        for name in value.__class__._translated_fields:
            held.append(getattr(value, name))
    elif isinstance(value, (tuple, list)):
        for part in value:
            held.extend(_held_in(part))
    elif isinstance(value, dict):
        held = _held_in(list(value.values()))
    return held


def run_in_program(function: Callable[..., Result], args: tuple[Any, ...]) -> Result:
    result: Result
    if function.__class__ is MethodType:
        # The simulation cannot guard a bound method, and would copy a layer, which then misses later changes.
        # Paddle also never forgets an op, while a layer's weights must be free to go.
        result = _statement(function.__func__, function.__self__._weak_self, args, [])  # type: ignore[attr-defined]
    else:
        result = _statement(function, None, args, _held_in(args))
    return result


def _let_fill(cls: Any, converters: dict[str, Callable[[Any], Any]]) -> None:
    """The simulation makes and copies a frozen dataclass by setting the fields of a blank one."""
    refuse, cls._translated_fields = cls.__setattr__, tuple(cls.__dataclass_fields__)

    def set_once(self: Any, name: str, value: Any) -> None:
        is_blank = name in cls._translated_fields and name not in vars(self)
        if not (is_blank or (name in converters and getattr(self, name) == value)):
            refuse(self, name, value)
        object.__setattr__(self, name, converters[name](value) if name in converters else value)

    cls.__setattr__ = set_once


def translatable_holder(**converters: Callable[[Any], Any]) -> Callable[[Class], Class]:
    """For a frozen dataclass of tensors. Each of `converters` is applied to a field when the simulation sets it, or
    when it is set to its own value. It must let the simulation's placeholders through."""

    def register(cls: Class) -> Class:
        global _holders
        _holders += (cls,)
        _let_fill(cls, converters)
        return cls

    return register


def translatable_options(cls: Class) -> Class:
    """For a frozen dataclass with no tensors, whose `__post_init__` the simulation could not follow."""
    _Mark(("SOT",)).attach(cls.__post_init__)  # type: ignore[attr-defined]
    _let_fill(cls, {})
    return cls
