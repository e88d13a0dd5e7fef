"""What every rank of a group runs while one of them, the odd one, goes wrong. No rank may get a wrong result.

`on_device` has the ranks treat host memory as a device's, so that they compare their calls as they would under NCCL.
"""

import contextlib
import dataclasses
import functools
from unittest import mock

import numpy as np
from rank_scenarios import H, K, all_weights, check_result, local_weights, tokens_of

import moe_hal as mh
from moe_hal.parallel import ExpertParallel, TensorParallel, shard_intermediate
from moe_hal.parallel._agreement import Lockstep
from moe_hal.testing import assert_same_bits, to_numpy

E, T = 6, 3
REVERSED = range(E)[::-1]
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def is_odd(job):
    return job.rank == 1


def weights_of(layer, dtype="bfloat16", experts=E):
    return all_weights(experts, dtype=dtype, width=16, seed=layer)


def sliced_by_hand(job, ep, weights):
    rows = list(ep.local_experts)
    return job.target.weights(mh.ExpertWeights(weights.gate_up[rows], weights.down[rows]))


def on_device():
    return mock.patch.object(Lockstep, "reads_for_free", return_value=False)


@contextlib.contextmanager
def no_waiting(job):
    fw = job.target.fw
    # Paddle 2's CPU casts go through NumPy, so there only the reading of headers is ruled out.
    reader = (Lockstep, "_read") if (fw.name, fw.version[0]) == ("paddle", "2") else (fw, "to_numpy")
    with mock.patch.object(*reader, side_effect=AssertionError("it waited for the device")):
        yield


def check_poisoned(job, y):
    with job.checking("poisoned"):
        assert np.isnan(to_numpy(y).astype("float32")).all()


class Model:
    """Two layers, each checked on its own input. Under tensor parallelism all ranks have the same one."""

    def __init__(self, job, parallels, experts=E):
        self.job, self.experts, self.layers = job, experts, []
        self.is_shared = isinstance(parallels[0], TensorParallel)
        for number, parallel in enumerate(parallels):
            router = job.target.tensor(np.random.default_rng(number).standard_normal((experts, H)) / 16, "bfloat16")
            local = local_weights(job, parallel, weights_of(number, experts=experts))
            self.layers.append(mh.MoELayer(router, mh.RouterConfig(min(K, experts)), local, parallel=parallel))

    def run(self, number, request=0, **options):
        x, _, (host, _) = tokens_of(self.job, T, E, seed=request + (0 if self.is_shared else 100 * self.job.rank))
        y = self.layers[number](x, **options)
        routing = tuple(map(to_numpy, self.layers[number].route(x)))
        check_result(self.job, y, (host, routing), weights_of(number, experts=self.experts), f"layer {number}")

    def serve(self, request=0, **options):
        self.run(0, request, **options)
        self.run(1, request, **options)


def models_of(job):
    """Each way to spread two layers, with the options of its calls."""
    shared = ExpertParallel(E, job.group)
    yield Model(job, [ExpertParallel(E, job.group) for _ in range(2)]), {}
    yield Model(job, [shared, shared]), {"capacity": T}
    yield Model(job, [TensorParallel(job.group)] * 2), {}
    yield Model(job, [ExpertParallel(1, job.group)] * 2, experts=1), {}  # the odd rank holds no expert


@scenario
def a_rank_that_gives_up_a_request_fails_it_everywhere(job):
    wrong = {"replay_ids": job.target.tensor(np.zeros((T + 1, K), np.int32))} if is_odd(job) else {}
    for model, options in models_of(job):
        for request in range(2):  # before the second layer has ever run, and after
            model.run(0, request, **options)
            with job.raises(ValueError, "replay_ids has shape"):
                model.run(1, request, **options, **wrong)
            model.serve(request + 2, **options)


@scenario
def layers_in_another_order_are_an_error(job):
    for model, options in models_of(job):
        for _ in range(2):
            for number in (1, 0) if is_odd(job) else (0, 1):
                with job.raises(ValueError, "ranks disagree"):
                    model.run(number, **options)
            model.serve(**options)


