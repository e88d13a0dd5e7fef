"""What every rank of a group runs. The expected result is always the float64 reference on all the experts."""

import functools
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import moe_hal as mh
from moe_hal.parallel import ExpertParallel, TensorParallel, rebalance
from moe_hal.parallel._group import wrap_group
from moe_hal.rl import update_weights
from moe_hal.testing import (
    assert_close,
    assert_same_bits,
    random_routing,
    random_weights,
    reference,
    to_numpy,
    tolerance,
)

H, WIDTH, K = 256, 128, 2
PADDLE_GROUP = "moe_hal.parallel._paddle_group"
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def formats_of(job):
    return (None, "int8", "fp8_block") if job.target.fw.has_dtype("float8_e4m3fn") else (None, "int8")


@functools.cache
def all_weights(experts, quantization=None, dtype="bfloat16", width=WIDTH, **options):
    return random_weights(experts, H, width, dtype, quantization=quantization, **options)


def tokens_of(job, count, experts, dtype="bfloat16", ids=None, seed=None, skew=0.0):
    """`x` and its routing on the target, and both again on NumPy. By default each rank gets its own."""
    seed = job.rank if seed is None else seed
    x = np.random.default_rng(seed).standard_normal((count, H)).astype(dtype)
    routing = random_routing(count, experts, K, seed=seed, skew=skew)
    if ids is not None:
        routing = routing._replace(ids=np.broadcast_to(np.array(ids, np.int64), (count, K)))
    return job.target.tensor(x), [job.target.tensor(part) for part in routing], (x, routing)


def local_weights(job, parallel, weights):
    return parallel.shard(job.target.weights(weights))


def check_result(job, y, host, weights, label="", weight_at="output"):
    with job.checking(label):
        assert (to_numpy(y).dtype, to_numpy(y).shape) == (host[0].dtype, host[0].shape)
        assert job.target.fw.device(y) == job.target.device
        limit = tolerance(host[0].dtype.name, weights.quantization, weight_at)
        assert_close(y, reference.experts(*host, weights, weight_at=weight_at), limit)


def check_both_exchanges(job, experts, counts, label, quantization=None, ids=None):
    ep, weights = ExpertParallel(experts, job.group), all_weights(experts, quantization)
    local = local_weights(job, ep, weights)
    x, routing, host = tokens_of(job, counts[job.rank], experts, ids=ids)
    for capacity in None, max(*counts, 1):
        check_result(job, ep.experts(x, routing, local, capacity=capacity), host, weights, f"{label}, {capacity=}")


@scenario
def every_format_equals_one_process(job):
    for quantization in formats_of(job):
        check_both_exchanges(job, 12, [33, 40, 24, 37], quantization, quantization)


@scenario
def formats_with_more_parts_are_moved_and_cut(job):
    has_fp8 = job.target.fw.has_dtype("float8_e4m3fn")
    for name in ("int4", "nvfp4", "fp8_tensor") if has_fp8 else ("int4", "mxfp4"):
        weights, slots = all_weights(7, name, zero_point=name == "int4"), 8 + job.size
        ep = ExpertParallel(7, job.group, rebalance([1] * 7, slots, job.size))
        local = local_weights(job, ep, weights)
        ep.apply_placement(rebalance([1, 1, 1, 1, 9, 30, 50], slots, job.size), local)
        x, routing, host = tokens_of(job, 32, 7)
        check_result(job, ep.experts(x, routing, local), host, weights, f"{name} after a move")
        tp, (x, routing, host) = TensorParallel(job.group), tokens_of(job, 32, 7, seed=0)
        check_result(job, tp.experts(x, routing, local_weights(job, tp, weights)), host, weights, f"{name} in slices")


@scenario
def experts_that_the_ranks_do_not_divide(job):
    check_both_exchanges(job, 7, [9, 4, 6, 1], "7 experts")
    check_both_exchanges(job, 2, [9, 4, 6, 1], "ranks with no expert")


@scenario
def idle_ranks_join_every_collective(job):
    check_both_exchanges(job, 12, [0, 3, 0, 0], "one busy rank")
    check_both_exchanges(job, 12, [0, 0, 0, 0], "no tokens at all")


@scenario
def every_token_on_one_expert(job):
    check_both_exchanges(job, 12, [9, 4, 6, 1], "twice on the last", ids=[11, 11])
    check_both_exchanges(job, 12, [0, 4, 6, 1], "on an idle rank", ids=[0, -1])


