"""Hold one lock during every compiled call."""

import threading
from collections.abc import Callable
from typing import Any

lock = threading.RLock()


def wrap(compiled: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return compiled(*args, **kwargs)

    return call
