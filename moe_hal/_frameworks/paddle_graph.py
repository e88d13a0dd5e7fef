"""Records a function of Paddle tensors as one op of a static program, which calls it with real tensors when it runs."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import paddle
from paddle.jit.dy2static import Ld
from paddle.jit.sot.opcode_translator.executor.variables import VariableFactory
from paddle.jit.sot.opcode_translator.executor.variables.container import NamedTupleVariable
from paddle.jit.sot.utils.exceptions import SotExtraInfo

from moe_hal._base.errors import gradient_error
from moe_hal._frameworks.base import Tensor
from moe_hal._frameworks.paddle_adapter import ADAPTER
from moe_hal._frameworks.stand_in import StandIn

# For a method, a weak reference to its object.
Owner = Callable[[], Any] | None

# An unknown size takes each of these in turn. A size of the result is known if it is the same for both.
_TRIAL_SIZES = (1 << 12, 1 << 14)
# Paddle keeps the first function that is registered under a name.
_serial = itertools.count()


@dataclasses.dataclass(frozen=True)
class _Input:
    """Stands for one of the op's inputs among the function's arguments."""

    name: str


class _NamedResults(NamedTupleVariable):  # type: ignore[misc]
    """The translator's own form of a named tuple loses its names when it leaves a graph."""

    def _reconstruct(self, codegen: Any) -> None:
        codegen.gen_load_object(self.cls._make, f"___moe_hal_{self.cls.__name__}")
        super()._reconstruct(codegen)
        codegen.gen_call_function(1)

    @VariableFactory.register_from_value(successor="TupleVariable")  # type: ignore[untyped-decorator]
    def from_value(value: Any, graph: Any, tracker: Any) -> Any:
        is_ours = isinstance(value, tuple) and type(value).__module__.startswith("moe_hal.")
        return _NamedResults(value, type(value), graph, tracker) if is_ours else None


def _mapped(value: Any, kinds: Any, function: Callable[[Any], Any]) -> Any:
    """`value` with `function` applied to everything of those `kinds` in its containers and holders."""
    if isinstance(value, kinds):
        return function(value)
    if isinstance(value, (tuple, list)):
        parts = [_mapped(part, kinds, function) for part in value]
        return getattr(value, "_make", type(value))(parts)
    if isinstance(value, dict):
        return {name: _mapped(part, kinds, function) for name, part in value.items()}
    if not hasattr(value, "_translated_fields") or isinstance(value, type):
        return value
    blank = object.__new__(type(value))
    for name in value._translated_fields:
        setattr(blank, name, _mapped(getattr(value, name), kinds, function))
    return blank


def _stand_in(tensor: Tensor, unknown: int) -> StandIn:
    dtype = tensor.dtype.name.lower() if isinstance(tensor, paddle.pir.Value) else ADAPTER.dtype(tensor)
    if not tensor.stop_gradient and paddle.is_grad_enabled():
        raise gradient_error("an input", "paddle")
    return StandIn(tuple(unknown if size < 0 else size for size in tensor.shape), dtype, -1 not in tensor.shape)


def _described(function: Callable[..., Any], owner: Owner, args: tuple[Any, ...], unknown: int) -> Any:
    stand_ins = _mapped(args, (paddle.pir.Value, paddle.Tensor), lambda tensor: _stand_in(tensor, unknown))
    return _call(getattr(function, "describe", function), owner, stand_ins)


def _call(function: Callable[..., Any], owner: Owner, args: tuple[Any, ...]) -> Any:
    if owner is None:
        return function(*args)
    if (layer := owner()) is None:
        raise ReferenceError("the layer that this program calls has been deleted")
    return function(layer, *args)


def _flat(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple) else [result]


def _with_parameters(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    """`function`, which takes a dict. Paddle binds an op's inputs by name, from the code of a plain function."""
    return eval(f"lambda {', '.join(names)}: function(locals())", {"function": function})  # type: ignore[no-any-return]


def record(function: Callable[..., Any], owner: Owner, args: tuple[Any, ...]) -> Any:
    """`function(*args)` as one op. Its results are described by calling it, or its `describe`, with `StandIn`s."""
    try:
        first, second = (_described(function, owner, args, size) for size in _TRIAL_SIZES)
    except Exception as problem:
        # With full_graph=False, the call then runs eagerly, and does what it would do without a translator.
        SotExtraInfo(need_breakgraph=True).attach(problem)
        raise
    metas = [
        ([a if a == b else -1 for a, b in zip(one.shape, other.shape, strict=True)], getattr(paddle, one.dtype))
        for one, other in zip(_flat(first), _flat(second), strict=True)
    ]
    inputs: dict[str, Tensor] = {}

    def as_input(tensor: Tensor) -> Any:
        value = Ld(tensor)  # under to_static, a tensor from outside becomes a parameter of the program
        if isinstance(value, paddle.Tensor):
            return value
        inputs[name := f"input{len(inputs)}"] = value
        return _Input(name)

    template = _mapped(args, (paddle.pir.Value, paddle.Tensor), as_input)
    is_grad_enabled = paddle.is_grad_enabled()

    def run(tensors: dict[str, Tensor]) -> tuple[Tensor, ...]:
        real = _mapped(template, _Input, lambda part: tensors[part.name])
        with paddle.set_grad_enabled(is_grad_enabled), ADAPTER.on_device_of(real[0]):
            return tuple(map(ADAPTER.contiguous, _flat(_call(function, owner, real))))

    def infer(_: object) -> tuple[Any, ...]:
        return tuple(paddle.static.MetaTensor(shape=shape, dtype=dtype) for shape, dtype in metas)

    op = paddle.static.register_op(
        _with_parameters(run, list(inputs)),
        name=f"moe_hal_{next(_serial)}",
        infer_meta=_with_parameters(infer, list(inputs)),
        input_names=list(inputs),
        output_names=[f"result{index}" for index in range(len(metas))],
    )
    results = [op(*inputs.values())] if len(metas) == 1 else op(*inputs.values())
    for result in results:
        result.stop_gradient = True
    return first._make(results) if isinstance(first, tuple) else results[0]  # type: ignore[attr-defined]