@scenario
def ids_out_of_range_are_skipped(job):
    ep, weights = ExpertParallel(12, job.group), all_weights(12)
    x, _, host = tokens_of(job, 4, 12)
    routing = (
        np.float32([[0.7, 0.3], [np.nan, 0.5], [0.5, 0.5], [1, 1]]),
        np.int64([[0, -1], [-1, -1], [12, 11], [2**32, 5]]),
    )
    for capacity in None, 4:
        y = ep.experts(
            x, [job.target.tensor(part) for part in routing], local_weights(job, ep, weights), capacity=capacity
        )
        check_result(job, y, (host[0], routing), weights)
        with job.checking():
            assert not to_numpy(y)[1].any()


@scenario
def options_reach_the_experts(job):
    weights = all_weights(
        12, dtype="float32", biases=True, layout="in_out", interleaved=True, activation="clamped_silu"
    )
    ep = ExpertParallel(12, job.group)
    x, routing, host = tokens_of(job, 5 + job.rank, 12, "float32")
    for weight_at in "input", "output":
        y = ep.experts(x, routing, local_weights(job, ep, weights), weight_at=weight_at)
        check_result(job, y, host, weights, weight_at, weight_at)


@scenario
def a_token_goes_to_a_rank_once(job):
    ep = ExpertParallel(12, job.group)
    x, routing, _ = tokens_of(job, 20, 12)
    sources = [tokens_of(job, 20, 12, seed=rank)[2] for rank in range(job.size)]
    all_x, all_ids = np.concatenate([s[0] for s in sources]), np.concatenate([s[1].ids for s in sources])
    per_rank = 12 // job.size
    is_here = all_ids // per_rank == job.rank
    own_ids = sources[job.rank][1].ids // per_rank
    for capacity in None, 20:
        received = ep.dispatch(x, routing, capacity=capacity)
        has_work = (to_numpy(received.routing.ids) >= 0).any(1)
        # What a rank makes of a row that has no expert there must not count.
        ones = job.target.tensor(np.where(has_work[:, None], np.ones(H), np.nan), "bfloat16")
        visits = ep.combine(ones, received)
        with job.checking(f"{capacity=}"):
            assert ep.local_experts == tuple(range(job.rank * per_rank, (job.rank + 1) * per_rank))
            assert len(has_work) == (is_here.any(1).sum() if capacity is None else 20 * job.size)
            assert_same_bits(to_numpy(received.x)[has_work], all_x[is_here.any(1)])
            expected_ids = np.where(is_here, all_ids % per_rank, -1)[is_here.any(1)]
            assert to_numpy(received.routing.ids)[has_work].tolist() == expected_ids.tolist()
            assert to_numpy(visits)[:, 0].tolist() == [len(set(row)) for row in own_ids]


@scenario
def exceeding_the_capacity_is_an_error(job):
    ep, weights = ExpertParallel(12, job.group), all_weights(12)
    local = local_weights(job, ep, weights)
    x, routing, host = tokens_of(job, 4, 12)
    too_many = tokens_of(job, 5, 12)[:2]
    with job.raises(ValueError, "5 tokens; expected at most the capacity, 4"):
        ep.experts(*(too_many if job.rank == 1 else (x, routing)), local, capacity=4)
    ep.experts(x, routing, local, capacity=4)
    if job.rank == 1:  # now it is raised on that rank alone, which has sent nothing and can try again
        with job.raises(ValueError, "5 tokens; expected at most the capacity, 4"):
            ep.experts(*too_many, local, capacity=4)
    with mock.patch.object(ep._group, "share", side_effect=AssertionError("the ranks conferred")):
        check_result(job, ep.experts(x, routing, local, capacity=4), host, weights)


