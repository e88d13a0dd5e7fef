"""The library's own exceptions and warnings. Invalid input raises plain TypeError or ValueError."""

import warnings


class UnsupportedError(RuntimeError):
    """The input is valid, but the forced backend, or every backend, has an objection to it."""


class KernelFailedError(UnsupportedError):
    """No kernel is left for a call, because one did not build, raised or disagreed with the reference."""


class KernelUnavailable(RuntimeError):
    """Raised by a kernel that cannot be built or loaded. The message says what to install or mend.

    With `passing`, the cause may go away by itself, so the kernel is asked again a few seconds later.
    """

    def __init__(self, *args: object, passing: bool = False) -> None:
        super().__init__(*args)
        self.passing = passing


class FallbackWarning(RuntimeWarning):
    """A native kernel is out of use, and a slower one serves its calls."""


_warned: dict[str, object] = {}


def warn_once(topic: str, message: str) -> None:
    """Issue a FallbackWarning, unless this process has already had one on `topic`."""
    token = object()
    if _warned.setdefault(topic, token) is token:  # atomic, so only one of several threads warns
        warnings.warn(message, FallbackWarning, stacklevel=2)


def describe(error: BaseException) -> str:
    """An exception in one line. Paddle's messages run to many, with a C++ stack."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 400 else f'{text[:200]} ... {text[-200:]}'}"


def gradient_error(name: str, framework: str) -> RuntimeError:
    return RuntimeError(
        f"{name} needs a gradient, but moe_hal is for inference and computes none; "
        f"detach it, or call under {framework}.no_grad()"
    )


def forget_warnings() -> None:
    _warned.clear()
