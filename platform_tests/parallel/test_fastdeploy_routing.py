from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import moe_hal as mh
from moe_hal.integrations import fastdeploy as fd
from moe_hal.integrations.fastdeploy import _routing
from moe_hal.parallel import Placement, rebalance
from moe_hal.testing import Target, assert_routing, assert_same_bits, reference, to_numpy

DEEPSEEK = mh.RouterConfig(8, "sigmoid", 8, 4, renormalize=True, scale=2.5)
LOGITS = np.random.default_rng(0).standard_normal((65, 256), np.float32)
BIAS = 0.1 * np.random.default_rng(1).standard_normal((1, 256), np.float32)
PLACEMENT = rebalance(np.exp(30 * BIAS[0]), 288, 32)


@pytest.fixture(autouse=True)
def switch_off(monkeypatch):
    monkeypatch.delenv("FD_USE_PHI_MOE_TOPK", raising=False)


def check_three_results(results, logits, config, bias):
    scores, weights, ids = map(to_numpy, results)
    assert (scores.dtype, weights.dtype, ids.dtype) == (np.float32, np.float32, np.int64)
    assert_routing(mh.Routing(weights, ids.astype(np.int32)), logits, config, bias=bias)
    dense = np.zeros(tuple(logits.shape), np.float32)
    dense[np.arange(len(ids))[:, None], ids] = weights
    assert_same_bits(scores, dense)


def tables_on(target, placement):
    """The three tables, and the statistics again. They start at 1, to tell adding from overwriting."""
    stats = target.tensor(np.ones(placement.num_experts), "int32")
    return (*map(target.tensor, placement.replica_tables()), stats), stats


def layer_on(target, fuse=False, tables=None, **attributes):
    manager = tables and SimpleNamespace(get_ep_rank_to_expert_id_list_by_layer={1: (None, *tables)}.get)
    defaults = {"topk_method": "noaux_tc", "n_group": 8, "topk_group": 4, "top_k": 8, "routed_scaling_factor": 2.5}
    return SimpleNamespace(
        **{**defaults, "gate_correction_bias": target.tensor(BIAS), **attributes},
        layer_idx=1,
        redundant_table_manger=manager,
        fd_config=SimpleNamespace(scheduler_config=SimpleNamespace(enable_moe_scores_elementwise_fuse=fuse)),
    )


@pytest.mark.parametrize("tokens", [0, 65])
@pytest.mark.parametrize("renormalize", [False, True])
def test_every_entry_point_gives_the_three_results(target, tokens, renormalize, monkeypatch):
    config = mh.RouterConfig(8, "sigmoid", 8, 4, renormalize=renormalize, scale=2.5)
    logits, bias = target.tensor(LOGITS[:tokens], "bfloat16"), target.tensor(BIAS)
    check_three_results(fd.grouped_topk(logits, bias, 8, 4, 8, renormalize, 2.5), logits, config, bias)
    scores = (1 / (1 + np.exp(-to_numpy(logits).astype(np.float64)))).astype(np.float32)
    inputs = target.tensor(scores), target.tensor(scores + BIAS)
    check_three_results(fd.noaux_tc(*inputs, 8, 4, 8, renormalize, 2.5), logits, config, bias)
    assert_same_bits(inputs[0], scores)
    for switch, fused in ("0", False), ("0", True), ("1", False), ("1", True):
        monkeypatch.setenv("FD_USE_PHI_MOE_TOPK", switch)
        results = fd.get_moe_scores(logits, 8, 4, 8, 2.5, bias, renormalize, use_fused_cast=fused)
        check_three_results(results, logits, config, bias)


@pytest.mark.parametrize("groups", [0, -1])
def test_no_groups_means_one(groups):
    results = fd.get_moe_scores(LOGITS, groups, groups, 8, 1.0, BIAS[0])
    check_three_results(results, LOGITS, mh.RouterConfig(8, "sigmoid"), BIAS)


