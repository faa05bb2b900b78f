"""Look at what another thread is running, without the deadlock that early Python 3.11 has there.

sys._current_frames() allocates while it holds the interpreter's list of threads. If that starts a garbage
collection which frees a threading.local, it waits for itself: https://github.com/python/cpython/issues/106883
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType

# Without it, one thread could turn the collector back on in the middle of another's look.
_one_at_a_time = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_one_at_a_time.acquire,
        after_in_parent=_one_at_a_time.release,
        after_in_child=_one_at_a_time._at_fork_reinit,  # type: ignore[attr-defined]
    )


@contextlib.contextmanager
def top_frame(thread: threading.Thread) -> Iterator[FrameType | None]:
    """The thread's innermost frame, or None if it has ended. Read it in the block, without waiting."""
    with _one_at_a_time:
        collecting = gc.isenabled()
        try:
            gc.disable()
            yield sys._current_frames().get(thread.ident or 0)
        finally:
            if collecting:
                gc.enable()


def stack_of(thread: threading.Thread) -> list[CodeType]:
    """Innermost first."""
    with top_frame(thread) as top:
        return [frame.f_code for frame, _ in traceback.walk_stack(top)] if top else []


def cpu_seconds(thread: threading.Thread) -> float | None:
    """The CPU time that a thread has used, where the system tells."""
    if sys.platform != "linux" or thread.native_id is None:
        return None
    try:
        # Linux's clock id for a thread. pthread_getcpuclockid can segfault if the thread has just ended.
        return time.clock_gettime((~thread.native_id << 3) | 6)
    except OSError:
        return None
