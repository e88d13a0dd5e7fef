"""How `layer` and `router_logits` find a kernel, and what keeps a wrong one from serving."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest

import moe_hal as mh
from moe_hal._contract import OP_OF_CALL
from moe_hal._dispatch import dispatcher
from moe_hal.plugin import Backend, Kernel, KernelFailedError, KernelUnavailable, LayerCall, layer_from_parts, run_call
from moe_hal.testing import assert_close, random_weights, reference

RNG = np.random.default_rng(0)
X, ROUTER, GATE = (RNG.normal(0, size, (rows, 128)).astype("float32") for rows, size in ((5, 1), (8, 0.1), (1, 0.1)))
CONFIG = mh.RouterConfig(2, "sigmoid", 4, 2, renormalize=True, scale=2.5)
LAYER = {
    "x": X,
    "router_weight": ROUTER,
    "config": CONFIG,
    "weights": random_weights(8, 128, 16),
    "selection_bias": np.linspace(0, 0.1, 8, dtype="float32"),
    "logit_bias": np.linspace(1, 0, 8, dtype="float32"),
    "shared": random_weights(1, 128, 32, seed=1),
    "shared_gate": GATE,
}


def acme(*kernels, trusted=False):
    return Backend("acme", lambda: kernels, priority=100, trusted=trusted)


def right(call):
    return layer_from_parts(call, run_call)


def server(**changes):
    chosen = mh.explain(mh.layer, **LAYER | changes)
    return f"{chosen.backend}:{chosen.kernel}"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"weights": random_weights(8, 128, 128, quantization="int4")}, "not int4"),
        ({"shared": random_weights(1, 128, 128, quantization="int4")}, "not int4"),
        ({"weights": random_weights(8, 128, 16, activation="relu2")}, "not relu2"),
        ({"shared": random_weights(1, 128, 16, activation="relu2")}, "not relu2"),
        ({"config": mh.RouterConfig(2, "sqrtsoftplus")}, "not sqrtsoftplus"),
        ({"config": dataclasses.replace(CONFIG, topk_reduce_func=abs)}, "does not take topk_reduce_func"),
    ],
)
def test_a_kernel_gets_only_what_it_lists(add_backends, changes, reason):
    add_backends(acme(Kernel("layer", "whole", right), trusted=True))
    assert server() == "acme:whole"
    assert reason in mh.explain(mh.layer, **LAYER | changes).rejected["acme:whole"]


@pytest.mark.parametrize(
    "changes",
    [{}, {"record": len}, {"replay_ids": np.zeros((5, 2), "int64")}, {"out": X.copy(), "weight_at": "input"}],
    ids=lambda changes: " ".join(changes),
)
def test_a_right_kernel_passes_its_first_use_check(add_backends, changes):
    add_backends(acme(Kernel("layer", "whole", right)))
    assert server(**changes) == "acme:whole"


@pytest.mark.parametrize(
    "wrong",
    [
        *(
            pytest.param(lambda call, name=name: right(call._replace(**{name: None})), id=f"no {name}")
            for name in ("selection_bias", "logit_bias", "shared_gate", "shared")
        ),
        pytest.param(lambda call: right(call._replace(config=dataclasses.replace(CONFIG, topk_group=4))), id="groups"),
        pytest.param(lambda call: (right(call)[0], right(call)[1][:, ::-1].copy()), id="ids in another order"),
        pytest.param(lambda call: (right(call)[0], None), id="no ids"),
        pytest.param(lambda call: right(call)[0], id="no pair"),
    ],
)
def test_a_wrong_kernel_is_demoted(add_backends, wrong):
    add_backends(acme(Kernel("layer", "whole", wrong)))
    with pytest.warns(mh.FallbackWarning, match="failed its first-use check"):
        assert_close(mh.layer(**LAYER, record=len), reference.layer(**LAYER))


def test_logits_that_were_rounded_to_half_are_demoted(add_backends):
    def product(call):
        return call.x.astype("float32") @ call.weight.astype("float32").T

    rounded = Kernel("router_logits", "rounded", lambda call: product(call).astype("float16").astype("float32"))
    add_backends(acme(rounded, Kernel("router_logits", "wide", product)))
    with pytest.warns(mh.FallbackWarning, match="failed its first-use check"):
        assert mh.explain(mh.router_logits, X.astype("float16"), ROUTER.astype("float16")).kernel == "wide"


def test_the_composite_stands_in_for_a_forced_backend_but_not_for_a_forced_kernel():
    unfused = {"config": dataclasses.replace(CONFIG, fused=False)}
    assert server(backend="cpu") == "cpu:select"
    assert server(backend="cpu", **unfused) == server(backend="composite:static") == "composite:parts"
    with pytest.raises(mh.UnsupportedError, match="fused=False rules out"):
        server(backend="cpu:select", **unfused)


@pytest.mark.parametrize("backend", ["cuda", "hip"])
def test_nothing_stands_in_for_a_forced_backend_of_another_platform(backend):
    with pytest.raises(mh.UnsupportedError, match="the tensors are on cpu"):
        mh.router_logits(X, ROUTER, backend=backend)
    with pytest.raises(mh.UnsupportedError, match=f"backend '{backend}' cannot serve this layer call"):
        mh.layer(**LAYER, backend=backend)


def test_noaux_tc_is_not_fused_on_the_cpu():
    assert (server(), server(selection_bias=None)) == ("cpu:select", "cpu:fused")


def test_a_backend_that_comes_first_keeps_its_parts_of_a_layer(add_backends):
    add_backends(acme(Kernel("experts", "sevens", lambda call: np.full_like(call.x, 7)), trusted=True))
    assert (mh.layer(X, ROUTER, CONFIG, LAYER["weights"]) == 7).all()
    assert server(backend="cpu") == "cpu:select"
    add_backends(acme(Kernel("experts", "rare", print, only_if_forced="it is slow"), Kernel("swiglu", "only", print)))
    assert server() == "cpu:select"


def test_a_backend_of_another_platform_has_no_parts_to_keep(add_backends):
    add_backends(Backend("acme", lambda: [Kernel("experts", "elsewhere", print)], priority=100, platforms=("rocm",)))
    assert server() == "cpu:select"


def test_the_parts_are_still_forced(add_backends, monkeypatch):
    add_backends(acme(Kernel("swiglu", "only", print)))
    with pytest.raises(mh.UnsupportedError, match="backend 'acme' cannot serve this route call"):
        mh.layer(**LAYER, backend="acme")
    chosen, choose = set(), dispatcher.choose

    def noting(call, forced):
        plan = choose(call, forced)
        chosen.add((plan.explanation.op, plan.explanation.kernel))
        return plan

    monkeypatch.setattr(dispatcher, "choose", noting)
    assert_close(mh.layer(**LAYER, backend="composite:static"), reference.layer(**LAYER))
    assert chosen == {("layer", "parts"), ("router_logits", "static"), ("route", "static"), ("experts", "static")}


def test_the_composite_does_not_hide_a_forced_backends_failure(add_backends):
    def prepare(call):
        raise KernelUnavailable("it will not build")

    add_backends(acme(Kernel("layer", "whole", prepare=prepare), trusted=True))
    with pytest.raises(KernelFailedError, match="it will not build"):
        mh.layer(**LAYER, backend="acme")


def test_each_call_gets_its_own_topk_reduce_func_and_none_is_kept():
    for offset in (1, 2, 3, 4):

        def divisor(weights, offset=offset):
            return weights.sum(-1, keepdims=True) + offset

        arguments = LAYER | {"config": dataclasses.replace(CONFIG, topk_reduce_func=divisor)}
        assert_close(mh.layer(**arguments), reference.layer(**arguments))
        function = weakref.ref(divisor)
        del divisor, arguments
        gc.collect(0)
        assert function() is None


def test_a_paddle_call_that_only_looks_like_a_repeat_is_not_taken_for_one(target):
    if target.framework != "paddle":
        pytest.skip("test_dispatch.py has PyTorch's")
    op, choices = OP_OF_CALL[LayerCall], dispatcher.DISPATCHER.choices

    def zeros(*shape, dtype="float32"):
        return target.tensor(np.zeros(shape), dtype)

    def is_repeat(**changes):
        return choices.find_repeat(op, usual._replace(**changes), "") is not None

    weights = target.weights(LAYER["weights"])
    usual = LayerCall(target.fw, zeros(5, 128), zeros(8, 128), CONFIG, weights, replay_ids=zeros(5, 2, dtype="int32"))
    for _ in range(4):
        run_call(usual)
    assert is_repeat()
    assert is_repeat(x=zeros(6, 128), replay_ids=zeros(6, 2, dtype="int32"), router_weight=zeros(8, 128))
    tracked, freed = zeros(8, 128), zeros(8, 128)
    tracked.stop_gradient = False
    freed._clear_dataptr()
    for name, others in {
        "x": [zeros(6, 128), zeros(5, 256)[:, :128], zeros(5, 128, dtype="float16"), zeros(5, 128, 1), X],
        "router_weight": [zeros(4, 128), zeros(128, 8).T, zeros(1025)[1:].reshape([8, 128]), tracked, ROUTER],
        "replay_ids": [None, zeros(5, 2, dtype="int64")],
        "logit_bias": [zeros(8)],
        "weights": [dataclasses.replace(weights, down_bias=zeros(8, 128))],
    }.items():
        for index, other in enumerate(others):
            assert not is_repeat(**{name: other}), (name, index)
    with pytest.raises(ValueError, match=r"router_weight .* holds no data"):
        run_call(usual._replace(router_weight=freed))
    usual.router_weight.reshape_([16, 64])  # at the same address
    assert not is_repeat()
