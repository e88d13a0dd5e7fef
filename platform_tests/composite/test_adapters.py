"""The framework adapters against NumPy, on every dtype and on strided views."""

import numpy as np
import pytest

from moe_hal.testing import assert_close, assert_same_bits, to_numpy

DTYPES = ["float32", "bfloat16", "float16", "float8_e4m3fn", "int8", "int16", "int32", "int64"]
VIEWS = [np.s_[:], np.s_[1:3], np.s_[::2], np.s_[:, 1:5], np.s_[1:, ::2], np.s_[2:3, 2:], np.s_[:, 2:3]]


@pytest.fixture(params=DTYPES)
def dtype(request, target):
    if not target.fw.has_dtype(request.param):
        pytest.skip(f"this {target.framework} has no {request.param}")
    return request.param


def numbers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-8, 8, shape).astype(np.float32).astype(dtype)


def views_of(target):
    """None stands for the tensor itself, which is all there is on a device without stride kernels."""
    probe = target.tensor([1, 2], "int32")
    slices_are_copies = target.fw.pointer(probe[:1]) != target.fw.pointer(probe)
    return [None] if slices_are_copies else [None, *VIEWS]


def test_views_are_read_right_and_left_alone(target, dtype):
    fw, array, index = target.fw, numbers((4, 6), dtype), np.zeros((2, 1), np.int32)
    tensor = target.tensor(array)
    for view in views_of(target):
        part, expected = (tensor, array) if view is None else (tensor[view], array[view])
        before = fw.signature(part), fw.pointer(part)
        assert fw.pointer(part) - fw.pointer(tensor) == expected.ctypes.data - array.ctypes.data
        assert_same_bits(part, expected)
        assert_same_bits(fw.cast(part, "float32"), expected.astype(np.float32))
        assert_same_bits(fw.take(part, target.tensor(index)), expected[index])
        assert_same_bits(fw.concat([part, part], 1), np.concatenate([expected, expected], 1))
        if view is not None:
            assert_same_bits(fw.contiguous(fw.transpose(part)), expected.T)
        copy = fw.clone(part)
        assert_same_bits(copy, expected)
        assert fw.is_contiguous(copy) and fw.pointer(copy) != fw.pointer(part)
        assert (fw.signature(part), fw.pointer(part)) == before


def test_writes_land_in_the_callers_memory(target, dtype):
    fw, array = target.fw, numbers((4, 6), dtype)
    tensor = target.tensor(array)
    address = fw.pointer(tensor)
    for seed, view in enumerate(views_of(target)):
        part, expected = (tensor, array) if view is None else (tensor[view], array[view])
        expected[...] = numbers(expected.shape, dtype, seed + 1)
        fw.copy_into(part, target.tensor(expected))
        assert_same_bits(tensor, array)
    array[1:3] = numbers((2, 6), dtype, 99)
    fw.set_rows(tensor, 1, target.tensor(array[1:3]))
    assert_same_bits(tensor, array)
    assert fw.pointer(tensor) == address


def test_empty_results_stay_on_the_device(target):
    fw = target.fw
    empty = fw.zeros([0, 3], "float32", target.tensor([1.0], "float32"))
    assert fw.device(empty) == fw.device(fw.cast(empty, "bfloat16")) == fw.device(fw.clone(empty)) == target.device


@pytest.mark.parametrize("half", ["bfloat16", "float16"])
def test_casts_to_half_round_to_nearest(target, half):
    values = np.random.default_rng(0).standard_normal(1000, np.float32)
    assert_same_bits(target.fw.cast(target.tensor(values), half), values.astype(half))


def test_where_and_clip_keep_special_values(target):
    fw, values = target.fw, np.float32([[np.inf, -np.inf, -0.0, np.nan]])
    masked = to_numpy(fw.where(target.tensor([[True], [False]]), target.tensor(values), 5.0))
    assert_same_bits(masked[:, :3], np.float32([values[0, :3], [5, 5, 5]]))
    assert np.isnan(masked[0, 3]) and masked[1, 3] == 5
    np.testing.assert_array_equal(to_numpy(fw.clip(target.tensor(values), None, 3.0)), [[3, -np.inf, 0, np.nan]])


def test_softmax_is_right_far_below_the_maximum(target):
    logits = np.float32([[0, -30, -70, -80, -200]])
    expected = np.exp(logits.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(to_numpy(target.fw.softmax(target.tensor(logits))), expected, rtol=1e-5)


@pytest.mark.parametrize("dtype_name", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("stack", [(), (1,), (3,)])
def test_matmul_returns_unrounded_sums(target, dtype_name, stack):
    fw, rng = target.fw, np.random.default_rng(0)
    a, b = (rng.standard_normal((*stack, rows, 264), np.float32).astype(dtype_name) for rows in (5, 24))
    if not fw.matmul_keeps_float32(target.tensor(a)):
        pytest.skip("this device rounds the result to the operands' dtype")
    expected = a.astype(np.float64) @ b.astype(np.float64).swapaxes(-1, -2)
    assert_close(fw.matmul(target.tensor(a), target.tensor(b), transpose_b=True), expected, 1e-5)
    assert_close(fw.matmul(target.tensor(a), target.tensor(b.swapaxes(-1, -2))), expected, 1e-5)
