"""What the Paddle and PyTorch modules share."""

from __future__ import annotations

from typing import Any, NamedTuple

from moe_hal._contract import TENSOR_FIELDS, ExpertWeights, hold_weights
from moe_hal._frameworks import FLOATS, Tensor, framework_of
from moe_hal._layer import MoELayer
from moe_hal._layer.forward import LayerForward

_OPTIONS = ("config", "weight_at", "batch_invariant", "parallel", "backend")
_LATENT = ("to_latent", "from_latent", "to_latent_bias", "from_latent_bias")
_TENSORS = ("router_weight", "logit_bias", "selection_bias", "shared_gate", "token_experts", *_LATENT)
_WEIGHT_OPTIONS = ("layout", "interleaved", "power_of_two_scales", "activation", "format")
# A module has these attributes even while they are None.
_USUAL_FIELDS = TENSOR_FIELDS[:6]


class _Form(NamedTuple):
    """What makes `ExpertWeights` again: the attribute that holds each tensor field, and the other fields."""

    attributes: dict[str, str]
    options: dict[str, Any]


def _form_of(prefix: str, weights: ExpertWeights | None) -> _Form | None:
    if weights is None:
        return None
    fields = [name for name in TENSOR_FIELDS if name in _USUAL_FIELDS or getattr(weights, name) is not None]
    return _Form({name: prefix + name for name in fields}, {name: getattr(weights, name) for name in _WEIGHT_OPTIONS})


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
        self._routed_form, self._shared_form = _form_of("", layer.weights), _form_of("shared_", layer.shared)

        tensors = {name: getattr(layer, name) for name in _TENSORS}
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

    def _held(self, form: _Form | None) -> ExpertWeights | None:
        if form is None:
            return None
        return hold_weights(**{field: self._tensor(name) for field, name in form.attributes.items()}, **form.options)

    @property
    def weights(self) -> ExpertWeights | None:  # type: ignore[override]
        """The routed experts, sharing the module's memory."""
        return self._held(self._routed_form)

    @property
    def shared(self) -> ExpertWeights | None:  # type: ignore[override]
        return self._held(self._shared_form)

    def extra_repr(self) -> str:
        return self._summary()
