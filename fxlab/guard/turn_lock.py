"""A queue in which traces and compiles take turns. It stands in for dynamo's compile lock.

Whoever has the turn runs the user's code, which may be waiting for the very thread that is queueing. So
every wait that plain torch lacks ends, with a warning, once the holder has stopped reaching new places.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from .other_threads import cpu_seconds, top_frame

POLL_SECONDS = 0.05
# How long a holder may stay in places where it has already been: asleep, computing, or with a compiler.
STALL_SECONDS, BUSY_SECONDS, COMPILER_SECONDS = 5.0, 30.0, 600.0
BUSY_SHARE = 0.1  # of a core
COMPILERS = (
    "subprocess",
    "triton.compiler",
    "torch._inductor.async_compile",
    "torch._inductor.autotune_process",
    "torch._inductor.codecache",
    "torch._inductor.select_algorithm",
)


class _Turn:
    def __init__(self, is_compile: bool) -> None:
        self.thread, self.is_compile, self.running = threading.current_thread(), is_compile, False
        self._places: set[int] = set()
        self._looked_at = self._still_for = self._cpu_then = 0.0
        self._stalled = False

    def has_stalled(self) -> bool:
        gap = time.monotonic() - self._looked_at
        if gap < POLL_SECONDS / 2:
            return self._stalled
        self._looked_at += gap
        with top_frame(self.thread) as top:
            stack = list(traceback.walk_stack(top)) if top else []
            place = hash(tuple((id(frame.f_code), line) for frame, line in stack))
            in_compiler = any(str(f.f_globals.get("__name__")).startswith(COMPILERS) for f, _ in stack)
        cpu = cpu_seconds(self.thread) or 0.0
        if place not in self._places:
            self._places.add(place)
            self._still_for, self._cpu_then, self._stalled = 0.0, cpu, False
        elif not self._stalled:
            # After a longer gap nobody was waiting, or the whole process was paused.
            self._still_for += min(gap, 10 * POLL_SECONDS)
            busy = cpu - self._cpu_then > BUSY_SHARE * self._still_for
            patience = COMPILER_SECONDS if in_compiler else BUSY_SECONDS if busy else STALL_SECONDS
            self._stalled = self._still_for > patience
        return self._stalled


class TurnLock:
    def __init__(self, compile_lock: Any) -> None:
        self._lock, self._changed = compile_lock, threading.Condition()
        self._turns: list[_Turn] = []  # first come, first served

    def acquire(self, blocking: bool = True, timeout: float = -1, *, is_compile: bool = True) -> bool:
        turn = _Turn(is_compile)
        deadline = time.monotonic() + (0 if not blocking else timeout if timeout >= 0 else float("inf"))
        # A thread that has a turn may nest traces in it; a compile needs dynamo's lock as well.
        nested = self._lock._is_owned() or (self.is_mine() and not is_compile)
        try:
            with self._changed:
                self._turns.append(turn)
                while not (nested or self._may_run(turn)):
                    if time.monotonic() >= deadline:
                        self._leave(turn)
                        return False
                    self._changed.wait(POLL_SECONDS)
                turn.running = True
            if is_compile and not self._lock.acquire(blocking, timeout):
                self._leave(turn)
                return False
        except BaseException:
            self._leave(turn)
            raise
        return True

    def _may_run(self, turn: _Turn) -> bool:
        holders = self._holders()
        if not holders:
            return self._turns[0].thread is turn.thread or self.is_mine()
        if turn.is_compile and any(holder.is_compile for holder in holders):
            return False  # torch's own wait
        if not all([holder.has_stalled() for holder in holders]):
            return False
        _warn(holders[-1].thread)
        return True

    def _holders(self) -> list[_Turn]:
        return [t for t in self._turns if t.running and t.thread is not threading.current_thread()]

    def is_mine(self) -> bool:
        return any(turn.running and turn.thread is threading.current_thread() for turn in self._turns[:])

    def release(self, *, is_compile: bool = True) -> None:
        if is_compile:
            self._lock.release()
        self._leave([turn for turn in self._turns[:] if turn.thread is threading.current_thread()][-1])

    def _leave(self, turn: _Turn) -> None:
        with self._changed:
            if turn in self._turns:
                self._turns.remove(turn)
            self._changed.notify_all()

    __enter__ = acquire

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        self.acquire(is_compile=False)
        try:
            yield
        finally:
            self.release(is_compile=False)

    def outlast_guests(self) -> None:
        """Whoever was let in beside this trace has patched torch on top of it, and must unpatch first."""
        with self._changed:
            mine = next(t for t in self._turns if t.thread is threading.current_thread())
            while guests := [t for t in self._holders() if self._turns.index(t) > self._turns.index(mine)]:
                if all([guest.has_stalled() for guest in guests]):
                    return _warn(guests[-1].thread)
                self._changed.wait(POLL_SECONDS)

    def after_fork(self) -> None:
        """Only the forking thread lives on in a child, so nobody else would ever let go."""
        self._changed = threading.Condition()
        self._turns = [turn for turn in self._turns if turn.thread is threading.current_thread()]
        if not self._lock._is_owned():
            self._lock._at_fork_reinit()


def _warn(holder: threading.Thread) -> None:
    message = (
        f"fxlab.guard: the compile or trace in thread {holder.name!r} has not moved for some seconds, "
        "so another thread goes ahead beside it, as it would without the guard"
    )
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    except RuntimeWarning:  # -W error must not fail a program that works without the guard
        print(f"RuntimeWarning: {message}", file=sys.stderr)