@scenario
def ranks_that_disagree_all_get_an_error(job):
    odd = job.rank == job.size - 1
    with job.raises(ValueError, f"num_experts is 13 on rank {job.size - 1} and 12 on rank 0"):
        ExpertParallel(12 + odd, job.group)
    with job.raises(ValueError, "slot 0 is expert 11 on rank"):
        ExpertParallel(12, job.group, range(12)[:: -1 if odd else 1])
    with job.raises(ValueError, "num_experts is 0"):
        ExpertParallel(0 if odd else 12, job.group)

    ep, weights = ExpertParallel(12, job.group), all_weights(12)
    local, wider = local_weights(job, ep, weights), local_weights(job, ep, all_weights(12, width=2 * WIDTH))
    x, routing, host = tokens_of(job, 4, 12)
    for capacity in None, 4:
        with job.raises(ValueError, "the hidden size is 128 on rank"):
            ep.dispatch(x[:, :128] if odd else x, routing, capacity=capacity)
        with job.raises(ValueError, "top_k is 1 on rank"):
            ep.dispatch(x, [part[:, :1] for part in routing] if odd else routing, capacity=capacity)
        with job.raises(ValueError, "dtype is float16 on rank"):
            ep.dispatch(
                job.target.tensor(host[0].astype("float32"), "float16") if odd else x, routing, capacity=capacity
            )
        with job.raises(ValueError, "the intermediate size is 256 on rank"):
            ep.experts(x, routing, wider if odd else local, capacity=capacity)
        with job.raises(ValueError, "local_weights has 12 experts"):
            ep.experts(x, routing, job.target.weights(weights) if odd else local, capacity=capacity)
    with job.raises(ValueError, "capacity is 8 on rank . and None on rank 0"):
        ep.experts(x, routing, local, capacity=8 if odd else None)
    with job.raises(ValueError, "slot 0 is expert 11 on rank"):
        ep.apply_placement(range(12)[:: -1 if odd else 1], local)
    check_result(job, ep.experts(x, routing, local), host, weights, "after the errors")


@scenario
def rebalancing_moves_weights_and_scales_in_place(job):
    slots, fw = 7 + job.size + 1, job.target.fw  # the ranks do not always divide these either
    for quantization in formats_of(job):
        weights = all_weights(7, quantization, biases=True)
        ep = ExpertParallel(7, job.group, rebalance([1] * 7, slots, job.size), count_loads=True)
        local = local_weights(job, ep, weights)
        addresses = [fw.pointer(tensor) for tensor in local.tensors().values()]
        for step, skew in enumerate((2.0, -2.0, 1.0)):
            x, routing, host = tokens_of(job, 32, 7, skew=skew)
            check_result(job, ep.experts(x, routing, local), host, weights, f"{quantization}, before step {step}")
            loads, before = ep.loads(reset=True), ep.placement
            ep.apply_placement(rebalance(loads, slots, job.size), local)
            check_result(job, ep.experts(x, routing, local, capacity=32), host, weights, f"{quantization}, step {step}")
            ep.loads(reset=True)
            with job.checking(f"{quantization}, step {step}"):
                ids = [tokens_of(job, 32, 7, seed=rank, skew=skew)[2][1].ids for rank in range(job.size)]
                assert loads.tolist() == np.bincount(np.ravel(ids), minlength=7).tolist()
                assert ep.placement != before
                assert [fw.pointer(tensor) for tensor in local.tensors().values()] == addresses
                for name, tensor in local.tensors().items():
                    assert_same_bits(tensor, getattr(weights, name)[list(ep.local_experts)])


@scenario
def replicas_share_their_expert_s_tokens_evenly(job):
    ep = ExpertParallel(job.size + 1, job.group, [e for rank in range(job.size) for e in (0, rank + 1)])
    for count in 1, 6 * job.size:
        # Only every other token wants expert 0, which defeats a choice by the token's number.
        ids = [[0, -1] if token % 2 == 0 else [-1, -1] for token in range(2 * count)]
        x, routing, _ = tokens_of(job, 2 * count, job.size + 1, ids=ids)
        first, again = ep.dispatch(x, routing), ep.dispatch(x, routing)
        with job.checking(f"{count} a rank"):
            assert first.x.shape[0] == count
            assert_same_bits(first.x, again.x)


@scenario
def batch_invariance_holds_across_ranks(job):
    weights = all_weights(12)
    ep = ExpertParallel(12, job.group, rebalance(range(12), 12 + 2 * job.size, job.size))
    for parallel, seed in (ep, None), (TensorParallel(job.group), 0):
        local = local_weights(job, parallel, all_weights(12, width=job.size * WIDTH) if seed == 0 else weights)
        x, routing, _ = tokens_of(job, 9, 12, seed=seed)
        whole = parallel.experts(x, routing, local, batch_invariant=True)
        part = parallel.experts(x[3:8], [tensor[3:8] for tensor in routing], local, batch_invariant=True)
        with job.checking(repr(parallel)):
            assert_same_bits(part, to_numpy(whole)[3:8])


