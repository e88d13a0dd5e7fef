"""Conformance cases for `router_logits` and `layer`. Their tokens are chosen so that no two experts nearly tie."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from moe_hal._contract import RouterConfig
from moe_hal._formats import Recipe
from moe_hal._frameworks import INDICES
from moe_hal._ops import layer, router_logits
from moe_hal._reference.accuracy import assert_same_bits, layer_tolerance, require, to_numpy, tolerance
from moe_hal._reference.inputs import normal, random_routing, without_fp8_ties
from moe_hal._reference.routing import is_clear_choice
from moe_hal.testing import _experts_cases as of_experts
from moe_hal.testing import reference
from moe_hal.testing._experts_cases import Layer
from moe_hal.testing._memory import poison, views_on
from moe_hal.testing._trial import Case, Trial, with_bad_indices


class _Linear(NamedTuple):
    experts: int
    hidden: int
    dtype: str
    weight_dtype: str
    bias_dtype: str | None = None

    def __str__(self) -> str:
        return "E={} H={} {} by {}".format(*self) + (f", {self.bias_dtype} bias" if self.bias_dtype else "")

    def arguments(self, tokens: int) -> dict[str, Any]:
        rng = np.random.default_rng(tokens)
        return {
            "x": normal(rng, (tokens, self.hidden), self.dtype),
            "weight": normal(rng, (self.experts, self.hidden), self.weight_dtype, self.hidden**-0.5),
            "bias": None if self.bias_dtype is None else normal(rng, (self.experts,), self.bias_dtype),
        }


_HALF, _MIXED = _Linear(128, 2048, "bfloat16", "bfloat16"), _Linear(160, 1088, "bfloat16", "float32", "float32")
_LINEARS = (
    _HALF,
    _MIXED,
    _Linear(32, 136, "float16", "float16", "float16"),
    _Linear(64, 256, "float16", "float32"),
    _Linear(8, 256, "float32", "float32", "bfloat16"),
    _Linear(8, 256, "float32", "bfloat16"),
    _Linear(1, 256, "float16", "bfloat16"),
    _Linear(3, 37, "bfloat16", "bfloat16", "float32"),
)


def _compare_logits(trial: Trial, arguments: dict[str, Any], **options: Any) -> Any:
    actual = trial.run(router_logits, **arguments, **options)
    trial.compare(actual, reference.router_logits(**arguments), np.float32, tolerance("float32"))
    return actual


def _check_logits(linear: _Linear, trial: Trial) -> None:
    for tokens in (0, 1, 3, 17, 150):
        with trial.step(f"{tokens} tokens, of which the third is NaN"):
            arguments = linear.arguments(tokens)
            arguments["x"][2:3] = np.nan
            _compare_logits(trial, arguments)


def _check_invariant_logits(linear: _Linear, trial: Trial) -> None:
    with trial.step("a token's bits in different batches"):
        arguments = linear.arguments(trial.invariance_batch(140))
        whole = _compare_logits(trial, arguments, batch_invariant=True, repeat=False)
        for tokens in ([-1], [5, 0, 30], np.arange(len(whole) // 2, 0, -1)):
            part = trial.run(router_logits, **arguments | {"x": arguments["x"][tokens]}, batch_invariant=True)
            assert_same_bits(part, whole[tokens], f"{len(tokens)} tokens' logits alone and among more")


def _check_logits_of_views(linear: _Linear, trial: Trial) -> None:
    arguments = linear.arguments(17)
    trial.on_views(lambda: _compare_logits(trial, arguments), ("x",), ("weight", "bias"))


class _Recorded(NamedTuple):
    output: Any
    ids: Any


def _recorded(**arguments: Any) -> _Recorded:
    ids: list[Any] = []
    return _Recorded(layer(**arguments, record=ids.append), ids[0])


@dataclass(frozen=True)
class _Block:
    routed: Layer
    config: RouterConfig
    shared: Layer | None = None
    router_dtype: str | None = None
    has: tuple[str, ...] = ()

    def arguments(self, tokens: int, seed: int = 0) -> dict[str, Any]:
        (experts, hidden, _, _), dtype, rng = self.routed.sizes, self.routed.dtype, np.random.default_rng(seed)
        optional = {
            "selection_bias": normal(rng, (experts,), "float32", 0.05),
            "logit_bias": normal(rng, (experts,), dtype, 0.5),
            "shared_gate": normal(rng, (1, hidden), dtype, hidden**-0.5),
        }
        parts = {name: optional[name] for name in self.has}
        weight = normal(rng, (experts, hidden), self.router_dtype or dtype, hidden**-0.5)
        x = without_fp8_ties(normal(rng, (2 * tokens + 8, hidden), dtype))
        logits = reference.router_logits(x, weight, bias=parts.get("logit_bias"))
        clear = x[is_clear_choice(logits, self.config, parts.get("selection_bias"))]
        require(len(clear) >= tokens, "the case's router has too many near ties")
        return parts | {
            "x": clear[:tokens],
            "router_weight": weight,
            "config": self.config,
            "weights": self.routed.weights(seed),
            "shared": None if self.shared is None else self.shared.weights(seed + 100),
            "weight_at": self.routed.weight_at,
        }

    def compare(self, trial: Trial, arguments: dict[str, Any], output: Any, ids: Any = None) -> None:
        chosen: list[Any] = []
        expected = reference.layer(**arguments, record=chosen.append)
        if ids is not None:
            is_known = (chosen[0] >= 0) & (chosen[0] < self.routed.sizes[0])
            assert_same_bits(ids, np.where(is_known | (ids == chosen[0]), chosen[0], -1), "the ids and the reference's")
        limit = layer_tolerance(self.routed.dtype, arguments["weights"], arguments["shared"], self.routed.weight_at)
        trial.compare(output, expected, arguments["x"].dtype, limit)

    def check(self, trial: Trial, arguments: dict[str, Any]) -> None:
        self.compare(trial, arguments, *trial.run(_recorded, **arguments))


def _one(routed: Layer, width: int, **changes: Any) -> Layer:
    """A shared expert like `routed`."""
    return dataclasses.replace(routed, sizes=(1, routed.sizes[1], width, 1), weight_at="output", **changes)


_PLAIN, _FP8 = of_experts.PLAIN, of_experts.FP8
_SOFTMAX = RouterConfig(2, renormalize=True)
_NOAUX = RouterConfig(2, "sigmoid", 4, 2, renormalize=True, scale=2.5)
_INT4 = dataclasses.replace(_PLAIN, quantization="int4", recipe=Recipe(group_size=32))
_AT_INPUT = Layer((8, 256, 128, 1), "bfloat16", "in_out", weight_at="input")
_ODD = Layer(of_experts.ODD, "float32", "out_in", of_experts.GELU, "activation", biases=True)
_MANY = Layer(of_experts.MANY, "bfloat16")

_DEEPSEEK = _Block(_PLAIN, _NOAUX, _one(_PLAIN, 128), "float32", ("selection_bias",))
_DEEPSEEK_FP8 = _Block(_FP8, _NOAUX, _one(_FP8, 256), has=("selection_bias",))
_QWEN = _Block(_PLAIN, _SOFTMAX, _one(_PLAIN, 384), has=("shared_gate",))
_BLOCKS = {
    "no shared expert": _Block(_PLAIN, _SOFTMAX),
    "noaux_tc, an fp32 router and a shared expert": _DEEPSEEK,
    "fp8_block with a wider shared expert": _DEEPSEEK_FP8,
    "a wider shared expert with a gate": _QWEN,
    "gpt-oss": _Block(of_experts.GPT_OSS, _SOFTMAX, has=("logit_bias",)),
    "weights at the input": _Block(_AT_INPUT, RouterConfig(1, "sigmoid"), _one(_AT_INPUT, 128)),
    "int4 with a narrower bf16 shared expert": _Block(_INT4, _NOAUX, _one(_PLAIN, 64), has=("selection_bias",)),
    "a shared expert of another form": _Block(
        of_experts.NO_GATE,
        RouterConfig(2, "sqrtsoftplus", renormalize=True, eps=0.25, eps_mode="clamp", scale=1.5),
        _one(of_experts.INT8, 128, layout="in_out", activation=of_experts.CLAMPED, interleaved=True, biases=True),
        has=("selection_bias", "shared_gate"),
    ),
    "odd sizes in fp32": _Block(_ODD, RouterConfig(2), _one(_ODD, 23), has=("logit_bias", "shared_gate")),
    "160 experts in groups": _Block(_MANY, RouterConfig(8, "softmax", 8, 3, "max", scale=16.0), _one(_MANY, 64)),
    "fused=False": dataclasses.replace(_DEEPSEEK, config=dataclasses.replace(_NOAUX, fused=False)),
}


def _tokens(arguments: dict[str, Any], tokens: Any) -> dict[str, Any]:
    return arguments | {"x": arguments["x"][tokens]}


def _check_block(block: _Block, trial: Trial) -> None:
    arguments = block.arguments(150)
    with trial.step("batches of 1, 3, 12 and 16 tokens"):
        # Compared together, since a tolerance is an average that one token can exceed by chance.
        batches = [slice(*batch) for batch in itertools.pairwise((0, 1, 4, 16, 32))]
        parts = [trial.run(layer, **_tokens(arguments, batch), repeat=batch.stop == 1) for batch in batches]
        block.compare(trial, _tokens(arguments, slice(32)), np.concatenate(parts))
    with trial.step("150 tokens, recorded"):
        block.check(trial, arguments)


def _check_extreme_batches(block: _Block, trial: Trial) -> None:
    arguments = block.arguments(1100)
    for tokens in (0, 1100):
        with trial.step(f"{tokens} tokens"):
            block.check(trial, _tokens(arguments, slice(tokens)))
    with trial.step("one token 130 times"):
        block.check(trial, _tokens(arguments, [0] * 130))


def _check_replay(block: _Block, trial: Trial) -> None:
    experts, arguments = block.routed.sizes[0], block.arguments(80)
    for tokens, dtype in zip((2, 80), INDICES, strict=True):
        with trial.step(f"{tokens} tokens, {dtype} ids, some out of range"):
            ids = with_bad_indices(random_routing(tokens, experts, block.config.top_k).ids, dtype, experts)
            block.check(trial, _tokens(arguments, slice(tokens)) | {"replay_ids": ids})


def _check_isolation(block: _Block, trial: Trial) -> None:
    with trial.step("some tokens NaN or infinite"):
        arguments = block.arguments(40)
        arguments["x"][2], arguments["x"][5] = np.nan, np.inf
        output, ids = trial.run(_recorded, **arguments)
        require(((ids >= 0) & (ids < block.routed.sizes[0])).all(), f"it chose ids {ids[[2, 5]].tolist()}")
        block.compare(trial, arguments, output)


def _check_ties(block: _Block, trial: Trial) -> None:
    """With a router of zeros, the logits are its bias exactly."""
    arguments = block.arguments(32)
    arguments["router_weight"][:], arguments["selection_bias"][:] = 0, -2
    for logits in ([0] * 8, [1, 0, 1, 2, 1, 1, 0, 2], [np.nan, -1, np.inf, 0, np.nan, -np.inf, 3, 3]):
        with trial.step(f"logits {logits}"):
            block.check(trial, arguments | {"logit_bias": np.array(logits, arguments["x"].dtype)})


def _check_batch_invariance(block: _Block, trial: Trial) -> None:
    with trial.step("a token's bits in different batches"):
        arguments = block.arguments(trial.invariance_batch(140))
        whole = trial.run(layer, **arguments, batch_invariant=True, repeat=False)
        block.compare(trial, arguments, whole)
        for tokens in ([-1], [5, 0, 30], np.arange(36, 19, -1)):
            part = trial.run(layer, **_tokens(arguments, tokens), batch_invariant=True, repeat=False)
            assert_same_bits(part, whole[tokens], f"{len(tokens)} tokens' results alone and among more")


def _check_updates(block: _Block, trial: Trial) -> None:
    with trial.step("every tensor overwritten in place, twice"):
        moved, placed = trial.upload(block.arguments(32))
        for seed in range(3):
            arguments = block.arguments(32, seed)
            for name, newer in trial.upload(arguments)[1].items():
                trial.target.fw.copy_into(placed[name].tensor, newer.tensor)
            block.compare(trial, arguments, to_numpy(layer(**moved, backend=trial.backend)))


def _check_out(block: _Block, trial: Trial) -> None:
    arguments = block.arguments(33)
    x = arguments["x"]
    for view in views_on(trial.target):
        with trial.step(f"out: {view.name}", view, only=("out",)):
            moved, placed = trial.upload(arguments | {"out": poison(x.shape, x.dtype)})
            require(layer(**moved, backend=trial.backend) is moved["out"], "the result is not out")
            out = placed["out"]
            out.assert_surroundings_unchanged("out")
            block.compare(trial, arguments, out.view.cut(to_numpy(out.buffer), x.shape))


def _check_views(block: _Block, trial: Trial) -> None:
    arguments = block.arguments(32)
    groups = ("x",), ("router_weight", *block.has), ("shared.gate_up", "shared.down")
    trial.on_views(lambda: block.check(trial, arguments), *groups)


_EVERY_PART = dataclasses.replace(_DEEPSEEK, has=("selection_bias", "logit_bias", "shared_gate"))
_BEHAVIOURS: dict[str, tuple[Callable[[_Block, Trial], None], _Block]] = {
    "extreme batches": (_check_extreme_batches, _DEEPSEEK),
    "replayed ids": (_check_replay, _EVERY_PART),
    "ties, and logits that are not finite": (_check_ties, _EVERY_PART),
    "NaN stays put": (_check_isolation, _QWEN),
    "batch invariance": (_check_batch_invariance, _EVERY_PART),
    "batch invariance, fp8_block": (_check_batch_invariance, _DEEPSEEK_FP8),
    "updates in place": (_check_updates, _EVERY_PART),
    "out": (_check_out, _DEEPSEEK),
    "out, no shared expert": (_check_out, _BLOCKS["no shared expert"]),
    "views": (_check_views, _EVERY_PART),
}


def layer_cases() -> Iterator[Case]:
    for linear in _LINEARS:
        yield Case("router_logits", str(linear), functools.partial(_check_logits, linear))
    for linear in (_HALF, _MIXED):
        name = f"batch invariance, {linear.weight_dtype}"
        yield Case("router_logits", name, functools.partial(_check_invariant_logits, linear))
    yield Case("router_logits", "views", functools.partial(_check_logits_of_views, _LINEARS[2]))
    for name, block in _BLOCKS.items():
        yield Case("layer", name, functools.partial(_check_block, block))
    for name, (check, block) in _BEHAVIOURS.items():
        yield Case("layer", name, functools.partial(check, block))