@scenario
def bare_weights_are_told_apart(job):
    x, routing, host = tokens_of(job, T, E, seed=0)
    for parallel in ExpertParallel(E, job.group), TensorParallel(job.group):
        layers = [local_weights(job, parallel, weights_of(number)) for number in range(2)]
        with job.raises(ValueError, "rank 1 is at another layer than rank 0"):  # by what `shard` saw
            parallel.experts(x, routing, layers[is_odd(job)])

    ep = ExpertParallel(E, job.group)
    layers = [sliced_by_hand(job, ep, weights_of(number)) for number in range(2)]
    with job.raises(ValueError, "another layer"):
        ep.dispatch(x, routing, layer="ab"[is_odd(job)])
    ep.experts(x, routing, layers[0])
    with job.raises(ValueError, "another layer"):  # a new layer against a known one
        ep.experts(x, routing, layers[is_odd(job)])
    ep.experts(x, routing, layers[1])
    with job.raises(ValueError, "another layer"):
        ep.experts(x, routing, layers[is_odd(job)])

    # None of these is a fault: a new view for each call, and weights that one rank alone has loaded again.
    def view(weights):
        return mh.ExpertWeights(weights.gate_up, job.target.fw.detach(weights.down))

    if is_odd(job):
        layers[0] = sliced_by_hand(job, ep, weights_of(0))
    for number in 0, 1, 0:
        check_result(job, ep.experts(x, routing, view(layers[number])), host, weights_of(number))


@scenario
def warm_calls_that_differ_are_an_error(job):
    ep, odd = ExpertParallel(E, job.group), is_odd(job)
    inputs = {dtype: tokens_of(job, T, E, dtype) for dtype in ("bfloat16", "float16", "float32")}
    layers = {dtype: local_weights(job, ep, weights_of(0, dtype)) for dtype in inputs}

    def run(dtype="bfloat16", capacity=8, **options):
        return ep.experts(*inputs[dtype][:2], layers[dtype], capacity=capacity, **options)

    changes = [{"capacity": None}, {"capacity": 4}, {"dtype": "float16"}, {"dtype": "float32"}]
    changes += [{"weight_at": "input"}, {"batch_invariant": True}]
    for change in {}, *changes:
        run(**change)
    for change in changes:
        ((name, value),) = change.items()
        with job.raises(ValueError, f"{name} is {value} on rank 1"):
            run(**change if odd else {})
    check_result(job, run(), inputs["bfloat16"][2], weights_of(0))


@scenario
def any_two_different_calls_are_an_error(job):
    ep, tp = ExpertParallel(E, job.group, count_loads=True), TensorParallel(job.group)
    local, part = local_weights(job, ep, weights_of(0)), local_weights(job, tp, weights_of(0))
    x, routing, host = tokens_of(job, T, E, seed=0)
    received = ep.dispatch(x, routing)
    for call, message in [
        (lambda: ExpertParallel(E, job.group), "the call is ExpertParallel on rank 1"),
        (lambda: ep.dispatch(x, routing), "the call is dispatch on rank 1"),
        (lambda: ep.combine(received.x, received), "the call is combine on rank 1"),
        (lambda: ep.apply_placement(REVERSED, local), "the call is apply_placement on rank 1"),
        (lambda: tp.experts(x, routing, part), "the call is TensorParallel.experts on rank 1"),
        (ep.loads, "the call is loads on rank 1"),
        (ep.check, "the call is check on rank 1"),
        (lambda: ep.experts([1.0], routing, local), "x is a list"),
        (lambda: ep.combine(x[:, :8], received), "y has shape"),
        (lambda: ep.experts(x, routing, local, backend="nonsense"), "backend is 'nonsense'"),
    ]:
        with job.raises((TypeError, ValueError), message):
            call() if is_odd(job) else ep.experts(x, routing, local)
    check_result(job, ep.experts(x, routing, local), host, weights_of(0))


@scenario
def dispatches_may_overlap_but_must_be_combined_in_one_order(job):
    ep = ExpertParallel(E, job.group)
    local, batches = local_weights(job, ep, weights_of(0)), [tokens_of(job, T, E, seed=seed) for seed in (1, 2)]
    for capacity in None, T:
        received = [ep.dispatch(x, routing, capacity=capacity) for x, routing, _ in batches]
        results = [mh.experts(part.x, part.routing, local) for part in received]
        with job.raises(ValueError, "the number of dispatches since this one"):
            ep.combine(results[is_odd(job)], received[is_odd(job)])
        for number in 1, 0:
            check_result(job, ep.combine(results[number], received[number]), batches[number][2], weights_of(0))


