"""What the Paddle and PyTorch modules share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from moe_hal._contract import FIELD_OF_PART, TENSOR_FIELDS, ExpertWeights, hold_weights, stated_format
from moe_hal._dispatch.tracing import Tracer
from moe_hal._formats import Linear
from moe_hal._frameworks import FLOATS, Framework, Tensor, framework_of
from moe_hal._layer import MoELayer
from moe_hal._layer.forward import LayerForward

UNSAVABLE = (
    "a moe_hal MoE module has taken the place of a block, and its tensors have other names; "
    "use `accelerate` of moe_hal.integrations.transformers or .paddleformers, which keeps them"
)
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


def _suffix(linear: Linear) -> str:
    """Several formats have the same dtypes and shapes, so only a key keeps one from loading into another."""
    if stated_format(linear) is None:
        return ""
    return f"_{linear.format.name}" + ("" if linear.zero is None else "_asym")


def _form_of(prefix: str, weights: ExpertWeights | None) -> _Form | None:
    if weights is None:
        return None
    attributes = {
        field: prefix + field + ("" if part == "bias" else _suffix(linear))
        for linear, fields in zip(weights.linears, FIELD_OF_PART, strict=True)
        for part, field in fields.items()
        if field in _USUAL_FIELDS or getattr(linear, part) is not None
    }
    ordered = {field: attributes[field] for field in TENSOR_FIELDS if field in attributes}
    return _Form(ordered, {name: getattr(weights, name) for name in _WEIGHT_OPTIONS})


def _held_in(attributes: dict[str, Any], form: _Form | None) -> ExpertWeights | None:
    """A quicker `hold_weights`, which a compiler could not trace."""
    if form is None:
        return None
    weights = object.__new__(ExpertWeights)
    fields = weights.__dict__
    fields.update(form.options)
    for field, name in form.attributes.items():
        fields[field] = attributes[name]
    return weights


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

        tensors = {name: (name, getattr(layer, name)) for name in _TENSORS}
        for prefix, weights, form in (
            ("", layer.weights, self._routed_form),
            ("shared_", layer.shared, self._shared_form),
        ):
            attributes = {field: prefix + field for field in _USUAL_FIELDS} if form is None else form.attributes
            tensors |= {name: (field, getattr(weights, field, None)) for field, name in attributes.items()}
        experts_are_narrow = layer.weights is not None and fw.dtype(layer.weights.down) != "float32"
        for name, (field, tensor) in tensors.items():
            if tensor is None:
                setattr(self, name, None)
                continue
            # Casting a model must not reach these: it would change the experts chosen, or undo the quantisation.
            keeps_dtype = (
                field.endswith(("selection_bias", "_scale"))
                or fw.dtype(tensor) not in FLOATS
                or (name == "router_weight" and fw.dtype(tensor) == "float32" and experts_are_narrow)
            )
            self._register(name, fw.detach(tensor), keeps_dtype)

    def _check_state(self, state: Mapping[str, Any], prefix: str) -> None:
        """Refuse weights that loading would cast from one format, or one kind of scale, to another."""
        for form in filter(None, (self._routed_form, self._shared_form)):
            has_scales = prefix + form.attributes["down_scale"] in state
            for field, name in form.attributes.items():
                own, given = getattr(self, name), state.get(prefix + name)
                if own is None or not hasattr(given, "dtype") or field.endswith("bias"):
                    continue
                expected, found = (framework_of(tensor).dtype(tensor) for tensor in (own, given))
                is_plain_cast = (
                    name.endswith(field) and found in (*FLOATS, "float64") and (expected in FLOATS or has_scales)
                )
                if found != expected and not is_plain_cast:
                    raise TypeError(f"{prefix}{name} has dtype {found}; expected {expected}, as the module holds it")

    def _register(self, name: str, tensor: Tensor, keeps_dtype: bool) -> None:
        """As a buffer if it keeps its dtype, and otherwise as a frozen parameter."""
        raise NotImplementedError

    def _tensor(self, name: str) -> Tensor:
        return getattr(self, name)

    def _held(self, form: _Form | None) -> ExpertWeights | None:
        if form is None:
            return None
        return hold_weights(**{field: self._tensor(name) for field, name in form.attributes.items()}, **form.options)

    def _attributes(self) -> dict[str, Any]:
        """What `_tensor` would find in the module itself. Each miss of `getattr` costs more than this whole copy."""
        own = self.__dict__
        return {**own["_buffers"], **own["_parameters"], **own}

    def _parts(self, fw: Framework) -> tuple[Any, ...]:
        if isinstance(fw, Tracer):
            return super()._parts(fw)
        found = self._attributes()
        try:
            routed, shared = _held_in(found, self._routed_form), _held_in(found, self._shared_form)
            return (
                found["router_weight"],
                routed,
                found["selection_bias"],
                found["logit_bias"],
                shared,
                found["shared_gate"],
            )
        except KeyError:  # such as a parametrised tensor, which is a property of the class
            return super()._parts(fw)

    @property
    def weights(self) -> ExpertWeights | None:  # type: ignore[override]
        """The routed experts, sharing the module's memory."""
        return self._held(self._routed_form)

    @property
    def shared(self) -> ExpertWeights | None:  # type: ignore[override]
        return self._held(self._shared_form)

    def extra_repr(self) -> str:
        return self._summary()