@scenario
def updates_in_place_reach_every_rank(job):
    x, routing, host = tokens_of(job, 32, 12)
    for quantization in formats_of(job):
        ep, new = ExpertParallel(12, job.group), all_weights(12, seed=1)
        local = local_weights(job, ep, all_weights(12, quantization))
        ep.experts(x, routing, local, capacity=32)
        update_weights(local, local_weights(job, ep, new))
        expected = new.quantize(quantization) if quantization else new
        check_result(job, ep.experts(x, routing, local, capacity=32), host, expected, quantization)


@scenario
def tensor_parallel_equals_one_process(job):
    tp = TensorParallel(job.group)
    x, routing, host = tokens_of(job, 32, 4, seed=0)
    with job.raises(ValueError, "the number of tokens is 31 on rank 1"):
        count = 31 if job.rank == 1 else 32
        tp.experts(x[:count], [part[:count] for part in routing], local_weights(job, tp, all_weights(4)))
    for quantization in formats_of(job):
        weights = all_weights(4, quantization, width=192 * job.size + 64 * (job.size % 2), biases=True)
        local = local_weights(job, tp, weights)
        check_result(job, tp.experts(x, routing, local), host, weights, quantization)
    with job.checking():
        assert tuple(tp.experts(*tokens_of(job, 0, 4)[:2], local).shape) == (0, H)


def write_checkpoint(folder, router, weights):
    from safetensors.numpy import save_file

    tensors = {"gate.weight": router}
    stacks = {
        "weight": (weights.gate_up, weights.down),
        "weight_scale_inv": (weights.gate_up_scale, weights.down_scale),
    }
    for kind, (gate_up, down) in stacks.items():
        for expert in range(0 if down is None else len(down)):
            for name, matrix in zip(("gate", "up", "down"), (*np.split(gate_up[expert], 2), down[expert]), strict=True):
                tensors[f"experts.{expert}.{name}_proj.{kind}"] = matrix
    save_file({f"model.layers.0.mlp.{name}": t for name, t in tensors.items()}, f"{folder}/model.safetensors")
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 1, "hidden_size": H, "moe_intermediate_size": WIDTH}
    config |= {"num_experts": len(router), "num_experts_per_tok": K, "norm_topk_prob": True}
    if weights.quantization:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    Path(folder, "config.json").write_text(json.dumps(config))


@scenario
def a_layer_loads_its_own_experts_and_records_logical_ids(job):
    for quantization in formats_of(job):
        if quantization != "int8":  # checkpoints do not come in it
            check_layers(job, all_weights(12, quantization))


def check_layers(job, weights):
    target = job.target
    router = (np.random.default_rng(0).standard_normal((12, H)) / 16).astype("bfloat16")
    ep = ExpertParallel(12, job.group, rebalance(range(12), 12 + job.size, job.size))
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(folder, router, weights)
        layer, split = (
            mh.MoELayer.from_pretrained(folder, 0, target.framework, str(target.device), parallel=parallel)
            for parallel in (ep, TensorParallel(job.group))
        )

    def inputs(count, seed):
        x, _, (host, _) = tokens_of(job, count, 12, seed=seed)
        return x, (host, mh.route(host.astype("float32") @ router.astype("float32").T, layer.config))

    x, host = inputs(0 if job.rank == 0 else 32, job.rank)
    record = target.tensor(np.full((len(host[0]), K), -1), "int32")
    check_result(job, layer(x, record=record), host, weights, "exact")
    ep.apply_placement(rebalance(range(12, 0, -1), 12 + job.size, job.size), layer.weights)
    check_result(job, layer.as_module()(x, capacity=40, replay_ids=record), host, weights, "moved and replayed")
    with job.checking():
        assert layer.weights.num_experts == 12 // job.size + 1
        assert to_numpy(record).tolist() == host[1].ids.tolist()
    x, host = inputs(32, 0)
    check_result(job, split(x), host, weights, "tensor parallel")


