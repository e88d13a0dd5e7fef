"""A whole MoE layer: router, experts and shared expert."""

from __future__ import annotations

import dataclasses
import importlib
import os
from dataclasses import KW_ONLY, dataclass
from typing import Any

from moe_hal._base.validate import check_choice
from moe_hal._contract import WEIGHT_AT, ExpertWeights, RouterConfig
from moe_hal._contract.layer import check_router, check_shared_gate, check_sizes_of_experts
from moe_hal._contract.parallel import SplitByExpert, check_parallel, held_experts
from moe_hal._formats import WEIGHT_DTYPES
from moe_hal._frameworks import FLOATS, INDICES, Device, Framework, Tensor, framework_named, framework_of
from moe_hal._frameworks.checks import check_tensor
from moe_hal._frameworks.naming import device_named, float_dtype_named
from moe_hal._layer.forward import LayerForward


@dataclass(eq=False, repr=False)
class MoELayer(LayerForward):
    """`layer(x)` runs the router, the experts and the shared expert on `x` [..., H].

    It holds the caller's tensors without copying them, so they can be updated in place.

    Attributes:
        router_weight: [E,H]. Logits are computed in fp32.
        config: How logits become weights and ids.
        weights: The routed experts. With `parallel`, this rank's part of them, or None if it has none.
        selection_bias: fp32 [E] or [1,E], added to the scores for the choice alone.
        logit_bias: [E], the bias of the router's linear layer.
        shared: One more expert that every token goes through, unscaled. Its width may differ from the others'.
        shared_gate: [1,H]. The shared expert's output is multiplied by `sigmoid(x @ shared_gate.T)`.
        weight_at: Where the routing weight multiplies, as in `experts`.
        batch_invariant: Makes a token's bits independent of the rest of the batch, in the router too.
        parallel: An `ExpertParallel` or `TensorParallel`. The router and shared expert stay whole on each rank.
        backend: Forces a backend, for the whole layer if it has a kernel for that and otherwise for each part.
        token_experts: int32 or int64 [V,K]. Row `token_ids[t]` names token t's experts, and the scores only weigh them.
        to_latent, from_latent: [L,H] and [H,L]. The routed experts then have hidden size L, and run between these
            two linear layers. The router and the shared expert still see `x`.
        to_latent_bias, from_latent_bias: [L] and [H].
    """

    router_weight: Tensor
    config: RouterConfig
    weights: ExpertWeights | None
    _: KW_ONLY
    selection_bias: Tensor | None = None
    logit_bias: Tensor | None = None
    shared: ExpertWeights | None = None
    shared_gate: Tensor | None = None
    weight_at: str = "output"
    batch_invariant: bool = False
    parallel: Any = None
    backend: str | None = None
    token_experts: Tensor | None = None
    to_latent: Tensor | None = None
    from_latent: Tensor | None = None
    to_latent_bias: Tensor | None = None
    from_latent_bias: Tensor | None = None

    __call__ = LayerForward.forward

    def __post_init__(self) -> None:
        _check_layer(self)

    @classmethod
    def from_pretrained(
        cls,
        folder_or_repo: str | os.PathLike[str],
        layer: int,
        framework: str = "numpy",
        device: Any = None,
        dtype: Any = None,
        *,
        revision: str | None = None,
        parallel: Any = None,
        batch_invariant: bool = False,
        backend: str | None = None,
    ) -> MoELayer:
        """Load one decoder layer's MoE block from a safetensors checkpoint, reading no other tensor.

        Args:
            folder_or_repo: A folder with a config.json, or a Hugging Face repository. Only the shards
                that hold the layer are downloaded.
            layer: The decoder layer's index, from 0, counting dense layers too. Multi-token-prediction
                blocks follow the last one.
            framework: "numpy", "paddle" or "torch".
            device: Such as "cpu", "cuda:1" or "gpu". None is the framework's default device.
            dtype: "bfloat16", "float16" or "float32"; None keeps the checkpoint's. Quantised experts stay so,
                and the selection bias is always fp32.
            revision: A branch, tag or commit of the repository.
            parallel: With an `ExpertParallel`, only this rank's experts are read.
        """
        from moe_hal._models.files import ModelFiles
        from moe_hal._models.load import load_layer

        fw = framework_named(framework)
        place, dtype = device_named(fw, device), None if dtype is None else float_dtype_named(dtype)
        check_parallel(parallel)
        loaded = load_layer(ModelFiles(folder_or_repo, revision), layer, dtype, parallel)
        if parallel is not None and not isinstance(parallel, SplitByExpert):
            loaded["weights"] = parallel.shard(loaded["weights"])
        placed = {name: moved_to(fw, place, value) for name, value in loaded.items()}
        return cls(**placed, parallel=parallel, batch_invariant=batch_invariant, backend=backend)

    def as_module(self) -> Any:
        """This layer as a `torch.nn.Module` or `paddle.nn.Layer` that shares its memory."""
        name = framework_of(self.router_weight).name
        if name == "numpy":
            raise TypeError("the layer holds NumPy arrays; expected Paddle or PyTorch tensors")
        return importlib.import_module(f"moe_hal.nn.{name}").MoE(self)

    def __repr__(self) -> str:
        return f"MoELayer({self._summary()})"


