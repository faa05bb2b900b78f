"""An experiment's threads: start them, report a death at once, and let the living meet."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...results import timeline
from ...results.outcomes import summary

WAIT_SECONDS = 900


@contextmanager
def span(what: str) -> Iterator[None]:
    """Put a block on this thread's timeline. If the block raises, its span has no end."""
    timeline.current.note(what, "begin")
    yield
    timeline.current.note(what, "end")


def daemon(name: str, target: Callable[..., object], *args: object) -> threading.Thread:
    return threading.Thread(target=target, args=args, name=name, daemon=True)


def run_to_the_end(*threads: threading.Thread) -> None:
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()  # the runner's timeout ends this wait, and keeps every thread's stack


class Crew:
    def __init__(self, size: int) -> None:
        self.size = size
        self.threads: list[threading.Thread] = []
        self.deaths: dict[str, str] = {}
        self._changed = threading.Condition()
        self._alive = set(range(size))
        self._offers: dict[int, Any] = {}
        self._meetings = 0
        self._agreed: list[Any] = []

    def run(self, work: Callable[[int], None]) -> None:
        def work_or_report(worker: int) -> None:
            try:
                work(worker)
            except BaseException as error:
                self.deaths[f"drafter-{worker}"] = summary(error)
                timeline.current.note(summary(error), "error", traceback=traceback.format_exc())
            finally:
                with self._changed:
                    self._alive.discard(worker)
                    self._close_meeting_if_complete()

        self.threads = [daemon(f"drafter-{worker}", work_or_report, worker) for worker in range(self.size)]
        run_to_the_end(*self.threads)

    def meet(self, worker: int, offer: Any = None) -> list[Any]:
        """Wait for every drafter that is still alive, and return their offers, in drafter order."""
        with self._changed:
            meeting = self._meetings
            self._offers[worker] = offer
            self._close_meeting_if_complete()
            if not self._changed.wait_for(lambda: self._meetings > meeting, WAIT_SECONDS):
                raise TimeoutError(f"the other drafters did not arrive within {WAIT_SECONDS} s")
            return self._agreed

    def _close_meeting_if_complete(self) -> None:
        if self._offers and self._alive <= self._offers.keys():
            self._agreed = [self._offers[worker] for worker in sorted(self._offers)]
            self._offers = {}
            self._meetings += 1
            self._changed.notify_all()
