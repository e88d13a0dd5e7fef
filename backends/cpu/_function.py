"""Calls a function of api.h, and fills in the parts that several of their structs share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moe_hal.backends.cpu._arguments import address_of, constant, linear_argument
from moe_hal.backends.cpu._library import library
from moe_hal.backends.cpu._threads import team
from moe_hal.plugin import Activation, ExpertWeights, Framework, RouterConfig, Tensor


class Function:
    """One C function, for the calls of one signature. Their tensors keep their dtypes, but not their lengths."""

    def __init__(self, name: str, fw: Framework) -> None:
        self.name, self.fw = name, fw
        self.ffi, self.library = library()
        self.function = getattr(self.library, f"moe_{name}")
        self.arguments_type, self.team_type = self.ffi.typeof(self.function).args
        self.dtypes: dict[str, int] = {}

    def constant(self, name: str) -> int:
        return constant(self.library, name)

    def activation(self, activation: Activation, interleaved: bool) -> tuple[Any, ...]:
        return self.constant(activation.kind), activation.alpha, activation.limit, interleaved

    def selection(self, config: RouterConfig) -> dict[str, Any]:
        """The fields of SelectArgs that are not tensors."""
        division = "divide_by_sum_plus_eps" if config.eps_mode == "add" else "divide_by_clamped_sum"
        return {
            "n_group": config.n_group,
            "topk_group": config.topk_group,
            "top2": config.group_score == "top2",
            "renormalize": self.constant(division if config.renormalize else "keep_weights"),
            "eps": config.eps,
            "scale": config.scale,
        }

    def experts(self, first: ExpertWeights, rows_dtype: str, weight_at: str) -> Callable[[Any], dict[str, Any]]:
        """Gives the fields of ExpertsArgs that are not tensors, for weights that are laid out like `first`."""
        gate_up, down = (
            linear_argument(self.fw, linear, (name, f"{name}_"), rows_dtype, first.power_of_two_scales)
            for name, linear in zip(("gate_up", "down"), first.linears, strict=True)
        )
        given = Activation(first.activation) if isinstance(first.activation, str) else first.activation
        activation, at = self.activation(given, first.interleaved), self.constant(f"at_{weight_at}")
        return lambda w: {"gate_up": gate_up(w), "down": down(w), "activation": activation, "weight_at": at}

    def __call__(self, tensors: dict[str, Tensor | None], **fields: Any) -> None:
        """`tensors` and `fields` fill the function's struct in api.h. cffi releases the GIL."""
        fw = self.fw
        for name, tensor in tensors.items():
            if tensor is not None:
                if name not in self.dtypes:
                    self.dtypes[name] = self.constant(fw.dtype(tensor))
                fields[name] = address_of(fw, name, tensor), self.dtypes[name], tuple(tensor.shape), fw.strides(tensor)
        if self.function(self.ffi.new(self.arguments_type, fields), self.ffi.new(self.team_type, team(fw))):
            raise MemoryError(f"moe_hal could not allocate scratch memory for {self.name}")
