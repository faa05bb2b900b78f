"""A queue in which traces and compiles take turns. It stands in for dynamo's compile lock.

The thread whose turn it is runs the user's code, which may be waiting for a thread in the queue. So a wait
that plain torch does not have gives up once that thread has added no node to a graph for STALL_SECONDS.
Inductor adds none while it builds kernels, so it is allowed BUILD_SECONDS.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

from .waits import give_up, in_forked_child

STALL_SECONDS, BUILD_SECONDS, POLL_SECONDS = 5.0, 600.0, 0.05


class _Turn:
    def __init__(self, is_compile: bool) -> None:
        self.thread, self.is_compile = threading.get_ident(), is_compile
        self.running, self.builds = False, 0
        self.still_since: float | None = None  # a waiter sets this, and progress clears it

    def has_stalled(self) -> bool:
        self.still_since = since = self.still_since or time.monotonic()
        return time.monotonic() - since > (BUILD_SECONDS if self.builds else STALL_SECONDS)


class TurnLock:
    def __init__(self, compile_lock: Any) -> None:
        self._lock, self._changed = compile_lock, threading.Condition()
        self._turns: list[_Turn] = []  # first come, first served
        in_forked_child(self._forget_other_threads)

    def acquire(self, blocking: bool = True, timeout: float = -1, *, is_compile: bool = True) -> bool:
        turn, acquired = _Turn(is_compile), False
        deadline = time.monotonic() + (0 if not blocking else timeout if timeout >= 0 else float("inf"))
        # A thread that has a turn may nest traces in it; a compile needs dynamo's lock as well.
        nested = self._lock._is_owned() or (self.is_mine() and not is_compile)
        try:
            with self._changed:
                self._turns.append(turn)
                while not (nested or self._may_run(turn)):
                    if time.monotonic() >= deadline:
                        return False
                    self._changed.wait(POLL_SECONDS)
                turn.running = True
            acquired = not is_compile or self._lock.acquire(blocking, timeout)
            return acquired
        finally:
            if not acquired:
                self._leave(turn)

    def release(self, *, is_compile: bool = True) -> None:
        if is_compile:
            self._lock.release()
        self._leave(self._mine()[-1])

    __enter__ = acquire

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)

    def is_mine(self) -> bool:
        return any(turn.running for turn in self._mine())

    def note_progress(self, builds: int = 0) -> None:
        for turn in self._mine():
            turn.still_since, turn.builds = None, turn.builds + builds

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        self.note_progress(builds=+1)
        try:
            yield
        finally:
            self.note_progress(builds=-1)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        self.acquire(is_compile=False)
        try:
            yield
        finally:
            self.release(is_compile=False)

    def wait_for_later_turns(self) -> None:
        """A thread that gave up waiting for this trace has patched torch on top of it, and must end first."""
        with self._changed:
            while later := self._running_elsewhere(start=self._turns.index(self._mine()[0])):
                if all([turn.has_stalled() for turn in later]):
                    give_up("another thread's compile or trace")
                    return
                self._changed.wait(POLL_SECONDS)

    def _may_run(self, turn: _Turn) -> bool:
        others = self._running_elsewhere()
        if not others:
            return self._turns[0].thread == turn.thread or self.is_mine()
        is_torchs_own_wait = turn.is_compile and any(other.is_compile for other in others)
        if is_torchs_own_wait or not all([other.has_stalled() for other in others]):
            return False
        give_up("another thread's compile or trace")
        return True

    def _mine(self) -> list[_Turn]:
        return [turn for turn in self._turns[:] if turn.thread == threading.get_ident()]

    def _running_elsewhere(self, start: int = 0) -> list[_Turn]:
        return [turn for turn in self._turns[start:] if turn.running and turn.thread != threading.get_ident()]

    def _leave(self, turn: _Turn) -> None:
        with self._changed:
            self._turns = [other for other in self._turns if other is not turn]
            self._changed.notify_all()

    def _forget_other_threads(self) -> None:
        """Only the forking thread lives on in a child, so nobody else would ever let go."""
        if self._running_elsewhere() and not self._lock._is_owned():
            self._lock._at_fork_reinit()
        self._changed, self._turns = threading.Condition(), self._mine()
