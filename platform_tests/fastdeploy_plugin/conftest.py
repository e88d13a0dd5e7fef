"""The `engine` fixture: a stand-in of FastDeploy, or with --real-fastdeploy the one that is installed."""

import functools
import importlib
from unittest import mock

import pytest


def pytest_addoption(parser):
    parser.addoption("--real-fastdeploy", action="store_true", help="test the plugin in the installed FastDeploy")


@pytest.fixture(scope="module")
def started(request):
    paddle = pytest.importorskip("paddle", minversion="3.3")
    engine = importlib.import_module("fd_real" if request.config.getoption("real_fastdeploy", False) else "fd_stand_in")
    with pytest.MonkeyPatch.context() as patch:
        request.addfinalizer(functools.partial(paddle.set_default_dtype, paddle.get_default_dtype()))
        moe = engine.start(patch)
        paddle.set_default_dtype("bfloat16")
        yield engine, moe


@pytest.fixture
def engine(started):
    return started[0]


@pytest.fixture
def moe(started):
    """FastDeploy's module that has `FusedMoE`."""
    return started[1]


@pytest.fixture
def log(moe, monkeypatch):
    """Returns what the plugin has logged at a level."""
    monkeypatch.setattr(moe, "logger", logger := mock.Mock())
    return lambda level: [call.args[0] for call in getattr(logger, level).call_args_list if "moe_hal" in call.args[0]]
