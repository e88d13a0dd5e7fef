import dataclasses

import numpy as np
import pytest

import moe_hal as mh
from moe_hal.integrations.fastdeploy import get_moe_scores
from moe_hal.parallel import ExpertParallel
from moe_hal.rl import RoutingRecord, update_weights
from moe_hal.testing import assert_close, assert_same_bits, random_routing, random_weights, to_numpy

E, H, WIDTH, K = 8, 256, 128, 2


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def trainer_s_routing(target, logits, bias):
    """DeepSeek-V3's router as a trainer writes it, in the framework's own ops: 8 of 256, from 4 groups of 8."""
    framework = pytest.importorskip(target.framework)
    scores = framework.nn.functional.sigmoid(target.fw.cast(logits, "float32"))
    groups = (scores + bias).reshape([-1, 8, 32])
    group_scores = framework.topk(groups, 2)[0].sum(-1)
    is_dropped = group_scores < framework.topk(group_scores, 4)[0][:, -1:]
    choice = groups - 100 * target.fw.cast(is_dropped, "float32").unsqueeze(-1)
    ids = framework.topk(choice.reshape([-1, 256]), 8)[1]
    weights = scores.gather(1, ids) if target.framework == "torch" else framework.take_along_axis(scores, ids, 1)
    return weights / trainer_s_sum(weights) * 2.5, ids


def trainer_s_sum(weights):
    return weights.sum(-1).unsqueeze(-1) + 1e-20


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("tokens", [1, 77])
def test_unfused_routing_has_the_trainer_s_bits(target, dtype, tokens, monkeypatch):
    if target.framework == "numpy":
        pytest.skip("no trainer runs on NumPy")
    logits, bias = target.tensor(normal(0, tokens, 256), dtype), target.tensor(0.1 * normal(1, 256))
    weights, ids = trainer_s_routing(target, logits, bias)
    config = mh.RouterConfig(
        8, "sigmoid", 8, 4, renormalize=True, scale=2.5, topk_reduce_func=trainer_s_sum, fused=False
    )
    monkeypatch.setenv("FD_USE_PHI_MOE_TOPK", "1")
    for ours in (
        mh.route(logits, config, bias=bias),
        mh.route(logits, config, bias=bias, replay_ids=ids),
        get_moe_scores(logits, 8, 4, 8, 2.5, bias, True, topk_reduce_func=trainer_s_sum)[1:],
        get_moe_scores(logits, 8, 4, 8, 2.5, bias, True)[1:],
    ):
        assert to_numpy(ours[1]).tolist() == to_numpy(ids).tolist()
        assert_same_bits(ours[0], weights)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64"])
def test_a_captured_step_records_to_its_positions_and_skips_padding(target, capture, assign, dtype):
    expected = np.full((6, 3, 8), 7, dtype)
    record = RoutingRecord(target.tensor(expected), 256)
    address = target.fw.pointer(record.buffer)
    logits, positions = target.tensor(normal(0, 4, 256)), target.tensor([-1] * 4)
    config, write = mh.RouterConfig(8), record.recorder(1, positions)
    step = capture(lambda: write(mh.route(logits, config).ids))
    for seed, places in enumerate([[5, 0, -1, -1], [-1, -1, -1, -1], [6, 3, 2**32 + 1, 2], [-1, 4, 1, 5]]):
        assign(logits, normal(seed, 4, 256))
        assign(positions, places)
        step()
        ids, is_real = np.argsort(-normal(seed, 4, 256))[:, :8], np.isin(places, range(6))
        expected[np.array(places)[is_real], 1] = ids[is_real]
        assert_same_bits(record.buffer, expected)
        assert_same_bits(record.read(1, positions), np.where(is_real[:, None], ids, -1).astype(np.int32))
    assert target.fw.pointer(record.buffer) == address


@pytest.mark.parametrize(("dtype", "experts"), [("uint8", 256), ("uint8", 255), ("int16", 256), ("int64", 256)])
@pytest.mark.parametrize("top_k", [1, 8, 10])
def test_a_skipped_slot_reads_back_as_skipped(target, capture, assign, dtype, experts, top_k):
    rng, expected = np.random.default_rng(0), np.zeros((6, top_k), np.int32)
    record = RoutingRecord(target.tensor(np.zeros((6, 2, top_k)), dtype), experts)
    ids, positions = target.tensor(np.zeros((4, top_k)), "int64"), target.tensor([-1] * 4)
    step = capture(lambda: record.write(1, positions, ids))
    for places in [0, 1, 2, 5], [2, -1, 4, 0], [-1] * 4, [5, 4, 3, -1]:
        values = rng.choice([-1, -1, 0, 254, 255, 255, 256, 300, 2**16 + 1, 2**32 + 1], (4, top_k))
        assign(ids, values)
        assign(positions, places)
        step()
        for place, row in zip(places, values, strict=True):
            if place >= 0:
                expected[place] = np.where(row < experts, row, -1)
        assert_same_bits(record.read(1, target.tensor(range(6))), expected)
        assert not to_numpy(record.read(0, target.tensor(range(6)))).any()


