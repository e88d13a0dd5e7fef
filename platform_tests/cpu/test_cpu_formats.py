"""How the CPU kernels decode each quantised format, on each instruction set."""

import ctypes
import itertools
import mmap
from typing import NamedTuple

import builds
import numpy as np
import pytest

import moe_hal as mh
from moe_hal.testing import assert_close, assert_same_bits, random_routing, reference

pytestmark = pytest.mark.usefixtures("instruction_set")

E4M3 = "float8_e4m3fn"
# bf16 rows are multiplied in pairs where the processor can.
ROW_DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


class Variant(NamedTuple):
    format: str
    group: int | None = 1  # None is a whole channel
    scale_dtype: str = "float32"
    zero: bool = False
    layout: str = "out_in"

    def __str__(self):
        return "-".join(map(str, self))

    def fitting(self, inputs):
        """The next number of inputs that the format can have."""
        return inputs + -inputs % (self.group or 2)


GROUPED = [
    Variant("int8_grouped", 32, "float16"),
    Variant("int8_grouped", 128, "bfloat16"),
    Variant("int4", 32, "bfloat16"),
    Variant("int4", 64, "float16", zero=True),
    Variant("int4", 128),
    Variant("int4", None, zero=True),
    Variant("mxfp4", 32, "uint8"),
    Variant("nvfp4", 16, E4M3),
]
FP8 = [
    Variant("fp8_block"),
    Variant("fp8_block", layout="in_out"),
    Variant("fp8_channel", scale_dtype="bfloat16", layout="in_out"),
    Variant("fp8_tensor", scale_dtype="float16"),
]
VARIANTS = pytest.mark.parametrize("variant", GROUPED + FP8, ids=str)


