"""How many threads the CPU kernels use, whose they are, and what a fork does to them."""

import importlib.util
import os
import platform
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import fresh_process
import numpy as np
import pytest

import moe_hal as mh
from moe_hal.backends.cpu._threads import _cpu_quota
from moe_hal.testing import assert_same_bits, random_routing, random_weights

pytestmark = [pytest.mark.usefixtures("compiler"), pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

IN_CHILD = """
import signal

def in_child(check):
    if (pid := os.fork()) == 0:
        signal.alarm(120)  # a hang is a failure
        check()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
"""


def need_two_cores():
    if min(len(os.sched_getaffinity(0)), _cpu_quota()) < 2:
        pytest.skip("needs two cores")


def test_threads_follow_the_affinity_and_the_variables():
    need_two_cores()
    code = """
        before, cores = thread_count(), sorted(os.sched_getaffinity(0))

        def workers_after_a_call(core_count, **variables):
            os.sched_setaffinity(0, cores[:core_count])
            os.environ.update(variables)
            check_experts()
            return thread_count() - before

        assert workers_after_a_call(1) == 0
        assert workers_after_a_call(1, OMP_NUM_THREADS="8") == 0
        assert workers_after_a_call(2, OMP_NUM_THREADS="1,4") == 0
        assert workers_after_a_call(2, OMP_NUM_THREADS="") == 1
        assert workers_after_a_call(2, OMP_NUM_THREADS="1", MOE_HAL_NUM_THREADS="4") == 3
    """
    fresh_process.run(code, OMP_NUM_THREADS=None)


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5", "99999"])
def test_a_bad_thread_count_is_refused(value, monkeypatch):
    monkeypatch.setenv("MOE_HAL_NUM_THREADS", value)
    with pytest.raises(ValueError, match=f"MOE_HAL_NUM_THREADS is '{value}'"):
        mh.swiglu(np.ones((1, 2), np.float32), backend="cpu")


def test_other_python_threads_run_during_a_call(monkeypatch):
    # The result is written token by token, in chunks. Only without the GIL can Python see it half done.
    monkeypatch.setenv("MOE_HAL_NUM_THREADS", "1")
    hidden, tokens = 1 << 14, 1024
    x, weights = np.broadcast_to(np.float16(1), (tokens, hidden)), random_weights(1, hidden, 32, "float16")
    out, routing = np.zeros(x.shape, x.dtype), random_routing(tokens, 1, 1)
    call = threading.Thread(target=mh.experts, args=(x, routing, weights), kwargs={"out": out, "backend": "cpu"})
    call.start()
    seen = set()
    while call.is_alive():
        seen.add((bool(out[0, 0]), bool(out[-1, 0])))
    assert (True, False) in seen


def test_calls_from_many_threads_match_serial_calls(target, monkeypatch):
    if target.platform != "cpu":
        pytest.skip("is about the CPU")
    monkeypatch.setenv("MOE_HAL_NUM_THREADS", "2")
    weights, config = target.weights(random_weights(8, 256, 128, "bfloat16")), mh.RouterConfig(2)
    rng = np.random.default_rng(0)
    inputs = [
        (
            target.tensor(rng.standard_normal((tokens, 256)), "bfloat16"),
            target.tensor(rng.random((tokens, 8)), "float32"),
        )
        for tokens in range(1, 41)
    ]

    def layer(x, logits):
        return mh.experts(x, mh.route(logits, config, backend="cpu"), weights, backend="cpu")

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda pair: layer(*pair), inputs * 3))
    for result, pair in zip(results, inputs * 3, strict=True):
        assert_same_bits(result, layer(*pair))


def test_the_pool_survives_forks_made_in_mid_call():
    code = """
        import threading
        expected, done = check_experts(), threading.Event()

        def keep_calling():
            while not done.is_set():
                mh.experts(x, routing, weights, backend="cpu")

        def check():
            assert_same_bits(mh.experts(x, routing, weights, backend="cpu"), expected)
            assert thread_count() == 3

        threading.Thread(target=keep_calling, daemon=True).start()
        for _ in range(10):
            in_child(check)
        done.set()
    """
    fresh_process.run(code, prelude=fresh_process.PRELUDE + IN_CHILD, MOE_HAL_NUM_THREADS=3)


@needs_torch
def test_pytorch_lends_its_threads_except_after_a_fork():
    code = """
        import torch
        torch.set_num_threads(3)
        target = Target("torch")
        arguments = target.tensor(x), [*map(target.tensor, routing)], target.weights(weights)
        torch.ones(1 << 20).sum()  # starts OpenMP's threads, which a child lacks and would wait for

        def check():
            y = mh.experts(*arguments, backend="cpu")
            assert_close(y, reference.experts(x, routing, weights))
            return y

        if int(open("/proc/self/stat").read().rpartition(")")[2].split()[6]):  # some sandboxes report no flags
            in_child(check)  # the kernels are first loaded in this child
        before = thread_count()
        on_three = check()
        assert thread_count() == before
        in_child(check)

        # The caller's floating-point mode goes with the work.
        tiny, row_of = torch.full((64, 4096), 1e-39), torch.arange(64)[:, None]
        assert mh.unpermute(tiny, row_of, backend="cpu").numpy().view("int32").all()
        if torch.set_flush_denormal(True):
            for _ in range(50):
                assert not mh.unpermute(tiny, row_of, backend="cpu").numpy().view("int32").any()
            torch.set_flush_denormal(False)

        torch.set_num_threads(1)
        assert_same_bits(check(), on_three)
    """
    fresh_process.run(code, prelude=fresh_process.PRELUDE + IN_CHILD, OMP_NUM_THREADS=None)


@pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="needs Paddle")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="Paddle's other builds have no OpenMP")
def test_paddle_lends_its_threads_except_after_a_fork():
    need_two_cores()
    code = """
        import paddle
        target = Target("paddle")
        arguments = target.tensor(x), [*map(target.tensor, routing)], target.weights(weights)
        paddle.ones([512, 512]) @ paddle.ones([512, 512])  # starts OpenMP's threads

        def check():
            assert_close(mh.experts(*arguments, backend="cpu"), reference.experts(x, routing, weights))

        before = thread_count()
        check()
        assert thread_count() == before
        in_child(check)
    """
    fresh_process.run(code, prelude=fresh_process.PRELUDE + IN_CHILD, OMP_NUM_THREADS=2, MKL_DYNAMIC="false")
