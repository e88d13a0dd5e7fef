"""`route`: one source, compiled with the scoring inside the kernel or left to the framework."""

from __future__ import annotations

import functools

from moe_hal.backends.cuda._driver import Gpu, enqueue
from moe_hal.backends.cuda._operands import Packed, Rows, ceil_div, cuda_kernel, gpu_of
from moe_hal.backends.cuda._program import Launch, load
from moe_hal.backends.cuda._sort import too_many_experts
from moe_hal.plugin import RouteCall, Routing, Runner, scores_and_choice

MAX_TOP_K = 32  # a lane for each
WARPS = 4


def _limits(call: RouteCall, gpu: Gpu) -> str | None:
    if call.config.top_k > MAX_TOP_K:
        return f"top_k is {call.config.top_k}, above {MAX_TOP_K}"
    return too_many_experts(call.logits.shape[1])


def _objection_to_fusing(call: RouteCall, gpu: Gpu, noaux_tc: bool) -> str | None:
    config = call.config
    if not config.fused:
        return "config.fused is False"
    if call.choice is not None:
        return "the scores are already computed"
    if noaux_tc != (config.scoring == "sigmoid" and config.group_score == "top2" and call.bias is not None):
        return "the routing is not noaux_tc: sigmoid, a bias and 'top2'" if noaux_tc else "the routing is noaux_tc"
    return _limits(call, gpu)


def _launch(call: RouteCall, dtype: str, bias_dtype: str | None, scored: bool, aligned: bool) -> Launch:
    config, (tokens, experts) = call.config, call.logits.shape
    groups = config.n_group if config.topk_group < config.n_group else 1
    replay = call.replay_ids is not None
    constants: dict[str, int | str] = {
        "T": dtype,
        "B": bias_dtype or "float32",
        "EXPERTS": experts,
        "TOP_K": config.top_k,
        "GROUPS": groups,
        "KEPT_GROUPS": min(config.topk_group, groups),
        "TOP2": config.group_score == "top2",
        "SOFTMAX": config.scoring == "softmax" and not scored,
        "HAS_BIAS": bias_dtype is not None,
        "SCORED": scored,
        "BY_LOGIT": bias_dtype is None and config.n_group == 1 and not scored,
        "REPLAY": replay,
        "ALIGNED": aligned,
        "WARPS": WARPS,
        "LANES_PER_GROUP": 1 << max(32 // groups, 1).bit_length() - 1,
        "GROUPS_PER_LANE": ceil_div(groups, 32),
    }
    return Launch(gpu_of(call), "route.cu:route", "PqPqPPqPPiiff", constants, ceil_div(tokens, WARPS), 32 * WARPS)


def _prepare(call: RouteCall, scored: bool) -> Runner:
    fw, config, device = call.fw, call.config, call.fw.device(call.logits)
    tokens, experts = call.logits.shape
    replay = Packed(fw, call.replay_ids)
    bias = Packed(fw, None if scored else call.bias)
    if scored:
        # The framework's results have no layout that is known in advance, so they are made contiguous.
        stride, launch = experts, _launch(call, "float32", None, True, False)
    else:
        rows = Rows(fw, call.logits)
        aligned = rows.aligned and (call.bias is None or fw.pointer(call.bias) % 16 == 0)
        bias_dtype = None if call.bias is None else fw.dtype(call.bias)
        stride, launch = rows.stride, _launch(call, rows.dtype, bias_dtype, False, aligned)
    load([launch])
    divisor = 0 if not config.renormalize else 1 if config.eps_mode == "add" else 2
    shape, tail = (tokens, config.top_k), (tokens, divisor, config.eps, config.scale)
    new_weights, new_ids = (fw.allocator(shape, dtype, call.logits) for dtype in ("float32", "int32"))
    gpu, pointer = launch.gpu, fw.pointer

    def run(call: RouteCall) -> Routing:
        if scored:
            logits, choice = map(fw.contiguous, scores_and_choice(call, finite=False))
        else:
            logits = choice = rows.of(call.logits)
        biases, replay_ids = bias.of(call.bias), replay.of(call.replay_ids)
        weights, ids = new_weights(call.logits), new_ids(call.logits)
        inputs = pointer(logits), stride, pointer(choice), stride, bias.pointer(biases), replay.pointer(replay_ids)
        enqueue(gpu, fw.stream(device), (launch.step(*inputs, replay.tag, pointer(weights), pointer(ids), *tail),))
        return Routing(weights, ids)

    return run


_fused = functools.partial(_prepare, scored=False)
KERNELS = [
    cuda_kernel("route", "fused_noaux_tc", _fused, functools.partial(_objection_to_fusing, noaux_tc=True)),
    cuda_kernel("route", "fused_scores", _fused, functools.partial(_objection_to_fusing, noaux_tc=False)),
    cuda_kernel("route", "select", functools.partial(_prepare, scored=True), _limits),
]
