"""Conformance cases for `route`. Each distinct config may cost a backend a compile, so cases share them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from moe_hal._contract import RouterConfig, Routing
from moe_hal._ops import route, select
from moe_hal._reference.accuracy import assert_same_bits, require
from moe_hal._reference.inputs import normal, random_routing
from moe_hal._reference.routing import assert_routing, assert_selection
from moe_hal.testing._trial import Case, Trial, with_bad_indices

NAN, INF = float("nan"), float("inf")


class Router(NamedTuple):
    experts: int
    config: RouterConfig
    dtype: str = "float32"
    bias_dtype: str | None = None

    def inputs(self, tokens: int) -> tuple[Any, Any]:
        rng = np.random.default_rng(tokens)
        bias = None if self.bias_dtype is None else normal(rng, (self.experts,), self.bias_dtype, 0.3)
        return normal(rng, (tokens, self.experts), self.dtype, 2), bias


def _noaux(top_k: int, n_group: int = 1, topk_group: int = 1, **options: Any) -> RouterConfig:
    return RouterConfig(top_k, "sigmoid", n_group, topk_group, renormalize=True, **options)


DEEPSEEK_V3 = Router(256, _noaux(8, 8, 4, scale=2.5), "bfloat16", "float32")
DEEPSEEK_V4 = Router(256, RouterConfig(6, "sqrtsoftplus", renormalize=True, scale=1.5), "float32", "float32")
QWEN3 = Router(128, RouterConfig(8, renormalize=True), "bfloat16")

ROUTERS = {
    "DeepSeek-V3": DEEPSEEK_V3,
    "DeepSeek-V3 in fp32": DEEPSEEK_V3._replace(dtype="float32"),
    "DeepSeek-V4": DEEPSEEK_V4,
    "sqrtsoftplus in groups": Router(48, RouterConfig(4, "sqrtsoftplus", 4, 2), "bfloat16"),
    "Kimi-K2": Router(384, _noaux(8, scale=2.827), "float32", "float32"),
    "GLM-4.5": Router(160, _noaux(8, scale=2.5), "float16", "float32"),
    "DeepSeek-V2": Router(160, RouterConfig(6, "softmax", 8, 3, "max", scale=16.0)),
    "Qwen3": QWEN3,
    "Qwen3-Next": Router(512, RouterConfig(10, renormalize=True), "bfloat16"),
    "Mixtral": Router(8, RouterConfig(2, renormalize=True), "float16"),
    "ERNIE-4.5": Router(64, RouterConfig(6, renormalize=True, eps=1e-12, eps_mode="clamp"), "float32", "float32"),
    "Llama-4": Router(16, RouterConfig(1, "sigmoid"), "bfloat16"),
    "1024 experts, top 32": Router(1024, _noaux(32, 32, 5), "float32", "float32"),
    "1030 experts, top 40": Router(1030, _noaux(40, 2, 1), "float32", "float32"),
    "one expert": Router(1, RouterConfig(1)),
    "groups of one": Router(12, _noaux(3, 12, 5), "float32", "float32"),
    "128 groups of two": Router(256, _noaux(8, 128, 40), "float32", "float32"),
    "every eligible expert": Router(63, RouterConfig(18, "softmax", 7, 2, eps=0.25, renormalize=True)),
    "unfused, bf16 bias": Router(40, _noaux(5, 4, 2, group_score="max", fused=False), "bfloat16", "bfloat16"),
}


def _check(trial: Trial, logits: Any, config: RouterConfig, **tensors: Any) -> Routing:
    routing: Routing = trial.run(route, logits=logits, config=config, **tensors)
    trial.record(assert_routing(routing, logits, config, **tensors))
    return routing


def _with_non_finite_rows(logits: Any) -> Any:
    spoiled = logits.copy()
    for row, value in enumerate((NAN, INF, -INF)):
        spoiled[row] = value
        spoiled[3 + row, ::3] = value
        spoiled[6 + row, :-1] = value
    spoiled[9] = np.resize([NAN, INF, -INF, 1.0], logits.shape[1])
    return spoiled


def _check_router(router: Router, trial: Trial) -> None:
    config, (logits, bias) = router.config, router.inputs(37)
    with trial.step("random logits"):
        _check(trial, logits, config, bias=bias)
    with trial.step("one token, with the bias as a row"):
        _check(trial, logits[:1], config, bias=None if bias is None else bias[None])
    with trial.step("ties"):
        coarse = np.rint(logits.astype(np.float32) / 3).astype(router.dtype)  # has both -0.0 and 0.0
        coarse[0], coarse[1] = 0.0, np.resize([-0.0, 0.0], router.experts)
        _check(trial, coarse, config, bias=None if bias is None else np.zeros_like(bias))
    with trial.step("saturated scores"):
        _check(trial, (logits.astype(np.float32) * 20).astype(router.dtype), config, bias=bias)
    with trial.step("NaN and infinite logits"):
        whole = trial.run(route, logits=logits, config=config, bias=bias)
        spoiled = _check(trial, _with_non_finite_rows(logits), config, bias=bias)
        assert_same_bits(spoiled.weights[10:], whole.weights[10:], "weights beside clean and non-finite rows")
    if bias is not None:
        with trial.step("negative choices"):
            _check(trial, logits, config, bias=bias - bias.dtype.type(3))
        with trial.step("NaN and infinite biases"):
            bias[1::7], bias[2::11], bias[-1] = NAN, -INF, INF
            _check(trial, logits, config, bias=bias)


class Known(NamedTuple):
    """One token whose answer is known without the reference."""

    config: RouterConfig
    logits: Any
    ids: list[int]
    weights: list[float] | None = None
    bias: list[float] | None = None
    dtype: str = "float32"


def _rising(experts: int, n_group: int, topk_group: int, top_k: int) -> Known:
    best = list(range(experts - 1, experts - 1 - top_k, -1))
    return Known(RouterConfig(top_k, "sigmoid", n_group, topk_group), np.arange(experts) / experts, best)


_NEGATIVE_BIAS = [-1, -1.1, -1.2, -1.3, -2, -2, -2, -2]
_EIGHT = list(range(8))

KNOWN = {
    "a dropped group stays dropped": [
        Known(_noaux(2, 2, 1), [0] * 8, [0, 1], [0.5, 0.5], _NEGATIVE_BIAS),
        Known(_noaux(2, 2, 1), [0] * 8, [4, 5], [0.5, 0.5], [NAN] * 4 + [INF, NAN, -INF, NAN]),
    ],
    "NaN is the lowest logit": [
        Known(RouterConfig(2, renormalize=True), [NAN] * 6, [0, 1], [0.5, 0.5]),
        Known(RouterConfig(2, renormalize=True), [NAN, 1, 2, 0, 0, 0], [2, 1], [0.731059, 0.268941]),
    ],
    "the bias stays in fp32": [Known(_noaux(2), [0] * 4, [3, 2], [0.5, 0.5], [7.0, 7.004, 7.008, 7.012], "bfloat16")],
    "sigmoid underflow": [
        Known(_noaux(8), [-20] * 8, _EIGHT, [0.125] * 8),
        Known(_noaux(8), [-50] * 8, _EIGHT, [0.0167093] * 8),
        Known(_noaux(8), [-120] * 8, _EIGHT, [0.0] * 8),
        Known(_noaux(8, eps_mode="clamp"), [-50] * 8, _EIGHT, [0.0192875] * 8),
        Known(_noaux(8, eps=0.0), [-50] * 8, _EIGHT, [0.125] * 8),
        Known(_noaux(8, eps=0.0), [-120] * 8, _EIGHT, [0.0] * 8),
    ],
    "saturation makes no false ties": [
        Known(_noaux(8), [30, 40, 50, 60, -200, -190, -180, -170], [3, 2, 1, 0, 7, 6, 5, 4])
    ],
    "ties go to the lower index": [
        Known(RouterConfig(2, n_group=4, topk_group=2), [0] * 8, [0, 1], [0.125, 0.125]),
        Known(RouterConfig(2, n_group=4, topk_group=2), [0, 0, 1, 0, 0, 1, 1, 0], [2, 5]),
    ],
    "the scale applies exactly once": [
        Known(_noaux(2, scale=2.5), [0] * 4, [0, 1], [1.25, 1.25]),
        Known(RouterConfig(2, scale=16), [0] * 4, [0, 1], [4, 4]),
        Known(RouterConfig(2, scale=16, renormalize=True), [0] * 4, [0, 1], [8, 8]),
    ],
    "sqrtsoftplus at both ends": [
        Known(
            RouterConfig(4, "sqrtsoftplus"), [-40, 0, 100, -12], [2, 1, 3, 0], [10, 0.8325546, 2.478748e-3, 2.061154e-9]
        ),
        Known(
            RouterConfig(2, "sqrtsoftplus", renormalize=True),
            [400, 100, 0, 900],
            [2, 3],
            [0.02700245, 0.9729976],
            [0, 0, 40, 0],
        ),
    ],
    "ids come best first": [Known(RouterConfig(2, scale=16), [0, 3, 1, 2], [1, 3])],
    "uncommon expert counts": [
        _rising(*sizes)
        for sizes in ((160, 8, 3, 6), (384, 1, 1, 8), (288, 1, 1, 8), (512, 1, 1, 10), (96, 3, 2, 5), (9, 1, 1, 2))
    ],
}


def _check_known(examples: list[Known], trial: Trial) -> None:
    for number, known in enumerate(examples, 1):
        with trial.step(f"example {number}"):
            bias = None if known.bias is None else np.array(known.bias, np.float32)
            weights, ids = _check(trial, np.array([known.logits], known.dtype), known.config, bias=bias)
            require(ids[0].tolist() == known.ids, f"the ids are {ids[0].tolist()}; expected {known.ids}")
            require(
                known.weights is None or np.allclose(weights[0], known.weights, rtol=1e-5, atol=1e-30),
                f"the weights are {weights[0].tolist()}; expected {known.weights}",
            )


def _check_replay(router: Router, dtype: str, trial: Trial) -> None:
    logits, bias = router.inputs(19)
    ids = random_routing(19, router.experts, router.config.top_k).ids.astype(dtype)
    ids[0] = ids[0, 0]
    with trial.step("ids that the router would not choose"):
        _check(trial, logits, router.config, bias=bias, replay_ids=ids)
    with trial.step("ids out of range"):
        _check(trial, logits, router.config, bias=bias, replay_ids=with_bad_indices(ids, dtype, router.experts))
    trial.on_views(lambda: _check(trial, logits, router.config, bias=bias, replay_ids=ids), ("replay_ids",))


def _check_selection(trial: Trial) -> None:
    rng, config = np.random.default_rng(0), DEEPSEEK_V3.config
    scores = rng.random((21, 256), np.float32)
    choice = np.round(scores + normal(rng, (256,), "float32"), 1)
    choice[0], choice[1, ::2] = NAN, -INF

    def check() -> None:
        routing = trial.run(select, scores=scores, choice=choice, config=config)
        trial.record(assert_selection(routing, scores, choice, config))

    with trial.step("contiguous"):
        check()
    trial.on_views(check, ("scores",), ("choice",))


def _check_own_divisor(trial: Trial) -> None:
    config = dataclasses.replace(DEEPSEEK_V3.config, topk_reduce_func=lambda weights: weights[:, :1] + 0.5)
    logits, bias = DEEPSEEK_V3.inputs(9)
    for fused in (True, False):
        with trial.step(f"fused={fused}"):
            _check(trial, logits, dataclasses.replace(config, fused=fused), bias=bias)


def _check_batches(router: Router, trial: Trial) -> None:
    logits, bias = router.inputs(1031)
    with trial.step("no tokens"):
        _check(trial, logits[:0], router.config, bias=bias)
    with trial.step("1031 tokens"):
        _check(trial, logits, router.config, bias=bias)
    with trial.step("a token alone and in a batch"):
        whole, alone = (
            trial.run(route, logits=part, config=router.config, bias=bias) for part in (logits, logits[-1:])
        )
        assert_same_bits(alone.ids, whole.ids[-1:], "the ids")
        assert_same_bits(alone.weights, whole.weights[-1:], "the weights")


def _check_views(router: Router, trial: Trial) -> None:
    logits, bias = router.inputs(5)
    trial.on_views(lambda: _check(trial, logits, router.config, bias=bias), ("logits", "bias"))


def _check_far_apart(trial: Trial) -> None:
    logits, bias = DEEPSEEK_V3.inputs(8)
    with trial.step("logits", far="logits"):
        _check(trial, logits, DEEPSEEK_V3.config, bias=bias)


def _check_batch_invariance(router: Router, trial: Trial) -> None:
    logits, bias = router.inputs(trial.invariance_batch(70))
    for fused in (True, False):
        with trial.step(f"fused={fused}"):
            config = dataclasses.replace(router.config, fused=fused)
            run = functools.partial(trial.run, route, config=config, bias=bias, batch_invariant=True, repeat=False)
            whole = run(logits=logits)
            trial.record(assert_routing(whole, logits, config, bias=bias))
            for tokens in ([-1], [5, 0, 33], np.arange(20, 1, -1)):
                for alone, among in zip(run(logits=logits[tokens]), whole, strict=True):
                    assert_same_bits(alone, among[tokens], f"{len(tokens)} tokens' routing alone and among more")


def route_cases() -> Iterator[Case]:
    for name, router in ROUTERS.items():
        yield Case("route", name, functools.partial(_check_router, router))
    for name, examples in KNOWN.items():
        yield Case("route", name, functools.partial(_check_known, examples))
    for name, router, ids in (("noaux_tc", DEEPSEEK_V3, "int32"), ("softmax", QWEN3, "int64")):
        yield Case("route", f"replayed {ids} ids, {name}", functools.partial(_check_replay, router, ids))
        yield Case("route", f"batch sizes, {name}", functools.partial(_check_batches, router))
        yield Case("route", f"views, {name}", functools.partial(_check_views, router))
    yield Case("route", "replayed ids, sqrtsoftplus", functools.partial(_check_replay, DEEPSEEK_V4, "int64"))
    for scoring, bias in (("sigmoid", "float32"), ("softmax", None), ("sqrtsoftplus", "float32")):
        router = Router(12, RouterConfig(9, scoring, renormalize=True), "float32", bias)
        yield Case("route", f"batch invariance, {scoring}", functools.partial(_check_batch_invariance, router))
    yield Case("route", "scores computed beforehand", _check_selection)
    yield Case("route", "topk_reduce_func", _check_own_divisor)
    yield Case("route", "addresses past 2^31", _check_far_apart, large=True)
