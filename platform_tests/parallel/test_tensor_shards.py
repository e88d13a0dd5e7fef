import numpy as np
import pytest

import moe_hal as mh
from moe_hal.parallel import shard_intermediate
from moe_hal.testing import assert_close, assert_same_bits, random_routing, random_weights, reference


@pytest.mark.parametrize("quantization", [None, "int8", "fp8_block"])
@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize(
    ("activation", "interleaved"), [("clamped_silu", False), ("clamped_silu", True), ("relu2", False)]
)
@pytest.mark.parametrize(("width", "ranks"), [(384, 2), (256, 8), (200, 3), (7, 7)])
def test_the_shards_sum_to_the_whole(quantization, layout, activation, interleaved, width, ranks):
    options = {"layout": layout, "interleaved": interleaved, "activation": activation}
    weights = random_weights(2, 136, width, quantization=quantization, biases=True, **options)
    shards = [shard_intermediate(weights, rank, ranks) for rank in range(ranks)]
    x, routing = np.random.default_rng(0).standard_normal((5, 136), np.float32), random_routing(5, 2, 2)
    # Where FP8's halves do not start on a block, the weights stay exact but the activations form other blocks.
    if quantization == "fp8_block" and width % 128 and not interleaved and activation != "relu2":
        weights, shards = weights.dequantize(), [shard.dequantize() for shard in shards]
    assert_close(sum(reference.experts(x, routing, s) for s in shards), reference.experts(x, routing, weights), 1e-12)


def test_fp8_shards_of_192_rows_keep_each_row_s_scale(target):
    scales = np.arange(1, 13, dtype=np.float32)
    weights = mh.ExpertWeights(
        np.ones((1, 3072, 128), "float8_e4m3fn"),
        np.ones((1, 128, 1536), "float8_e4m3fn"),
        gate_up_scale=np.tile(scales, 2).reshape(1, 24, 1),
        down_scale=scales.reshape(1, 1, 12),
    )
    if not target.fw.has_dtype("float8_e4m3fn"):
        pytest.skip("needs FP8 tensors")
    shard = shard_intermediate(target.weights(weights), 1, 8).dequantize()
    assert_same_bits(shard.down[0, 0], np.float32([0] * 64 + [2] * 64 + [3] * 128))
    assert_same_bits(shard.gate_up[0, :, 0], np.float32([2] * 128 + [3] * 128 + [2] * 128 + [3] * 128))


def test_a_shard_is_a_copy():
    weights = random_weights(2, 8, 8, quantization="int8", biases=True)
    for name, tensor in shard_intermediate(weights, 0, 1).tensors().items():
        assert_same_bits(tensor, getattr(weights, name))
        assert not np.shares_memory(tensor, getattr(weights, name))


@pytest.mark.parametrize(
    ("rank", "ranks", "message"), [(2, 2, "rank is 2"), (-1, 2, "rank is -1"), (0, 9, "num_ranks is 9")]
)
def test_bad_ranks_are_named(rank, ranks, message):
    with pytest.raises(ValueError, match=message):
        shard_intermediate(random_weights(2, 8, 8), rank, ranks)
