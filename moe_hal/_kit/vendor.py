"""What the adapters for vendors' ops share: importing the op, common objections, and tidy inputs."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from moe_hal._base.errors import KernelUnavailable, describe
from moe_hal._contract import Call, ExpertsCall, GroupedGemmCall, SwigluCall, lead_tensor
from moe_hal._dispatch.backend import Kernel, Runner
from moe_hal._dispatch.platform import made_current
from moe_hal._frameworks import Framework, Tensor


@functools.cache
def _import(package: str, needs: tuple[str, ...]) -> ModuleType | str:
    """The module, or why there is none. A failing import can take seconds, so it is tried once."""
    name, _, attribute = package.partition(":")
    try:
        module: ModuleType = importlib.import_module(name)
        module = getattr(module, attribute) if attribute else module
    except Exception as error:  # a missing driver library raises all sorts
        return f"{package} cannot be imported ({describe(error)})"
    # Some packages import, empty, when their compiled library does not.
    missing = [op for op in needs if not hasattr(module, op)]
    return f"{package} has no {missing[0]}" if missing else module


def _find(packages: Sequence[str], needs: tuple[str, ...]) -> ModuleType:
    for package in packages:
        if not isinstance(module := _import(package, needs), str):
            return module
    raise KernelUnavailable(f"{_import(packages[0], needs)}; install the vendor's build of it")


def vendor_kernel(
    op: str,
    name: str,
    run: Callable[[Any, Any], Any],
    objection: Callable[[Any], str | None],
    *,
    framework: str,
    package: str | Sequence[str],
    needs: Sequence[str] = (),
    **fields: Any,
) -> Kernel:
    """A kernel that calls `run(module, call)`, with `package` imported and the call's device current.

    Args:
        package: A module's name, or "module:attribute". Of several, the first that has all of `needs` serves.
        needs: The names in that module which `run` calls.
        fields: More of `Kernel`'s, such as `formats` or `waits_for_host`.
    """

    def prepare(first_call: Call) -> Runner:
        module = _find([package] if isinstance(package, str) else package, tuple(needs))
        fw, device = first_call.fw, first_call.fw.device(lead_tensor(first_call))

        def runner(call: Call) -> Any:
            with made_current(fw, device), fw.plain_arithmetic(lead_tensor(call)):
                return run(module, call)

        return runner

    return Kernel(op, name, objection=objection, prepare=prepare, frameworks=(framework,), **fields)


def is_aligned(fw: Framework, tensor: Tensor) -> bool:
    return fw.is_contiguous(tensor) and fw.pointer(tensor) % 16 == 0


def aligned(fw: Framework, tensor: Tensor, dtype: str | None = None) -> Tensor:
    """`tensor` as vendors' ops assume it to be: contiguous and aligned. For activations, never for weights."""
    tensor = fw.detach(tensor) if dtype is None else fw.cast(fw.detach(tensor), dtype)
    return tensor if is_aligned(fw, tensor) else fw.clone(tensor)


def in_range(index: Tensor, count: int) -> Tensor:
    """Test before any cast to int32, which would wrap a large int64 into range."""
    return (index >= 0) & (index < count)


def host_bounds(call: GroupedGemmCall) -> list[int]:
    """The offsets as the contract reads them: clamped to the rows, and never falling. Waits for the device."""
    bounds = np.maximum.accumulate(call.fw.to_numpy(call.offsets).clip(0, call.rows.shape[0]))
    return [int(bound) for bound in bounds]


def unless_among(what: str, value: object, accepted: Sequence[object]) -> str | None:
    """An objection, unless `value` is accepted."""
    return None if value in accepted else f"it takes {what} {' or '.join(map(str, accepted))}, not {value}"


def dtype_objection(call: Call, dtypes: Sequence[str]) -> str | None:
    return unless_among("dtype", call.fw.dtype(lead_tensor(call)), dtypes)


def _repacking_objection(fw: Framework, *stacks: Tensor) -> str | None:
    if all(is_aligned(fw, stack) for stack in stacks):
        return None
    return "the weights are strided or unaligned, and a repacked copy would miss in-place updates"


def swiglu_objection(call: SwigluCall, dtypes: Sequence[str]) -> str | None:
    """For an op that computes `activation(first half) * second half` and nothing more."""
    return (
        dtype_objection(call, dtypes)
        or ("it needs the gate in the first half, not interleaved" if call.interleaved else None)
        or ("it takes no row_scale" if call.row_scale is not None else None)
    )


def gemm_objection(call: GroupedGemmCall, dtypes: Sequence[str]) -> str | None:
    """For an op that multiplies and nothing more."""
    return (
        dtype_objection(call, dtypes)
        or _repacking_objection(call.fw, call.weights)
        or ("it adds no bias" if call.bias is not None else None)
    )


def experts_objection(
    call: ExpertsCall,
    dtypes: Sequence[str],
    *,
    layouts: Sequence[str] = ("out_in",),
    weight_at: Sequence[str] = ("output",),
    interleaved: bool = False,
    biased: bool = False,
) -> str | None:
    """For an op that computes gated experts, which are `interleaved` and `biased` always or never.

    Its kernel lists the formats and activations.
    """
    weights = call.weights
    gate = "interleaved" if interleaved else "in the first half, not interleaved"
    has_biases = {weights.gate_up_bias is not None, weights.down_bias is not None}
    return (
        dtype_objection(call, dtypes)
        or _repacking_objection(call.fw, weights.gate_up, weights.down)
        or unless_among("layout", weights.layout, layouts)
        or unless_among("weight_at", call.weight_at, weight_at)
        or (f"it needs the gate {gate}" if weights.interleaved != interleaved else None)
        or (None if has_biases == {biased} else "it needs both biases" if biased else "it adds no biases")
        or ("its vendor does not promise batch invariance" if call.batch_invariant else None)
    )