def test_a_layer_never_records_a_skipped_slot_as_an_expert(target):
    def recorded(experts, replay_ids):
        weights = target.weights(random_weights(experts, 4, 4))
        layer = mh.MoELayer(target.tensor(normal(0, experts, 4)), mh.RouterConfig(3), weights)
        record = target.tensor(np.zeros((1, 3)), "uint8")
        layer(target.tensor(normal(1, 1, 4)), replay_ids=target.tensor([replay_ids]), record=record)
        return to_numpy(record).tolist()[0]

    assert recorded(200, [-1, 300, 7]) == [255, 255, 7]
    with pytest.raises(TypeError, match="no value for a slot that the given ids skip"):
        recorded(256, [-1, 255, 7])


def test_no_tokens_record_nothing(target):
    record, positions = RoutingRecord(target.tensor(np.ones((2, 1, K)), "int32"), E), target.tensor([], "int64")
    record.write(0, positions, target.tensor(np.zeros((0, K)), "int32"))
    assert tuple(record.read(0, positions).shape) == (0, K)
    assert to_numpy(record.buffer).all()


def test_a_captured_layer_records_logical_ids_and_replays_them(target, capture, assign):
    weights, router = target.weights(random_weights(E, H, WIDTH, "bfloat16")), target.tensor(normal(0, E, H) / 16)
    ep, config = ExpertParallel(E, placement=[*range(E)[::-1], 0, 2, 2, 5]), mh.RouterConfig(K, renormalize=True)
    rollout, trainer = mh.MoELayer(router, config, ep.shard(weights), parallel=ep), mh.MoELayer(router, config, weights)
    record = RoutingRecord(target.tensor(np.zeros((8, 1, K)), "int32"), E)
    x, positions = target.tensor(normal(1, 4, H), "bfloat16"), target.tensor([0, 1, 2, 3])
    step = capture(lambda: rollout(x, record=record.recorder(0, positions), capacity=4))
    assign(x, normal(2, 4, H))
    assign(positions, [7, 6, 5, 4])
    y = to_numpy(step()).copy()
    chosen = to_numpy(trainer.route(x).ids)
    assert_same_bits(to_numpy(record.buffer)[[7, 6, 5, 4], 0], chosen)
    assert_close(trainer(x, replay_ids=record.read(0, positions)), y)

    assign(router, normal(3, E, H) / 16)  # training has moved on
    assert to_numpy(trainer.route(x).ids).tolist() != chosen.tolist()
    assert_same_bits(trainer.route(x, replay_ids=record.read(0, positions)).ids, chosen)


def test_a_captured_graph_follows_updates_in_place(target, capture, quantization):
    def fresh(trained):
        weights = target.weights(trained)
        return weights.quantize(quantization) if quantization else weights

    trained = random_weights(E, H, WIDTH, "bfloat16")
    served, x = fresh(trained), target.tensor(normal(0, 32, H), "bfloat16")
    host = random_routing(32, E, K)
    routing, addresses = [target.tensor(part) for part in host], [*map(target.fw.pointer, served.tensors().values())]
    step = capture(lambda: mh.experts(x, routing, served))
    for _ in range(2):
        before = to_numpy(step()).copy()
        trained.down[1] *= 2
        update_weights(served, target.weights(trained))
        after = to_numpy(step())
        assert_same_bits(after, mh.experts(x, routing, fresh(trained)))
        assert (after != before).any(1).tolist() == (host.ids == 1).any(1).tolist()
    assert [*map(target.fw.pointer, served.tensors().values())] == addresses


