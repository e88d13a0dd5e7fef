"""The framework adapters against what Paddle and PyTorch do on devices that are not here."""

import numpy as np
import pytest
from vendor_stand_ins import pose_as
from vendor_stand_ins.hpu import lazy_mode

import moe_hal as mh
from moe_hal._frameworks import Device, framework_named
from moe_hal.testing import Target, assert_close, assert_same_bits, reference


@pytest.fixture
def paddle():
    return pytest.importorskip("paddle")


@pytest.mark.parametrize("shape", [(1,), (9,), (1, 9), (1, 1, 9), (3, 9), (9, 1)])
def test_paddle_never_scans_a_single_row_on_a_gpu(paddle, monkeypatch, shape):
    target, cumsum = Target("paddle"), paddle.cumsum

    def cumsum_of_2_6(x, axis):
        assert x.size != x.shape[axis], "Thrust scans a single row, and waits for the device"
        return cumsum(x, axis)

    values = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    x = target.tensor(values)
    monkeypatch.setattr(paddle, "cumsum", cumsum_of_2_6)
    monkeypatch.setattr(target.fw, "device", lambda tensor: Device("gpu"))
    assert_same_bits(target.fw.cumsum(x), values.cumsum(-1, dtype=np.int32))
    assert_same_bits(target.fw.arange(values.size, x), values.ravel())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8", "float8_e4m3fn"])
def test_paddle_reinterprets_without_switching_stride_kernels_on(paddle, monkeypatch, dtype):
    """The flag is process-wide, so another thread would get views on a device that cannot read them."""
    from moe_hal._frameworks.paddle_adapter import reinterpret

    fw, set_flags = framework_named("paddle"), paddle.set_flags
    if not fw.has_dtype(dtype):
        pytest.skip("needs FP8 tensors")
    values = np.arange(12).reshape(4, 3).astype(dtype)
    carrier = f"int{8 * values.itemsize}" if dtype != "int8" else "uint8"
    bits, flags = fw.from_numpy(values.view(carrier)), paddle.get_flags("FLAGS_use_stride_kernel")
    set_flags({"FLAGS_use_stride_kernel": False})
    monkeypatch.setattr(paddle, "set_flags", lambda flags: pytest.fail(f"it set {flags}"))
    try:
        rows = bits._slice(1, 3)
        result = reinterpret(rows, getattr(paddle, dtype))
        assert (fw.pointer(result), fw.dtype(rows)) == (fw.pointer(rows), carrier)
        assert_same_bits(result, values[1:3])
        assert_same_bits(fw.from_numpy(values[:0]), values[:0])
    finally:
        set_flags(flags)


def test_fp32_stays_exact_under_tf32_on_a_device_without_float64(monkeypatch):
    target = pose_as(monkeypatch, "torch", "kunlunxin")
    import torch

    def shortening(multiply):
        def run(a, b):
            assert a.dtype != torch.float64, "the device has no float64"
            return multiply(a.bfloat16().float(), b.bfloat16().float())

        return run

    monkeypatch.setattr("moe_hal._frameworks.torch_adapter._shortens_float32", lambda tensor: True)
    monkeypatch.setattr(torch, "mm", shortening(torch.mm))
    monkeypatch.setattr(torch, "bmm", shortening(torch.bmm))
    rng = np.random.default_rng(0)
    arrays = rng.standard_normal((9, 64), "float32"), rng.standard_normal((2, 8, 64), "float32"), np.int32([0, 4, 9])
    assert_close(mh.grouped_gemm(*map(target.tensor, arrays), backend="composite"), reference.grouped_gemm(*arrays))


def test_a_null_pointer_means_no_data_except_on_gaudi(monkeypatch):
    pytest.importorskip("torch")
    x = Target("torch").tensor(np.arange(16).reshape(2, 8), "float32")
    with lazy_mode(), pytest.raises(ValueError, match="holds no data"):
        mh.swiglu(x, backend="composite")
    pose_as(monkeypatch, "torch", "gaudi")
    with lazy_mode():
        assert_close(mh.swiglu(x, backend="composite"), reference.swiglu(x))
