"""What `experts` and `masked_experts` share: hidden states, as floats or as FP8 rows with scales, and their weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from moe_hal._base.limits import MAX_ROWS, MAX_WIDTH
from moe_hal._base.validate import check_size
from moe_hal._contract.checks import check_operand
from moe_hal._contract.weights import ExpertWeights, check_weights
from moe_hal._formats import FP8_BLOCK
from moe_hal._frameworks import FLOATS, Tensor
from moe_hal._frameworks.checks import check_tensor

if TYPE_CHECKING:
    from moe_hal._contract.experts import ExpertsCall
    from moe_hal._contract.masked_experts import MaskedExpertsCall


def rows_and_scales(x: Any) -> tuple[Tensor, Tensor | None]:
    """An op's argument `x` as the `x` and `x_scale` of its call."""
    if not isinstance(x, (tuple, list)):
        return x, None
    if len(x) != 2 or x[1] is None:
        raise TypeError(f"x is a {type(x).__name__}; expected a tensor, or a pair of FP8 rows and their scales")
    return x[0], x[1]


def result_dtype(call: ExpertsCall | MaskedExpertsCall) -> str:
    if call.x_scale is None:
        return call.fw.dtype(call.x)
    return "bfloat16" if call.out is None else call.fw.dtype(call.out)


def check_hidden_states(call: ExpertsCall | MaskedExpertsCall, letters: tuple[str, ...]) -> tuple[int, ...]:
    """Check the weights, `x`, `x_scale` and `out`, and return the shape of `x`. `letters` name its leading axes."""
    x, w, beside = call.x, call.weights, ("x", call.x)
    if not isinstance(w, ExpertWeights):
        raise TypeError(f"weights is a {type(w).__name__}; expected an ExpertWeights")
    check_weights(w)  # again, since `param.data = ...` can change a tensor under its holder
    dtypes = FLOATS if call.x_scale is None else ("float8_e4m3fn",)
    *leading, width = check_tensor("x", x, (*letters, "H"), dtypes, None)
    check_size("x", "rows", leading[-1], 0, MAX_ROWS)
    check_size("x", "columns", width, 1, MAX_WIDTH)
    if call.x_scale is None:
        check_operand("x", x, "gate_up", w.linears[0])
    else:
        check_tensor("gate_up", w.gate_up, "EMN", (call.fw.dtype(w.gate_up),), beside)
    shape = check_tensor("x", x, (*letters, w.hidden_size), dtypes, None)
    if call.out is not None:
        check_tensor("out", call.out, shape, (call.fw.dtype(x),) if call.x_scale is None else FLOATS, beside)
    if call.x_scale is not None:
        check_tensor("x's scales", call.x_scale, (*leading, -(-width // FP8_BLOCK)), ("float32",), beside)
        if w.quantization is None and (dtype := call.fw.dtype(w.gate_up)) != call.dtype:
            raise TypeError(
                f"gate_up has dtype {dtype}; expected {call.dtype}, like the result. With FP8 rows the result has "
                "the dtype of out, and is bfloat16 without one"
            )
    return shape


def needs_of(call: ExpertsCall | MaskedExpertsCall) -> list[tuple[str, str]]:
    return [("formats", call.weights.linears[0].format.name), ("activations", call.activation.kind)]


def arguments_of(call: ExpertsCall | MaskedExpertsCall) -> dict[str, Any]:
    return call._asdict() | (call.weights.tensors() if isinstance(call.weights, ExpertWeights) else {})
