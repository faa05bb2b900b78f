"""No wait that the guard adds may hang a program, so each one can give up."""

import threading
from typing import Any

from .scopes import Scope, in_forked_child, new_list
from .warning import warn

given_up: list[str] = []


def give_up(waited_for: str) -> None:
    """Count a wait that has given up, and warn of it."""
    given_up.append(waited_for)
    warn(f"gave up waiting for {waited_for}; going on as torch would without the guard")


class TimedLock:
    """A reentrant lock that lasts as long as the process.

    Args:
        purpose: what the warning says that a thread has waited for. None, if giving up puts nothing at risk.
        seconds: the longest wait.
    """

    def __init__(self, purpose: str | None, seconds: float) -> None:
        self.purpose = purpose
        self.seconds = seconds
        self.users = new_list()  # those that hold it, or wait for it
        self.renew()
        in_forked_child(self.renew)

    def renew(self) -> None:
        self.lock: Any = threading.RLock()


class Holding(Scope):
    """A scope in which this thread holds the lock that is `timed`, unless its wait has given up."""

    def __init__(self, timed: TimedLock) -> None:
        self.timed = timed
        self.under_way = timed.users
        self.lock: Any = timed.lock
        self.is_outermost = not self.lock._is_owned()

    def begin(self) -> None:
        super().begin()
        if self.is_outermost and not self.lock.acquire(timeout=self.timed.seconds):
            # Its holder may be in a signal handler that waits for this thread, so leave that lock behind.
            self.timed.renew()
            if self.timed.purpose:
                give_up(self.timed.purpose)

    def end(self) -> None:
        if self.is_outermost and self.lock._is_owned():
            self.lock.release()
        super().end()
