"""Runs the CPU kernels' tests under AddressSanitizer and UBSan. It needs GCC, and passes its arguments to pytest."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
TESTS = ("test_cpu_kernels.py", "test_cpu_formats.py")
FLAGS = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"

# Claims more rows than the array has, so a build that is really instrumented must stop it.
OVERRUN = """
import numpy as np, moe_hal as mh
x = np.ones((4, 4096), np.float32)
mh.swiglu(np.lib.stride_tricks.as_strided(x, (5, 4096)), backend="cpu")
"""


def main():
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        sys.exit("GCC has no AddressSanitizer here; install its libasan package")
    with tempfile.TemporaryDirectory() as cache:
        env = {
            **os.environ,
            "CC": "env -u LD_PRELOAD gcc",
            "MOE_HAL_CFLAGS": FLAGS,
            "MOE_HAL_CACHE_DIR": cache,
            "LD_PRELOAD": runtime,  # Python itself is not instrumented, and the runtime must load first
            "ASAN_OPTIONS": "detect_leaks=0",  # Python keeps memory until it exits
            "UBSAN_OPTIONS": "print_stacktrace=1",
        }
        python = {"env": env, "cwd": HERE.parents[1], "text": True}
        report = subprocess.run([sys.executable, "-c", OVERRUN], capture_output=True, **python).stderr
        if "AddressSanitizer" not in report or "read_floats" not in report:
            sys.exit(f"AddressSanitizer missed a deliberate overrun:\n{report}")
        # With its default capture, pytest would take a sanitizer's last words down with it.
        pytest = [sys.executable, "-m", "pytest", "-q", "--capture=sys", *(str(HERE / name) for name in TESTS)]
        # Every build that the host runs gets the tests of its own tiles, and its own build the long conformance suite.
        chosen = ["-k", "native or not (test_conformance or imitated)"]
        return subprocess.run([*pytest, *chosen, *sys.argv[1:]], **python).returncode


if __name__ == "__main__":
    sys.exit(main())
