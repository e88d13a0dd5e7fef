import os

import pytest
from stand_in_driver import StandInDriver

from moe_hal._dispatch import dispatcher
from moe_hal._frameworks import framework_named
from moe_hal.backends.cuda import _nvrtc
from moe_hal.plugin import KernelUnavailable
from moe_hal.testing import targets


@pytest.fixture
def gpu():
    return targets("cuda")[0]


@pytest.fixture
def fresh_dispatch():
    dispatcher.DISPATCHER.reset()
    yield
    dispatcher.DISPATCHER.reset()


@pytest.fixture
def fw(request):
    name = getattr(request, "param", "torch")
    pytest.importorskip(name)
    return framework_named(name)


@pytest.fixture
def card(monkeypatch, fw, fresh_dispatch):
    return lambda *args, **facts: StandInDriver(*args, **facts).install(monkeypatch, fw).defer_compiling(monkeypatch)


@pytest.fixture(scope="module")
def nvrtc_version():
    try:
        return _nvrtc.version()
    except KernelUnavailable as error:
        reason = str(error)
    # Nothing else in CI reads the CUDA sources, so a skip there would let a broken kernel through.
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
