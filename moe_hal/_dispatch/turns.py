"""The locks under which kernels are chosen. None of them is global, since choosing may take a long compile."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from moe_hal._dispatch.backend import Backend


class Turns:
    def __init__(self) -> None:
        self._of_backend: dict[Backend, AbstractContextManager[object]] = {}
        self._of_call: dict[object, threading.Lock] = {}
        self._this_thread = threading.local()

    def in_backend(self, backend: Backend) -> AbstractContextManager[object]:
        """Held while a backend's `objection`, `token_range` or `prepare` runs."""
        return nullcontext() if backend.thread_safe else self._of_backend.setdefault(backend, threading.RLock())

    @contextmanager
    def for_call(self, key: object) -> Iterator[None]:
        """Of threads that make the same call, one chooses and the others wait for it.

        An op that a kernel calls while it is being chosen does not wait, because it may hold a backend's lock.
        """
        if getattr(self._this_thread, "is_choosing", False):
            yield
            return
        with self._of_call.setdefault(key, threading.Lock()):
            self._this_thread.is_choosing = True
            try:
                yield
            finally:
                self._this_thread.is_choosing = False
                self._of_call.pop(key, None)
