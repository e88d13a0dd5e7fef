"""What a row of the table of families can say."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Key:
    """A setting that the config gives, under the first of `names` that it has. With no default, it is required."""

    names: tuple[str, ...]
    default: Any = None


def key(*names: str, default: Any = None) -> Key:
    return Key(names, default)


_NUM_EXPERTS = key("num_local_experts", "num_experts")
_TOP_K = key("num_experts_per_tok")
_WIDTH = key("moe_intermediate_size")
_HIDDEN_ACT = key("hidden_act", default="silu")


@dataclass(frozen=True)
class Family:
    """Models whose MoE blocks share a formula. Each setting is fixed, or is a `Key` with transformers' default."""

    models: str
    model_types: tuple[str, ...]
    _: KW_ONLY

    # The router. `RouterConfig` explains most of these.
    experts: Key = _NUM_EXPERTS
    top_k: Key = _TOP_K
    scoring: str | Key = "softmax"
    selection_bias: bool | Key = False
    topk_method: str | Key = "greedy"  # "noaux_tc" wherever there is a selection bias
    n_group: int | Key = 1
    topk_group: int | Key = 1
    renormalize: bool | Key = True
    eps: float | Key = 0.0
    eps_mode: str = "add"
    scale: float | Key = 1.0
    weight_at: str = "output"
    hash_layers: int | Key = 0  # the first layers choose their experts from token ids
    fp32_router: bool = False  # the router's weight is never narrowed to the model's dtype

    # The experts.
    width: Key = _WIDTH
    gated: bool = True
    hidden_act: str | Key = _HIDDEN_ACT
    clamp: str | None = None  # the kind of `Activation` that takes the place of SiLU, if there is a limit
    limit: float | Key = 0.0  # the config may give one for each layer
    shared_limit: Key | None = None  # if it is not `limit`
    alpha: float | Key = 1.702
    biased: bool = False  # the router and the experts have additive biases
    latent_size: int | Key = 0  # the routed experts work at this width, between two projections
    shared_count: int | Key = 0  # the shared expert is this many routed experts wide
    shared_width: int | Key = 0

    # The layers. `layers.py` knows how configs say which of them are dense.
    dense_layers: Mapping[str, int] = field(default_factory=dict)  # defaults for those keys
    layer_kinds: tuple[str, ...] = ("mlp_layer_types",)  # keys that list every layer's kind
    mtp: str | None = None  # where multi-token-prediction block `index` is, which counts as layer `layer`
    unrelated: tuple[str, ...] = ()  # keys that sound like the block's, but are not

    # Tensor names, of which the first one present is used.
    layers: tuple[str, ...] = ("layers",)
    blocks: tuple[str, ...] = ("mlp",)
    routers: tuple[str, ...] = ("gate",)
    selection_biases: tuple[str, ...] = ("gate.e_score_correction_bias",)
    shared: tuple[str, ...] = ("shared_experts",)
    shared_beside: tuple[str, ...] = ()  # the others are within the block, and these are beside it
    shared_gate: str | None = None
    stack_layouts: tuple[str, ...] = ("out_in",)  # of tensors that hold all the experts
    interleaved: bool = False  # likewise
    paddle_router: str = "in_out"  # the router's layout in Paddle's format
