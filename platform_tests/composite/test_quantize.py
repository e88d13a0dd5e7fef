"""`quantize` and `dequantize`, against the formats written out block by block."""

import dataclasses
import tracemalloc

import numpy as np
import pytest

import moe_hal as mh
from moe_hal._formats import rounding
from moe_hal._frameworks import chunking
from moe_hal.testing import assert_close, assert_same_bits, random_routing, random_weights, reference, to_numpy

layouts = pytest.mark.parametrize("layout", ["out_in", "in_out"])
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(params=["fp8_block", "int8"])
def scheme(request, target):
    if request.param == "fp8_block":
        needs_fp8(target)
    return request.param


@pytest.fixture(autouse=True)
def two_experts_per_chunk(monkeypatch):
    monkeypatch.setattr(chunking, "CPU_VALUES", 1 << 17)
    monkeypatch.setattr(chunking, "ACCELERATOR_VALUES", 1 << 17)


def needs_fp8(target):
    if not target.fw.has_dtype("float8_e4m3fn"):
        pytest.skip(f"this {target.framework} has no fp8")


def test_rounding_to_e4m3_at_and_beside_every_number_and_tie(target):
    numbers = np.arange(127, dtype=np.uint8).view("float8_e4m3fn").astype(np.float32)
    marks = np.concatenate([numbers, (numbers[1:] + numbers[:-1]) / 2])
    values = np.concatenate([marks, np.nextafter(marks, np.float32(500)), np.nextafter(marks, np.float32(0))])
    values = np.concatenate([values, -values])
    rounded = rounding.round_to_e4m3(target.fw, target.tensor(values))
    np.testing.assert_array_equal(to_numpy(rounded), values.astype("float8_e4m3fn").astype(np.float32))


def test_next_power_of_two(target):
    powers = np.exp2(np.arange(-43, 121)).astype(np.float32)
    below, above = (np.nextafter(powers, np.float32(toward)) for toward in (0, np.inf))
    result = rounding.next_power_of_two(target.fw, target.tensor([below, powers, above, powers * 1.5]))
    assert_same_bits(result, np.stack([powers, powers, powers * 2, powers * 2]))


@layouts
@pytest.mark.parametrize("power_of_two", [False, True])
def test_fp8_blocks_with_ragged_edges(target, layout, power_of_two):
    needs_fp8(target)
    source = random_weights(3, 200, 72, "bfloat16", layout=layout)
    source.gate_up[1] *= 1e-6
    quantized = target.weights(source).quantize("fp8_block", power_of_two_scales=power_of_two)
    assert (quantized.quantization, quantized.power_of_two_scales) == ("fp8_block", power_of_two)
    for name in ("gate_up", "down"):
        stored, scales = to_numpy(getattr(quantized, name)), to_numpy(getattr(quantized, f"{name}_scale"))
        decoded = to_numpy(getattr(quantized.dequantize(), name))
        for expert, row, column in np.ndindex(scales.shape):
            block = np.s_[expert, row * 128 : row * 128 + 128, column * 128 : column * 128 + 128]
            values = getattr(source, name)[block].astype(np.float32)
            scale = np.abs(values).max() / np.float32(448)
            scale = np.float32(2 ** np.ceil(np.log2(float(scale)))) if power_of_two else scale
            assert scales[expert, row, column] == scale
            expected = (values / scale).astype("float8_e4m3fn").astype(np.float32)
            np.testing.assert_array_equal(stored[block].astype(np.float32), expected)
            np.testing.assert_array_equal(decoded[block], expected * scale)


@layouts
def test_int8_has_one_scale_per_output_channel(target, layout):
    source = random_weights(3, 200, 72, "float16", layout=layout)
    quantized, inputs_axis = target.weights(source).quantize("int8"), 2 if layout == "out_in" else 1
    for name in ("gate_up", "down"):
        values = getattr(source, name).astype(np.float32)
        scale = np.abs(values).max(inputs_axis, keepdims=True) / np.float32(127)
        stored = np.rint(values / scale).astype(np.int8)
        assert_same_bits(getattr(quantized, name), stored)
        assert_same_bits(getattr(quantized, f"{name}_scale"), scale.squeeze(inputs_axis))
        assert_same_bits(getattr(quantized.dequantize("bfloat16"), name), (stored * scale).astype("bfloat16"))


