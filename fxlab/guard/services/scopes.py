"""Stretches of one thread's work, such as a compile, that other threads need to know about.

A scope is not a context manager, because Ctrl-C can keep a `with` statement from calling a Python __exit__.
The state would then stay switched on, or the lock held. A scope's end() is called again if it is
interrupted, so it must do no harm when it runs twice, or after a begin() that was cut short.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, Self, TypeVar

T = TypeVar("T")


def in_forked_child(action: Callable[[], object]) -> None:
    """Call `action` in every forked child. Only the thread that forked lives on there."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def new_list() -> list[Any]:
    """Return a list for the scopes of one kind that are under way, on any thread, the earliest first."""
    under_way: list[Scope] = []

    def end_other_threads_scopes() -> None:
        under_way[:] = [scope for scope in under_way if scope.is_mine()]

    in_forked_child(end_other_threads_scopes)
    return under_way


class Scope:
    """The base of each kind. A kind sets `under_way` to a new_list()."""

    under_way: list[Any]

    def begin(self) -> None:
        self.thread = threading.get_ident()
        self.under_way.append(self)

    def end(self) -> None:
        if self in self.under_way:
            self.under_way.remove(self)

    def is_mine(self) -> bool:
        return self.thread == threading.get_ident()

    @classmethod
    def mine(cls) -> Self | None:
        """Return this thread's innermost scope of this class."""
        for scope in cls.under_way[::-1]:
            if isinstance(scope, cls) and scope.is_mine():
                return scope
        return None

    @classmethod
    def of_other_threads(cls) -> list[Self]:
        return [scope for scope in cls.under_way.copy() if not scope.is_mine()]

    def wait(self) -> None:
        """Wait for as long as beginning this scope takes, and end it at once."""
        self.run(lambda: None)

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call a `function` inside this scope. Edited code does the same through templates.inside()."""
        try:
            self.begin()
            return function(*args, **kwargs)
        finally:
            try:
                self.end()
            except BaseException:
                self.end()
                raise