def moved_to(fw: Framework, device: Device, value: Any) -> Any:
    """A NumPy array, or weights made of them, on `device`. Anything else is returned as it is."""
    if isinstance(value, ExpertWeights):
        arrays = value.tensors()
        if value.quantization == "nvfp4" and not fw.has_dtype("float8_e4m3fn"):  # it takes its scales as bits too
            arrays |= {name: arrays[name].view("uint8") for name in ("gate_up_scale", "down_scale")}
        return dataclasses.replace(value, **{name: fw.from_numpy(array, device) for name, array in arrays.items()})
    return fw.from_numpy(value, device) if isinstance(value, framework_named("numpy").tensor_type) else value


def _check_experts(name: str, weights: Any, count: int, hidden: int, router_weight: Tensor) -> None:
    check_sizes_of_experts(name, weights, count, hidden)
    check_tensor(f"{name}.down", weights.down, "EMN", WEIGHT_DTYPES, ("router_weight", router_weight))


def _check_latent(layer: MoELayer, hidden: int) -> int:
    """Returns the hidden size of the routed experts."""
    beside = ("router_weight", layer.router_weight)
    if layer.to_latent is None or layer.from_latent is None:
        for name in ("to_latent", "from_latent", "to_latent_bias", "from_latent_bias"):
            if getattr(layer, name) is not None:
                raise ValueError(f"{name} is given, but a projection is None; expected both to_latent and from_latent")
        return hidden
    latent, _ = check_tensor("to_latent", layer.to_latent, ("L", hidden), FLOATS, beside)
    check_tensor("from_latent", layer.from_latent, (hidden, latent), FLOATS, beside)
    for name, size in (("to_latent_bias", latent), ("from_latent_bias", hidden)):
        if getattr(layer, name) is not None:
            check_tensor(name, getattr(layer, name), (size,), FLOATS, beside)
    return latent


def _check_layer(layer: MoELayer) -> None:
    beside = ("router_weight", layer.router_weight)
    total, hidden = check_tensor(*beside, ("E", "H"), FLOATS, None)
    check_router(layer.config, layer.router_weight)
    check_choice("weight_at", layer.weight_at, WEIGHT_AT)
    check_choice("batch_invariant", layer.batch_invariant, (True, False))

    check_parallel(layer.parallel)
    local = len(held_experts(layer.parallel, total, "the router's"))
    inputs = _check_latent(layer, hidden)
    if local or layer.weights is not None:
        _check_experts("weights", layer.weights, local, inputs, layer.router_weight)
    if layer.shared is not None:
        _check_experts("shared", layer.shared, 1, hidden, layer.router_weight)

    if layer.selection_bias is not None:
        shape = (1, total) if len(getattr(layer.selection_bias, "shape", ())) == 2 else (total,)
        check_tensor("selection_bias", layer.selection_bias, shape, ("float32",), beside)
    if layer.token_experts is not None:
        vocabulary, _ = check_tensor("token_experts", layer.token_experts, ("V", layer.config.top_k), INDICES, beside)
        if not vocabulary:
            raise ValueError("token_experts has no rows; expected one for each token of the vocabulary")
    if layer.logit_bias is not None:
        check_tensor("logit_bias", layer.logit_bias, (total,), FLOATS, beside)
    check_shared_gate(layer.shared, layer.shared_gate, layer.router_weight)