def test_an_update_that_does_not_fit_writes_nothing():
    weights, new = random_weights(2, 8, 4), random_weights(2, 8, 4, seed=1)
    for wrong, message in [
        (random_weights(2, 8, 4, layout="in_out"), "new.layout is 'in_out'"),
        (dataclasses.replace(new, interleaved=True), "new.interleaved is True"),
        (random_weights(2, 8, 4, seed=1, biases=True), "only one of weights and new has gate_up_bias"),
        (random_weights(3, 8, 4), r"new.gate_up has shape \[3, 8, 8\]"),
        (new.quantize("int8"), "new is int8; expected floats"),
        (new.down, "new is a ndarray"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            update_weights(weights, wrong)
    assert_same_bits(weights.gate_up, random_weights(2, 8, 4).gate_up)


@pytest.mark.parametrize(
    "recipe",
    [
        {"format": "fp8_block", "power_of_two_scales": True},
        {"format": "fp8_tensor"},
        {"format": "int8", "group_size": 64},
        {"format": "int4", "group_size": 32, "zero_point": True},
        {"format": "int4", "group_size": None},
        {"format": "mxfp4"},
        {"format": "nvfp4"},
    ],
    ids=lambda recipe: "-".join(map(str, recipe.values())),
)
def test_floats_are_quantised_as_the_weights_were(target, recipe):
    if "fp8" in recipe["format"] and not target.fw.has_dtype("float8_e4m3fn"):
        pytest.skip("needs FP8 tensors")
    old, new = (target.weights(random_weights(2, 128, 128, "bfloat16", layout="in_out", seed=seed)) for seed in (0, 1))
    served, expected = old.quantize(**recipe), new.quantize(**recipe)
    for source in new, expected:
        update_weights(served, old)
        update_weights(served, source)
        for name, tensor in expected.tensors().items():
            assert_same_bits(getattr(served, name), tensor)


def test_quantised_weights_must_have_been_quantised_alike():
    floats = random_weights(2, 128, 128, "bfloat16")
    fp8, int4 = floats.quantize("fp8_block"), floats.quantize("int4")
    wide = {name: tensor.astype("float32") for name, tensor in int4.tensors().items() if name.endswith("scale")}
    for weights, new, message in [
        (fp8, floats.quantize("fp8_block", power_of_two_scales=True), "new.power_of_two_scales is True"),
        (floats.quantize("fp8_block", power_of_two_scales=True), fp8, "new.power_of_two_scales is False"),
        (floats.quantize("int8"), floats.quantize("int8", group_size=32), "new is int8_grouped; expected int8"),
        (floats.quantize("int4", group_size=64), floats.quantize("int4", group_size=32), "new.gate_up_scale has shape"),
        (int4, floats.quantize("int4", zero_point=True), "only one of weights and new has gate_up_zero"),
        (int4, dataclasses.replace(int4, **wide), "new.gate_up_scale has dtype float32"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            update_weights(weights, new)


@pytest.mark.parametrize("name", ["down", "down_bias"])
@pytest.mark.parametrize(
    ("source", "dtype", "fits", "too_large"),
    [
        ("float32", "float16", 65519, 65520),
        ("bfloat16", "float16", 65280, 65536),
        ("float32", "bfloat16", 3.39e38, 3.4e38),
    ],
)
def test_a_value_that_would_become_infinite_writes_nothing(target, name, source, dtype, fits, too_large):
    old, new = random_weights(2, 8, 4, dtype, biases=True), random_weights(2, 8, 4, source, biases=True, seed=1)
    served, values = target.weights(old), getattr(new, name)
    values.flat[-3:] = np.nan, np.inf, -too_large  # the first two are the trainer's own, and must hide nothing
    with pytest.raises(ValueError, match=f"new.{name} holds a value of size .* to fit {dtype}"):
        update_weights(served, target.weights(new))
    assert_same_bits(served.gate_up, old.gate_up)
    values.flat[-3:] = 0, 0, -fits
    update_weights(served, target.weights(new))
    assert_same_bits(getattr(served, name), values.astype(dtype))


def test_a_value_too_large_for_a_half_scale_writes_nothing():
    served, new = random_weights(2, 128, 128, "float16").quantize("int4"), random_weights(2, 128, 128, seed=1)
    before, new.down[1, 0, 0] = served.gate_up.copy(), 1e6
    with pytest.raises(ValueError, match="too large"):
        update_weights(served, new)
    assert_same_bits(served.gate_up, before)


def test_an_update_may_read_the_memory_that_it_overwrites():
    memory = normal(0, 2, 2, 8, 8)
    before, (first, second) = memory.copy(), memory
    update_weights(mh.ExpertWeights(first, second[:, :, :4]), mh.ExpertWeights(second, first[:, :, :4]))
    assert_same_bits(first, before[1])
    assert_same_bits(second[:, :, :4], before[0, :, :, :4])
    second.flags.writeable = False
    with pytest.raises(ValueError, match=r"weights\.down is read-only"):
        update_weights(mh.ExpertWeights(first, second[:, :, :4]), random_weights(2, 8, 4))
    assert_same_bits(first, before[1])


def test_a_bad_record_is_named():
    buffer = np.zeros((4, 2, K), np.uint8)
    record, positions = RoutingRecord(buffer, E), np.arange(3)
    for call, message in [
        (lambda: RoutingRecord(buffer, 257), "holds ids up to 256"),
        (lambda: RoutingRecord(buffer[:, 0], E), r"buffer has shape \[4, 2\]"),
        (lambda: RoutingRecord(buffer[::2], E), "expected a contiguous tensor"),
        (lambda: RoutingRecord(buffer.astype("float32"), E), "buffer has dtype float32"),
        (lambda: record.read(2, positions), "layer is 2"),
        (lambda: record.read(0, [0]), "positions is a list"),
        (lambda: record.write(0, positions, np.zeros((2, K), int)), r"topk_ids has shape \[2, 2\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
