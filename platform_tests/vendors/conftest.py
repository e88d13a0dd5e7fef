"""These tests change what is detected and installed, so each starts and ends with nothing remembered."""

import pytest

from moe_hal import _dispatch, _errors, _first_use, _platform, _registry, _vendor


def forget_everything():
    for cached in (_registry.backends, _registry.kernels_of, _platform.platform_of_device, _vendor._import):
        cached.cache_clear()
    for record in (_registry.load_errors, _platform.framework_errors, _errors._warned):
        record.clear()
    _first_use.forget_verdicts()
    _dispatch.forget_choices()


@pytest.fixture(autouse=True)
def fresh_process():
    forget_everything()
    yield
    forget_everything()


@pytest.fixture
def add_backends(monkeypatch):
    """Registers backends beside the real ones."""
    loaders = _registry._loaders()

    def add(*backends):
        extra = [(backend.name, lambda backend=backend: backend) for backend in backends]
        monkeypatch.setattr(_registry, "_loaders", lambda: [*loaders, *extra])
        forget_everything()

    return add
