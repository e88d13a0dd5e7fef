"""The steps of routing that run in the caller's framework, around any kernel that only selects."""

from __future__ import annotations

from collections.abc import Callable

from moe_hal._contract.config import RouterConfig
from moe_hal._contract.route import RouteCall
from moe_hal._frameworks import CPU, Framework, Tensor
from moe_hal._frameworks.checks import check_tensor
from moe_hal._frameworks.chunking import join_chunks

_FLOAT32_MAX = 3.4028234663852886e38
# A whole number of vector steps on any CPU, and the most values that PyTorch leaves to one thread.
_VECTOR_STEP = 128
_ONE_THREAD = 32768

_SCORE: dict[str, Callable[[Framework, Tensor], Tensor]] = {
    "softmax": lambda fw, logits: fw.softmax(logits),
    "sigmoid": lambda fw, logits: fw.sigmoid(logits),
    "sqrtsoftplus": lambda fw, logits: fw.sqrt(fw.softplus(logits)),
}


def make_finite(fw: Framework, values: Tensor) -> Tensor:
    """fp32 values clamped to the finite range, with NaN as the lowest."""
    return fw.where(values > -_FLOAT32_MAX, fw.clip(values, None, _FLOAT32_MAX), -_FLOAT32_MAX)


def _scores_that_tie(
    fw: Framework, logits: Tensor, scores: Tensor, score: Callable[[Framework, Tensor], Tensor]
) -> Tensor:
    """`scores`, but equal wherever the logits are.

    On a CPU, PyTorch and Paddle finish each thread's share with scalar code that rounds differently from
    their vector code. That would break ties by position, so here every value goes through the vector code.
    """
    count = logits.shape[0] * logits.shape[1]
    spare = -count % _VECTOR_STEP
    if not fw._rounds_by_position or fw.device(logits) != CPU or (count <= _ONE_THREAD and not spare):
        return scores
    flat = fw.concat([logits.reshape([-1]), fw.zeros([spare or _VECTOR_STEP], "float32", logits)])
    pieces = [score(fw, flat[start : start + _ONE_THREAD]) for start in range(0, count, _ONE_THREAD)]
    return join_chunks(fw, pieces)[:count].reshape(logits.shape)


def scores_and_choice(call: RouteCall, *, finite: bool = True) -> tuple[Tensor, Tensor]:
    """The unbiased scores, and the values to choose by. Both are fp32 [T,E].

    `choice` is finite, unless the kernel saves those launches with `finite=False` and clamps it as it reads.
    """
    fw, config = call.fw, call.config
    clamp = make_finite if finite else lambda _, values: values
    with fw.plain_arithmetic(call.logits):
        values = fw.contiguous(fw.cast(call.logits, "float32"))
        if call.choice is not None:
            return values, clamp(fw, fw.contiguous(fw.cast(call.choice, "float32")))
        logits = make_finite(fw, values)
        scores = _SCORE[config.scoring](fw, logits)
        is_by_logits = call.bias is None and config.n_group == 1
        choice = scores
        if config.scoring != "softmax" and (call.batch_invariant or not is_by_logits):
            choice = _scores_that_tie(fw, logits, scores, _SCORE[config.scoring])
        # Otherwise the weights keep the framework's own bits, as a trainer's formula has them.
        scores = choice if call.batch_invariant else scores
        if is_by_logits:
            return scores, logits
        if call.bias is not None:
            choice = clamp(fw, choice + fw.cast(call.bias, "float32").reshape([1, -1]))
        return scores, choice


def _divisor(fw: Framework, weights: Tensor, config: RouterConfig) -> Tensor:
    if config.topk_reduce_func is None:
        total = fw.sum(weights)
        return total + config.eps if config.eps_mode == "add" else fw.clip(total, config.eps, None)
    divisor = config.topk_reduce_func(weights)
    # A [T] result would broadcast along the wrong axis whenever T equals K.
    name, dtypes = "the result of topk_reduce_func", ("float32", "float64", "bfloat16", "float16")
    check_tensor(name, divisor, (weights.shape[0], 1), dtypes, ("logits", weights))
    return fw.cast(divisor, "float32")


def finish_weights(fw: Framework, weights: Tensor, config: RouterConfig) -> Tensor:
    """Renormalise and scale the chosen scores [T,K]."""
    if weights.shape[0] == 0:
        return weights
    with fw.plain_arithmetic(weights):
        if config.renormalize:
            divisor = _divisor(fw, weights, config)
            weights = fw.where(~(fw.abs(divisor) <= 0), weights / divisor, 0.0)
        return weights if config.scale == 1 else weights * config.scale