def test_the_switch_is_read_at_each_call_and_by_this_module_alone(target, monkeypatch):
    logits, bias = target.tensor(np.zeros((1, 256)), "float32"), target.tensor(BIAS)

    def first_weight(renormalize):
        results = fd.get_moe_scores(logits, 8, 4, 8, 2.5, bias, renormalize, topk_reduce_func=lambda w: w[:, :1] * 4)
        assert to_numpy(results[0]).max() == to_numpy(results[1])[0, 0]
        return to_numpy(results[1])[0, 0]

    assert first_weight(True) == 2.5 / 8
    monkeypatch.setenv("FD_USE_PHI_MOE_TOPK", "1")
    assert (first_weight(True), first_weight(False)) == (2.5 / 4, 2.5 / 2)
    monkeypatch.setenv("FD_USE_PHI_MOE_TOPK", "yes")
    with pytest.raises(ValueError, match="FD_USE_PHI_MOE_TOPK is 'yes'"):
        first_weight(True)
    assert to_numpy(mh.route(logits, DEEPSEEK, bias=bias).weights)[0, 0] == 2.5 / 8


@pytest.mark.parametrize(("logit", "weight"), [(-20, 0.125), (-50, 0.0167093), (-120, 0)])
def test_with_no_function_the_switch_divides_by_the_sum_plus_1e_20(target, logit, weight, monkeypatch):
    monkeypatch.setenv("FD_USE_PHI_MOE_TOPK", "1")
    logits = target.tensor(np.full((2, 256), logit), "float32")
    weights = fd.get_moe_scores(logits, 8, 4, 8, 2.5, target.tensor(BIAS), True, topk_reduce_func=None)[1]
    np.testing.assert_allclose(to_numpy(weights), 2.5 * weight, rtol=1e-5)


def test_redundancy_tables_give_physical_ids_and_logical_statistics(target):
    logits, bias = target.tensor(LOGITS), target.tensor(BIAS)
    tables, stats = tables_on(target, PLACEMENT)
    scores, weights, logical = map(to_numpy, fd.get_moe_scores(logits, 8, 4, 8, 2.5, bias, True))
    first, again = (fd.get_moe_scores(logits, 8, 4, 8, 2.5, bias, True, *tables, 33) for _ in range(2))
    idle = fd.get_moe_scores(target.tensor(LOGITS[:0]), 8, 4, 8, 2.5, bias, True, *tables, 33)
    assert_same_bits(first[0], scores)
    assert_same_bits(first[1], weights)
    assert_same_bits(first[2], again[2])
    assert_same_bits(np.array(PLACEMENT)[to_numpy(first[2])], logical)
    assert_same_bits(idle[2], logical[:0])
    loads = np.bincount(logical.ravel(), minlength=256)
    assert to_numpy(stats).tolist() == (1 + 2 * loads).tolist()
    fair_share = (loads / np.bincount(PLACEMENT))[list(PLACEMENT)]
    assert np.abs(np.bincount(to_numpy(first[2]).ravel(), minlength=288) - fair_share).max() < 1


def test_statistics_reach_the_tensor_that_fastdeploy_slices_per_layer(target):
    every_layer = target.tensor(np.zeros((2, 256)), "int32")
    stats = every_layer[1]
    if target.fw.pointer(stats) != target.fw.pointer(every_layer) + 4 * 256:
        pytest.skip("slices are copies on this device")
    tables = map(target.tensor, PLACEMENT.replica_tables())
    fd.get_moe_scores(target.tensor(LOGITS), 8, 4, 8, 2.5, target.tensor(BIAS), True, *tables, stats)
    assert to_numpy(every_layer).sum(1).tolist() == [0, 8 * len(LOGITS)]


def test_counts_that_do_not_match_the_table_stay_inside_it(target):
    slots, counts = np.int32([[0, -1], [1, 2]]), np.int32([0, 99])
    logits, bias = target.tensor(np.zeros((6, 2)), "float32"), target.tensor([1, 0], "float32")
    ids = to_numpy(fd.get_moe_scores(logits, 1, 1, 2, 1.0, bias, False, target.tensor(slots), target.tensor(counts))[2])
    assert np.bincount(ids.ravel()).tolist() == [6, 3, 3]


