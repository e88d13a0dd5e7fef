"""FastDeploy's routing functions."""

from __future__ import annotations

import functools
import inspect
import math
import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from moe_hal import RouterConfig, Routing, permute, platform_of, route
from moe_hal.integrations.fastdeploy._conventions import as_rows, is_on, untracked
from moe_hal.plugin import INDICES, RouteCall, Tensor, check_tensor, framework_of, run_call, spread, warn_once

Reduce = Callable[[Tensor], Tensor]

_INT32_MAX = (1 << 31) - 1


def _sum_plus_eps(weights: Tensor) -> Tensor:
    return framework_of(weights).sum(weights) + 1e-20


@functools.lru_cache(maxsize=256, typed=True)
def _noaux_config(
    n_group: int, topk_group: int, top_k: int, renormalize: Any, scale: float, fused: Any
) -> RouterConfig:
    n_group, topk_group = (1 if isinstance(n, numbers.Integral) and n <= 0 else n for n in (n_group, topk_group))
    return RouterConfig(
        top_k, "sigmoid", n_group, topk_group, renormalize=bool(renormalize), scale=scale, fused=bool(fused)
    )


@functools.lru_cache(maxsize=256, typed=True)
def _softmax_config(top_k: int, renormalize: Any = True) -> RouterConfig:
    return RouterConfig(top_k, renormalize=bool(renormalize))


def _with_switch(config: RouterConfig, topk_reduce_func: Reduce | None) -> RouterConfig:
    if not is_on("FD_USE_PHI_MOE_TOPK"):
        return config
    return replace(config, topk_reduce_func=_sum_plus_eps if topk_reduce_func is None else topk_reduce_func)


def _required_bias(name: str, bias: Tensor | None) -> Tensor:
    if bias is None:
        raise ValueError(f"{name} is None; expected the [E] or [1,E] bias that noaux_tc chooses by")
    return untracked(name, bias)


def _route(logits: Tensor, config: RouterConfig, bias: Tensor | None, replay_ids: Tensor | None = None) -> Routing:
    return route(logits, config, bias=bias, replay_ids=replay_ids, batch_invariant=is_on("FD_DETERMINISTIC_MODE"))


