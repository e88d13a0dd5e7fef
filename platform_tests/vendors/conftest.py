"""These tests change what is detected and installed, so each starts and ends with nothing remembered."""

import pytest

from moe_hal._dispatch import dispatcher, registry
from moe_hal._kit import vendor as _vendor


def forget_everything():
    dispatcher.DISPATCHER.reset()
    _vendor._import.cache_clear()


@pytest.fixture(autouse=True)
def fresh_process():
    forget_everything()
    yield
    forget_everything()


@pytest.fixture
def add_backends(monkeypatch):
    """Registers backends beside the real ones."""
    loaders = registry._loaders()

    def add(*backends):
        extra = [(backend.name, lambda backend=backend: backend) for backend in backends]
        monkeypatch.setattr(registry, "_loaders", lambda: [*loaders, *extra])
        forget_everything()

    return add
