"""Hold a lock during each thread's first call, on the theory that only first calls compile."""

import threading
from collections.abc import Callable
from typing import Any

lock = threading.RLock()


def wrap(compiled: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    this_thread = threading.local()

    def call(*args: Any, **kwargs: Any) -> Any:
        if getattr(this_thread, "has_called", False):
            return compiled(*args, **kwargs)
        with lock:
            this_thread.has_called = True
            return compiled(*args, **kwargs)

    return call
