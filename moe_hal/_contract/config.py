"""The small value types that ops take and return."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from moe_hal._base.limits import MAX_EXPERTS, MAX_TOP_K
from moe_hal._base.validate import check_choice, check_count, check_finite
from moe_hal._frameworks import Tensor

SCORINGS = ("softmax", "sigmoid")
WEIGHT_AT = ("output", "activation", "input")


@dataclass(frozen=True)
class RouterConfig:
    """How `route` turns logits into weights and expert ids.

    Attributes:
        top_k: Experts chosen per token.
        scoring: "softmax" or "sigmoid".
        n_group: Number of equal groups that the experts form.
        topk_group: Groups that stay eligible.
        group_score: A group's score: the sum of its best two choices ("top2") or its best ("max").
        renormalize: Whether the chosen weights are divided by their sum.
        eps: Guards that division.
        eps_mode: Divide by `sum + eps` ("add") or `max(sum, eps)` ("clamp").
        scale: Multiplies the final weights, renormalised or not.
        topk_reduce_func: Maps weights [T,K] to their divisor [T,1], in place of the sum. With it, the
            framework normalises and scales, so the arithmetic is the caller's own.
        fused: Whether CUDA may compute the scores inside the selection kernel.
    """

    top_k: int
    scoring: str = "softmax"
    n_group: int = 1
    topk_group: int = 1
    group_score: str = "top2"
    renormalize: bool = False
    eps: float = 1e-20
    eps_mode: str = "add"
    scale: float = 1.0
    topk_reduce_func: Callable[[Tensor], Tensor] | None = None
    fused: bool = True

    def __post_init__(self) -> None:
        # NumPy scalars become plain numbers, so that they cannot change a tensor's dtype later.
        for name, most in (("top_k", MAX_TOP_K), ("n_group", MAX_EXPERTS), ("topk_group", MAX_EXPERTS)):
            object.__setattr__(self, name, check_count(name, getattr(self, name), most))
        object.__setattr__(self, "eps", check_finite("eps", self.eps, 0.0))
        object.__setattr__(self, "scale", check_finite("scale", self.scale))
        check_choice("scoring", self.scoring, SCORINGS)
        check_choice("group_score", self.group_score, ("top2", "max"))
        check_choice("eps_mode", self.eps_mode, ("add", "clamp"))
        check_choice("renormalize", self.renormalize, (True, False))
        check_choice("fused", self.fused, (True, False))
        if self.topk_group > self.n_group:
            raise ValueError(f"topk_group is {self.topk_group}; expected at most n_group, {self.n_group}")
        if self.topk_reduce_func is not None and not callable(self.topk_reduce_func):
            raise TypeError(f"topk_reduce_func is {self.topk_reduce_func!r}; expected a function or None")

    def __hash__(self) -> int:
        return self.top_k  # every call hashes its config, and a process has few

    @classmethod
    def from_model_config(cls, config: object) -> RouterConfig:
        """The router of a model, from its config: a dict, a transformers config, or config.json or its folder."""
        from moe_hal._models.families import router_config_of

        return router_config_of(config)


@dataclass(frozen=True)
class Activation:
    """How an expert combines its gate and up projections. Ops also accept the bare `kind`.

    | kind | result |
    |---|---|
    | "silu" | `silu(gate) * up` |
    | "gelu" | `gelu(gate) * up`, with the exact (erf) GELU |
    | "gelu_tanh" | the same with the tanh approximation |
    | "clamped_silu" | gpt-oss: `g = min(gate, limit)`; `g * sigmoid(alpha * g) * (clip(up, -limit, limit) + 1)` |

    `alpha` and `limit` belong to "clamped_silu" alone.
    """

    kind: str = "silu"
    alpha: float = 1.702
    limit: float = 7.0

    def __post_init__(self) -> None:
        check_choice("activation", self.kind, ("silu", "gelu", "gelu_tanh", "clamped_silu"))
        object.__setattr__(self, "alpha", check_finite("alpha", self.alpha))
        object.__setattr__(self, "limit", check_finite("limit", self.limit, 0.0))
        if self.kind != "clamped_silu" and (self.alpha, self.limit) != (Activation.alpha, Activation.limit):
            raise ValueError(
                f"alpha is {self.alpha} and limit is {self.limit}, but {self.kind!r} uses neither; "
                "expected kind 'clamped_silu'"
            )


SILU = Activation()


def as_activation(activation: Activation | str) -> Activation:
    return activation if isinstance(activation, Activation) else Activation(activation)


class Routing(NamedTuple):
    """`weights` fp32 [T,K] and `ids` int32 [T,K], best expert first."""

    weights: Tensor
    ids: Tensor


class Permuted(NamedTuple):
    """`rows` [R,H] grouped by expert, int32 `offsets` [E+1] into them, and each slot's int32 `row_of` [T,K]."""

    rows: Tensor
    offsets: Tensor
    row_of: Tensor
