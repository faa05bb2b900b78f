"""Dynamo's compile lock, extended so that a trace also keeps compiles and other traces out."""

from __future__ import annotations

import contextlib
import threading
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from .other_frames import top_frame

POLL_SECONDS = 0.05
STALL_SECONDS = 5.0


@dataclass(eq=False)
class _Trace:
    thread: threading.Thread = field(default_factory=threading.current_thread)
    ended: threading.Event = field(default_factory=threading.Event)
    position: tuple[int, int] = (0, 0)
    looked_at: float = 0.0
    still_for: float = 0.0

    def cannot_go_on(self) -> bool:
        """Whether this trace may be waiting for the calling thread, so that waiting back would deadlock."""
        with top_frame(self.thread) as frame:
            if frame is None or not self.thread.is_alive() or _is_joining(frame, threading.current_thread()):
                return True
            now, position = time.monotonic(), (id(frame), frame.f_lasti)
        # A long gap between looks means that the whole process was paused, which is no stall.
        gap = min(now - self.looked_at, 2 * POLL_SECONDS)
        self.still_for = self.still_for + gap if position == self.position else 0.0
        self.position, self.looked_at = position, now
        if self.still_for < STALL_SECONDS:
            return False
        warnings.warn(
            f"fxlab.guard: the trace in thread {self.thread.name!r} has not moved for {STALL_SECONDS:g} s, "
            "so another thread goes ahead beside it, as it would without the guard",
            RuntimeWarning,
            stacklevel=1,
        )
        return True


def _is_joining(frame: FrameType | None, thread: threading.Thread) -> bool:
    while frame is not None and frame.f_globals is vars(threading):
        if frame.f_code.co_name == "join" and frame.f_locals.get("self") is thread:
            return True
        frame = frame.f_back
    return False


class TurnLock:
    """Wraps dynamo's own re-entrant lock, so there is no second lock to take in the wrong order.

    A trace runs the user's code, which may wait for anything. So it is listed here, and does not hold
    the lock: other threads wait for it only while it can still finish.
    """

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self._traces: list[_Trace] = []

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if self._lock._is_owned():
            return self._lock.acquire()
        deadline = time.monotonic() + timeout if timeout >= 0 else float("inf")
        while self._lock.acquire(blocking, timeout):
            try:
                trace = self._traces[-1] if self._traces else None
                if trace is None or trace.thread is threading.current_thread() or trace.cannot_go_on():
                    return True
            except BaseException:
                self._lock.release()
                raise
            self._lock.release()
            if not blocking or time.monotonic() >= deadline:
                break
            trace.ended.wait(POLL_SECONDS)
        return False

    def release(self) -> None:
        self._lock.release()

    __enter__ = acquire

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        trace = _Trace()
        try:
            with self:
                self._traces.append(trace)
            yield
        finally:
            with self._lock:
                self._traces = [other for other in self._traces if other is not trace]
            trace.ended.set()

    def after_fork(self) -> None:
        """Only the forking thread lives on in a child, so nobody else would ever let go."""
        self._traces = [trace for trace in self._traces if trace.thread is threading.current_thread()]
        if not self._lock._is_owned():
            self._lock._at_fork_reinit()
