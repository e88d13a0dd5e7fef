"""Runs the gate, the router and the experts of the smallest batches as one `layer` op, where that changes no result."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

import moe_hal as mh
from moe_hal.integrations.vllm._mixins import mix_in
from moe_hal.integrations.vllm._routers import NEVER_PADDED, bias_of
from moe_hal.plugin import Tensor


def _as_one_op(runner: Any, x: Tensor) -> Tensor:
    layer, router = runner.routed_experts, runner.router
    method, selection_bias = layer.quant_method, bias_of(router)
    weights = method.weights(layer)
    return mh.layer(
        x, runner.gate.weight, router.moe_hal_config, weights, selection_bias=selection_bias, **method.options
    )


class _Runner:
    gate: Any
    router: Any
    shared_experts: Any

    def _forward_impl(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        shared_experts_input: Tensor | None,
        input_ids: Tensor | None = None,
    ) -> Any:
        if (
            torch.compiler.is_compiling()  # vLLM keeps one trace for every batch size
            or len(hidden_states) > NEVER_PADDED  # `layer` would send the padding to experts
            or self.router.capture_fn is not None
            or self.router._routing_replay_out is not None
            or self.gate.weight.numel() == 0  # some of vLLM's GEMMs keep only a packed copy
        ):
            return MoERunner._forward_impl(self, hidden_states, router_logits, shared_experts_input, input_ids)

        if (shared := self.shared_experts) is None:
            return _as_one_op(self, hidden_states)
        # The shared expert is the model's own module, in a format of its own, and vLLM may run it on a second stream.
        overlaps = shared.maybe_forward_async(shared_experts_input)
        shared(shared_experts_input, SharedExpertsOrder.NO_OVERLAP)
        routed = _as_one_op(self, hidden_states)
        if overlaps:
            shared.wait()
        return shared.output, routed


def _has_plain_float32_gate(runner: Any) -> bool:
    """Most of vLLM's gates round their logits to half precision, which changes the experts chosen. `layer` does not."""
    gate = runner.gate
    if type(runner) is not MoERunner or type(gate) is not GateLinear or runner.shared_expert_gate is not None:
        return False
    return gate.is_unquantized and gate.bias is None and (gate.out_dtype or gate.weight.dtype) == torch.float32


def serve_runner(runner: Any) -> None:
    """For a runner whose router and experts are served: switch it over and compile, if `layer` can stand for it."""
    layer = runner.routed_experts
    has_plain_ids = layer.expert_map is None and runner.router.eplb_state is None
    # vLLM's gate would still serve the larger batches, with other bits.
    if has_plain_ids and _has_plain_float32_gate(runner) and not layer.quant_method.options["batch_invariant"]:
        mix_in(runner, _Runner)
        for tokens in range(1, NEVER_PADDED + 1) if runner.gate.weight.numel() else ():
            _as_one_op(runner, runner.gate.weight.new_zeros(tokens, layer.hidden_size, dtype=layer.params_dtype))
