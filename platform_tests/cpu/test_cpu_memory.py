"""The CPU kernels' memory: bounded in one call, steady over many, and no worse for running out."""

import sys

import fresh_process
import pytest

pytestmark = [pytest.mark.usefixtures("compiler"), pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

PRELUDE = (
    fresh_process.PRELUDE
    + """
import re, resource

def megabytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
"""
)


def test_scratch_is_bounded_at_any_batch_size():
    # In fp32, these tokens' routed rows would take 2 GB. Their inputs share one row, to keep the test small.
    code = """
        check_experts()
        tokens, hidden = 32768, 2048
        wide, slots = random_weights(8, hidden, 4, "bfloat16"), random_routing(tokens, 8, 8)
        rows = np.broadcast_to(np.ones(hidden, "bfloat16"), (tokens, hidden))
        out = np.ones(rows.shape, rows.dtype)
        # A limit on address space, since a peak of resident memory is not reported everywhere.
        resource.setrlimit(resource.RLIMIT_AS, (int(megabytes("VmSize") + 200) << 20, -1))
        mh.experts(rows, slots, wide, out=out, backend="cpu")
        assert_close(out[-3:], reference.experts(rows[-3:], [part[-3:] for part in slots], wide))
    """
    fresh_process.run(code, prelude=PRELUDE, MOE_HAL_NUM_THREADS=1)


def test_the_call_after_running_out_of_memory_works():
    code = """
        expected, tokens = check_experts(), 1 << 15
        rows, slots = np.broadcast_to(x[0], (tokens, 256)), random_routing(tokens, 8, 2)
        out = np.zeros(rows.shape, rows.dtype)
        resource.setrlimit(resource.RLIMIT_AS, (int(megabytes("VmSize") + 48) << 20, -1))
        for _ in range(20):  # whatever a failed call did get must go back
            try:
                mh.experts(rows, slots, weights, out=out)
                sys.exit("the call fitted")
            except MemoryError as error:
                assert "scratch memory for experts" in str(error)
        # There is no room for these threads' stacks either.
        os.environ["MOE_HAL_NUM_THREADS"] = "64"
        assert_same_bits(mh.experts(x, routing, weights), expected)

        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        mh.experts(rows, slots, weights, out=out)
        assert_close(out[-3:], reference.experts(rows[-3:], [part[-3:] for part in slots], weights))
        assert mh.explain(mh.experts, rows, slots, weights, out=out).backend == "cpu"
    """
    fresh_process.run(code, prelude=PRELUDE, MOE_HAL_NUM_THREADS=1)


@pytest.mark.full
def test_ten_thousand_calls_grow_nothing():
    code = """
        small, config = random_weights(4, 16, 16, "bfloat16"), mh.RouterConfig(2)
        rng = np.random.default_rng(0)
        rows, logits = rng.standard_normal((1500, 16)).astype("bfloat16"), rng.random((1500, 4), np.float32)

        def state_after(calls):
            # More token counts than dispatch remembers.
            for tokens in rng.integers(0, 1500, calls // 2):
                mh.experts(rows[:tokens], mh.route(logits[:tokens], config, backend="cpu"), small, backend="cpu")
            libraries = open("/proc/self/maps").read().count("moe_hal-cpu")
            return megabytes("VmRSS"), thread_count(), len(os.listdir("/proc/self/fd")), libraries

        (memory_before, *before), (memory_after, *after) = state_after(2000), state_after(10_000)
        assert after == before, (before, after)
        assert memory_after - memory_before < 4, (memory_before, memory_after)
    """
    fresh_process.run(code, prelude=PRELUDE, MOE_HAL_NUM_THREADS=2)
