"""Runs the MoE blocks of PaddleFormers' Qwen3-MoE and GLM-4 MoE through moe_hal, on the model's own weights.

from moe_hal.integrations.paddleformers import accelerate

model = accelerate(model)
"""

from __future__ import annotations

import collections
import copy
import logging
from collections.abc import Sequence
from typing import Any

import paddle

from moe_hal import Activation, ExpertWeights, RouterConfig, UnsupportedError, experts, layer, route, router_logits
from moe_hal.plugin import Tensor, hold_weights

__all__ = ["accelerate"]

_LOG = logging.getLogger("moe_hal")
_QWEN3, _GLM4 = "Qwen3MoeSparseMoeBlock", "Glm4MoeMoE"
_ROUTER, _MLPS, _STACKS = "Glm4MoeTopkRouter", ("Qwen3MoeMLP", "MLP"), ("Qwen3MoeExperts", "GLm4MoeNaiveMoe")
_KIND_OF_ACT = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_FLOATS = (paddle.bfloat16, paddle.float16, paddle.float32)


def _plain(part: Any, name: str, *kinds: str) -> Any:
    """A part whose tensors tell all that it does. An adapter or a hook would be passed over."""
    if type(part).__name__ not in kinds:
        raise UnsupportedError(f"its {name} is a {type(part).__name__}; expected a {' or a '.join(kinds)}")
    if part._forward_pre_hooks or part._forward_post_hooks or "forward" in vars(part):
        raise UnsupportedError(f"its {name} has a hook, or something has replaced its forward")
    return part


def _linear(owner: Any, name: str) -> Any:
    return _plain(owner._sub_layers.get(name), name, "Linear")


def _activation(config: Any, is_mlp: bool) -> Activation:
    name = "silu" if is_mlp and config.get("fuse_swiglu", False) else config.hidden_act
    if name not in _KIND_OF_ACT:
        raise UnsupportedError(f"its activation is {name!r}; expected {', '.join(_KIND_OF_ACT)}")
    return Activation(_KIND_OF_ACT[name])


class _Stack:
    """Several parameters as one tensor. They become its slices, so that it is no copy and follows writes to them."""

    def __init__(self) -> None:
        self._stack: Tensor = None
        self._addresses: list[int] = []

    def __call__(self, parameters: Sequence[Tensor]) -> Tensor:
        if parameters[0] is None:
            return None
        # Loading, casting or moving a model gives its parameters new memory.
        if [parameter.data_ptr() for parameter in parameters] != self._addresses:
            with paddle.no_grad(), paddle.amp.auto_cast(False):
                self._stack = paddle.stack(parameters)
                flat, height = self._stack.flatten(0, 1), parameters[0].shape[0]
                for index, parameter in enumerate(parameters):
                    flat._slice(index * height, (index + 1) * height)._share_underline_tensor_to(parameter)
            self._addresses = [parameter.data_ptr() for parameter in parameters]
        return self._stack

    def __deepcopy__(self, memo: Any) -> _Stack:
        return _Stack()


class _Mlps:
    """A list of PaddleFormers' MLPs as `ExpertWeights`."""

    def __init__(self, activation: Activation) -> None:
        self._activation = activation
        self._stacks = {field: _Stack() for field in ("gate_up", "gate_up_bias", "down", "down_bias")}

    def __call__(self, mlps: Sequence[Any]) -> ExpertWeights:
        tensors, mlps = {}, [_plain(mlp, "expert", *_MLPS) for mlp in mlps]
        for field, name in (("gate_up", "up_gate_proj"), ("down", "down_proj")):
            held = [_linear(mlp, name)._parameters for mlp in mlps]
            tensors[field] = self._stacks[field]([each["weight"] for each in held])
            tensors[f"{field}_bias"] = self._stacks[f"{field}_bias"]([each.get("bias") for each in held])
        return hold_weights(**tensors, layout="in_out", activation=self._activation)


