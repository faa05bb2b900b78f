"""Is there another thread? And the one hook in Thread.start, for those who must hear of a new one."""

import contextlib
import functools
import threading
from collections.abc import Callable
from pathlib import Path

import torch

from ..editing.edits import Edits

# Each is called with a thread that is about to start, on the thread that starts it.
on_start: list[Callable[[threading.Thread], object]] = []
backward_pass = torch._C._current_graph_task_id  # the number of the one that this thread is running
NO_BACKWARD = -1


def apply(edits: Edits) -> None:
    starting = "if not _guard.in_dynamo(): _guard.threads.starting(self)\n..."
    edits.rewrite(threading, "Thread.start", starting)


def starting(thread: threading.Thread) -> None:
    if vars(thread).get("_ident") is None:  # Python refuses to start one twice
        for listener in on_start.copy():
            listener(thread)


def has_others() -> bool:
    """Return whether the program has a thread besides the main one. Torch's own helpers do not count."""
    main = threading.main_thread()
    if threading.get_ident() != main.ident and backward_pass() == NO_BACKWARD:
        return True
    return any(thread is not main and not is_torchs(thread) for thread in threading.enumerate())


def is_torchs(thread: threading.Thread) -> bool:
    """Return whether autograd keeps this `thread` for a device, or torch started it during a compile."""
    if isinstance(thread, threading._DummyThread):
        return _system_name(thread.native_id).startswith("pt_autograd")
    return "_guard_is_torchs" in vars(thread)


@functools.lru_cache
def _system_name(native_id: int) -> str:
    """Python lists a thread that C++ started as a dummy, and only the system knows its name."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/self/task/{native_id}/comm").read_text()
    return ""
