"""Runs a layer's experts on moe_hal. vLLM's own method still creates and loads them, but chooses no kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.utils import replace_parameter

import moe_hal as mh
from moe_hal.integrations.vllm._activations import activation_of
from moe_hal.integrations.vllm._log import LOG, LeftToVllm, leave_if
from moe_hal.integrations.vllm._mixins import mix_in
from moe_hal.integrations.vllm._routers import serve_router
from moe_hal.integrations.vllm._runners import serve_runner
from moe_hal.integrations.vllm._storage import Storage, storage_of
from moe_hal.plugin import Tensor, hold_weights, token_counts

_STACKS = {"w13": "gate_up", "w2": "down"}


def _for_gates_only(load: Callable[..., Any]) -> Callable[..., Any]:
    """A gate and its up write one static FP8 scale, which moe_hal does not read.

    A reload counts the values written. With both counted it would end early, and drop the layer's last tensors.
    """

    @functools.wraps(load)
    def load_once(
        param: Tensor, loaded_weight: Tensor, weight_name: str, shard_id: str, *rest: Any, **named: Any
    ) -> Any:
        return shard_id == "w3" or load(param, loaded_weight, weight_name, shard_id, *rest, **named)

    return load_once


class MoeHalExperts:
    """Goes before one of vLLM's methods, and replaces all that follows from its choice of a kernel."""

    is_monolithic = skip_forward_padding = has_unpadded_output = supports_pre_processed_weights = False
    supports_eplb = True

    moe: Any
    options: dict[str, Any]  # of `mh.experts`
    _storage: Storage
    _form: dict[str, Any]  # the fields of `ExpertWeights` that are not tensors
    _parameter_of: dict[str, str]  # and the names of the layer's parameters for those that are
    _runners: dict[str, Any]
    _is_prepared = False

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, act_dtype: Any, moe_parallel_config: Any
    ) -> tuple[int, int]:
        step = self._storage.width_step
        return hidden_size, -(-intermediate_size_per_partition // step) * step

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        theirs: Any = type(self).__base__
        theirs.create_weights(self, layer, **sizes)
        if (scale := getattr(layer, "w13_input_scale", None)) is not None:
            scale.weight_loader = _for_gates_only(scale.weight_loader)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's kernels read it, and their warm-up skips a layer that has none."""

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM calls this after each load of the weights, and first before it compiles or captures anything."""
        self._parameter_of = {}
        for prefix, stack in _STACKS.items():
            names = {part: f"{prefix}_{name}" for part, name in self._storage.names.items()}
            if convert := self._storage.convert:
                for part, tensor in convert({part: getattr(layer, name).data for part, name in names.items()}).items():
                    replace_parameter(layer, names[part], tensor.contiguous())
            if getattr(layer, bias := f"{prefix}_bias", None) is not None:
                if self.moe.has_bias or bias in layer._loaded_expert_biases:
                    names["bias"] = bias
                else:  # GPTQ's method makes one in case the checkpoint has it
                    replace_parameter(layer, bias, None)
            self._parameter_of |= {stack if part == "data" else f"{stack}_{part}": name for part, name in names.items()}

        weights = mh.ExpertWeights(**self.weights(layer).tensors(), **self._form)  # this one is checked
        sizes = layer.local_num_experts, layer.hidden_size, layer.intermediate_size_per_partition
        if (weights.num_experts, weights.hidden_size, weights.intermediate_size) != sizes:
            raise ValueError(f"{layer.layer_name} loaded as {weights}; expected E, H and I to be {sizes}")
        if not self._is_prepared:
            with torch.no_grad():  # a selection bias may be a trainable parameter
                _prepare(self._runners[layer.layer_name], weights)
            self._is_prepared = True

    def weights(self, layer: Any) -> mh.ExpertWeights:
        """Made for each call, because offloading and reloading replace the layer's parameters."""
        return hold_weights(**{field: getattr(layer, name) for field, name in self._parameter_of.items()}, **self._form)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        """This rank's share of the routed experts' sum. vLLM adds the shared expert, and sums over the ranks."""
        return mh.experts(x, (topk_weights, topk_ids), self.weights(layer), expert_map=layer.expert_map, **self.options)


def _prepare(runner: Any, weights: mh.ExpertWeights) -> None:
    """Take the router too, and compile both: a kernel that is first needed under capture would be passed over."""
    layer, router, like = runner.routed_experts, runner.router, weights.down
    method, moe = layer.quant_method, layer.moe_config
    try:
        serve_router(router, moe.num_logical_experts, method.options["batch_invariant"])
    except LeftToVllm as reason:
        LOG.warning("moe_hal leaves the router of %s to vLLM: %s", layer.layer_name, reason)
        logits_dtypes = set()
    else:
        logits_dtypes = {torch.float32, layer.params_dtype, moe.router_logits_dtype}
        serve_runner(runner)

    for tokens in token_counts(moe.max_num_tokens):
        x = like.new_zeros(tokens, layer.hidden_size, dtype=layer.params_dtype)
        for dtype in logits_dtypes:
            router._compute_routing(x, like.new_zeros(tokens, moe.num_logical_experts, dtype=dtype), None)
        ids = like.new_full((tokens, moe.experts_per_token), -1, dtype=torch.int32)
        # One live slot reaches every stage, and the skipped ones cost nothing.
        ids[0, 0] = 0 if layer.expert_map is None else layer.expert_map.argmax()
        routing = torch.zeros_like(ids, dtype=torch.float32), ids
        method.apply(layer, x, *routing)
    chosen = mh.explain(mh.experts, x, routing, weights, expert_map=layer.expert_map, **method.options)
    _announce(repr(weights), f"{chosen.backend}:{chosen.kernel}")


@functools.cache
def _announce(weights: str, kernel: str) -> None:
    LOG.info("moe_hal serves %s; its largest batches run on %s", weights, kernel)


def serve_experts(method: Any, layer: Any) -> None:
    """Switch `method` over, in place, before it creates `layer`'s weights, or raise `LeftToVllm`."""
    activation, interleaved = activation_of(layer.moe_config)
    storage = storage_of(method)
    leave_if(interleaved and not storage.may_interleave, f"{type(method).__name__} fixes no order of gate and up")

    mix_in(method, MoeHalExperts)
    method.experts_cls = MoeHalExperts  # vLLM's log names the layer's backend by it
    method.options = {
        "weight_at": "input" if layer.apply_router_weight_on_input else "output",
        "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
    }
    method._storage = storage
    method._form = {"format": storage.format, "activation": activation, "interleaved": interleaved}
    # The layer's runner, which holds its router, is built later and is then found here.
    method._runners = get_current_vllm_config().compilation_config.static_forward_context