@scenario
def tensor_parallel_ranks_must_have_the_same_tokens(job):
    tp, target = TensorParallel(job.group), job.target
    for dtype in "bfloat16", "float32":
        local, (x, routing, (rows, (weights, ids))) = (
            local_weights(job, tp, weights_of(0, dtype)),
            tokens_of(job, 4, E, dtype, seed=0),
        )
        tp.experts(x, routing, local)
        nudged = rows.copy()
        nudged[2, 7] *= 1 + 2**-7
        for arrays in [
            (nudged, weights, ids),
            (-rows, weights, ids),
            (rows[::-1], weights[::-1], ids[::-1]),
            (rows, weights * 2, ids),
            (rows, weights, ids[:, ::-1]),
            (rows[:3], weights[:3], ids[:3]),
            (rows[:0], weights[:0], ids[:0]),
        ]:
            other, *other_routing = (target.tensor(array.copy()) for array in arrays)
            with job.raises(ValueError, "(other values|the number of tokens is .) on rank 1"):
                tp.experts(other, other_routing, local) if is_odd(job) else tp.experts(x, routing, local)

        # Neither padding nor strides, nor the ids' dtype, need be alike.
        padded, skipped = np.zeros((4, H + 1), dtype), ids.copy()
        padded[:, 1:], skipped[3] = rows, -1
        padded[3] = job.rank
        own = target.tensor(padded)[:, 1:] if is_odd(job) else target.tensor(padded[:, 1:].copy())
        y = tp.experts(own, (routing[0], target.tensor(skipped, "int64" if is_odd(job) else "int32")), local)
        check_result(job, y, (rows, (weights, skipped)), weights_of(0, dtype))
    trusting = TensorParallel(job.group, compare_inputs=False)
    trusting.experts(
        x * 2 if is_odd(job) else x, routing, target.weights(shard_intermediate(weights_of(0, dtype), 0, 2))
    )


@scenario
def a_rebalance_cannot_mix_layers_up(job):
    ep, (x, routing, host) = ExpertParallel(E, job.group), tokens_of(job, T, E)
    layers = [local_weights(job, ep, weights_of(number)) for number in range(3)]
    for _ in range(2):  # before they have run, and after
        with job.raises(ValueError, "another layer"):
            ep.apply_placement(REVERSED, layers[1::-1] if is_odd(job) else layers[:2])
        for weights in layers[:2]:
            ep.experts(x, routing, weights)
    with job.raises(ValueError, "layout"):
        flipped = dataclasses.replace(layers[1], interleaved=is_odd(job))
        ep.apply_placement(REVERSED, [layers[0], flipped])
    ep.apply_placement(REVERSED, layers[:2])
    check_result(job, ep.experts(x, routing, layers[1]), host, weights_of(1))
    with job.raises(ValueError, "from before apply_placement"):
        ep.experts(x, routing, layers[2])


@scenario
def a_rebalance_that_fails_half_way_serves_nothing(job):
    ep, (x, routing, _) = ExpertParallel(E, job.group), tokens_of(job, T, E)
    local, fw = local_weights(job, ep, weights_of(0)), job.target.fw
    fails = mock.patch.object(fw, "copy_into", side_effect=MemoryError("no room"))
    with fails if is_odd(job) else contextlib.nullcontext(), job.raises((MemoryError, ValueError), "no room"):
        ep.apply_placement(REVERSED, local)
    with job.raises(RuntimeError, "failed part of the way"):
        ep.experts(x, routing, local)


