"""Spans: the compiles and traces that each thread is in."""

from __future__ import annotations

import math
import threading
import time
from dataclasses import dataclass, field
from traceback import FrameSummary

from ...guard.services.scopes import in_forked_child
from .call_sites import own_line, own_stack, task

RECENT_SECONDS = 0.5  # a span may end between another thread's error and our hearing of it


@dataclass(eq=False)
class Span:
    kind: str  # "compile" or "trace"
    what: str  # its kind, and then of what
    within: str
    thread: threading.Thread
    stack: list[FrameSummary]
    line: str | None
    submitted_at: str | None
    ended: float = math.inf
    beside: set[object] = field(default_factory=set)  # who else used torch meanwhile
    held: bool = False


by_thread: dict[int, list[Span]] = {}  # those that are open now, outermost first
_last_ended: dict[str, Span] = {}  # by kind
in_forked_child(by_thread.clear)
in_forked_child(_last_ended.clear)


def mine() -> list[Span]:
    return by_thread.get(threading.get_ident(), [])


def outermost() -> list[Span]:
    return [span for spans in list(by_thread.values()) for span in spans[:1]]


def is_tracing() -> bool:
    return any(span.kind == "trace" for span in mine())


def begin(kind: str, subject: str) -> Span:
    outer = by_thread.setdefault(threading.get_ident(), [])
    within = f", during {outer[0].what}" if outer else ""
    me = threading.current_thread()
    outer.append(
        span := Span(kind, f"{kind} {subject}", within, me, own_stack(), own_line(), task.submitted_at)
    )
    return span


def end(span: Span) -> None:
    span.ended, _last_ended[span.kind] = time.monotonic(), span
    mine().remove(span)
    if not span.within:
        del by_thread[threading.get_ident()]


def of_another_thread(kind: str, since: float | None = None) -> Span | None:
    """Another thread's innermost span of this kind, or of any for "": open now, or ended `since`."""
    spans = [span for spans in list(by_thread.values()) for span in spans[::-1]]
    spans += sorted(_last_ended.values(), key=lambda span: -span.ended)
    earliest = since or time.monotonic() - RECENT_SECONDS
    for span in spans:
        if span.thread is not threading.current_thread() and kind in span.kind and span.ended > earliest:
            return span
    return None
