"""Hear a thread compile without a config value that the main thread has set.

From torch 2.12 each thread has its own values in torch._dynamo.config and its like, and starts with defaults.
"""

import sys
import threading
from typing import Any

from . import patching
from .watcher import Watcher


class Config(threading.local):
    main_threads: dict[tuple[Any, str], object] = {}  # noqa: RUF012 - shared, by config module and name

    def __init__(self) -> None:
        self.own: set[tuple[Any, str]] = set()  # what this thread has set for itself

    def listen(self) -> None:
        setter = "torch.utils._config_module", "ConfigModule.__setattr__"
        patching.insert(*setter, "...\n_watch_config(self, name, value)", _watch_config=self._heard)

    def _heard(self, config: Any, name: str, value: object) -> None:
        # What torch sets, as in a config.patch block, is meant for that thread alone.
        is_by_torch = str(sys._getframe(2).f_globals.get("__name__")).startswith(("torch.", "unittest.mock"))
        self.own.add((config, name))
        if threading.current_thread() is threading.main_thread() and not is_by_torch:
            self.main_threads[config, name] = value

    def compare(self, watcher: Watcher) -> None:
        """This thread is about to compile."""
        for (config, name), value in self.main_threads.copy().items():
            if (config, name) not in self.own and getattr(config, name) != value:
                what = f"compiled without the main thread's value of {config.__name__}.{name}"
                watcher.report("config-unseen", what)