@scenario
def on_a_device_a_fault_poisons_the_result_and_is_raised_later(job):
    x, routing, host = tokens_of(job, T, E, seed=0)
    half = job.target.tensor(host[0].astype("float32"), "float16")
    with on_device():
        ep, tp = ExpertParallel(E, job.group), TensorParallel(job.group)
        layers, parts = ([local_weights(job, p, weights_of(number)) for number in range(2)] for p in (ep, tp))

        def spread(number=0):
            return ep.experts(x, routing, layers[number], capacity=4)

        def split(number=0, ids=routing[1]):
            return tp.experts(x, (routing[0], ids), parts[number])

        def by_hand(rows=x):
            received = ep.dispatch(rows, routing, capacity=4)
            return ep.combine(received.x, received)

        for parallel, usual, other, message in [
            (ep, spread, lambda: spread(1), "were at different layers"),
            (ep, by_hand, lambda: by_hand(half), "dtypes"),
            (tp, split, lambda: split(1), "layers"),
            (tp, split, lambda: split(ids=routing[1] * 0), "tokens"),
        ]:
            other()
            first = usual()
            with no_waiting(job):
                again = usual()
            # As if the host ran ahead of the device, or only replayed a graph.
            with no_waiting(job), mock.patch.object(Lockstep, "_must_read", return_value=False):
                results = [other() if is_odd(job) else usual(), usual()]
            for y in results:
                check_poisoned(job, y)
            with job.raises(ValueError, f"has returned NaN since an earlier call.*{message}"):
                usual() if job.target.framework == "torch" else parallel.check()
            with no_waiting(job):
                after = usual()
            with job.checking(message):
                assert_same_bits(again, to_numpy(first))
                assert_same_bits(after, to_numpy(first))


@scenario
def on_a_device_a_rank_that_waits_meets_those_that_do_not(job):
    x, routing, host = tokens_of(job, T, E, seed=0)
    with on_device():
        ep, tp = ExpertParallel(E, job.group), TensorParallel(job.group)
        local, part = local_weights(job, ep, weights_of(0)), local_weights(job, tp, weights_of(0))
        for usual in (
            lambda: ep.experts(x, routing, local, capacity=8),
            lambda: tp.experts(x, routing, part),
            lambda: tp.experts(x, routing, part, batch_invariant=True),
        ):
            usual()
            if is_odd(job):
                with job.raises(ValueError, "ranks disagree"):
                    ep.experts(x, routing, local)
            else:
                with no_waiting(job):
                    y = usual()
                check_poisoned(job, y)
            with job.raises(ValueError, "has returned NaN"):
                ep.check()
            check_result(job, usual(), host, weights_of(0))


@scenario
def on_a_device_experts_that_fail_send_nan(job):
    with on_device():
        ep = ExpertParallel(E, job.group)
        x, routing, host = tokens_of(job, T, E, ids=[0, ep.placement.experts_of(1)[0]])
        local = local_weights(job, ep, weights_of(0))
        if is_odd(job):
            with job.raises(ValueError, "nonsense"):
                ep.experts(x, routing, local, backend="nonsense")
        else:
            check_poisoned(job, ep.experts(x, routing, local))
            with job.raises(ValueError, "rank 1 has invalid arguments: backend is 'nonsense'"):
                ep.experts(x, routing, local)
        check_result(job, ep.experts(x, routing, local), host, weights_of(0))


@scenario
def on_a_device_a_graph_compares_its_calls_at_each_replay(job):
    if (job.target.framework, job.target.platform) != ("torch", "cpu"):
        return
    from host_graph import HostGraph

    x, routing, _ = tokens_of(job, T, E)
    with on_device():
        ep = ExpertParallel(E, job.group)
        ep.dispatch(x, routing, capacity=4, layer=0)
        graphs, results = [HostGraph(), HostGraph()], []
        gather = mock.patch.object(ep._group, "all_gather", functools.partial(recorded_gather(), id(ep._group)))
        GROUPS[id(ep._group)] = ep._group.all_gather
        for number, graph in enumerate(graphs):  # layer 1 has never run
            with graph, gather, no_waiting(job), mock.patch.object(job.target.fw, "is_capturing", return_value=True):
                results.append(ep.dispatch(x, routing, capacity=4, layer=number).x)
        ep.dispatch(x, routing, capacity=4, layer=1) if is_odd(job) else graphs[1].replay()
        ep.check()
        with job.checking():
            assert_same_bits(results[1][4 * job.rank :][:T], to_numpy(x))
        graphs[is_odd(job)].replay()
        check_poisoned(job, results[is_odd(job)])
        with job.raises(ValueError, "were at different layers"):
            ep.check()


GROUPS = {}


@functools.cache
def recorded_gather():
    """An all-gather as one operation of PyTorch's, which a HostGraph can replay."""
    import torch

    schema = "(int group, Tensor rows) -> Tensor"
    return torch.library.custom_op(
        "step_scenarios::gather", lambda group, rows: GROUPS[group](rows), mutates_args=(), schema=schema
    )
