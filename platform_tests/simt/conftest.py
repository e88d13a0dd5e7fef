"""Only `nox -s simt`, or naming one, runs the files here that are called check_*.py."""

import sys
from pathlib import Path

import pytest

from moe_hal._dispatch import dispatcher

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("cuda", "hip")]


@pytest.fixture
def emulate(monkeypatch, request):
    """`emulate("gfx942")` returns a target whose kernels run on the emulator. `--framework` picks its tensors."""
    from emulated_cards import install

    dispatcher.DISPATCHER.reset()
    usual = request.config.getoption("framework") or "numpy"
    yield lambda card, framework=usual, **options: install(monkeypatch, card, framework, **options)
    monkeypatch.undo()
    dispatcher.DISPATCHER.reset()
