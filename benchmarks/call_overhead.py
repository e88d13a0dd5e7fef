"""The host's time for one call of a layer, under Paddle and PyTorch: python benchmarks/call_overhead.py

By default the kernel does nothing, so this needs no accelerator and times the path that is the same on every device.
Those times are this thread's, the least of many rounds.

With `--device cuda` the kernels are real, and nothing waits for the GPU. The layer is bf16, with a selection bias and a
shared expert. Each framework has a process of its own, and the two take turns. No kernel of Paddle's own is needed.
"""

import argparse
import functools
import multiprocessing
import statistics
import time
import timeit
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import moe_hal as mh
from moe_hal._dispatch import dispatcher, registry
from moe_hal.plugin import Backend, Kernel, any_count
from moe_hal.testing import Target, random_weights, targets

EXPERTS, HIDDEN, ROUNDS, CALLS = 8, 128, 30, 200
GPU_HIDDEN, GPU_ROUNDS, GPU_CALLS = 1024, 101, 40  # the launches of one round fit the driver's queue
CONFIG = mh.RouterConfig(2, "sigmoid", 4, 2, renormalize=True)


def install_idle_backend():
    kernel = Kernel("layer", "idle", lambda call: (call.x, None), token_range=any_count)
    loaders = [*registry._loaders(), ("idle", lambda: Backend("idle", lambda: [kernel], priority=1000, trusted=True))]
    registry._loaders = lambda: loaders
    dispatcher.DISPATCHER.reset()


def layer_on(target, hidden, quantization=None, shared=True):
    def weights(count):
        return target.weights(random_weights(count, hidden, hidden, "bfloat16", quantization=quantization))

    router = target.tensor(np.zeros((EXPERTS, hidden)), "bfloat16")
    parts = {"selection_bias": target.tensor(np.zeros(EXPERTS), "float32"), "shared": weights(1)} if shared else {}
    return mh.MoELayer(router, CONFIG, weights(EXPERTS), **parts)


def parts_of(layer):
    """The arguments of `mh.layer` after `x`."""
    return {name: getattr(layer, name) for name in ("router_weight", "config", "weights", "selection_bias", "shared")}


def ways_to_call(layer, x):
    yield "mh.layer", functools.partial(mh.layer, x, **parts_of(layer))
    yield "MoELayer", functools.partial(layer, x)
    yield "MoELayer on [B,S,H]", functools.partial(layer, x.reshape([1, *x.shape]))
    yield "module", functools.partial(layer.as_module(), x)


def idle_calls(target):
    x = target.tensor(np.zeros((4, HIDDEN)), "bfloat16")
    if target.framework == "torch":
        yield "add_", functools.partial(x.clone().add_, x)
    layers = {"bf16": layer_on(target, HIDDEN, shared=False), "bf16, shared": layer_on(target, HIDDEN)}
    if target.fw.has_dtype("float8_e4m3fn"):
        layers["fp8_block, shared"] = layer_on(target, HIDDEN, "fp8_block")
    for name, layer in layers.items():
        yield from ((f"{name}: {way}", call) for way, call in ways_to_call(layer, x))


def time_with_an_idle_kernel():
    install_idle_backend()
    timers = {
        (name, target.framework): timeit.Timer(call, timer=time.thread_time)
        for target in targets("cpu")
        if target.framework != "numpy"
        for name, call in idle_calls(target)
    }
    rounds = [{key: timer.timeit(CALLS) for key, timer in timers.items()} for _ in range(ROUNDS)]
    for name, framework in sorted(timers):
        print(f"{name:<42}{framework:<8}{min(times[name, framework] for times in rounds) / CALLS * 1e6:7.2f} µs")


@functools.cache
def gpu_of(framework):
    """`targets` would import the other framework too."""
    devices = Target(framework).fw.accelerators()
    if not devices:
        raise RuntimeError(f"{framework} finds no GPU")
    return Target(framework, devices[0])


@functools.cache
def gpu_calls(framework):
    target, calls = gpu_of(framework), {}
    layer = layer_on(target, GPU_HIDDEN)
    for tokens in (1, 16):
        x = target.tensor(np.ones((tokens, GPU_HIDDEN)), "bfloat16")
        if (explanation := mh.explain(mh.layer, x, **parts_of(layer))).backend != "cuda":
            raise RuntimeError(f"the cuda backend does not serve {framework}: {explanation}")
        calls |= {f"T={tokens}: {way}": call for way, call in ways_to_call(layer, x)}
    if framework == "torch":
        calls["add_"] = functools.partial(x.clone().add_, x)
    return calls


def gpu_round(framework):
    """Microseconds for each call, by name."""
    target, times = gpu_of(framework), {}
    for name, call in gpu_calls(framework).items():
        call()  # the other process has had the card, and perhaps this core's caches
        target.fw.synchronize(target.device)
        times[name] = timeit.timeit(call, number=GPU_CALLS) / GPU_CALLS * 1e6
    target.fw.synchronize(target.device)
    return times


def time_on_a_gpu():
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as for_torch, ProcessPoolExecutor(1, spawn) as for_paddle:
        workers = {"torch": for_torch, "paddle": for_paddle}
        for warm_up in [worker.submit(gpu_round, framework) for framework, worker in workers.items()]:
            warm_up.result()
        rounds = [
            [worker.submit(gpu_round, name).result() for name, worker in workers.items()] for _ in range(GPU_ROUNDS)
        ]
    torch, paddle = ({name: [one[name] for one in times] for name in times[0]} for times in zip(*rounds, strict=True))
    for statistic in (statistics.median, min):
        print(f"{statistic.__name__ + ', µs':<28}{'torch':>8}{'paddle':>8}{'ratio':>8}")
        for name in paddle:
            first, second = statistic(torch[name]), statistic(paddle[name])
            print(f"{name:<28}{first:8.2f}{second:8.2f}{second / first:8.2f}")
        print(f"{'add_':<28}{statistic(torch['add_']):8.2f}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    if parser.parse_args().device == "cuda":
        time_on_a_gpu()
    else:
        time_with_an_idle_kernel()


if __name__ == "__main__":
    main()