@scenario
def latent_experts_chosen_by_token_id_equal_one_process(job):
    target, rng, weights = job.target, np.random.default_rng(0), all_weights(12, dtype="float32")
    wide = H + 64  # of x, while the ranks exchange rows of H
    shapes = {
        "router_weight": (12, wide),
        "to_latent": (H, wide),
        "from_latent": (wide, H),
        "from_latent_bias": (wide,),
    }
    parts = {name: target.tensor(rng.standard_normal(shape) / 16, "float32") for name, shape in shapes.items()}
    parts |= {"config": mh.RouterConfig(K), "token_experts": target.tensor(random_routing(50, 12, K).ids)}
    whole = mh.MoELayer(weights=target.weights(weights), **parts)
    for parallel, seed in ((ExpertParallel(12, job.group), job.rank), (TensorParallel(job.group), 0)):
        rng = np.random.default_rng(seed)
        x, ids = target.tensor(rng.standard_normal((9, wide)), "float32"), target.tensor(rng.integers(0, 50, 9))
        layer = mh.MoELayer(weights=local_weights(job, parallel, weights), parallel=parallel, **parts)
        with job.raises(ValueError, "token_ids is None"):
            layer(x, token_ids=ids if job.rank else None)
        y = layer(x, token_ids=ids)
        with job.checking(type(parallel).__name__):
            assert_close(y, to_numpy(whole(x, token_ids=ids)))


@scenario
def pytorch_s_collectives_work_without_staging(job):
    """The path of every PyTorch backend but gloo, which can take it too for tensors on the CPU."""
    if job.target.framework == "torch" and job.target.platform == "cpu":
        ep, weights = ExpertParallel(12, job.group), all_weights(12)
        ep._group._host_only = False
        x, routing, host = tokens_of(job, 3 * job.rank, 12)
        for capacity in None, 9:
            check_result(job, ep.experts(x, routing, local_weights(job, ep, weights), capacity=capacity), host, weights)


def paddle_transport(job, transport):
    """A stand-in for the `alltoall_single` that gloo lacks, with the refusals of a real transport."""

    def alltoall_single(*, out_tensor, in_tensor, in_split_sizes, out_split_sizes, group):
        if transport == "bkcl":  # before Paddle 3.3, at best equal splits
            raise RuntimeError("ProcessGroupBKCL does not support all_to_all")
        for tensor, sizes in (in_tensor, in_split_sizes), (out_tensor, out_split_sizes):
            assert (len(sizes), sum(sizes)) == (job.size, tensor.shape[0])
            if 0 in sizes:  # NCCL's in 2.6, and a custom device's, cut a DenseTensor::Slice for each peer
                raise IndexError("The start row index must be less than the end row index.")
        moved = wrap_group(job.group, "paddle").all_to_all(in_tensor, in_split_sizes, out_split_sizes, 1 << 20)
        job.target.fw.copy_into(out_tensor, moved)

    return mock.patch("paddle.distributed.alltoall_single", side_effect=alltoall_single)


@scenario
def paddle_s_device_transports_get_only_what_they_take(job):
    if job.target.framework != "paddle":
        return
    weights = all_weights(12)
    for transport in "nccl", "bkcl":
        group = job.group or sys.modules["paddle"].distributed.get_group(0)
        with mock.patch.object(type(group), "backend", transport), mock.patch(f"{PADDLE_GROUP}._RELEASE", (2, 6)):
            ep = ExpertParallel(12, job.group)
        local = local_weights(job, ep, weights)
        with paddle_transport(job, transport) as exchange:
            for counts, ids in (
                ([0, 3, 0, 0], None),
                ([5, 1, 2, 1], [12 // job.size, -1]),
                ([0] * 4, None),
                ([4] * 4, [0, 11]),
            ):
                x, routing, host = tokens_of(job, counts[job.rank], 12, ids=ids)
                check_result(job, ep.experts(x, routing, local), host, weights, f"{transport}, {counts}")
            ep.apply_placement(np.roll(range(12), 12 // job.size), local)
            check_result(job, ep.experts(x, routing, local, capacity=4), host, weights, f"{transport}, moved")
        with job.checking(transport):
            assert exchange.call_count == (12 if transport == "nccl" else 0)


@scenario
def the_gpu_runs_cuda_kernels(job):
    if job.target.platform == "cuda":
        ep = ExpertParallel(12, job.group)
        received = ep.dispatch(*tokens_of(job, 8, 12)[:2], capacity=8)
        with job.checking():
            for quantization in formats_of(job):
                local = local_weights(job, ep, all_weights(12, quantization))
                assert mh.explain(mh.experts, received.x, received.routing, local).backend == "cuda"