def test_options_and_biases_survive_the_round_trip(target, scheme):
    options = {"layout": "in_out", "interleaved": True, "activation": mh.Activation("clamped_silu", 1.1, 0.5)}
    source = target.weights(random_weights(4, 48, 20, biases=True, **options))
    x = target.tensor(np.random.default_rng(0).standard_normal((32, 48), np.float32))
    routing = [target.tensor(array) for array in random_routing(32, 4, 2)]
    quantized = source.quantize(scheme)
    for weights in (quantized, quantized.dequantize()):
        assert weights.down_bias is source.down_bias
        y = mh.experts(x, routing, weights, backend="composite")
        # Four e4m3 roundings of 2.7% each, or two int8 roundings of 0.6% each.
        assert_close(y, reference.experts(x, routing, source), 0.06 if scheme == "fp8_block" else 0.01)


def test_dormant_experts_get_usable_scales(target, scheme):
    source = random_weights(2, 128, 64)
    source.gate_up[:] = 0
    source.gate_up[1, 0, 0] = 6.3e-38
    quantized = target.weights(source).quantize(scheme)
    assert np.isfinite(1 / to_numpy(quantized.gate_up_scale)).all()
    assert not to_numpy(quantized.dequantize().gate_up).any()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_broken_weight_is_not_hidden(target, scheme, value):
    source = random_weights(2, 40, 8)
    source.gate_up[1, 3, 17] = value
    decoded = to_numpy(target.weights(source).quantize(scheme).dequantize().gate_up)
    assert np.isnan(decoded[1, 3, 17]) and np.isfinite(decoded[0]).all()


def test_strided_trainable_weights_can_be_quantised(target, scheme):
    source = target.weights(random_weights(3, 40, 8))
    swapped = {name: target.fw.transpose(tensor) for name, tensor in source.tensors().items()}
    if target.framework == "torch":
        swapped["down"].requires_grad_()
    elif target.framework == "paddle":
        swapped["down"].stop_gradient = False
    quantized = dataclasses.replace(source, layout="in_out", **swapped).quantize(scheme)
    assert all(target.fw.is_contiguous(t) and not target.fw.needs_grad(t) for t in quantized.tensors().values())
    assert_same_bits(to_numpy(quantized.down).swapaxes(1, 2), source.quantize(scheme).down)


@pytest.mark.parametrize("name", ["fp8_block", "int8"])
def test_memory_is_the_result_and_one_chunk(name):
    weights = random_weights(96, 256, 128, "bfloat16")
    count = weights.gate_up.size + weights.down.size
    tracemalloc.start()
    try:
        weights.quantize(name).dequantize("bfloat16")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3.5 * count


def test_dequantize_takes_the_frameworks_own_dtype(target):
    wanted = target.tensor([1.0], "float16").dtype
    assert target.weights(random_weights(2, 8, 4)).quantize("int8").dequantize(wanted).down.dtype == wanted


def test_refusals(monkeypatch):
    weights = random_weights(2, 8, 4)
    assert weights.dequantize() is weights
    with pytest.raises(ValueError, match=r"format is 'int3'; expected one of 'fp8_block', .*'int8'"):
        weights.quantize("int3")
    with pytest.raises(ValueError, match="already int8"):
        weights.quantize("int8").quantize("fp8_block")
    with pytest.raises(ValueError, match="power_of_two_scales is True"):
        weights.quantize("int8", power_of_two_scales=True)
    with pytest.raises(ValueError, match="dtype is 'int32'"):
        weights.quantize("int8").dequantize("int32")
    monkeypatch.setattr("moe_hal._frameworks.numpy_adapter.NumpyFramework.has_dtype", lambda self, dtype: False)
    with pytest.raises(ValueError, match="has no float8_e4m3fn"):
        weights.quantize("fp8_block")
