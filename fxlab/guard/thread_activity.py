"""Could another thread have drawn a random number since a given moment?

A generator does not record who drew from it. But a thread that used no CPU time did not, and neither
did one that only wakes up to sleep again. In doubt the answer is yes.
"""

from __future__ import annotations

import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType

from .other_frames import top_frame

# Packages whose background threads wake up by themselves and never run the user's code.
HOUSEKEEPING = ("tqdm._monitor", "ipykernel.", "IPython.core.history", "debugpy.", "_pydevd_bundle.")
COMPILER = ("torch._inductor", "torch._dynamo")
INERT = (type(None), int, float, str, list, threading.Event)
SLEEPING = {id(time), id(time.sleep), id(threading)}

_compilers_own: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_last_start = object()


def noting_starts(start: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    """Wrap Thread.start: a thread could begin, draw and end between two looks."""

    def start_and_note(thread: threading.Thread) -> None:
        global _last_start
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and _module(frame).partition(".")[0] in sys.stdlib_module_names:
            frame = frame.f_back
        if frame is not None and _module(frame).startswith(COMPILER):
            _compilers_own.add(thread)
        elif not type(thread).__module__.startswith(HOUSEKEEPING):
            _last_start = object()
        start(thread)

    return start_and_note


class Moment:
    """What the other threads had done when this object was made."""

    def __init__(self) -> None:
        self._last_start = _last_start
        self._cpu_time = {thread: _cpu_time(thread) for thread in _other_threads()}

    def others_may_have_drawn(self) -> bool:
        if self._last_start is not _last_start:
            return True
        for thread, before in self._cpu_time.items():
            if before is None or _cpu_time(thread) != before:
                with top_frame(thread) as frame:
                    if not _only_idles(thread, frame):
                        return True
        return False


def _other_threads() -> list[threading.Thread]:
    me = threading.current_thread()
    return [thread for thread in threading.enumerate() if thread is not me and thread not in _compilers_own]


def _cpu_time(thread: threading.Thread) -> int | None:
    if sys.platform != "linux" or thread.native_id is None:
        return None
    try:
        # Linux's clock id for a thread. pthread_getcpuclockid can segfault if the thread has just ended.
        return time.clock_gettime_ns((~thread.native_id << 3) | 6)
    except OSError:
        return None


def _only_idles(thread: threading.Thread, frame: FrameType | None) -> bool:
    if frame is None or thread is threading.main_thread():
        return False
    stack = []
    while frame is not None:
        stack.append(frame)
        frame = frame.f_back
    if any(_module(frame).startswith(HOUSEKEEPING) for frame in stack):
        return True
    # A timer's frames are all in threading, but it runs the user's function.
    if isinstance(thread, threading.Timer):
        return False
    return all(_module(frame) == "threading" or _can_only_sleep(frame) for frame in stack)


def _can_only_sleep(frame: FrameType) -> bool:
    """True for a function such as `while not stop.is_set(): time.sleep(1)`, which can reach nothing else."""
    reachable = [frame.f_globals.get(name) for name in frame.f_code.co_names] + list(frame.f_locals.values())
    return all(isinstance(value, INERT) or id(value) in SLEEPING for value in reachable)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
