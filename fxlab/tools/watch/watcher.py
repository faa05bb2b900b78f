"""Note who compiled or traced what, and say who held the shared state when something goes wrong."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import subprocess
import sys
import threading
import traceback
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from ...guard.waits import in_forked_child
from ...results.outcomes import cut, summary
from ...results.stacks import stack_of, top_frame
from ...results.timeline import Timeline, fx_flag
from ..triage import signatures
from . import wording
from .endings import uncaught_error
from .installed_guard import installed_guard
from .plan import BOOT, PLAN_VARIABLE, Plan
from .watch_file import COUNTS, Record

MAX_EVENTS = 5000
MAX_FAILURES = 100  # of each kind
RECENT_SECONDS = 0.5  # a holder may finish between the victim's error and our hearing of it
SAVE_EVERY_SECONDS = 1.0
HOUSEKEEPERS = ("InductorSubproc", "subproc_worker_timer")
HEARD = "_fxlab_heard"
task = threading.local()  # `submitted_at`, while this thread runs a pool's task


@dataclass(eq=False)
class Span:
    thread: threading.Thread
    what: str
    within: str
    stack: traceback.StackSummary
    line: str | None
    submitted_at: str | None
    ended: float | None = None
    beside: set[object] = field(default_factory=set)  # who else used torch meanwhile
    others: list[dict[str, Any]] = field(default_factory=list)  # their names and lines
    held: bool = False


class Watcher:
    def __init__(self, plan: Plan, command: list[str], is_child: bool) -> None:
        self._begin()
        self.record = Record(plan, command, is_child, self._seen)
        in_forked_child(self._begin)
        atexit.register(self._hear_uncaught_error)  # it runs before the record's own
        self._listen_for_children()

    def _begin(self) -> None:
        self.timeline = Timeline(limit=MAX_EVENTS)
        self.failures: list[dict[str, Any]] = []
        self.over_limit: list[str] = []
        self.unreached: list[str] = []
        self.counts: Counter[str] = Counter()
        self.spans: dict[int, list[Span]] = {}  # by thread: those now open, outermost first
        self._last_ended: dict[str, Span] = {}  # by kind
        self._names: weakref.WeakKeyDictionary[threading.Thread, str] = weakref.WeakKeyDictionary()
        self._namesakes: Counter[str] = Counter()
        self._saved_at = 0.0

    def name_of(self, thread: threading.Thread) -> str:
        """Some pools give all their threads one name."""
        if thread not in self._names:
            self._namesakes[thread.name] += 1
            number = self._namesakes[thread.name]
            self._names[thread] = thread.name + f" #{number}" * (number > 1)
        return self._names[thread]

    def about_other(self, thread: threading.Thread) -> dict[str, Any]:
        """The other party to a finding, and the line that it is on now."""
        with top_frame(thread) as top:
            stack = (
                traceback.StackSummary.extract(traceback.walk_stack(top), lookup_lines=False) if top else []
            )
        return {"other": self.name_of(thread), "other_line": wording.users_line(stack[::-1])}

    def _hear_uncaught_error(self) -> None:
        if error := uncaught_error():
            self.record.endings.status = error
            if isinstance(error, Exception):
                self.failed(error, ends_thread=True)

    def note(
        self, what: str, kind: str = "mark", thread: threading.Thread | None = None, **more: Any
    ) -> None:
        self.timeline.note(what, kind, thread=self.name_of(thread or threading.current_thread()), **more)

    def mine(self) -> list[Span]:
        return self.spans.get(threading.get_ident(), [])

    def outermost(self) -> list[Span]:
        return [span for spans in list(self.spans.values()) for span in spans[:1]]

    @contextlib.contextmanager
    def span(self, kind: str, subject: str) -> Iterator[None]:
        mine = self.spans.setdefault(threading.get_ident(), [])
        within = f", during {mine[0].what}" if mine else ""
        stack = own_stack()
        span = Span(
            threading.current_thread(),
            f"{kind} {subject}",
            within,
            stack,
            _line(stack[::-1]),
            _submitted_at(),
        )
        mine.append(span)
        # Inductor traces dozens of patterns of its own in its first compile, which would fill the timeline.
        is_shown = not any(frame.filename.endswith("pattern_matcher.py") for frame in stack)
        if is_shown:
            self.note(span.what, "begin", flag=kind == "trace" or fx_flag())
        self.save(now=len(mine) == 1 and kind == "compile")
        try:
            yield
        except Exception as error:
            self.passing(error)
            raise
        finally:
            if is_shown:
                self.note(span.what, "end")
            span.ended = self.timeline.now()
            self._last_ended[kind] = span
            mine.pop()
            if not mine:
                del self.spans[threading.get_ident()]
                self.counts.update(spans=1, overlaps=bool(span.beside))
            self.save(now=not mine and (kind == "compile" or self.counts["overlaps"] == 1))

    def is_tracing(self) -> bool:
        return any(span.what.startswith("trace") for span in self.mine())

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
            if known in (signatures.FX_CHECK, signatures.FOREIGN_MODULE) and self.is_tracing():
                vars(error)[HEARD] = False  # by its own trace: a mistake, but no race
            elif known.raised_in(codes[-1].co_filename, codes[-1].co_name) and (
                other_threads() or len(self._namesakes) > 1
            ):
                return known
        return None

    def failed(self, error: BaseException, ends_thread: bool) -> None:
        self.passing(error)
        self.counts.update(dead_threads=ends_thread)
        if not vars(error).get(HEARD):
            self.report("error", f"failed with {summary(error)}", error, holder="")
        self.save()

    def report(
        self, kind: str, what: str, error: BaseException | None = None, holder: str | None = None, **more: Any
    ) -> None:
        """`holder` is the kind of span to look for in other threads: "trace", "" for any, or None."""
        stack = own_stack()[::-1]
        if error is not None:
            vars(error)[HEARD] = True
            stack += traceback.extract_tb(error.__traceback__)
        span = None if holder is None else self._holder(holder)
        # A known race's error shows that the span was open when it was raised. Any other may have come later.
        has_ended = bool(span and span.ended and not holder)
        failure: dict[str, Any] = {
            "kind": kind,
            "thread": self.name_of(threading.current_thread()),
            "what": what,
            "line": _line(stack),
            "submitted_at": _submitted_at(),
            "raised": error is not None,
            "culprit": span and self.name_of(span.thread),
            "culprit_had_finished": has_ended,
            "culprit_line": span.line if span and not has_ended else None,
            "culprit_submitted_at": span.submitted_at if span and not has_ended else None,
            "culprit_was_in": span and span.what + span.within,
            "culprit_stack": span and "".join(span.stack.format()[::-1]),
            "certain": bool(span and holder),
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
            wording.say(wording.failure(failure, span.stack[::-1] if span else [], [*self.timeline.events]))
            if len(alike) + 1 == MAX_FAILURES:
                wording.say(f"{MAX_FAILURES} like this so far; later ones are only counted")
            self.save()

    def _holder(self, kind: str) -> Span | None:
        """Another thread's innermost span of this kind: open now, or only just ended."""
        spans = [span for spans in list(self.spans.values()) for span in spans[::-1]]
        spans += sorted(self._last_ended.values(), key=lambda span: -(span.ended or 0))
        earliest = self.timeline.now() - RECENT_SECONDS
        fitting = (s for s in spans if s.thread is not threading.current_thread() and s.what.startswith(kind))
        return next((span for span in fitting if span.ended is None or span.ended > earliest), None)

    def save(self, now: bool = True) -> None:
        if now or not self.record.is_written or self.timeline.now() > self._saved_at + SAVE_EVERY_SECONDS:
            self.record.save()
            self._saved_at = self.timeline.now()

    def _seen(self) -> dict[str, Any]:
        failures = [dict(failure) for failure in self.failures]
        guard = installed_guard()
        unattached = list(getattr(sys.modules.get(f"{__package__}.hooks"), "unattached", ()))
        if guard.get("is_old"):
            unattached.append(f"what {guard['package']} patches, since that is a copy of an older guard")
        return {
            "remedy": "guard" if guard else "none",
            "installed_guard": guard,
            "seconds": self.timeline.now(),
            **{name: self.counts[name] for name in COUNTS},
            "tracebacks": {f["thread"]: f.pop("traceback") for f in failures if "traceback" in f},
            "failures": failures,
            "over_recompile_limit": list(self.over_limit),
            "unreached": list(self.unreached),
            "unattached": unattached,
            "timeline": list(self.timeline.events),
        }

    def _listen_for_children(self) -> None:
        start = subprocess.Popen._execute_child  # type: ignore[attr-defined]

        def start_child(child: Any, command: Any, *options: Any) -> None:
            text = " ".join(map(str, command)) if isinstance(command, list | tuple) else str(command)
            variables = os.environ if options[5] is None else options[5]
            python = re.match(r"\S*python[\d.]*( (-\w+ )*-\w*[EIS])?(?!\S)", text)
            reached = PLAN_VARIABLE in variables and BOOT in str(variables.get("PYTHONPATH"))
            is_torchs = any(wording.TORCH + "_inductor" in frame.filename for frame in own_stack()[:6])
            if python and (python[1] or not reached) and not is_torchs and not self.mine():
                self.unreached.append(text[:200])
                wording.say(f"this Python runs unguarded and unwatched: {text[:200]}")
            start(child, command, *options)

        subprocess.Popen._execute_child = start_child  # type: ignore[attr-defined]


