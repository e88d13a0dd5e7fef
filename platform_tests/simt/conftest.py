"""The files here are named check_*.py, so that only `nox -s simt`, or naming one, runs them."""

import functools
import sys
from pathlib import Path

import pytest

from moe_hal._dispatch import dispatcher

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("cuda", "hip")]


@pytest.fixture
def emulate(monkeypatch):
    """`emulate("sm_80")` returns a target whose kernels run on the emulator."""
    from emulated_cards import install

    dispatcher.DISPATCHER.reset()
    yield functools.partial(install, monkeypatch)
    monkeypatch.undo()
    dispatcher.DISPATCHER.reset()
