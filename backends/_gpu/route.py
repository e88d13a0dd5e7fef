"""`route`: one source, compiled with the scoring inside the kernel or left to the framework."""

from __future__ import annotations

import functools

from moe_hal.backends._gpu import params
from moe_hal.backends._gpu.declare import gpu_kernel
from moe_hal.backends._gpu.operands import Flat, Rows
from moe_hal.backends._gpu.program import Constants, Function, load
from moe_hal.backends._gpu.runtime import Geometry, Gpu, Runtime
from moe_hal.plugin import Kernel, RouteCall, RouterConfig, Routing, Runner, scores_and_choice

MAX_TOP_K = 32  # a lane for each
MAX_EXPERTS = 1024  # a lane sorts its share in registers
WARPS = 4


def beyond_limits(config: RouterConfig, experts: int) -> str | None:
    if config.top_k > MAX_TOP_K:
        return f"top_k is {config.top_k}, above {MAX_TOP_K}"
    return f"there are {experts} experts, above {MAX_EXPERTS}" if experts > MAX_EXPERTS else None


def _limits(gpu: Gpu, call: RouteCall) -> str | None:
    return beyond_limits(call.config, call.logits.shape[1])


def _objection_to_fusing(gpu: Gpu, call: RouteCall, noaux_tc: bool) -> str | None:
    config = call.config
    if not config.fused:
        return "config.fused is False"
    if call.choice is not None:
        return "the scores are already computed"
    if noaux_tc != (config.scoring == "sigmoid" and config.group_score == "top2" and call.bias is not None):
        return "the routing is not noaux_tc: sigmoid, a bias and 'top2'" if noaux_tc else "the routing is noaux_tc"
    return _limits(gpu, call)


def constants(
    config: RouterConfig,
    experts: int,
    dtype: str,
    bias_dtype: str | None,
    *,
    replays: bool,
    scored: bool,
    aligned: bool,
) -> Constants:
    """For csrc/gpu/route.cuh."""
    groups = config.n_group if config.topk_group < config.n_group else 1
    return {
        "Logit": dtype,
        "B": bias_dtype or "float32",
        "EXPERTS": experts,
        "TOP_K": config.top_k,
        "GROUPS": groups,
        "KEPT_GROUPS": min(config.topk_group, groups),
        "TOP2": config.group_score == "top2",
        "SCORING": f"Scoring::{'given' if scored else config.scoring}",
        "HAS_BIAS": bias_dtype is not None,
        "BY_LOGIT": bias_dtype is None and config.n_group == 1 and not scored,
        "REPLAY": replays,
        "ALIGNED": aligned,
        "WARPS": WARPS,
    }


def _function(gpu: Gpu, call: RouteCall, dtype: str, bias_dtype: str | None, scored: bool, aligned: bool) -> Function:
    options = {"replays": call.replay_ids is not None, "scored": scored, "aligned": aligned}
    own = constants(call.config, call.logits.shape[1], dtype, bias_dtype, **options)
    return Function(gpu, "route.cu:route", params.ROUTE, own, Geometry(gpu.runtime.lanes * WARPS))


def divisor_of(config: RouterConfig) -> int:
    division = "DIVIDE_BY_SUM_PLUS_EPS" if config.eps_mode == "add" else "DIVIDE_BY_CLAMPED_SUM"
    return params.DIVISORS[division if config.renormalize else "KEEP_WEIGHTS"]


def _prepare(gpu: Gpu, call: RouteCall, scored: bool) -> Runner:
    fw, config, device = call.fw, call.config, call.fw.device(call.logits)
    replay, bias = Flat(fw, call.replay_ids), Flat(fw, None if scored else call.bias)
    if scored:
        # The framework's results have no layout that is known in advance, so they are made contiguous.
        stride, function = call.logits.shape[1], _function(gpu, call, "float32", None, True, False)
    else:
        rows = Rows(fw, call.logits)
        aligned = rows.aligned and (call.bias is None or fw.pointer(call.bias) % 16 == 0)
        bias_dtype = None if call.bias is None else fw.dtype(call.bias)
        stride, function = rows.stride, _function(gpu, call, rows.dtype, bias_dtype, False, aligned)
    load(gpu, [function])
    divisor, eps, scale = divisor_of(config), config.eps, config.scale
    new_weights, new_ids = (fw.row_allocator(config.top_k, dtype, call.logits) for dtype in ("float32", "int32"))
    pointer, pack, enqueue = fw.pointer, params.ROUTE.pack, gpu.runtime.enqueue

    def run(call: RouteCall) -> Routing:
        if scored:
            logits, choice = map(fw.contiguous, scores_and_choice(call, finite=False))
        else:
            logits = choice = rows.of(call.logits)
        tokens, biases, replay_ids = logits.shape[0], bias.of(call.bias), replay.of(call.replay_ids)
        weights, ids = new_weights(tokens, call.logits), new_ids(tokens, call.logits)
        argument = pack(
            logits=pointer(logits),
            choice=pointer(choice) if scored else 0,
            stride=stride,
            bias=bias.pointer(biases),
            replay_ids=b"" if replay_ids is None else replay.indices(pointer(replay_ids)),
            weights=pointer(weights),
            ids=pointer(ids),
            tokens=tokens,
            divisor=divisor,
            eps=eps,
            scale=scale,
        )
        enqueue(gpu, fw.stream(device), ((function.handle, -(-tokens // WARPS), argument),))
        return Routing(weights, ids)

    return run


def kernels(runtime: Runtime) -> list[Kernel]:
    fused = functools.partial(_prepare, scored=False)
    kernel = functools.partial(gpu_kernel, runtime, "route", extras=("invariant_routing",))  # a warp sees one token
    return [
        kernel("fused_noaux_tc", fused, functools.partial(_objection_to_fusing, noaux_tc=True)),
        kernel("fused_scores", fused, functools.partial(_objection_to_fusing, noaux_tc=False)),
        kernel("select", functools.partial(_prepare, scored=True), _limits),
    ]
