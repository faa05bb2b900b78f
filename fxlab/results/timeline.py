"""A record of what each thread did, and of the FX flag as that thread saw it."""

from __future__ import annotations

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

Event = dict[str, Any]


class Timeline:
    """Events are `begin` and `end` of a named span, a plain `mark`, or an `error`."""

    def __init__(self, sink: Callable[[Event], None] | None = None, limit: int | None = None) -> None:
        self.events: deque[Event] = deque(maxlen=limit)
        self._sink = sink
        self._start = time.perf_counter()

    def now(self) -> float:
        return round(time.perf_counter() - self._start, 6)

    def note(self, what: str, kind: str = "mark", **extra: object) -> Event:
        thread = threading.current_thread().name
        event = {"t": self.now(), "thread": thread, "kind": kind, "what": what, "flag": fx_flag(), **extra}
        self.events.append(event)
        if self._sink:
            self._sink(event)
        return event


def fx_flag() -> bool:
    """The flag as torch's own check reads it, whatever has been put in the module's place."""
    module: Any = sys.modules.get("torch.fx._symbolic_trace")
    if module is None:
        return False
    namespace = module.Tracer.create_arg.__globals__
    if "_get_is_fx_tracing" in namespace:
        return bool(namespace["_get_is_fx_tracing"]())
    if guarded := getattr(namespace.get("_fxlab_guard"), "_is_fx_tracing_flag", None):
        return bool(guarded.value)
    return bool(namespace.get("_is_fx_tracing_flag"))


# The timeline of the experiment that this process runs. The server replaces it with one that writes to disk.
current = Timeline()
