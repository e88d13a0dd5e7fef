"""Granite's real router and experts, on hidden states recorded from real text, against float64.

granite.py makes the sample, which is small enough to take to a GPU host that has no network. Set
MOE_HAL_GRANITE_SAMPLE to its path.
"""

import os

import numpy as np
import pytest

import moe_hal as mh
from moe_hal.testing import assert_close, assert_routing, reference, relative_error, targets, to_numpy, tolerance

PATH = os.environ.get("MOE_HAL_GRANITE_SAMPLE")
ROUTER = mh.RouterConfig.from_model_config({"model_type": "granitemoe", "num_experts_per_tok": 8})
TARGETS = [pytest.param(t, marks=[pytest.mark.cuda] if t.platform == "cuda" else [], id=str(t)) for t in targets()]

pytestmark = [
    pytest.mark.skipif(not PATH, reason="needs MOE_HAL_GRANITE_SAMPLE"),
    pytest.mark.parametrize("target", TARGETS),
]


@pytest.fixture(scope="module")
def sample():
    return pytest.importorskip("safetensors.numpy").load_file(PATH)


def exact_logits(sample):
    return sample["x"].astype(np.float64) @ sample["router_weight"].astype(np.float64).T


def test_router(target, sample):
    logits = mh.router_logits(target.tensor(sample["x"]), target.tensor(sample["router_weight"]))
    assert_close(logits, exact_logits(sample))
    assert_routing(mh.route(logits, ROUTER), logits, ROUTER)


@pytest.mark.parametrize("quantization", [None, "int8", "fp8_block"])
def test_experts(target, sample, quantization):
    if quantization == "fp8_block" and not target.fw.has_dtype("float8_e4m3fn"):
        pytest.skip(f"{target.framework} {target.fw.version} has no FP8 tensors")
    plain = mh.ExpertWeights(sample["gate_up"], sample["down"])
    weights = target.weights(plain).quantize(quantization) if quantization else target.weights(plain)
    slot_of = np.full(len(sample["router_weight"]), -1, np.int32)  # the experts left out are skipped
    slot_of[sample["expert_ids"]] = np.arange(plain.num_experts)
    routing = reference.route(exact_logits(sample), ROUTER)

    for count in (16, len(sample["x"])):  # small and large batches have kernels of their own
        x, pair = sample["x"][-count:], (routing.weights[-count:].astype("float32"), slot_of[routing.ids[-count:]])
        y = to_numpy(mh.experts(target.tensor(x), [target.tensor(part) for part in pair], weights))
        error = assert_close(y, reference.experts(x, pair, weights), tolerance("bfloat16", quantization))
    loss = relative_error(y, reference.experts(x, pair, plain))
    print(f"{quantization or 'bf16'} on {target}: {error:.2e} from float64, {loss:.2e} from unquantised float64")
