"""Runs a test's code in a new interpreter, for what can happen only once in a process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]

# The portable kernels, unoptimised: they build in a fraction of the usual time.
QUICK_BUILD = "-O0 -U__AVX512F__ -U__AVX2__ -U__ARM_NEON"

PRELUDE = """
import os, sys, warnings
import numpy as np
import moe_hal as mh
from moe_hal.testing import Target, assert_close, assert_same_bits, random_routing, random_weights, reference

weights, routing = random_weights(8, 256, 128, "bfloat16"), random_routing(16, 8, 2)
x = np.random.default_rng(0).standard_normal((16, 256)).astype("bfloat16")

def check_experts(backend="cpu"):
    y = mh.experts(x, routing, weights, backend=backend)
    assert_close(y, reference.experts(x, routing, weights))
    return y

def thread_count():
    return len(os.listdir("/proc/self/task"))
"""


def start(code, prelude=PRELUDE, **variables):
    """A variable that is None is removed from the environment."""
    env = {**os.environ, "MOE_HAL_NUM_THREADS": None, "OPENBLAS_NUM_THREADS": "1", **variables}
    return subprocess.Popen(
        [sys.executable, "-c", prelude + textwrap.dedent(code)],
        env={name: str(value) for name, value in env.items() if value is not None},
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def stop(process):
    """Kill the process and all that it started."""
    os.killpg(process.pid, 9)
    process.communicate()


def finish(process):
    """What the process printed. It must succeed."""
    try:
        out, err = process.communicate(timeout=300)
    except subprocess.TimeoutExpired:
        stop(process)
        raise
    assert process.returncode == 0, err
    return out.strip()


def run(code, **variables):
    return finish(start(code, **variables))
