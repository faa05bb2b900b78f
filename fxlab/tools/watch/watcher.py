"""Keep what the detectors find, each with the thread that was compiling or tracing at the time."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from ...results.outcomes import cut, summary
from ...results.timeline import fx_flag
from ..triage import signatures
from . import messages, spans
from .accepting import ACCEPT_VARIABLE, is_accepted
from .call_sites import own_line, task
from .plan import HOLD_VARIABLE, Plan
from .record import Record, counts
from .threads import name_of, namesakes, other_threads

IS_CHECK = HOLD_VARIABLE in os.environ  # otherwise the job is only watched, and nothing is forced or raised
MAX_FAILURES = 100  # of each kind
HEARD = "_fxlab_heard"
STOPPED = "fxlab check stops this thread before it can use a wrong result"
CAUSED_BY_A_TRACE = (signatures.FX_CHECK, signatures.FOREIGN_MODULE)

record: Record


def start(plan: Plan, command: list[str], is_child: bool) -> Record:
    """Begin the record of this process, which runs the `command` under the `plan`, and return it."""
    global record
    record = Record(plan, command, is_child)
    atexit.register(_hear_uncaught_error)  # it runs before the record's own
    return record


def _hear_uncaught_error() -> None:
    """The error that has ended the main thread. Pytest and debuggers also store errors there."""
    error = getattr(sys, "last_value", None)
    if error and error.__traceback__ and not error.__traceback__.tb_frame.f_back:
        record.status = error
        if isinstance(error, Exception):
            failed(error, ends_thread=True)


def note(what: str, kind: str = "mark", thread: threading.Thread | None = None, **more: Any) -> None:
    record.timeline.note(what, kind, thread=name_of(thread), **more)


@contextlib.contextmanager
def in_span(kind: str, subject: str) -> Iterator[None]:
    span = spans.begin(kind, subject)
    # Inductor traces dozens of patterns of its own in its first compile, which would fill the timeline.
    is_shown = not any(frame.filename.endswith("pattern_matcher.py") for frame in span.stack)
    if is_shown:
        note(span.what, "begin", flag=kind == "trace" or fx_flag())
    record.save(now=not span.within and kind == "compile")
    try:
        yield
    except Exception as error:
        passing(error)
        raise
    finally:
        if is_shown:
            note(span.what, "end")
        spans.end(span)
        if not span.within:
            counts.update(spans=1, overlaps=bool(span.beside))
        record.save(now=not span.within and (kind == "compile" or counts["overlaps"] == 1))


def passing(error: BaseException) -> None:
    """An error on its way out of torch. A known race counts here, whoever catches it later."""
    for link in filter(None, (error, getattr(error, "inner_exception", None))):
        codes = [frame.f_code for frame, _ in traceback.walk_tb(link.__traceback__)]
        known = signatures.signature_of(summary(link))
        if not known or known.verdict != "thread-bug" or not codes or HEARD in vars(error):
            continue
        holder = "trace" if known in CAUSED_BY_A_TRACE else ""
        if holder and spans.is_tracing():
            vars(error)[HEARD] = False  # by its own trace: a mistake, but no race
        elif known.raised_in(codes[-1].co_filename, codes[-1].co_name) and (
            other_threads() or len(namesakes) > 1
        ):
            report("race-error", f"raised {summary(error)}", error, holder, hazards=list(known.hazards))


def failed(error: BaseException, ends_thread: bool) -> None:
    passing(error)
    counts.update(dead_threads=ends_thread)
    if not vars(error).get(HEARD) and STOPPED not in str(error):  # dynamo wraps our error in its own
        report("error", f"failed with {summary(error)}", error, holder="")
    record.save()


def stop_at(kind: str, what: str, line: str | None, **more: Any) -> None:
    """Report a wrong result. A check may have forced it, so it also raises, unless told to accept it."""
    report(kind, what, line=line, **more)
    rules = os.environ.get(ACCEPT_VARIABLE, "").splitlines()
    if IS_CHECK and not is_accepted({"kind": kind, "line": line}, rules):
        record.first.with_suffix(".raised").touch()  # tells the check to end the run soon
        raise RuntimeError(f"{STOPPED}: it {what}")


def report(
    kind: str, what: str, error: BaseException | None = None, holder: str | None = None, **more: Any
) -> None:
    """`holder` is the kind of span to look for in other threads: "trace", "" for any, or None."""
    if error is not None:
        vars(error)[HEARD] = True
    span = None if holder is None else spans.of_another_thread(holder)
    # A known race's error shows that the span was open when it was raised. Any other may have come later.
    open_span = span if span and (holder or span.ended == math.inf) else None
    failure = {
        "kind": kind,
        "thread": name_of(),
        "what": what,
        "line": own_line(traceback.extract_tb(error.__traceback__ if error else None)),
        "submitted_at": task.submitted_at,
        "raised": error is not None,
        "culprit": span and name_of(span.thread),
        "culprit_had_finished": span is not open_span,
        "culprit_line": open_span and open_span.line,
        "culprit_submitted_at": open_span and open_span.submitted_at,
        "culprit_was_in": span and span.what + span.within,
        "culprit_stack": span and "".join(traceback.format_list(span.stack)),
        **more,
    }
    alike = [earlier for earlier in record.failures if earlier["kind"] == kind]
    same = [f for f in alike if all(f[key] == failure[key] for key in ("what", "line", "thread"))]
    if same and error is None:
        return
    note(what, "error", ends_thread=False)  # its spans end by themselves
    if len(alike) >= MAX_FAILURES and same:
        same[-1]["times"] = same[-1].get("times", 1) + 1
    elif len(alike) < 2 * MAX_FAILURES:  # there is still room for another thread's, or another error
        if error:
            failure["error"] = summary(error)
            record.tracebacks[failure["thread"]] = cut("".join(traceback.format_exception(error)))
        record.failures.append(failure)
        messages.say(messages.failure(failure, span.stack if span else [], record.timeline.events))
        if len(alike) + 1 == MAX_FAILURES:
            messages.say(f"{MAX_FAILURES} like this so far; later ones are only counted")
        record.save()
