"""`route` from FastDeploy's routers and from kunlun_ops'."""

from __future__ import annotations

import functools
from typing import Any

from moe_hal.backends.xpu._kunlun_ops import CLUSTERS, too_many_experts
from moe_hal.plugin import RouteCall, Routing, Tensor, any_count, route_by, router_objection, vendor_kernel

_RENORMALIZE = True  # FastDeploy's ops refuse anything else. It changes only their weights, which go unused.


def _objection(call: RouteCall, groups: bool) -> str | None:
    return router_objection(call, groups=groups) or too_many_experts(call.logits.shape[1])


def _topk_select(ops: Any, call: RouteCall) -> Routing:
    return route_by(call, lambda logits, bias: ops.moe_topk_select(logits, bias, call.config.top_k, _RENORMALIZE)[0])


def _fastdeploy_noaux_tc(ops: Any, call: RouteCall) -> Routing:
    config = call.config

    def choose(logits: Tensor, bias: Tensor) -> Tensor:
        # The op declares its ids second, and returns them last.
        _, _, ids = ops.fused_noaux_tc(logits, bias, config.n_group, config.topk_group, config.top_k, _RENORMALIZE, 1.0)
        return ids

    return route_by(call, choose)


def _kunlun_noaux_tc(ops: Any, call: RouteCall) -> Routing:
    fw, config = call.fw, call.config

    def choose(logits: Tensor, bias: Tensor) -> Tensor:
        ids = fw.empty([logits.shape[0], config.top_k], "int32", logits)
        ops.moe_sigmoid_group_topk_norm(
            x=logits,
            norm_score=fw.empty(ids.shape, "float32", logits),
            topk_index=ids,
            block_static=fw.zeros([CLUSTERS, logits.shape[1]], "int32", logits),
            bias=bias,
            n_group=config.n_group,
            topk_group=config.topk_group,
            scale=1.0,
        )
        return ids

    return route_by(call, choose)


_FASTDEPLOY = {"framework": "paddle", "package": "fastdeploy.model_executor.ops.xpu"}
_kernel = functools.partial(vendor_kernel, "route", token_range=any_count)
_noaux_tc = functools.partial(
    _kernel,
    objection=functools.partial(_objection, groups=True),
    scorings=("sigmoid",),
    only_if_forced="noaux_tc is fused by default only on CUDA",
)

KERNELS = [
    _kernel(
        "topk_select",
        _topk_select,
        functools.partial(_objection, groups=False),
        needs=["moe_topk_select"],
        scorings=("softmax",),
        **_FASTDEPLOY,
    ),
    _noaux_tc("fastdeploy_noaux_tc", _fastdeploy_noaux_tc, needs=["fused_noaux_tc"], **_FASTDEPLOY),
    _noaux_tc(
        "kunlun_noaux_tc",
        _kunlun_noaux_tc,
        framework="torch",
        package="kunlun_ops",
        needs=["moe_sigmoid_group_topk_norm"],
    ),
]