def random_parts(variant, experts, outputs, inputs):
    """The tensors of one stack, by `grouped_gemm`'s names for them. Its values are about 1 / sqrt(inputs)."""
    rng = np.random.default_rng(inputs)

    def scales(largest, *shape):
        return np.exp2(rng.uniform(-2, 1, (experts, *shape))) / largest / np.sqrt(inputs)

    if variant.format.startswith("fp8"):
        shape = (outputs, inputs) if variant.layout == "out_in" else (inputs, outputs)
        codes = rng.integers(0, 127, (experts, *shape), np.uint8) | rng.integers(0, 2, shape, np.uint8) << 7
        axes = {"fp8_block": [-(-size // 128) for size in shape], "fp8_channel": [outputs], "fp8_tensor": []}
        return {"weights": codes.view(E4M3), "scale": scales(100, *axes[variant.format]).astype(variant.scale_dtype)}

    groups = (outputs, inputs // (variant.group or inputs))
    if variant.format == "int8_grouped":
        codes = rng.integers(-128, 128, (experts, outputs, inputs), np.int8)
        return {"weights": codes, "scale": scales(74, *groups).astype(variant.scale_dtype)}
    parts = {"weights": rng.integers(0, 256, (experts, outputs, inputs // 2), np.uint8), "scale": scales(4, *groups)}
    if variant.format == "mxfp4":
        parts["scale"] = np.log2(parts["scale"]) + 127
    if variant.format == "nvfp4":
        parts.update(scale=parts["scale"] * 1000, global_scale=np.float32(rng.uniform(0.5e-3, 2e-3, experts)))
    if variant.zero:
        parts["zero"] = rng.integers(0, 17, (experts, *groups), np.uint8)
    return parts | {"scale": parts["scale"].astype(variant.scale_dtype)}


def multiply(variant, rows, parts, offsets=None, **options):
    """The kernel's result and the reference's. Without `offsets`, all rows go to the first expert."""
    offsets = np.int32([0] + [len(rows)] * len(parts["weights"])) if offsets is None else offsets
    options = {"format": variant.format, "layout": variant.layout, "offsets": offsets, **parts, **options}
    with np.errstate(all="ignore"):
        return mh.grouped_gemm(rows, backend="cpu", **options), reference.grouped_gemm(rows, **options)


def normal(shape, dtype):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)


@ROW_DTYPES
@VARIANTS
# Less than a step; a ragged step; one just past a tile's depth; and more scales than are widened at once.
@pytest.mark.parametrize(("inputs", "outputs"), [(5, 67), (270, 133), (2070, 7), (8300, 33)])
def test_every_tile_height_and_ragged_edge(variant, dtype, inputs, outputs):
    counts, inputs = [1, 2, 3, 0, 4, 5, 6, 13] if inputs < 8000 else [1, 8], variant.fitting(inputs)
    parts, offsets = random_parts(variant, len(counts), outputs, inputs), np.cumsum([0, *counts])
    y, expected = multiply(variant, normal((sum(counts), inputs), dtype), parts, offsets)
    for begin, end in itertools.pairwise(offsets):
        if (end - begin) * outputs > 30:  # fewer values could cancel to nearly nothing
            assert_close(y[begin:end], expected[begin:end])
    assert_close(y, expected)


@VARIANTS
@pytest.mark.parametrize(("inputs", "outputs"), [(5, 6), (270, 37), (2070, 5)])
def test_weights_that_are_decoded_once_for_many_rows_give_the_same_bits(variant, inputs, outputs):
    inputs = variant.fitting(inputs)
    parts, rows = random_parts(variant, 1, outputs, inputs), normal((29, inputs), "bfloat16")
    rows[7:9, 3] *= 1e4  # which need a second pass in fixed point
    y, expected = multiply(variant, rows, parts)
    assert_close(y[9:], expected[9:])
    assert_same_bits(np.concatenate([multiply(variant, half, parts)[0] for half in np.array_split(rows, 2)]), y)


def assert_equal(y, expected):
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(y.astype(np.float32), expected.astype(y.dtype).astype(np.float32))


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
def test_every_fp8_weight_is_exact(layout):
    codes = np.diag(np.arange(256, dtype=np.uint8))[None].view(E4M3)
    parts = {"weights": codes, "scale": np.ones(1, np.float32)}
    y, _ = multiply(Variant("fp8_tensor", layout=layout), np.full((1, 256), 448, np.float32), parts)
    assert_equal(y[0], 448 * np.diagonal(codes[0]).astype(np.float32))


@pytest.mark.parametrize("power_of_two", [False, True])
def test_rows_round_to_fp8_as_the_reference_does(power_of_two):
    # With 448 in each block its scale is 1, and these are every e4m3 number, every tie, and their neighbours.
    numbers = np.arange(127, dtype=np.uint8).view(E4M3).astype(np.float32)
    ties = np.append((numbers[1:] + numbers[:-1]) / 2, np.float32(0))
    near = [numbers, ties, -ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(500))]
    rows = np.pad(near, [(0, 0), (0, 1)], constant_values=448)
    rows = np.concatenate([rows, *(normal((4, 128), "float32") * size for size in (0, 1e-12, 1, 1e30))])
    parts = {"weights": np.eye(128, dtype=E4M3)[None], "scale": np.ones((1, 1, 1), np.float32)}
    y, expected = multiply(Variant("fp8_block"), rows, parts, power_of_two_scales=power_of_two)
    np.testing.assert_allclose(y, expected, rtol=3e-7, atol=0)


@ROW_DTYPES
@pytest.mark.parametrize("variant", [Variant("mxfp4", 32), Variant("nvfp4", 16)], ids=str)
def test_every_fp4_code_and_scale_is_exact(variant, dtype):
    parts = random_parts(variant, 1, 256, 32) | {"scale": np.arange(256, dtype=np.uint8).reshape(1, 256, 1)}
    parts["weights"][:] = np.arange(16) * 17
    if variant.format == "nvfp4":
        parts.update(scale=parts["scale"].repeat(2, axis=2), global_scale=np.ones(1, np.float32))
    assert_equal(*multiply(variant, np.eye(32, dtype=dtype), parts))


@ROW_DTYPES
def test_every_int4_code_and_zero_point_is_exact_and_a_larger_one_is_nan(dtype):
    codes, zero = np.tile(np.arange(16, dtype=np.uint8) * 17, (1, 256, 1)), np.arange(256, dtype=np.uint8)
    parts = {"weights": codes, "zero": zero.reshape(1, 256, 1), "scale": np.ones((1, 256, 1), np.float32)}
    y, _ = multiply(Variant("int4"), np.eye(32, dtype=dtype), parts)
    assert_equal(y, np.where(zero <= 16, np.arange(32)[:, None] // 2 - zero, np.nan))


@ROW_DTYPES
@pytest.mark.parametrize("inputs", [16, 48, 144])
def test_a_nan_scale_reaches_only_its_own_output(dtype, inputs):
    variant = Variant("nvfp4", 16, E4M3)
    parts = random_parts(variant, 1, 9, inputs)
    parts["scale"][0, 3, 0] = parts["scale"][0, 6, -1] = np.nan
    y, _ = multiply(variant, normal((2, inputs), dtype), parts)
    assert np.isnan(y).tolist() == [[output in (3, 6) for output in range(9)]] * 2


FOUR_BITS = pytest.mark.parametrize("variant", [v for v in GROUPED if "4" in v.format], ids=str)


@FOUR_BITS
@pytest.mark.parametrize("size", [30, 1e3, 1e5])
def test_an_outlier_whose_weights_are_zero_costs_its_neighbours_nothing(variant, size):
    inputs = variant.fitting(300)
    parts, rows = random_parts(variant, 1, 40, inputs), normal((16, inputs), "float32")
    # Rows with and without outliers share tiles, and the run of those with is longer than one tile.
    rows[[0, *range(3, 11), 15], 20::128] *= size
    rows[12, 20::16] *= size
    parts["weights"][..., 10::8] = 0x88 if variant.format == "int4" else 0
    if variant.zero:
        parts["zero"][:] = 8
    rows = rows.astype("bfloat16")
    y, expected = multiply(variant, rows, parts)
    for row in range(len(rows)):
        assert_close(y[row], expected[row])
        assert_same_bits(multiply(variant, rows[row : row + 1], parts)[0][0], y[row])


@FOUR_BITS
def test_the_largest_codes_times_rows_of_any_size(variant):
    parts = random_parts(variant, 1, 4, 128)
    parts["weights"][0] = np.uint8([0x00, 0x77, 0xFF, 0x0F])[:, None]
    # Every significand, since one just below a power of two is the nearest to overflowing a 16-bit integer.
    sizes = np.outer([2.0**-90, -1, 1, 2.0**100], np.arange(128, 256)).reshape(-1, 1)
    y, expected = multiply(variant, np.broadcast_to(sizes.astype("bfloat16"), (len(sizes), 128)), parts)
    np.testing.assert_allclose(y.astype(np.float64), expected, rtol=2**-8 + 1e-5, atol=0)


@FOUR_BITS
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_reaches_all_of_its_own_row_and_no_other(variant, value):
    rows = normal((3, variant.fitting(300)), "bfloat16")
    rows[1, 250] = value
    y, _ = multiply(variant, rows, random_parts(variant, 1, 9, rows.shape[1]))
    assert np.isfinite(y.astype(np.float32)).tolist() == [[row != 1] * 9 for row in range(3)]


VIEWS = {
    "transposed": lambda w: np.ascontiguousarray(w.T).T,
    "reversed": lambda w: np.flip(np.flip(w).copy()),
    "every other": lambda w: w.repeat(2, axis=-1)[..., ::2],
    "padded": lambda w: np.concatenate([w, w], axis=-1)[..., : w.shape[-1]],
    "broadcast": lambda w: np.broadcast_to(w[..., :1], w.shape),
    "misaligned": lambda w: np.frombuffer(b"\0" + w.tobytes(), w.dtype, offset=1).reshape(w.shape),
}


@builds.on(builds.REAL)
@ROW_DTYPES
@VARIANTS
def test_every_part_is_read_through_any_view(variant, dtype):
    inputs = variant.fitting(280)
    parts, rows = random_parts(variant, 2, 137, inputs), normal((27, inputs), dtype)
    for view in VIEWS.values():
        viewed = {name: view(part) for name, part in parts.items()}
        assert_close(*multiply(variant, rows, viewed, np.int32([0, 25, 27])))


def against_unreadable_page(array, after):
    """A copy that ends just before a page which faults when it is read, or starts just after one."""
    page, room = mmap.PAGESIZE, array.nbytes + -array.nbytes % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for offset in 0, page + room:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page), 0) == 0
    copy = memory[page if after else page + room - array.nbytes :][: array.nbytes].view(array.dtype)
    copy[:] = array.ravel()
    return copy.reshape(array.shape)


@ROW_DTYPES
@VARIANTS
def test_nothing_is_read_beyond_a_part(variant, dtype):
    # Ragged edges are read from a copy. A matrix that ends on a whole tile is read in place up to its last byte.
    shapes = [*itertools.product((5, 150), [(7, 9), (8, 9), (3, 24)]), (128, (64, 2)), (128, (16, 24))]
    for (inputs, (outputs, count)), after in itertools.product(shapes, (False, True)):
        rows = normal((count, variant.fitting(inputs)), dtype)
        parts = random_parts(variant, 1, outputs, rows.shape[1])
        guarded = {name: against_unreadable_page(part, after) for name, part in parts.items()}
        assert_close(*multiply(variant, against_unreadable_page(rows, after), guarded))


@ROW_DTYPES
@VARIANTS
def test_bits_depend_on_neither_batch_nor_threads(variant, dtype, instruction_set, monkeypatch):
    hidden, intermediate = map(variant.fitting, (70, 9) if builds.is_imitated(instruction_set) else (1061, 75))
    fields = {"format": variant.format, "layout": variant.layout}
    for name, sizes in ("gate_up", (2 * intermediate, hidden)), ("down", (hidden, intermediate)):
        parts = random_parts(variant, 4, *sizes)
        fields |= {name: parts.pop("weights"), **{f"{name}_{part}": tensor for part, tensor in parts.items()}}
    weights, x = mh.ExpertWeights(**fields), normal((60, hidden), dtype)
    factors, ids = random_routing(60, 4, 2, skew=2)
    whole = mh.experts(x, (factors, ids), weights, backend="cpu")
    assert np.isfinite(whole.astype(np.float32)).all()
    for threads, part in (1, slice(None)), (7, slice(0, 1)), (2, slice(1, 4)), (5, slice(4, 10)), (3, slice(40, 51)):
        monkeypatch.setenv("MOE_HAL_NUM_THREADS", str(threads))
        assert_same_bits(mh.experts(x[part], (factors[part], ids[part]), weights, backend="cpu"), whole[part])