def other_threads(working: bool = False) -> list[threading.Thread]:
    """The job's own, without the helpers that torch and tqdm start. `working` omits those in a join()."""
    return [
        thread
        for thread in threading.enumerate()
        if thread is not threading.current_thread()
        and thread.name not in HOUSEKEEPERS
        and not type(thread).__module__.startswith("tqdm")
        and not isinstance(thread, threading._DummyThread)  # autograd's device threads
        and not (working and any(code.co_qualname == "Thread.join" for code in stack_of(thread)[:2]))
    ]


def own_line() -> str | None:
    return _line(own_stack()[::-1])


def _submitted_at() -> str | None:
    return getattr(task, "submitted_at", None)


def own_stack() -> traceback.StackSummary:
    """Innermost first, without fxlab's frames."""
    frames = (pair for pair in traceback.walk_stack(sys._getframe()) if not _is_ours(pair[0]))
    return traceback.StackSummary.extract(frames, lookup_lines=False)


def _line(stack: list[traceback.FrameSummary]) -> str | None:
    """A pool that is handed a compiled function runs no line of the user's, so name where that was done."""
    callers = traceback.walk_stack(sys._getframe())
    compiled = (frame.f_locals.get("fn") for frame, _ in callers if frame.f_code.co_name == "compile_wrapper")
    codes = (getattr(getattr(function, "forward", function), "__code__", None) for function in compiled)
    return (
        wording.users_line(stack)
        or _submitted_at()
        or wording.users_line(
            [
                traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)
                for code in codes
                if code
            ]
        )
    )


def _is_ours(frame: FrameType) -> bool:
    name = str(frame.f_globals.get("__name__"))
    return name.startswith(("fxlab.", "contextlib")) or frame.f_globals.get("__package__") == "fxlab"
