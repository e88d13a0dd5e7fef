"""The HIP backend as a user meets it, under each framework: unforced, untrusted, and so through the first-use check."""

import shutil

import ml_dtypes
import numpy as np
import pytest
from emulated_cards import backend_of

import moe_hal as mh
from moe_hal.testing import assert_close, assert_routing, random_weights, reference

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++"),
    pytest.mark.filterwarnings("error::moe_hal.FallbackWarning"),
]


@pytest.mark.parametrize("framework", ["paddle", "torch"])
def test_each_kernel_passes_its_first_use_check_and_serves(emulate, framework):
    pytest.importorskip(framework)
    target, rng = emulate("gfx928", framework, trusted=False), np.random.default_rng(0)
    weights, config = target.weights(random_weights(8, 64, 64, "bfloat16")), mh.RouterConfig(2, "sigmoid", 4, 2)
    x = target.tensor(rng.standard_normal((20, 64)), "bfloat16")
    logits = target.tensor(rng.standard_normal((20, 8)), "float32")

    def served_by(kernel, op, *args):
        explanation = mh.explain(op, *args)
        assert (explanation.backend, explanation.kernel) == ("hip", kernel), explanation
        return op(*args)

    routing = served_by("select", mh.route, logits, config)
    assert_routing(routing, logits, config)
    expected = reference.experts(x, routing, weights)
    assert_close(served_by("matrix", mh.experts, x, routing, weights), expected)
    assert_close(served_by("gemv", mh.experts, x[:2], (routing.weights[:2], routing.ids[:2]), weights), expected[:2])

    rows, offsets, row_of = served_by("counting_sort", mh.permute, x, routing.ids, 8)
    rows = served_by("elementwise", mh.swiglu, served_by("matrix", mh.grouped_gemm, rows, weights.gate_up, offsets))
    rows = served_by("matrix", mh.grouped_gemm, rows, weights.down, offsets)
    assert_close(served_by("gather_sum", mh.unpermute, rows, row_of, routing.weights), expected)


@pytest.mark.parametrize("card", ["sm_80", "gfx942"])
def test_the_software_conversions_round_every_fp16_to_e4m3_and_back(emulate, card):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    rows = np.full((512, 128), 448, np.float16)  # which stays in the last column, and makes every scale 1
    rows[:, :-1] = np.resize(values[np.abs(values) <= 448], (512, 127))
    identity, scale = np.eye(128, dtype=ml_dtypes.float8_e4m3fn).reshape(1, 128, 128), np.ones((1, 1, 1), np.float32)
    emulate(card, "numpy")
    result = mh.grouped_gemm(rows, identity, np.array([0, 512], np.int32), scale=scale, backend=backend_of(card))
    assert np.array_equal(result, rows.astype(ml_dtypes.float8_e4m3fn).astype(np.float16))
