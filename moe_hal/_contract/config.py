"""The small value types that ops take and return."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from moe_hal._base.limits import MAX_EXPERTS, MAX_TOP_K
from moe_hal._base.validate import check_choice, check_count, check_finite
from moe_hal._frameworks import Tensor
from moe_hal._frameworks.paddle_translators import translatable_options

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
# For each kind of activation, the parameters that it uses.
_PARAMETERS: dict[str, tuple[str, ...]] = {
    "silu": (),
    "gelu": (),
    "gelu_tanh": (),
    "clamped_silu": ("alpha", "limit"),
    "limited_silu": ("limit",),
    "capped_silu": ("limit",),
    "relu2": (),
}
WEIGHT_AT = ("output", "activation", "input")


@translatable_options
@dataclass(frozen=True)
class RouterConfig:
    """How `route` turns logits into weights and expert ids.

    Attributes:
        top_k: Experts chosen per token.
        scoring: "softmax", "sigmoid", or "sqrtsoftplus", which is `sqrt(log(1 + exp(logit)))`.
        n_group: Number of equal groups that the experts form.
        topk_group: Groups that stay eligible.
        group_score: A group's score: the sum of its best two choices ("top2") or its best ("max").
        renormalize: Whether the chosen weights are divided by their sum.
        eps: Guards that division.
        eps_mode: Divide by `sum + eps` ("add") or `max(sum, eps)` ("clamp").
        scale: Multiplies the final weights, renormalised or not.
        topk_reduce_func: Maps weights [T,K] to their divisor [T,1], in place of the sum. With it, the
            framework normalises and scales, so the arithmetic is the caller's own.
        fused: Whether a kernel may compute the scores itself. If not, the framework does.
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


@translatable_options
@dataclass(frozen=True)
class Activation:
    """How an expert combines its gate and up projections. Ops also accept the bare `kind`.

    | kind | result |
    |---|---|
    | "silu" | `silu(gate) * up` |
    | "gelu" | `gelu(gate) * up`, with the exact (erf) GELU |
    | "gelu_tanh" | the same with the tanh approximation |
    | "clamped_silu" | gpt-oss: `g = min(gate, limit)`; `g * sigmoid(alpha * g) * (clip(up, -limit, limit) + 1)` |
    | "limited_silu" | DeepSeek-V4: `silu(min(gate, limit)) * clip(up, -limit, limit)` |
    | "capped_silu" | Step: `min(silu(gate), limit) * clip(up, -limit, limit)` |
    | "relu2" | Nemotron: `relu(up) ** 2`. There is no gate, so `gate_up` has I outputs |

    A kind refuses an `alpha` or a `limit` that it does not use.
    """

    kind: str = "silu"
    alpha: float = 1.702
    limit: float = 7.0

    def __post_init__(self) -> None:
        check_choice("activation", self.kind, tuple(_PARAMETERS))
        object.__setattr__(self, "alpha", check_finite("alpha", self.alpha))
        object.__setattr__(self, "limit", check_finite("limit", self.limit, 0.0))
        for name in ("alpha", "limit"):
            if name not in _PARAMETERS[self.kind] and getattr(self, name) != getattr(Activation, name):
                kinds = " or ".join(repr(kind) for kind, used in _PARAMETERS.items() if name in used)
                raise ValueError(f"{name} is {getattr(self, name)}, but {self.kind!r} has none; expected kind {kinds}")

    @property
    def gated(self) -> bool:
        """Whether the first projection has a gate beside `up`, and so 2I outputs."""
        return self.kind != "relu2"


SILU = Activation()


def as_activation(activation: Activation | str) -> Activation:
    return activation if isinstance(activation, Activation) else Activation(activation)


def check_halves(activation: Activation, interleaved: bool, width: int, described: str) -> int:
    """Check that `activation` can take `width` values, `described` so in an error, and return how many it gives."""
    check_choice("interleaved", interleaved, (True, False))
    if interleaved and not activation.gated:
        raise ValueError(f"interleaved is True, but {activation.kind!r} has no gate; expected False")
    if activation.gated and width % 2:
        raise ValueError(f"{described}; expected an even number, 2I")
    return width // 2 if activation.gated else width


class Routing(NamedTuple):
    """`weights` fp32 [T,K] and `ids` int32 [T,K], best expert first."""

    weights: Tensor
    ids: Tensor


class Permuted(NamedTuple):
    """`rows` [R,H] grouped by expert, int32 `offsets` [E+1] into them, and each slot's int32 `row_of` [T,K]."""

    rows: Tensor
    offsets: Tensor
    row_of: Tensor
