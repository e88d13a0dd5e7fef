"""What the Paddle and PyTorch modules share."""

from __future__ import annotations

from typing import Any

from moe_hal._contract import TENSOR_FIELDS, ExpertWeights, as_activation, hold_weights
from moe_hal._frameworks import FLOATS, Tensor, framework_of
from moe_hal._layer import MoELayer
from moe_hal._layer.forward import LayerForward

_OPTIONS = ("config", "weight_at", "batch_invariant", "parallel", "backend")


def _form_of(weights: ExpertWeights | None) -> tuple[Any, ...] | None:
    if weights is None:
        return None
    return weights.layout, weights.interleaved, weights.power_of_two_scales, as_activation(weights.activation)


class ModuleBase(LayerForward):
    """A layer whose tensors are flat attributes, looked up on each call because a framework may replace them."""

    def _adopt(self, layer: MoELayer, framework: str) -> None:
        if not isinstance(layer, MoELayer):
            raise TypeError(f"layer is a {type(layer).__name__}; expected a MoELayer")
        fw = framework_of(layer.router_weight)
        if fw.name != framework:
            raise TypeError(f"layer holds {fw.name} tensors; expected {framework}")
        for name in _OPTIONS:
            setattr(self, name, getattr(layer, name))
        self._routed_form, self._shared_form = _form_of(layer.weights), _form_of(layer.shared)

        tensors = {
            name: getattr(layer, name) for name in ("router_weight", "logit_bias", "selection_bias", "shared_gate")
        }
        for prefix, weights in (("", layer.weights), ("shared_", layer.shared)):
            tensors |= {prefix + name: getattr(weights, name, None) for name in TENSOR_FIELDS}
        experts_are_narrow = layer.weights is not None and fw.dtype(layer.weights.down) != "float32"
        for name, tensor in tensors.items():
            if tensor is None:
                setattr(self, name, None)
                continue
            # Casting a model must not reach these: it would change the experts chosen, or undo the quantisation.
            keeps_dtype = (
                name.endswith(("selection_bias", "_scale"))
                or fw.dtype(tensor) not in FLOATS
                or (name == "router_weight" and fw.dtype(tensor) == "float32" and experts_are_narrow)
            )
            self._register(name, fw.detach(tensor), keeps_dtype)

    def _register(self, name: str, tensor: Tensor, keeps_dtype: bool) -> None:
        """As a buffer if it keeps its dtype, and otherwise as a frozen parameter."""
        raise NotImplementedError

    def _tensor(self, name: str) -> Tensor:
        return getattr(self, name)

    def _held(self, prefix: str, form: tuple[Any, ...] | None) -> ExpertWeights | None:
        if form is None:
            return None
        return hold_weights(*[self._tensor(prefix + name) for name in TENSOR_FIELDS], *form)

    @property
    def weights(self) -> ExpertWeights | None:  # type: ignore[override]
        """The routed experts, sharing the module's memory."""
        return self._held("", self._routed_form)

    @property
    def shared(self) -> ExpertWeights | None:  # type: ignore[override]
        return self._held("shared_", self._shared_form)

    def extra_repr(self) -> str:
        return self._summary()
