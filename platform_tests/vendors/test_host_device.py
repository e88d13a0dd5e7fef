"""Builds a real Paddle custom device named intel_hpu on host memory, and runs tests on it."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize("marks", ["not full", pytest.param("full", marks=pytest.mark.full)])
def test_custom_device(tmp_path, marks):
    paddle = importlib.util.find_spec("paddle")
    if paddle is None or not shutil.which("c++"):
        pytest.skip("needs Paddle and a C++ compiler")
    headers = Path(paddle.origin).parent / "include"
    build = ["c++", "-std=c++17", "-shared", "-fPIC", f"-I{headers}", HERE / "host_device.cc"]
    subprocess.run([*build, "-o", tmp_path / "libhost_device.so"], check=True)

    # The device becomes Paddle's default, so it needs a process of its own. It has no kernels for strided views.
    env = {**os.environ, "CUSTOM_DEVICE_ROOT": str(tmp_path), "FLAGS_use_stride_kernel": "0"}
    # The tests in parallel/ write in place, and a missing kernel can silently lose such a write.
    chosen = [HERE / "on_host_device.py", HERE.parent / "parallel", "-k", "on_host_device or intel_hpu", "-m", marks]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--framework=paddle", *chosen]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-8000:] + done.stderr[-2000:]
