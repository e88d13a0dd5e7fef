import sys
from pathlib import Path

import pytest
from stand_in_runtime import StandInRuntime

from moe_hal._dispatch import dispatcher
from moe_hal._frameworks import framework_named

sys.path.append(str(Path(__file__).parents[1] / "cuda"))  # for the blank tensors of kernel_variants


@pytest.fixture
def fw(request):
    name = getattr(request, "param", "numpy")
    pytest.importorskip(name)
    return framework_named(name)


@pytest.fixture
def card(monkeypatch, fw):
    """`card("gfx942")` puts `fw`'s tensors on that card, and returns its stand-in runtime."""
    dispatcher.DISPATCHER.reset()
    yield lambda target, **options: StandInRuntime(target).install(monkeypatch, fw, **options)
    monkeypatch.undo()
    dispatcher.DISPATCHER.reset()
