"""Spans: the compiles and traces that each thread is in."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, field
from traceback import FrameSummary

from .call_sites import own_line, own_stack, task

RECENT_SECONDS = 0.5  # a span may end between another thread's error and our hearing of it


@dataclass(eq=False)
class Span:
    what: str  # "compile" or "trace", and then of what
    within: str
    thread: threading.Thread
    stack: list[FrameSummary]
    line: str | None
    submitted_at: str | None
    ended: float | None = None
    beside: set[object] = field(default_factory=set)  # who else used torch meanwhile
    held: bool = False


class Spans(dict[int, list[Span]]):
    """By thread, the spans that are open now, outermost first."""

    def __init__(self) -> None:
        self._last_ended: dict[str, Span] = {}  # by kind

    def mine(self) -> list[Span]:
        return self.get(threading.get_ident(), [])

    def outermost(self) -> list[Span]:
        return [span for spans in list(self.values()) for span in spans[:1]]

    def is_tracing(self) -> bool:
        return any(span.what.startswith("trace") for span in self.mine())

    def begin(self, kind: str, subject: str) -> Span:
        mine = self.setdefault(threading.get_ident(), [])
        me = threading.current_thread()
        within = f", during {mine[0].what}" if mine else ""
        mine.append(Span(f"{kind} {subject}", within, me, own_stack(), own_line(), task.submitted_at))
        return mine[-1]

    def end(self, kind: str) -> None:
        span = self._last_ended[kind] = self.mine().pop()
        span.ended = time.monotonic()
        if not self.mine():
            del self[threading.get_ident()]

    def of_another_thread(self, kind: str, since: float | None = None) -> Span | None:
        """Another thread's innermost span of this kind, or of any for "": open now, or ended `since`."""
        spans = [span for spans in list(self.values()) for span in spans[::-1]]
        spans += sorted(self._last_ended.values(), key=lambda span: -(span.ended or 0))
        earliest = since or time.monotonic() - RECENT_SECONDS
        fitting = (s for s in spans if s.thread is not threading.current_thread() and s.what.startswith(kind))
        return next((span for span in fitting if span.ended is None or span.ended > earliest), None)
