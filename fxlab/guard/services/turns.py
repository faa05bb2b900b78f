"""A queue in which traces and compiles take turns, first come, first served.

The thread whose turn it is runs the user's code, which may be waiting for a thread in the queue. So a wait
that plain torch does not have gives up once that thread has added no node to a graph for STALL_SECONDS.
Inductor adds none while it builds kernels, so it is allowed BUILD_SECONDS. A thread that gives up warns, and
goes on. Turn().run(f) waits for a turn, calls f in it, and ends it; Turn().wait() calls nothing.
"""

import _thread
import contextlib
import time
from collections.abc import Callable
from typing import Any

from torch._dynamo import convert_frame

from .scopes import Scope, in_forked_child, new_list
from .waits import give_up

STALL_SECONDS, BUILD_SECONDS, POLL_SECONDS = 5.0, 600.0, 0.05
dynamos_lock: Any = convert_frame.compile_lock


class Turn(Scope):
    """A thread's place in the queue. begin() returns when its turn has come."""

    under_way = new_list()

    def __init__(self, is_compile: bool = False) -> None:
        self.is_compile = is_compile
        self.is_running = False
        self.still_since: float | None = None  # a waiter sets this, and progress clears it
        self.unfinished = _thread.allocate_lock()  # waiters block on this, to wake as soon as it ends
        self.unfinished.acquire()

    def begin(self) -> None:
        outer = Turn.mine()
        super().begin()
        if self.is_compile or not outer:  # a thread may nest traces in a turn that it has
            _wait_while(lambda: self._ahead(is_nested=bool(outer)), self._is_torchs_own_wait)
        self.is_running = True

    def end(self) -> None:
        super().end()
        with contextlib.suppress(RuntimeError):
            self.unfinished.release()

    def wait_for_later_turns(self) -> None:
        """A thread that gave up waiting for this trace has patched torch on top of it, and must end first."""

        def later() -> list[Turn]:
            turns = self.under_way.copy()
            return [turn for turn in turns[turns.index(self) :] if turn.is_running and not turn.is_mine()]

        _wait_while(later, bool)

    def has_stalled(self) -> bool:
        if not self.is_running:
            return False
        self.still_since = since = self.still_since or time.monotonic()
        # A build that is itself waiting for a turn is no reason to be patient.
        waiting = {turn.thread for turn in self.under_way.copy() if not turn.is_running}
        is_building = any(build.thread not in waiting for build in Build.under_way.copy())
        return time.monotonic() - since > (BUILD_SECONDS if is_building else STALL_SECONDS)

    def _ahead(self, is_nested: bool) -> list["Turn"]:
        """The other threads' turns that are running, and those that came earlier and could run."""
        turns = self.under_way.copy()
        if dynamos_lock._is_owned():  # then the other compiles are waiting for this thread
            return [turn for turn in Turn.of_other_threads() if turn.is_running and not turn.is_compile]
        earlier = [] if is_nested else turns[: turns.index(self)]
        ahead = [
            turn for turn in turns if turn.is_running or (turn in earlier and not turn._is_torchs_own_wait())
        ]
        return [turn for turn in ahead if not turn.is_mine()]

    def _is_torchs_own_wait(self) -> bool:
        """A compile waits for another on plain torch too, and never gives up."""
        others = [turn for turn in self.under_way.copy() if turn.thread != self.thread and turn.is_running]
        return self.is_compile and any(turn.is_compile for turn in others)


class Build(Scope):
    """Inductor is building kernels. A first backward pass does so without a turn, and holds dynamo's lock."""

    under_way = new_list()

    def end(self) -> None:
        for turn in Turn.under_way.copy():
            turn.still_since = None
        super().end()


def show_progress() -> None:
    """Tell the threads that wait that this one has not stalled."""
    for turn in Turn.under_way.copy():
        if turn.is_mine():
            turn.still_since = None


def _wait_while(ahead: Callable[[], list[Turn]], must_wait: Callable[[], bool]) -> None:
    while turns := ahead():
        if all([turn.has_stalled() for turn in turns]) and not must_wait():
            give_up("another thread's compile or trace")
            return
        if turns[-1].unfinished.acquire(timeout=POLL_SECONDS):
            # It has ended, and this wakes its next waiter. A subclass's end() is only for its own thread.
            Turn.end(turns[-1])


def _free_dynamos_lock() -> None:
    """The thread that holds it does not exist in a forked child, and would never let go."""
    if not dynamos_lock._is_owned():
        dynamos_lock._at_fork_reinit()


in_forked_child(_free_dynamos_lock)
