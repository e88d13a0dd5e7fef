"""The MoE method that FastDeploy's `FusedMoE` calls."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import paddle
from fastdeploy.model_executor.layers.moe.fused_moe_backend_base import MoEMethodBase
from fastdeploy.platforms import current_platform
from fastdeploy.utils import register_custom_python_op

from moe_hal import ExpertWeights
from moe_hal.integrations.fastdeploy._ffn import ep_decode_ffn, ep_prefill_ffn, moe_ffn
from moe_hal.integrations.fastdeploy._loading import Loader
from moe_hal.integrations.fastdeploy._routing import place, route_layer
from moe_hal.integrations.fastdeploy._storage import storage_for
from moe_hal.plugin import FP8_BLOCK, Tensor, hold_weights

Hook = Callable[..., None] | None
Module = Callable[[Tensor], Tensor]

# Paddle knows an op by its name alone, so each layer's ops need their own.
_serials = itertools.count()


def _make_room_for_replicas(layer: Any) -> None:
    """Give the rank its share of the redundant experts, which FastDeploy's tables count and its layer does not."""
    config = layer.fd_config
    slots = layer.num_experts + config.eplb_config.redundant_experts_num
    layer.num_local_experts = slots // layer.ep_size
    layer.expert_id_offset = layer.ep_rank * layer.num_local_experts
    if config.load_config.load_choices == "default_v1":
        # That loader offers a rank only this range of the checkpoint's experts, and a replica can be any of them.
        config.parallel_config.num_experts_start_offset = 0
        config.parallel_config.num_experts_per_rank = layer.num_experts


def _has_replicas(layer: Any) -> bool:
    return layer.redundant_table_manger is not None and layer.fd_config.eplb_config.redundant_experts_num > 0