@pytest.mark.parametrize("redundant", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_moe_select_fuses_only_on_cuda_when_asked_and_to_the_same_result(target, redundant, dtype, monkeypatch):
    kernels, results, statistics = [], [], []

    def route(*args, **kwargs):
        kernels.append(mh.explain(mh.route, *args, **kwargs).kernel)
        return mh.route(*args, **kwargs)

    monkeypatch.setattr(_routing, "route", route)
    logits = target.tensor(LOGITS, dtype)
    for fuse in False, True:
        tables, stats = tables_on(target, PLACEMENT)
        results.append(fd.moe_select(layer_on(target, fuse, tables if redundant else None), logits))
        statistics.append(stats)
    assert [kernel == "fused_noaux_tc" for kernel in kernels] == [False, target.platform == "cuda"]
    (ids, weights), (fused_ids, fused_weights) = results
    assert_same_bits(fused_ids, ids)
    assert_same_bits(*statistics)
    np.testing.assert_allclose(to_numpy(fused_weights), to_numpy(weights), rtol=2e-6)
    logical = np.array(PLACEMENT)[to_numpy(ids)] if redundant else to_numpy(ids)
    assert to_numpy(ids).dtype == np.int64
    assert_routing(mh.Routing(to_numpy(weights), logical.astype(np.int32)), logits, DEEPSEEK, bias=BIAS)


@pytest.mark.parametrize("fuse", [False, True])
def test_captured_routing_counts_every_replay(target, capture, assign, fuse):
    (tables, stats), logits, bias = tables_on(target, PLACEMENT), target.tensor(LOGITS), target.tensor(BIAS)
    step = capture(lambda: fd.get_moe_scores(logits, 8, 4, 8, 2.5, bias, True, *tables, use_fused_cast=fuse))
    assign(logits, LOGITS[::-1])
    step()
    scores, weights, ids = step()
    check_three_results((scores, weights, np.array(PLACEMENT)[to_numpy(ids)]), logits, DEEPSEEK, bias)
    loads = np.bincount(reference.route(LOGITS, DEEPSEEK, bias=BIAS).ids.ravel(), minlength=256)
    assert to_numpy(stats).tolist() == (1 + 3 * loads).tolist()


def test_moe_select_records_logical_ids_and_replays_them(target):
    tables, stats = tables_on(target, Placement([0, 1, 2, 3, 0, 2], 2))
    layer = layer_on(target, tables=tables, topk_method="greedy", top_k=2, gate_correction_bias=None)
    recorded = []
    ids, _ = fd.moe_select(layer, target.tensor([[3, 0, 2, 1]] * 2, "float32"), record=recorded.append)
    assert to_numpy(ids).tolist() == [[0, 2], [4, 5]]
    assert to_numpy(recorded[0]).tolist() == [[0, 2], [0, 2]]

    replay_ids = target.tensor([[0, 3], [-1, 1]])
    ids, weights = fd.moe_select(layer, target.tensor([[0, 1, 2, 3]] * 2, "float32"), replay_ids=replay_ids)
    assert to_numpy(ids).tolist() in ([[0, 3], [-1, 1]], [[4, 3], [-1, 1]])
    np.testing.assert_allclose(to_numpy(weights), [[0.047426, 0.952574], [0, 1]], atol=1e-6)
    assert to_numpy(stats).tolist() == [4, 2, 3, 2]


def test_autograd_is_ignored(target, track_gradients):
    logits, bias = target.tensor(LOGITS), target.tensor(BIAS)
    expected = fd.get_moe_scores(logits, 8, 4, 8, 2.5, bias, True)[1]
    track_gradients(logits, bias)
    results = [
        fd.get_moe_scores(logits, 8, 4, 8, 2.5, bias, True),
        fd.grouped_topk(logits, bias, 8, 4, 8, True, 2.5),
        fd.noaux_tc(target.fw.sigmoid(logits), target.fw.sigmoid(logits) + bias, 8, 4, 8, True, 2.5),
        fd.moe_select(layer_on(target, gate_correction_bias=bias), logits),
    ]
    for result in results:
        assert not any(map(target.fw.needs_grad, result))
        np.testing.assert_allclose(to_numpy(result[1]), to_numpy(expected), rtol=2e-6)


@pytest.mark.parametrize("renormalize", [False, True])
def test_softmax_selection_takes_three_axes_and_any_shape_of_bias(target, renormalize):
    logits, bias = target.tensor(LOGITS.reshape(5, 13, 256)), target.tensor(BIAS.reshape(2, 128))
    ids, weights = map(to_numpy, fd.moe_topk_select(logits, bias, 8, renormalize, True))
    assert ids.dtype == np.int64
    assert_routing((weights, ids.astype(np.int32)), LOGITS, mh.RouterConfig(8, renormalize=renormalize), bias=BIAS)

    tables, stats = tables_on(target, PLACEMENT)
    physical, same = fd.moe_redundant_topk_select(logits, *tables, bias, 8, renormalize, False, 33)
    assert_same_bits(np.array(PLACEMENT)[to_numpy(physical)], ids)
    assert_same_bits(same, weights)
    assert to_numpy(stats).tolist() == (1 + np.bincount(ids.ravel(), minlength=256)).tolist()


def test_tables_for_other_experts_pass_only_where_fastdeploy_never_reads_them(monkeypatch):
    warned, tables = [], [np.ones(4, np.int32)] * 3
    monkeypatch.setattr(_routing, "warn_once", lambda topic, message: warned.append(message))
    ids, _ = fd.moe_redundant_topk_select(LOGITS, *tables, None, 8, False)
    assert_same_bits(ids, fd.moe_topk_select(LOGITS, None, 8, False)[0])
    assert warned == ["the tables are for 4 experts, not 256, so the ids are logical"]
    with pytest.raises(ValueError, match="expert_id_to_ep_rank_array has shape"):
        fd.moe_redundant_topk_select(LOGITS, *tables, None, 8, True)


def test_noaux_tc_redundant_takes_its_tables_as_columns(target):
    scores, (slots, counts) = 1 / (1 + np.exp(-LOGITS)), PLACEMENT.replica_tables()
    inputs, stats = (target.tensor(scores), target.tensor(scores + BIAS)), target.tensor(np.ones((256, 1)), "int32")
    tables = target.tensor(slots), target.tensor(counts[:, None]), stats
    dense, weights, physical, updated = fd.noaux_tc_redundant(*inputs, *tables, 8, 4, 8, True, 2.5, 33)
    logical = np.array(PLACEMENT)[to_numpy(physical)]
    check_three_results((dense, weights, logical), LOGITS, DEEPSEEK, BIAS)
    assert updated is stats
    assert to_numpy(stats)[:, 0].tolist() == (1 + np.bincount(logical.ravel(), minlength=256)).tolist()


def test_a_hook_that_names_topk_ids_gets_them_by_name():
    def save(buffer, topk_ids, layer_idx):
        buffer[layer_idx] = topk_ids

    buffer, layer = {}, layer_on(Target("numpy"))
    ids, _ = fd.moe_select(layer, LOGITS, record=partial(save, buffer=buffer, layer_idx=3))
    assert buffer[3].tolist() == ids.tolist()


def test_bad_input_is_named():
    slots, counts = PLACEMENT.replica_tables()
    usual = LOGITS, 8, 4, 8, 2.5, BIAS, True
    for call, message in [
        (lambda: fd.get_moe_scores(LOGITS, 8, 4, 8, 2.5, None), "e_score_correction_bias is None"),
        (lambda: fd.get_moe_scores(LOGITS, 7, 4, 8, 2.5, BIAS), "n_group is 7"),
        (lambda: fd.get_moe_scores(LOGITS, 8.0, 4, 8, 2.5, BIAS), "n_group is 8.0"),
        (lambda: fd.get_moe_scores([0.0], 8, 4, 8, 2.5, BIAS), "gating_output is a list"),
        (lambda: fd.get_moe_scores(*usual, slots), "expert_in_rank_num_list is a NoneType"),
        (lambda: fd.get_moe_scores(*usual, slots[:8], counts), "expert_id_to_ep_rank_array has shape"),
        (
            lambda: fd.get_moe_scores(*usual, slots, counts, np.zeros(288, int)),
            "tokens_per_expert_stats_list has shape",
        ),
        (lambda: fd.noaux_tc(LOGITS, None, 8, 4, 8, True, 2.5), "scores_with_bias is a NoneType"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
