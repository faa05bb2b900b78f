"""Hear a thread compile without a config value that the main thread has set.

From torch 2.12 each thread has its own values in torch._dynamo.config and its like, and starts with defaults.
"""

import sys
import threading
from typing import Any

from . import watcher


class _Mine(threading.local):
    def __init__(self) -> None:
        self.names: set[tuple[Any, str]] = set()  # what this thread has set for itself


_mine = _Mine()
_main_threads: dict[tuple[Any, str], object] = {}  # by config module and name


def heard(config: Any, name: str, value: object) -> None:
    """This thread has set `name` to `value` in a `config` module."""
    # What torch sets, as in a config.patch block, is meant for that thread alone.
    is_by_torch = str(sys._getframe(2).f_globals.get("__name__")).startswith(("torch.", "unittest.mock"))
    _mine.names.add((config, name))
    if threading.current_thread() is threading.main_thread() and not is_by_torch:
        _main_threads[config, name] = value


def compare() -> None:
    """This thread is about to compile."""
    for (config, name), value in _main_threads.copy().items():
        if (config, name) not in _mine.names and getattr(config, name) != value:
            watcher.report(
                "config-unseen", f"compiled without the main thread's value of {config.__name__}.{name}"
            )