class MoeHalMethod(MoEMethodBase):  # type: ignore[misc]
    """Serves one layer. For a layer that it cannot serve exactly, the constructor raises `UnsupportedError`."""

    def __init__(self, quant_config: Any, layer: Any) -> None:
        super().__init__(quant_config)
        self.storage = storage_for(layer, quant_config, current_platform)
        self.names = {part.field: part.name for part in self.storage.parts()}

    def import_backend_ep_runner(self) -> None:
        if not current_platform.is_xpu():
            super().import_backend_ep_runner()
            return
        from fastdeploy.model_executor.layers.backends.xpu.moe.ep import XPUEPDecoderRunner, XPUEPPrefillRunner

        self.EPPrefillRunner, self.EPDecoderRunner = XPUEPPrefillRunner, XPUEPDecoderRunner

    def init_ep(self, layer: Any) -> None:
        if current_platform.is_intel_hpu():
            return  # there every rank has every token, and FusedMoE sums the ranks' results
        super().init_ep(layer)
        if _has_replicas(layer) and self.ep_prefill_runner is not None:
            self.ep_prefill_runner.num_experts = self.ep_prefill_runner.ep_engine.num_experts  # its ids are physical

    def create_weights(self, layer: Any, *, model_format: str | None = None, **unused: Any) -> None:
        if _has_replicas(layer):
            _make_room_for_replicas(layer)
        self.loader = Loader(layer, self.storage, outputs_first=model_format == "torch")
        for part in self.storage.parts():
            param = layer.create_parameter(
                shape=[layer.num_local_experts, *self.storage.parameter_shape(part)],
                dtype=part.dtype,
                default_initializer=paddle.nn.initializer.Constant(0),
            )
            param.stop_gradient = True
            param.weight_loader = functools.partial(self.loader.load, part.field)
            setattr(layer, part.name, param)
        self._register_ops(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        """Nothing is left to do: each expert was converted as it came."""

    def process_loaded_weights(self, layer: Any, state_dict: Any) -> None:
        self.loader.load_state_dict(state_dict)

    def process_prequanted_weights(self, layer: Any, state_dict: Any, is_rearrange: bool = False) -> None:
        self.loader.load_state_dict(state_dict)

    def weights(self, layer: Any) -> ExpertWeights:
        """The layer's parameters as they are now. RL frees them, and refills them from other memory."""
        self.loader.check_complete()
        storage, tensors = self.storage, {field: getattr(layer, name) for field, name in self.names.items()}
        if storage.column_scales:
            tensors.update({field: tensors[field].squeeze(-1) for field in ("gate_up_scale", "down_scale")})
        return hold_weights(
            **tensors,
            layout=storage.layout,
            interleaved=storage.interleaved,
            activation=storage.activation,
            power_of_two_scales=storage.power_of_two_scales,
            format=storage.format,
        )

    def _register_ops(self, layer: Any) -> None:
        """Make routing and the experts an op each, so that graph_opt_level=1 has none of their Python to translate."""

        def select(gate_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            routing = route_layer(layer, gate_out, layer.gate_correction_bias)
            return *place(layer, routing, gate_out.shape[1]), routing.ids

        def select_meta(gate_out: Any) -> tuple[Any, ...]:
            shape, dtypes = [gate_out.shape[0], layer.top_k], (paddle.int64, paddle.float32, paddle.int32)
            return tuple(paddle.static.MetaTensor(shape=shape, dtype=dtype) for dtype in dtypes)

        def ffn(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            return moe_ffn(x, ids, weights, self.weights(layer))

        def ffn_meta(x: Any, ids: Any, weights: Any) -> Any:
            return paddle.static.MetaTensor(shape=x.shape, dtype=x.dtype)

        name = f"moe_hal_fastdeploy_{next(_serials)}"
        self.select = register_custom_python_op(
            name=f"{name}_select",
            infer_meta=select_meta,
            input_names=["gate_out"],
            output_names=["ids", "weights", "logical_ids"],
        )(select)
        self.ffn = register_custom_python_op(
            name=f"{name}_ffn", infer_meta=ffn_meta, input_names=["x", "ids", "weights"], output_names=["y"]
        )(ffn)

    def _route(self, x: Tensor, gate: Module, hook: Hook) -> tuple[Tensor, Tensor]:
        ids, weights, logical_ids = self.select(gate(x))
        if hook is not None:
            hook(topk_ids=logical_ids)
        return ids, weights

    def apply(
        self, layer: Any, x: Tensor, gate: Module, topk_ids_hookfunc: Hook = None, shared_experts: Module | None = None
    ) -> Tensor:
        if layer.ep_size == 1 or current_platform.is_intel_hpu():
            return self.apply_tp(layer, x, gate, topk_ids_hookfunc)
        if current_platform.is_xpu():  # the base class would clean DeepEP's buffer, which XPU's own method never does
            prefill = layer.fd_config.model_config.moe_phase.phase == "prefill"
            return (self.apply_ep_prefill if prefill else self.apply_ep_decode)(
                layer, x, gate, topk_ids_hookfunc, shared_experts
            )
        return super().apply(layer, x, gate, topk_ids_hookfunc=topk_ids_hookfunc, shared_experts=shared_experts)

    def apply_tp(self, layer: Any, x: Tensor, gate: Module, topk_ids_hookfunc: Hook = None) -> Tensor:
        if len(x.shape) > 2:  # HPU keeps a batch axis
            return self.apply_tp(layer, x.flatten(0, -2), gate, topk_ids_hookfunc).reshape(x.shape)
        ids, weights = self._route(x, gate, topk_ids_hookfunc)
        # Another rank's experts fall out of range, and are skipped.
        return self.ffn(x, ids - layer.ep_rank * layer.num_local_experts if layer.ep_size > 1 else ids, weights)

    def apply_ep_prefill(
        self, layer: Any, x: Tensor, gate: Module, topk_ids_hookfunc: Hook = None, shared_experts: Module | None = None
    ) -> Tensor:
        runner = self.ep_prefill_runner
        rows, ids, weights, counts, handle, event = runner.dispatch(x, *self._route(x, gate, topk_ids_hookfunc))
        if runner.ep_engine.async_finish:
            event.current_stream_wait()
        y, event = runner.combine(ep_prefill_ffn(rows, ids, weights, counts, self.weights(layer)), handle, weights)
        shared = None if shared_experts is None else shared_experts(x)  # while the rows travel
        if runner.ep_engine.async_finish:
            event.current_stream_wait()
        return y if shared is None else paddle.add_n([y, shared])

    def apply_ep_decode(
        self, layer: Any, x: Tensor, gate: Module, topk_ids_hookfunc: Hook = None, shared_experts: Module | None = None
    ) -> Tensor:
        runner = self.ep_decoder_runner
        ids, weights = self._route(x, gate, topk_ids_hookfunc)
        if current_platform.is_xpu():
            rows, _, counts, handle, _ = runner.dispatch(x, ids, weights)
        else:
            # DeepEP then rounds the rows as the first GEMM would, and sends half the bytes.
            use_fp8 = self.storage.format == "fp8_block" and self.storage.hidden % FP8_BLOCK == 0
            rows, counts, handle = runner.dispatch(x, ids, weights, use_fp8=use_fp8)
        y = runner.combine(ep_decode_ffn(rows, counts, self.weights(layer)), ids, weights, handle)
        return y if shared_experts is None else paddle.add_n([y, shared_experts(x)])
