"""The library's own exceptions and warnings. Invalid input raises plain TypeError or ValueError."""

import warnings


class UnsupportedError(RuntimeError):
    """The input is valid, but the forced backend, or every backend, has an objection to it."""


class KernelUnavailable(RuntimeError):
    """Raised by a kernel that cannot be built or loaded. The message says what to install or mend."""


class FallbackWarning(RuntimeWarning):
    """A native kernel is out of use, and a slower one serves its calls."""


_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    """Issue a FallbackWarning, unless this process has already had one on `topic`."""
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, FallbackWarning, stacklevel=2)