def _with_dense_scores(routing: Routing, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    fw = framework_of(routing.ids)
    with fw.on_device_of(routing.ids):
        ids = fw.cast(routing.ids, "int64")
        return spread(fw, routing.weights, ids, num_experts), routing.weights, ids


def _as_vector(name: str, table: Tensor, num_experts: int, beside: tuple[str, Tensor]) -> Tensor:
    """A table with an entry for each expert, which FastDeploy's ops take as [E] or as [E,1]."""
    column = len(getattr(table, "shape", ())) == 2
    check_tensor(name, table, (num_experts, 1) if column else (num_experts,), INDICES, beside)
    return table.reshape([-1]) if column else table


def _physical_ids(
    routing: Routing, num_experts: int, slots: Tensor, counts: Tensor, stats: Tensor | None, replayed: bool = False
) -> Tensor:
    """The int64 slots of a routing, shared evenly among each expert's replicas. Adds its load to `stats`."""
    fw, beside = framework_of(routing.ids), ("the logits", routing.ids)
    if len(getattr(slots, "shape", ())) == 1:
        slots = slots.reshape([-1, 1])
    _, width = check_tensor("expert_id_to_ep_rank_array", slots, (num_experts, "replicas"), INDICES, beside)
    if not 1 <= num_experts * width <= _INT32_MAX:
        raise ValueError(f"expert_id_to_ep_rank_array has {num_experts * width} entries; expected 1 to {_INT32_MAX}")
    counts = _as_vector("expert_in_rank_num_list", counts, num_experts, beside)
    if stats is not None:
        _as_vector("tokens_per_expert_stats_list", stats, num_experts, beside)
    if routing.ids.shape[0] == 0:
        return fw.cast(routing.ids, "int64")

    with fw.on_device_of(routing.ids):
        # An expert's slots get consecutive rows, so any narrow matrix will do. MOE_HAL_BACKEND is not for bookkeeping.
        _, offsets, turn = permute(routing.weights, routing.ids, num_experts, backend="")
        if stats is not None:
            fw.copy_into(stats, stats + fw.cast(offsets[1:] - offsets[:-1], fw.dtype(stats)).reshape(stats.shape))
        # The tables' values cannot be checked without waiting for the device, so they are kept in bounds.
        counts = fw.cast(fw.clip(counts, 1, width), "int32")

        def replicas(ids: Tensor, turn: Tensor) -> Tensor:
            return fw.take(slots.reshape([-1]), ids * width + turn % fw.take(counts, ids))

        if not replayed:
            return fw.cast(replicas(routing.ids, turn), "int64")
        real = turn >= 0
        return fw.cast(fw.where(real, replicas(fw.where(real, routing.ids, 0), turn + 1), -1), "int64")


def _choose(scores: Tensor, scores_with_bias: Tensor, config: RouterConfig) -> Routing:
    framework_of(scores_with_bias, "scores_with_bias")  # None would turn the scores into logits
    fw, choice = framework_of(scores, "scores"), untracked("scores_with_bias", scores_with_bias)
    routing: Routing = run_call(RouteCall(fw, untracked("scores", scores), config, choice=choice))
    return routing


def _softmax_routing(logits: Tensor, bias: Tensor | None, top_k: int, renormalize: bool) -> Routing:
    logits, bias = as_rows("gating_logits", logits), untracked("bias", bias)
    if bias is not None and math.prod(bias.shape) == logits.shape[1]:
        bias = bias.reshape([-1])
    return route(logits, _softmax_config(top_k, renormalize), bias=bias)


def _ids_then_weights(routing: Routing) -> tuple[Tensor, Tensor]:
    fw = framework_of(routing.ids)
    with fw.on_device_of(routing.ids):
        return fw.cast(routing.ids, "int64"), routing.weights


def moe_topk_select(
    gating_logits: Tensor,
    bias: Tensor | None,
    moe_topk: int,
    apply_norm_weight: bool,
    enable_softmax_top_k_fused: bool = False,
) -> tuple[Tensor, Tensor]:
    """Softmax routing of [T,E] or [B,S,E] logits: int64 ids and fp32 weights, each [T,K].

    The `bias`, which has E values, steers the choice and not the weights. The last argument changes nothing.
    """
    return _ids_then_weights(_softmax_routing(gating_logits, bias, moe_topk, apply_norm_weight))


def moe_redundant_topk_select(
    gating_logits: Tensor,
    expert_id_to_ep_rank_array: Tensor,
    expert_in_rank_num_list: Tensor,
    tokens_per_expert_stats_list: Tensor | None,
    bias: Tensor | None,
    moe_topk: int,
    apply_norm_weight: bool,
    enable_softmax_top_k_fused: bool = False,
    redundant_ep_rank_num_plus_one: int = 1,
) -> tuple[Tensor, Tensor]:
    """`moe_topk_select` with physical ids. The tables are those of `get_moe_scores`.

    FastDeploy's op reads the tables only with `apply_norm_weight` and without the fused flag, so its other callers
    may pass tables for another number of experts. They get logical ids, as they do there, and a warning.
    """
    routing = _softmax_routing(gating_logits, bias, moe_topk, apply_norm_weight)
    slots, num_experts = expert_id_to_ep_rank_array, gating_logits.shape[-1]
    framework_of(slots, "expert_id_to_ep_rank_array")
    if (enable_softmax_top_k_fused or not apply_norm_weight) and slots.shape[0] != num_experts:
        warn_once(__name__, f"the tables are for {slots.shape[0]} experts, not {num_experts}, so the ids are logical")
        return _ids_then_weights(routing)
    ids = _physical_ids(routing, num_experts, slots, expert_in_rank_num_list, tokens_per_expert_stats_list)
    return ids, routing.weights


def noaux_tc(
    scores: Tensor,
    scores_with_bias: Tensor,
    n_group: int,
    topk_group: int,
    top_k: int,
    renormalize: bool,
    routed_scaling_factor: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Choose by `scores_with_bias` [T,E] and weight by `scores`. Returns what `get_moe_scores` does."""
    config = _noaux_config(n_group, topk_group, top_k, renormalize, routed_scaling_factor, False)
    return _with_dense_scores(_choose(scores, scores_with_bias, config), scores.shape[1])


def noaux_tc_redundant(
    scores: Tensor,
    scores_with_bias: Tensor,
    expert_id_to_ep_rank_array: Tensor,
    expert_in_rank_num_list: Tensor,
    tokens_per_expert_stats_list: Tensor | None,
    n_group: int,
    topk_group: int,
    top_k: int,
    renormalize: bool,
    routed_scaling_factor: float,
    redundant_ep_rank_num_plus_one: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """`noaux_tc` with physical ids, and the updated statistics as a fourth result."""
    config = _noaux_config(n_group, topk_group, top_k, renormalize, routed_scaling_factor, False)
    routing, stats = _choose(scores, scores_with_bias, config), tokens_per_expert_stats_list
    ids = _physical_ids(routing, scores.shape[1], expert_id_to_ep_rank_array, expert_in_rank_num_list, stats)
    dense, weights, _ = _with_dense_scores(routing, scores.shape[1])
    return dense, weights, ids, stats


def grouped_topk(
    logits: Tensor,
    bias: Tensor,
    n_group: int,
    topk_group: int,
    top_k: int,
    renormalize: bool,
    routed_scaling_factor: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`noaux_tc` with the cast, sigmoid and bias included. On CUDA they are fused into the selection kernel."""
    config = _noaux_config(n_group, topk_group, top_k, renormalize, routed_scaling_factor, True)
    routing = route(untracked("logits", logits), config, bias=_required_bias("bias", bias))
    return _with_dense_scores(routing, logits.shape[1])


def get_moe_scores(
    gating_output: Tensor,
    n_group: int,
    topk_group: int,
    top_k: int,
    routed_scaling_factor: float,
    e_score_correction_bias: Tensor,
    renormalize: bool = False,
    expert_id_to_ep_rank_array: Tensor | None = None,
    expert_in_rank_num_list: Tensor | None = None,
    tokens_per_expert_stats_list: Tensor | None = None,
    redundant_ep_rank_num_plus_one: int = 1,
    topk_reduce_func: Reduce | None = None,
    use_fused_cast: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """noaux_tc routing of the logits `gating_output` [T,E]. A group count of 0 or less means 1.

    Returns dense scores [T,E] (the final weights at the chosen logical experts, else 0), fp32 weights [T,K]
    and int64 ids [T,K].

    Args:
        expert_id_to_ep_rank_array: [E, replicas] physical ids, padded with -1. With it, the ids are physical.
        expert_in_rank_num_list: [E] or [E,1] replica counts, to go with that table.
        tokens_per_expert_stats_list: Shaped likewise. Each logical expert's tokens are added in place.
        redundant_ep_rank_num_plus_one: Not needed: the table's own width is used.
        topk_reduce_func: With FD_USE_PHI_MOE_TOPK=1, maps the weights to their divisor [T,1]. The default is
            their sum + 1e-20.
        use_fused_cast: Whether CUDA computes the scores inside the selection kernel.
    """
    config = _noaux_config(n_group, topk_group, top_k, renormalize, routed_scaling_factor, use_fused_cast)
    bias = _required_bias("e_score_correction_bias", e_score_correction_bias)
    routing = _route(untracked("gating_output", gating_output), _with_switch(config, topk_reduce_func), bias)
    num_experts = gating_output.shape[1]
    scores, weights, ids = _with_dense_scores(routing, num_experts)
    if expert_id_to_ep_rank_array is not None:
        tables = expert_id_to_ep_rank_array, expert_in_rank_num_list, tokens_per_expert_stats_list
        ids = _physical_ids(routing, num_experts, *tables)
    return scores, weights, ids


def route_layer(layer: Any, gate_out: Tensor, bias: Tensor | None, replay_ids: Tensor | None = None) -> Routing:
    """The logical routing that `layer` asks for, with `bias` as its `gate_correction_bias`."""
    gate_out = untracked("gate_out", gate_out)
    if layer.topk_method != "noaux_tc":
        bias = untracked("layer.gate_correction_bias", bias)
        return _route(gate_out, _softmax_config(layer.top_k), bias, replay_ids)
    scheduler = getattr(getattr(layer, "fd_config", None), "scheduler_config", None)
    fused = getattr(scheduler, "enable_moe_scores_elementwise_fuse", False) and platform_of(gate_out).is_cuda()
    renormalize = getattr(layer, "renormalize", True)
    config = _noaux_config(
        layer.n_group, layer.topk_group, layer.top_k, renormalize, layer.routed_scaling_factor, fused
    )
    config = _with_switch(config, getattr(layer, "topk_reduce_func", None))
    return _route(gate_out, config, _required_bias("layer.gate_correction_bias", bias), replay_ids)


def place(layer: Any, routing: Routing, num_experts: int, replayed: bool = False) -> tuple[Tensor, Tensor]:
    """int64 ids, which are physical if `layer` has redundancy tables, and the weights."""
    manager = getattr(layer, "redundant_table_manger", None)
    if manager is None:
        return _ids_then_weights(routing)
    _, slots, counts, stats = manager.get_ep_rank_to_expert_id_list_by_layer(layer.layer_idx)
    return _physical_ids(routing, num_experts, slots, counts, stats, replayed), routing.weights


def _names_topk_ids(hook: Callable[..., None]) -> bool:
    try:
        parameter = inspect.signature(hook).parameters.get("topk_ids")
    except ValueError:  # a builtin with no signature
        return False
    return parameter is not None and parameter.kind is not parameter.POSITIONAL_ONLY


def moe_select(
    layer: Any,
    gate_out: Tensor,
    *,
    record: Callable[..., None] | None = None,
    replay_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`EPRunner.moe_select`: int64 ids and fp32 weights, each [T,K], for the logits `gate_out` [T,E].

    `layer` is FastDeploy's `FusedMoE`, or any object with the same attributes. Its `topk_method` chooses
    between "noaux_tc" and renormalised softmax. With a `redundant_table_manger`, the ids are physical.

    Args:
        record: Called with the int32 logical ids, before any replica is chosen. If it has a parameter
            `topk_ids`, as FastDeploy's replay hook does, they are passed by that name.
        replay_ids: [T,K] logical ids to use instead of choosing.
    """
    routing = route_layer(layer, gate_out, getattr(layer, "gate_correction_bias", None), replay_ids)
    if record is not None and _names_topk_ids(record):
        record(topk_ids=routing.ids)
    elif record is not None:
        record(routing.ids)
    return place(layer, routing, gate_out.shape[1], replay_ids is not None)
