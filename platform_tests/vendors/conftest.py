"""These tests change what is detected and installed, so each starts and ends with nothing remembered."""

import pytest

from moe_hal._base import errors
from moe_hal._dispatch import dispatcher, first_use, registry
from moe_hal._dispatch import platform as _platform
from moe_hal._kit import vendor as _vendor


def forget_everything():
    for cached in (registry.backends, registry.kernels_of, _platform.platform_of_device, _vendor._import):
        cached.cache_clear()
    for record in (registry.load_errors, _platform.framework_errors, errors._warned):
        record.clear()
    first_use.forget_verdicts()
    dispatcher.forget_choices()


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
