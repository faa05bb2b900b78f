"""Keep what the detectors find, each with the thread that was compiling or tracing at the time."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ...guard.services.scopes import in_forked_child
from ...results.outcomes import cut, summary
from ...results.timeline import Timeline, fx_flag
from ..triage import signatures
from . import messages
from .accepting import ACCEPT_VARIABLE, is_accepted
from .call_sites import own_line, task
from .endings import uncaught_error
from .installed_guard import installed_guard
from .plan import HOLD_VARIABLE, Plan
from .record import COUNTS, Record
from .spans import Spans
from .threads import name_of, namesakes, other_threads

MAX_EVENTS = 5000
MAX_FAILURES = 100  # of each kind
SAVE_EVERY_SECONDS = 1.0
HEARD = "_fxlab_heard"
STOPPED = "fxlab check stops this thread before it can use a wrong result"


class Watcher:
    def __init__(self, plan: Plan, command: list[str], is_child: bool, unreached: list[str]) -> None:
        self.unreached = unreached  # the commands of the Pythons that run out of our reach
        self.unattached: list[str] = []  # the functions that a listener could not get into
        self._begin()
        self.record = Record(plan, command, is_child, self._seen)
        in_forked_child(self._begin)
        atexit.register(self._hear_uncaught_error)  # it runs before the record's own

    def _begin(self) -> None:
        self.timeline = Timeline(limit=MAX_EVENTS)
        self.failures: list[dict[str, Any]] = []
        self.over_limit: list[str] = []
        self.counts: Counter[str] = Counter()
        self.spans = Spans()
        self._saved_at = 0.0

    def _hear_uncaught_error(self) -> None:
        if error := uncaught_error():
            self.record.endings.status = error
            if isinstance(error, Exception):
                self.failed(error, ends_thread=True)

    def note(
        self, what: str, kind: str = "mark", thread: threading.Thread | None = None, **more: Any
    ) -> None:
        self.timeline.note(what, kind, thread=name_of(thread or threading.current_thread()), **more)

    @contextlib.contextmanager
    def span(self, kind: str, subject: str) -> Iterator[None]:
        span = self.spans.begin(kind, subject)
        is_outermost = not span.within
        # Inductor traces dozens of patterns of its own in its first compile, which would fill the timeline.
        is_shown = not any(frame.filename.endswith("pattern_matcher.py") for frame in span.stack)
        if is_shown:
            self.note(span.what, "begin", flag=kind == "trace" or fx_flag())
        self.save(now=is_outermost and kind == "compile")
        try:
            yield
        except Exception as error:
            self.passing(error)
            raise
        finally:
            if is_shown:
                self.note(span.what, "end")
            self.spans.end(kind)
            if is_outermost:
                self.counts.update(spans=1, overlaps=bool(span.beside))
            self.save(now=is_outermost and (kind == "compile" or self.counts["overlaps"] == 1))

    def passing(self, error: BaseException) -> None:
        """An error on its way out of torch. A known race counts here, whoever catches it later."""
        known = self._known(error)
        if known and HEARD not in vars(error):
            by_flag = known in (signatures.FX_CHECK, signatures.FOREIGN_MODULE)
            what = f"raised {summary(error)}"
            self.report("race-error", what, error, holder="trace" * by_flag, hazards=list(known.hazards))

    def _known(self, error: BaseException) -> signatures.Signature | None:
        for link in filter(None, (error, getattr(error, "inner_exception", None))):
            codes = [frame.f_code for frame, _ in traceback.walk_tb(link.__traceback__)]
            known = signatures.signature_of(summary(link))
            if not known or known.verdict != "thread-bug" or not codes:
                continue
            if known in (signatures.FX_CHECK, signatures.FOREIGN_MODULE) and self.spans.is_tracing():
                vars(error)[HEARD] = False  # by its own trace: a mistake, but no race
            elif known.raised_in(codes[-1].co_filename, codes[-1].co_name) and (
                other_threads() or len(namesakes) > 1
            ):
                return known
        return None

    def failed(self, error: BaseException, ends_thread: bool) -> None:
        self.passing(error)
        self.counts.update(dead_threads=ends_thread)
        if not vars(error).get(HEARD) and STOPPED not in str(error):  # dynamo wraps our error in its own
            self.report("error", f"failed with {summary(error)}", error, holder="")
        self.save()

    def stop_at(self, kind: str, what: str, **more: Any) -> None:
        """Report a wrong result. A check may have forced it, so it also raises, unless told to accept it."""
        more.setdefault("line", own_line())
        self.report(kind, what, **more)
        rules = os.environ.get(ACCEPT_VARIABLE, "").splitlines()
        if HOLD_VARIABLE in os.environ and not is_accepted({"kind": kind, **more}, rules):
            self.record.first.with_suffix(".raised").touch()  # tells the check to end the run soon
            raise RuntimeError(f"{STOPPED}: it {what}")

    def report(
        self, kind: str, what: str, error: BaseException | None = None, holder: str | None = None, **more: Any
    ) -> None:
        """`holder` is the kind of span to look for in other threads: "trace", "" for any, or None."""
        if error is not None:
            vars(error)[HEARD] = True
        span = None if holder is None else self.spans.of_another_thread(holder)
        # A known race's error shows that the span was open when it was raised. Any other may have come later.
        has_ended = bool(span and span.ended and not holder)
        failure: dict[str, Any] = {
            "kind": kind,
            "thread": name_of(threading.current_thread()),
            "what": what,
            "line": own_line(traceback.extract_tb(error.__traceback__ if error else None)),
            "submitted_at": task.submitted_at,
            "raised": error is not None,
            "culprit": span and name_of(span.thread),
            "culprit_had_finished": has_ended,
            "culprit_line": span.line if span and not has_ended else None,
            "culprit_submitted_at": span.submitted_at if span and not has_ended else None,
            "culprit_was_in": span and span.what + span.within,
            "culprit_stack": span and "".join(traceback.format_list(span.stack)),
            **more,
        }
        alike = [earlier for earlier in self.failures if earlier["kind"] == kind]
        same = [f for f in alike if all(f[key] == failure[key] for key in ("what", "line", "thread"))]
        if same and error is None:
            return
        self.note(what, "error", ends_thread=False)  # its spans end by themselves
        if len(alike) >= MAX_FAILURES and same:
            same[-1]["times"] = same[-1].get("times", 1) + 1
        elif len(alike) < 2 * MAX_FAILURES:  # there is still room for another thread's, or another error
            if error:
                failure.update(
                    traceback=cut("".join(traceback.format_exception(error))), error=summary(error)
                )
            self.failures.append(failure)
            messages.say(messages.failure(failure, span.stack if span else [], [*self.timeline.events]))
            if len(alike) + 1 == MAX_FAILURES:
                messages.say(f"{MAX_FAILURES} like this so far; later ones are only counted")
            self.save()

    def save(self, now: bool = True) -> None:
        if now or not self.record.is_written or self.timeline.now() > self._saved_at + SAVE_EVERY_SECONDS:
            self.record.save()
            self._saved_at = self.timeline.now()

    def _seen(self) -> dict[str, Any]:
        failures = [dict(failure) for failure in self.failures]
        guard = installed_guard()
        return {
            "remedy": "guard" if guard else "none",
            "installed_guard": guard,
            "seconds": self.timeline.now(),
            **{name: self.counts[name] for name in COUNTS},
            "tracebacks": {f["thread"]: f.pop("traceback") for f in failures if "traceback" in f},
            "failures": failures,
            "over_recompile_limit": list(self.over_limit),
            "unreached": list(self.unreached),
            "unattached": list(self.unattached),
            "timeline": list(self.timeline.events),
        }
