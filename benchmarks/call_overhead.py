"""The time from calling a layer to reaching its kernel, which here does nothing: python benchmarks/call_overhead.py

It needs no accelerator, since the path is the same on every device. Times are this thread's, the least of many rounds.
"""

import functools
import time
import timeit

import numpy as np

import moe_hal as mh
from moe_hal._dispatch import dispatcher, registry
from moe_hal.plugin import Backend, Kernel, any_count
from moe_hal.testing import random_weights, targets

EXPERTS, HIDDEN, ROUNDS, CALLS = 8, 128, 30, 200
CONFIG = mh.RouterConfig(2, "sigmoid", 4, 2, renormalize=True)


def install_idle_backend():
    kernel = Kernel("layer", "idle", lambda call: (call.x, None), token_range=any_count)
    loaders = [*registry._loaders(), ("idle", lambda: Backend("idle", lambda: [kernel], priority=1000, trusted=True))]
    registry._loaders = lambda: loaders
    dispatcher.DISPATCHER.reset()


def layers(target):
    router = target.tensor(np.zeros((EXPERTS, HIDDEN)), "bfloat16")
    bias = target.tensor(np.zeros(EXPERTS), "float32")

    def weights(count, quantization=None):
        return target.weights(random_weights(count, HIDDEN, HIDDEN, "bfloat16", quantization=quantization))

    yield "bf16", mh.MoELayer(router, CONFIG, weights(EXPERTS))
    for name in (None, "fp8_block"):
        layer = mh.MoELayer(router, CONFIG, weights(EXPERTS, name), selection_bias=bias, shared=weights(1, name))
        yield f"{name or 'bf16'}, shared", layer


def calls(target):
    x = target.tensor(np.zeros((4, HIDDEN)), "bfloat16")
    if target.framework == "torch":
        yield "add_", functools.partial(x.clone().add_, x)
    for name, layer in layers(target):
        parts = {"selection_bias": layer.selection_bias, "shared": layer.shared}
        yield f"{name}: mh.layer", functools.partial(mh.layer, x, layer.router_weight, CONFIG, layer.weights, **parts)
        yield f"{name}: MoELayer", functools.partial(layer, x)
        yield f"{name}: MoELayer on [B,S,H]", functools.partial(layer, x.reshape([1, 4, HIDDEN]))
        yield f"{name}: module", functools.partial(layer.as_module(), x)


def main():
    install_idle_backend()
    timers = {
        (name, target.framework): timeit.Timer(call, timer=time.thread_time)
        for target in targets("cpu")
        if target.framework != "numpy"
        for name, call in calls(target)
    }
    rounds = [{key: timer.timeit(CALLS) for key, timer in timers.items()} for _ in range(ROUNDS)]
    for name, framework in sorted(timers):
        print(f"{name:<42}{framework:<8}{min(times[name, framework] for times in rounds) / CALLS * 1e6:7.2f} µs")


if __name__ == "__main__":
    main()
