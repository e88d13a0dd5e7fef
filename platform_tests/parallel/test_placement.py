import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_hal.parallel import Placement, rebalance


def assert_valid(placement, experts, slots, ranks):
    held = [placement.experts_of(rank) for rank in range(ranks)]
    assert sorted(set(placement)) == list(range(experts))
    assert [len(row) for row in held] == [len(run) for run in np.array_split(np.arange(slots), ranks)]
    assert all(len(set(row)) == len(row) for row in held)


def test_a_hot_expert_is_never_twice_on_a_rank():
    placement = rebalance([100, 1, 1, 1], 6, 2)
    assert_valid(placement, 4, 6, 2)
    assert list(placement).count(0) == 2
    assert placement.rank_loads([100, 1, 1, 1]).tolist() == [51.5, 51.5]


@settings(deadline=None)
@given(
    st.lists(st.sampled_from([0, 1e-300, 1, 3, 1e6, 1e308]) | st.integers(0, 99), min_size=1, max_size=12), st.data()
)
def test_any_loads_give_a_valid_and_repeatable_placement(loads, data):
    ranks = data.draw(st.integers(1, 7))
    slots = data.draw(st.integers(len(loads), len(loads) * ranks))
    placement = rebalance(loads, slots, ranks)
    assert_valid(placement, len(loads), slots, ranks)
    assert placement == rebalance(np.array(loads, float), slots, ranks)


@pytest.mark.parametrize("seed", range(5))
def test_it_comes_close_to_the_best_split(seed):
    loads = np.random.default_rng(seed).lognormal(size=12)
    best = min(
        max(loads[list(half)].sum(), loads.sum() - loads[list(half)].sum())
        for half in itertools.combinations(range(12), 6)
    )
    assert rebalance(loads, 12, 2).rank_loads(loads).max() <= 1.03 * best


def test_replicas_even_out_256_skewed_experts_on_32_ranks():
    loads = 1e6 / np.arange(1, 257)
    placement = rebalance(loads, 288, 32)
    assert_valid(placement, 256, 288, 32)
    assert rebalance(loads, 256, 32).imbalance(loads) > 5 > 1.02 > placement.imbalance(loads)


def test_loads_may_be_a_tensor(target):
    for dtype in "int32", "int64", "bfloat16", "float32":
        assert rebalance(target.tensor([9, 1, 4, 1], dtype), 6, 2) == rebalance([9, 1, 4, 1], 6, 2)


def test_a_placement_reads_as_its_slots_and_gives_fastdeploy_s_tables():
    placement = Placement([0, 1, 2, 3, 0, 2], 2)
    assert np.asarray(placement).tolist() == [0, 1, 2, 3, 0, 2]
    assert (placement.num_experts, placement.slots_of(1), placement.experts_of(1)) == (4, range(3, 6), (3, 0, 2))
    slots, counts = placement.replica_tables()
    assert slots.tolist() == [[0, 4, -1], [1, -1, -1], [2, 5, -1], [3, -1, -1]]
    assert counts.tolist() == [2, 1, 2, 1]
    assert placement.imbalance([8, 0, 2, 2]) == pytest.approx(7 / 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rebalance([1, 2, 3], 2, 2), "num_slots is 2; expected 3 to 6"),
        (lambda: rebalance([1, 2, 3], 7, 2), "num_slots is 7; expected 3 to 6"),
        (lambda: rebalance([1, -2], 2, 2), r"loads\[1\] is -2"),
        (lambda: rebalance([np.nan, 1], 2, 2), r"loads\[0\] is nan"),
        (lambda: rebalance([], 2, 2), r"loads has shape \[0\]"),
        (lambda: rebalance([[1, 2]], 2, 2), r"loads has shape \[1, 2\]"),
        (lambda: rebalance(["a"], 1, 1), "loads has dtype"),
        (lambda: rebalance([1, 2], 2, 0), "num_ranks is 0"),
        (lambda: rebalance([1, 2], 2.0, 1), "num_slots is 2.0"),
        (lambda: Placement([0, 2], 1), "no slot for expert 1"),
        (lambda: Placement([0, -1], 1), "holds -1"),
        (lambda: Placement([0.0], 1), "dtype float64"),
        (lambda: Placement([0, 1], 2).experts_of(2), "rank is 2"),
        (lambda: Placement([0, 1], 2).imbalance([1]), "loads has 1 entries"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
