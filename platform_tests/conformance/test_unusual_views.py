"""Valid views that only some frameworks can make, and so are no part of the shipped suite."""

import dataclasses

import numpy as np
import pytest

import moe_hal as mh
from moe_hal.testing import assert_close, assert_routing, reference
from moe_hal.testing._experts_cases import GPT_OSS
from moe_hal.testing._route_cases import DEEPSEEK_V3


def check_route_and_experts(view, backend):
    logits, bias = map(view, DEEPSEEK_V3.inputs(33))
    routing = mh.route(logits, DEEPSEEK_V3.config, bias=bias, backend=backend)
    assert_routing(routing, logits, DEEPSEEK_V3.config, bias=bias)

    (x, routing), weights = GPT_OSS.inputs(33), GPT_OSS.weights()
    weights = dataclasses.replace(weights, **{name: view(array) for name, array in weights.tensors().items()})
    arguments = view(x), [*map(view, routing)], weights
    assert_close(mh.experts(*arguments, backend=backend), reference.experts(*arguments))


def at_an_odd_address(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize("backend", [None, "composite"])
@pytest.mark.parametrize("view", [np.flip, lambda array: array[::-1], np.asfortranarray, at_an_odd_address])
def test_reversed_column_major_and_read_only_arrays(view, backend):
    check_route_and_experts(view, backend)


@pytest.mark.parametrize("backend", [None, "composite"])
def test_broadcast_inputs(target, backend):
    def broadcast(array):
        first = target.tensor(array[:1])
        if target.framework == "numpy":
            return np.broadcast_to(first, array.shape)
        return first.as_strided(list(array.shape), [0, *target.fw.strides(first)[1:]])

    check_route_and_experts(broadcast, backend)
