"""No wait that the guard adds may hang a program, so each one can give up, with a warning."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator

from .warning import warn

given_up: list[str] = []


def give_up(waited_for: str) -> None:
    given_up.append(waited_for)
    warn(f"gave up waiting for {waited_for}; going on as torch would without the guard")


def in_forked_child(method: Callable[[], object]) -> None:
    """Call a bound method in every forked child, for as long as its object lives."""
    alive = weakref.WeakMethod(method)

    def call_if_alive() -> None:
        if live := alive():
            live()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=call_if_alive)


class TimedLock:
    """A reentrant lock whose wait gives up after so many seconds."""

    def __init__(self, purpose: str, seconds: float) -> None:
        self.purpose, self.seconds = purpose, seconds
        self._renew()
        in_forked_child(self._renew)  # the thread that holds it may not exist there

    def _renew(self) -> None:
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        lock = self._lock
        if not (acquired := lock.acquire(timeout=self.seconds)):
            give_up(self.purpose)
        try:
            yield
        finally:
            if acquired:
                lock.release()