class _Forward:
    """Stands in for a block's `forward`. It looks tensors up on each call, because a model may replace them."""

    def __init__(self, block: Any, backend: str | None = None) -> None:
        self._block, self._backend, self._is_glm = block, backend, type(block).__name__ == _GLM4
        if self._is_glm:
            gate = block.gate
            groups = {"n_group": gate.n_group, "topk_group": gate.topk_group}
            scaling = {"renormalize": bool(gate.norm_topk_prob), "scale": gate.routed_scaling_factor}
            self._config = RouterConfig(gate.top_k, "sigmoid", **groups, **scaling)
        else:
            self._config = RouterConfig(block.top_k, renormalize=bool(block.norm_topk_prob), eps=0.0)
        is_list = isinstance(block.experts, paddle.nn.LayerList)
        self._activation = _activation(block.config, is_list)
        self._listed = _Mlps(self._activation) if is_list else None
        self._shared = _Mlps(_activation(block.config, True)) if self._is_glm else None

    def tensors(self) -> tuple[Tensor, ExpertWeights, ExpertWeights | None]:
        """The router's weight [E,H], the routed experts and the shared one."""
        block, held = self._block, self._block.experts
        router = _plain(block.gate, "gate", _ROUTER).weight if self._is_glm else _linear(block, "gate").weight.t()
        if self._listed is None:
            _plain(held, "experts", *_STACKS)
            routed = hold_weights(held.gate_up_proj, held.down_proj, layout="in_out", activation=self._activation)
        else:
            routed = self._listed(list(held))
        return router, routed, None if self._shared is None else self._shared([block.shared_experts])

    def __call__(self, hidden_states: Tensor) -> Any:
        (router, routed, shared), backend = self.tensors(), self._backend
        rows = hidden_states.reshape([-1, hidden_states.shape[-1]])
        x = rows.astype(routed.down.dtype)  # under auto_cast the two can differ
        if self._is_glm:
            bias = self._block.gate.e_score_correction_bias
            y = layer(x, router, self._config, routed, selection_bias=bias, shared=shared, backend=backend)
        else:  # the block returns its logits, which `layer` does not
            logits = router_logits(rows, router, backend=backend)
            y = experts(x, route(logits, self._config, backend=backend), routed, backend=backend)
        y = y.astype(hidden_states.dtype).reshape(hidden_states.shape)
        return y if self._is_glm else (y, logits)


def _check_parts(block: Any) -> None:
    if type(block).__name__ not in (_QWEN3, _GLM4):
        raise UnsupportedError(f"it is a {type(block).__name__}; expected a {_QWEN3} or a {_GLM4}")
    if "forward" in vars(block):
        raise UnsupportedError("something else has replaced its forward")
    if block.sequence_parallel or block.config.tensor_model_parallel_size > 1:
        raise UnsupportedError("it is split across ranks")
    for name, parameter in block.named_parameters():
        if not parameter._is_initialized() or parameter.dtype not in _FLOATS:
            raise UnsupportedError(f"its {name.rpartition('.')[2]} is not loaded, or is not bf16, fp16 or fp32")


def _check_formula(block: Any) -> None:
    """Compare with the installed release's own code, on a narrow fp32 block of the same class."""
    config = copy.deepcopy(block.config)
    config.hidden_size, config.moe_intermediate_size = 16, 8
    device, dtype, state = paddle.get_device(), paddle.get_default_dtype(), paddle.get_rng_state("cpu")
    try:
        paddle.set_device("cpu")
        paddle.set_default_dtype("float32")
        paddle.framework.core.default_cpu_generator().manual_seed(0)
        trial = type(block)(config)
        trial.eval()
        for name, tensor in trial.state_dict().items():
            tensor.set_value(paddle.randn(tensor.shape) * (0.02 if "e_score" in name else 0.25))
        x = paddle.randn([1, 8, 16])
        with paddle.no_grad(), paddle.amp.auto_cast(False):
            theirs, ours = (y if isinstance(y, tuple) else (y,) for y in (trial(x), _Forward(trial, "composite")(x)))
    finally:
        paddle.set_rng_state(state, "cpu")
        paddle.set_default_dtype(dtype)
        paddle.set_device(device)
    agree = (a.shape == b.shape and paddle.allclose(a, b, 1e-4, 1e-4) for a, b in zip(theirs, ours, strict=False))
    if len(theirs) != len(ours) or not all(agree):
        raise UnsupportedError(f"this release's {type(block).__name__} does not compute what moe_hal expects")


def accelerate(model: Any) -> Any:
    """Run a loaded model's routers, routed experts and shared experts through moe_hal, and return the same model.

    The model keeps its layers and its parameters' names. A block that moe_hal cannot serve is left as it is, and the
    reason is logged.
    """
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model is a {type(model).__name__}; expected a PaddleFormers model")
    blocks = [each for each in model.sublayers(include_self=True) if "experts" in each._sub_layers]
    if not blocks:
        raise ValueError(f"{type(model).__name__} has no MoE block; expected a layer that holds `experts`")
    checked: set[type] = set()
    reasons: collections.Counter[str] = collections.Counter()
    for block in blocks:
        if isinstance(vars(block).get("forward"), _Forward):
            continue
        try:
            _check_parts(block)
            forward = _Forward(block)
            if type(block) not in checked:
                _check_formula(block)
                checked.add(type(block))
            forward.tensors()
            block.forward = forward
        except UnsupportedError as error:
            reasons[str(error)] += 1
    for reason, count in reasons.items():
        _LOG.warning("moe_hal leaves to PaddleFormers %d of %d MoE blocks: %s", count, len(blocks), reason)
    return model
