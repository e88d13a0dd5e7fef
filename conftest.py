"""The tests' options and environment.

They are here because pytest at first takes the `cuda` of `--platform cuda` for a path, and then reads only this file.
"""

import functools
import os
import shutil
import tempfile

import pytest

from moe_hal.testing import targets


def pytest_addoption(parser):
    parser.addoption("--platform", help="run only the tests that use this platform, and fail if it is absent")
    parser.addoption("--framework", help="give the `target` fixture this framework alone")
    parser.addoption("--update-support", action="store_true", help="rewrite the files in expected_support/")


def pytest_configure(config):
    # Tests never touch the user's cache. xdist's workers inherit the variable, and so share what they compile.
    if "MOE_HAL_CACHE_DIR" not in os.environ:
        folder = os.environ["MOE_HAL_CACHE_DIR"] = tempfile.mkdtemp(prefix="moe_hal-tests-")
        config.add_cleanup(functools.partial(shutil.rmtree, folder, ignore_errors=True))
    os.environ.pop("MOE_HAL_BACKEND", None)
    if "PYTEST_XDIST_WORKER" not in os.environ and config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already fill the cores
    chosen = config.getoption("platform"), config.getoption("framework")
    if any(chosen) and not targets(*chosen):
        present = ", ".join(f"{target.platform} under {target.framework}" for target in targets())
        raise pytest.UsageError(f"no device matches --platform and --framework; found {present}")
